"""The attention calls between a block's stages. Each gives its output as [batch, tokens, width]."""

import functools
from typing import Any

import torch
from torch import Tensor

from attn8.dispatch.record import note_short
from attn8.intercept.gate import why_not_follow
from attn8.intercept.mode import run_with
from attn8.intercept.written.ending import Attention, Change
from attn8.intercept.written.run import run
from attn8.torch_private import builtin_sdpa


def sdpa(block: Any, *operands: Any) -> tuple[Tensor]:
    """Of a query, key, value and mask, then SDPA's options and the module's name."""
    *tensors, options, module = operands
    return (_by_token(run_with(block.handlers.get(module), builtin_sdpa, tensors, options)),)


def written_out(
    block: Any, query: Tensor, key: Tensor, value: Tensor, biases: list[Tensor], scale: float,
    module: str,
) -> tuple[Tensor]:  # fmt: skip
    if (handler := block.handlers.get(module)) is not None:
        changes = [Change(bias, 1.0, None, True) for bias in biases]
        if reason := why_not_follow(handler.method, query.shape, key.shape[2], True):
            note_short(reason, (query, key, value), handler.caller, handler.method.tolerance)
        elif (out := run(handler, Attention(query, key, value, scale, None, changes))) is not None:
            return (_by_token(out),)
    mask = functools.reduce(torch.add, biases).float() if biases else None
    return (_by_token(builtin_sdpa(query.float(), key.float(), value.float(), mask, scale=scale)),)


def joined_masks(_: Any, first: Tensor, *others: Tensor) -> tuple[Tensor]:
    """The first is a bias. A boolean one hides keys as transformers does."""
    for mask in others:
        is_boolean = mask.dtype == torch.bool
        first = first.where(mask, torch.finfo(first.dtype).min) if is_boolean else first + mask
    return (first,)


def _by_token(out: Tensor) -> Tensor:
    return out.transpose(1, 2).flatten(2)

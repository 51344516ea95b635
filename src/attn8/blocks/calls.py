"""The Python that runs between a block's stages. Attention gives [batch, tokens, width]."""

import functools
from typing import Any

import torch
from torch import Tensor

from attn8.blocks.capture.host_calls import CacheLayer
from attn8.cache.cached_tensor import CachedTensor
from attn8.dispatch.record import note_short
from attn8.intercept.gate import why_not_follow
from attn8.intercept.handler import Handler
from attn8.intercept.mode import run_with
from attn8.intercept.written.ending import Attention, Change
from attn8.intercept.written.run import run
from attn8.torch_private import builtin_sdpa


def sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any],
    handler: Handler | None,
) -> tuple[Tensor]:  # fmt: skip
    return (_by_token(run_with(handler, builtin_sdpa, (query, key, value, mask), options)),)


def written_out(
    query: Tensor, key: Tensor, value: Tensor, biases: list[Tensor], scale: float,
    handler: Handler | None,
) -> tuple[Tensor]:  # fmt: skip
    key, value = CachedTensor.plain(key), CachedTensor.plain(value)
    if handler is not None:
        changes = [Change(bias, 1.0, None, True) for bias in biases]
        if reason := why_not_follow(handler.method, query.shape, key.shape[2], True):
            note_short(reason, (query, key, value), handler.caller, handler.method.tolerance)
        elif (out := run(handler, Attention(query, key, value, scale, None, changes))) is not None:
            return (_by_token(out),)
    mask = functools.reduce(torch.add, biases).float() if biases else None
    return (_by_token(builtin_sdpa(query.float(), key.float(), value.float(), mask, scale=scale)),)


def host_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any],
    function: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    out, weights = function(query, key, value, mask, **options)
    return out.flatten(2), weights


ATTENTIONS = sdpa, written_out, host_attention


def as_rows(x: Tensor, missing_axis: int) -> tuple[Tensor]:
    return (x.unsqueeze(missing_axis),)


def for_each_token(rows: Tensor, like: Tensor) -> tuple[Tensor]:
    return (rows.expand(-1, like.shape[1], -1),)


def joined_tokens(parts: list[Tensor], axis: int) -> tuple[Tensor]:
    return (torch.cat([x.movedim(axis, 1) for x in parts], 1).flatten(2).contiguous(),)


def some_tokens(rows: Tensor, like: Tensor, are_last: bool) -> tuple[Tensor]:
    return (rows.narrow(1, -like.shape[1] if are_last else 0, like.shape[1]),)


def update_cache(layer: CacheLayer, *arguments: Any) -> Any:
    return layer.update(*arguments)


def read_cache(layer: CacheLayer, cache: Any) -> Any:
    return layer.read(cache)


def mark_cache(layer: CacheLayer, cache: Any, is_filled: bool) -> tuple[()]:
    layer.mark(cache, is_filled)
    return ()


def collect(hook: Any, args: Any, result: Any) -> tuple[()]:
    hook(None, args, result)
    return ()


def _by_token(out: Tensor) -> Tensor:
    return out.transpose(1, 2).flatten(2)

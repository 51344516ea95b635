"""The attention calls of a fused block. Each gives its output as [batch, tokens, width]."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from attn8.backends.cpu import _native, machine
from attn8.backends.protocol import TOO_SMALL
from attn8.dispatch.decide import why_short
from attn8.dispatch.record import BY_CHOICE, note_short
from attn8.intercept.gate import why_not_follow
from attn8.intercept.handler import Handler
from attn8.intercept.mode import run_with
from attn8.intercept.written.ending import Attention, Change
from attn8.intercept.written.run import run
from attn8.torch_private import builtin_sdpa

# Up to here, the float kernel for few queries is done before torch's is.
_MOST_SHORT_QUERIES = 32


def short(
    handler: Handler | None,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    is_causal: bool,
    scale: Any,
) -> Tensor | None:
    """In float32, if the call is too short for 8 bits. The heads of keys may be shared."""
    batch, heads, tokens, width = shape = query.shape
    if tokens > _MOST_SHORT_QUERIES or type(key) is not Tensor or type(value) is not Tensor:
        return None
    if handler is not None:
        precision, backend, tolerance = handler.method
        reason = (
            BY_CHOICE
            if precision == "exact"
            else why_short(shape, key.shape[2], precision, backend)
        )
        if reason is None:
            return None
    out = torch.empty(batch, tokens, heads * value.shape[3], dtype=torch.float32, device="cpu")
    try:
        _native.attend_short(
            machine.selected(), to_dlpack(query), to_dlpack(key), to_dlpack(value),
            None if mask is None else to_dlpack(mask), is_causal,
            width**-0.5 if scale is None else scale, to_dlpack(out), machine.threads(),
        )  # fmt: skip
    except (TypeError, ValueError):  # The host's code takes it, or has its own error.
        return None
    if handler is not None:
        note_short(reason, (query, key, value), handler.caller, tolerance)  # type: ignore[arg-type]
    return out


def sdpa(
    block: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool,
    scale: float | None, enable_gqa: bool, module: str,
) -> tuple[Tensor]:  # fmt: skip
    handler = block.handlers.get(module)
    is_usual = (enable_gqa or query.shape[1] == key.shape[1]) and not (
        is_causal and mask is not None
    )
    if is_usual and (out := short(handler, query, key, value, mask, is_causal, scale)) is not None:
        return (out,)
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    return (_by_token(run_with(handler, builtin_sdpa, (query, key, value, mask), options)),)


def written_out(
    block: Any, query: Tensor, key: Tensor, value: Tensor, biases: list[Tensor], scale: float,
    module: str,
) -> tuple[Tensor]:  # fmt: skip
    handler = block.handlers.get(module)
    reason = (
        TOO_SMALL
        if handler is None
        else why_not_follow(handler.method, query.shape, key.shape[2], True)
    )
    if reason is None:
        changes = [Change(bias, 1.0, None, True) for bias in biases]
        if (out := run(handler, Attention(query, key, value, scale, None, changes))) is not None:
            return (_by_token(out),)
    elif handler is not None:
        note_short(reason, (query, key, value), handler.caller, handler.method.tolerance)
    mask = functools.reduce(torch.add, biases).float() if biases else None
    if (out := short(None, query, key, value, mask, False, scale)) is None:
        out = _by_token(builtin_sdpa(query.float(), key.float(), value.float(), mask, scale=scale))
    return (out,)


def _by_token(out: Tensor) -> Tensor:
    return out.transpose(1, 2).flatten(2)

"""attn8.attention_varlen: sequences of different lengths, end to end, without padding."""

from collections.abc import Sequence
from typing import Any

import torch

from attn8.dispatch.attention import solve
from attn8.spec.checks import UNBOUNDED, check_tensor
from attn8.spec.describe import NAMES, Input, check_device, describe
from attn8.spec.problem import PER_PACKED_TOKEN, Operand
from attn8.spec.quantized import Quantized, per_token


def attention_varlen(
    query: Input,
    key: Input,
    value: Input,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str = "auto",
    causal_align: str = "top_left",
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Any:
    """``attention`` on each of the sequences in [tokens, heads, channels].

    Sequence i has the queries ``cu_seqlens_q[i]:cu_seqlens_q[i + 1]``, and likewise its keys. The
    descale of a Quantized input is a scalar, [sequences, heads], or, with ``block``,
    [sequences, heads, ceil(longest / block)], where blocks count from each sequence's start; what
    ``attn8.quantize`` returns for a packed tensor is also taken.

    Returns:
        The output [tokens, heads, channels], or that and the LSE [heads, tokens].
    """
    inputs = (query, key, value)
    problem, _ = describe(
        _as_one_batch_item("query", query),
        _as_one_batch_item("key", key),
        _as_one_batch_item("value", value),
        dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa,
        precision=precision, causal_align=causal_align, window=window, softcap=softcap,
        sinks=sinks, return_lse=return_lse, out_dtype=out_dtype,
    )  # fmt: skip
    problem.query_offsets = _offsets("cu_seqlens_q", cu_seqlens_q, problem.device)
    problem.key_offsets = _offsets("cu_seqlens_k", cu_seqlens_k, problem.device)
    if len(cu_seqlens_q) != len(cu_seqlens_k):
        raise ValueError(
            f"cu_seqlens_q has {len(cu_seqlens_q)} entries and cu_seqlens_k {len(cu_seqlens_k)}; "
            "both need one more than there are sequences"
        )
    for name, x, operand in zip(NAMES, inputs, problem.operands, strict=True):
        if isinstance(x, Quantized):
            _set_descale(name, x, operand, len(cu_seqlens_q) - 1)
    out, lse = solve(problem, backend)
    return (out[0].transpose(0, 1), lse[0]) if return_lse else out[0].transpose(0, 1)


def _as_one_batch_item(name: str, x: Input) -> Input:
    data = x.data if isinstance(x, Quantized) else x
    check_tensor(name, data)
    if data.ndim != 3:
        raise ValueError(f"{name} has shape {tuple(data.shape)}; pass [tokens, heads, channels]")
    data = data.transpose(0, 1)[None]
    return Quantized(data, 1.0, zero_point=x.zero_point) if isinstance(x, Quantized) else data


def _offsets(name: str, offsets: torch.Tensor, device: torch.device) -> torch.Tensor:
    check_tensor(name, offsets)
    if offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {offsets.dtype}; pass int32 or int64 offsets")
    if offsets.ndim != 1 or len(offsets) == 0:
        raise ValueError(f"{name} has shape {tuple(offsets.shape)}; pass [sequences + 1] offsets")
    if not offsets.is_cpu:
        check_device(name, offsets, device)
    return offsets


def _set_descale(name: str, x: Quantized, operand: Operand, sequences: int) -> None:
    tokens, heads, _ = x.shape
    given = tuple(x.descale.shape)
    if x.block is None and given in ((), (1,)):
        descale, operand.block = x.descale.expand(sequences, heads, 1), UNBOUNDED
    elif x.block is None and given == (sequences, heads):
        descale, operand.block = x.descale[..., None], UNBOUNDED
    elif x.block is None and given == (tokens,):
        descale, operand.block = x.descale.expand(1, heads, tokens), PER_PACKED_TOKEN
    elif x.block is not None and len(given) == 3 and given[:2] == (sequences, heads):
        descale, operand.block = x.descale, x.block
    elif x.block is not None and given == (tokens, (heads + x.block - 1) // x.block):
        descale = per_token(x.descale[..., None], x.block, heads).permute(2, 1, 0)
        operand.block = PER_PACKED_TOKEN
    else:
        blocks = "" if x.block is None else f", ceil(longest / {x.block})"
        raise ValueError(
            f"{name}'s descale has shape {given}; expected ({sequences}, {heads}{blocks}) "
            f"for {sequences} sequences of {heads} heads"
        )
    repeats = operand.data.shape[1] // max(1, heads)
    operand.descale = (descale if repeats == 1 else descale.repeat_interleave(repeats, 1))[
        ..., None
    ]

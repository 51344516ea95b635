"""Validates the arguments of a call, once, and brings them into the form of a Problem."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from attn8.spec import checks
from attn8.spec.problem import Operand, Problem, compact
from attn8.spec.quantized import Quantized
from attn8.spec.rope import Rope

Input = torch.Tensor | Quantized
Shape = tuple[int, ...]
NAMES = ("query", "key", "value")


def describe(
    query: Input,
    key: Input,
    value: Input,
    *,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str = "auto",
    causal_align: str = "top_left",
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    rope: Rope | None = None,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    tolerance: float | None = None,
) -> tuple[Problem, Shape]:
    """The problem, and the axes that the caller's output has before [queries, channels]."""
    checks.check_choice("causal_align", causal_align, checks.ALIGNMENTS)
    checks.check_flag("is_causal", is_causal)
    checks.check_flag("enable_gqa", enable_gqa)
    checks.check_flag("return_lse", return_lse)
    left, right = checks.reach(window, is_causal)

    if out_dtype is None and are_usual(query, key, value, enable_gqa):
        operands = [Operand(query), Operand(key), Operand(value)]  # type: ignore[arg-type]
        dtype, leading = operands[0].data.dtype, tuple(operands[0].data.shape[:2])
    else:
        operands, dtype, leading = _conformed(query, key, value, enable_gqa, out_dtype)
    problem = Problem(
        operands[0],
        operands[1],
        operands[2],
        dtype,
        precision,
        given_scale=None if scale is None else checks.finite_number("scale", scale),
        left=left,
        right=right,
        bottom_right=causal_align == "bottom_right",
        softcap=checks.checked_softcap(softcap),
        return_lse=return_lse,
        dropout_p=checks.checked_dropout(dropout_p),
        tolerance=checks.checked_tolerance(tolerance, precision),
    )
    if attn_mask is not None:
        problem.mask = _mask(attn_mask, leading, problem)
    if sinks is not None:
        problem.sinks = _sinks(sinks, problem)
    if rope is not None:
        _set_rope(rope, problem)
    return problem, leading


def are_usual(query: Any, key: Any, value: Any, enable_gqa: bool) -> bool:
    """Whether `_conformed` would pass them on as they are, which takes it ten times as long."""
    if is_dynamo_compiling() or not type(query) is type(key) is type(value) is torch.Tensor:
        return False
    if query.is_nested or key.is_nested or value.is_nested:
        return False
    shape, key_shape = query.shape, key.shape
    return (
        len(shape) == len(key_shape) == 4
        and key_shape == value.shape
        and (shape[0], shape[3]) == (key_shape[0], key_shape[3])
        and (
            shape[1] == key_shape[1]
            or (enable_gqa and key_shape[1] > 0 and not shape[1] % key_shape[1])
        )
        and query.dtype is key.dtype is value.dtype in checks.FLOAT_DTYPES
        and query.layout is key.layout is value.layout is torch.strided
        and (
            (key.is_cpu and value.is_cpu and not torch.is_autocast_enabled("cpu"))
            if query.is_cpu
            else query.is_cuda
            and query.device == key.device == value.device
            and not torch.is_autocast_enabled("cuda")
        )
    )


def _conformed(
    query: Input, key: Input, value: Input, enable_gqa: bool, out_dtype: torch.dtype | None
) -> tuple[list[Operand], torch.dtype, Shape]:
    """The operands with four axes, the output's dtype, and its leading axes."""
    operands = [_operand(name, x) for name, x in zip(NAMES, (query, key, value), strict=True)]
    dtype = _common_dtype(operands, out_dtype)
    leading, key_heads = _broadcast([tuple(x.data.shape) for x in operands], enable_gqa)
    batch, heads = leading[:-1], leading[-1] if leading else 1
    counts = (heads, key_heads, key_heads)
    return [_reshape(x, batch, n) for x, n in zip(operands, counts, strict=True)], dtype, leading


def _operand(name: str, x: Input) -> Operand:
    if isinstance(x, Quantized):
        return Operand(x.data, x._block_descale(), x.block or checks.UNBOUNDED, x.zero_point)
    checks.check_tensor(name, x)
    if x.dtype not in checks.FLOAT_DTYPES:
        raise TypeError(
            f"{name} is {x.dtype}; pass float32, bfloat16 or float16, "
            "or wrap 8-bit data with its scales in attn8.Quantized"
        )
    if x.ndim < 2:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it needs [..., tokens, channels]")
    device = x.device.type
    if x.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        x = x.to(torch.get_autocast_dtype(device))
    return Operand(x)


def _common_dtype(operands: list[Operand], out_dtype: torch.dtype | None) -> torch.dtype:
    """Checks that the operands can meet, and returns the dtype of the output."""
    query = operands[0].data
    for name, operand in zip(NAMES[1:], operands[1:], strict=True):
        check_device(name, operand.data, query.device)
    floats = [x.data.dtype for x in operands if x.descale is None]
    if any(dtype != floats[0] for dtype in floats):
        found = ", ".join(f"{n} is {x.data.dtype}" for n, x in zip(NAMES, operands, strict=True))
        raise TypeError(f"{found}; convert them to one dtype")
    if out_dtype is None:
        return query.dtype if operands[0].descale is None else torch.bfloat16
    if out_dtype not in checks.FLOAT_DTYPES:
        raise TypeError(f"out_dtype={out_dtype!r}; use torch.float32, bfloat16, float16 or float64")
    return out_dtype


def check_device(name: str, x: torch.Tensor, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"query is on {device} and {name} on {x.device}; move them to one device")


def _broadcast(shapes: list[Shape], enable_gqa: bool) -> tuple[Shape, int]:
    """The leading axes of the output, and the number of heads that K and V need."""
    query, key, value = shapes
    if query[-1] != key[-1]:
        raise ValueError(
            f"query {query} has head size {query[-1]} and key {key} has {key[-1]}; they must match"
        )
    if key[-2] != value[-2]:
        raise ValueError(
            f"key {key} has {key[-2]} tokens and value {value} has {value[-2]}; they must match"
        )
    rank = max(len(query), len(key), len(value))
    if rank == 2:
        return (), 1
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    batch = []
    for axis in range(rank - 3):
        sizes = [shape[axis] for shape in padded if shape[axis] != 1]
        if any(size != sizes[0] for size in sizes):
            raise ValueError(
                f"the batch axes of query {query}, key {key} and value {value} do not broadcast; "
                "each must match or be 1"
            )
        batch.append(sizes[0] if sizes else 1)
    heads, key_heads = _heads(padded[0][-3], padded[1][-3], padded[2][-3], enable_gqa)
    return (*batch, heads), key_heads


def _heads(query: int, key: int, value: int, enable_gqa: bool) -> tuple[int, int]:
    heads = query
    if query == 1 and not enable_gqa:
        heads = value if key == 1 else key
    for name, count in (("key", key), ("value", value)):
        if count == heads or count == 1:
            continue
        if count == 0 or heads % count != 0:
            raise ValueError(
                f"query has {heads} heads and {name} has {count}; "
                f"{name}'s must match, or divide query's with enable_gqa=True"
            )
        if not enable_gqa:
            raise ValueError(
                f"query has {heads} heads and {name} has {count}; "
                "pass enable_gqa=True to share keys between heads"
            )
    if key == value or value == 1:
        return heads, key
    return heads, value if key == 1 else heads


def _reshape(operand: Operand, batch: Shape, heads: int) -> Operand:
    operand.data = _four_axes(operand.data, batch, heads)
    if operand.descale is not None:
        operand.descale = _four_axes(operand.descale, batch, heads)
    return operand


def _four_axes(x: torch.Tensor, batch: Shape, heads: int) -> torch.Tensor:
    if x.ndim == 4 and tuple(x.shape[:2]) == (*batch, heads):
        return x
    if x.ndim > 2 and x.shape[-3] != heads and x.shape[-3] != 1:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    tail = (heads, *x.shape[-2:])
    return x.expand(*batch, *tail).reshape(math.prod(batch), *tail)


def _mask(mask: torch.Tensor, leading: Shape, problem: Problem) -> torch.Tensor:
    checks.check_tensor("attn_mask", mask)
    if type(mask).__name__ == "CausalBias":
        raise TypeError("attn_mask is a CausalBias; pass is_causal=True with causal_align instead")
    check_device("attn_mask", mask, problem.device)
    if mask.dtype != torch.bool and mask.dtype not in checks.FLOAT_DTYPES:
        raise TypeError(
            f"attn_mask is {mask.dtype}; pass a boolean mask (True to attend) or a float one to add"
        )
    scores, given = (*leading, problem.queries, problem.keys), tuple(mask.shape)
    if len(given) > len(scores) or any(
        size != 1 and size != full for size, full in zip(given[::-1], scores[::-1], strict=False)
    ):
        raise ValueError(f"attn_mask has shape {given}, which does not broadcast to {scores}")
    if mask.ndim == 4 and len(leading) == 2:
        return mask
    if mask.ndim < 4:
        return mask[(None,) * (4 - mask.ndim)]
    if not mask.requires_grad:
        mask = compact(mask)  # Merging the batch axes may copy it.
    return _four_axes(mask, leading[:-1], mask.shape[-3])


def _sinks(sinks: torch.Tensor, problem: Problem) -> torch.Tensor:
    checks.check_tensor("sinks", sinks)
    check_device("sinks", sinks, problem.device)
    if sinks.dtype not in checks.FLOAT_DTYPES:
        raise TypeError(f"sinks is {sinks.dtype}; pass one float logit per query head")
    heads = problem.query.data.shape[1]
    if tuple(sinks.shape) != (heads,):
        raise ValueError(
            f"sinks has shape {tuple(sinks.shape)}; expected ({heads},), one logit per query head"
        )
    return sinks


def _set_rope(rope: Any, problem: Problem) -> None:
    if not isinstance(rope, Rope):
        raise TypeError(f"rope must be attn8.Rope(cos, sin), not {type(rope).__name__}")
    check_device("rope.cos", rope.cos, problem.device)
    check_device("rope.sin", rope.sin, problem.device)
    positions, width = rope.cos.shape[-2:]
    tables = rope.cos.shape[0] if rope.cos.ndim > 2 else 1
    batch, _, queries, head_size = problem.query.data.shape
    if width > head_size:
        raise ValueError(f"the rotary width {width} must be at most the head size {head_size}")
    if tables != 1 and tables != batch:
        raise ValueError(f"rope has tables for {tables} batch items; expected 1 or {batch}")
    if positions < queries or positions < problem.keys:
        raise ValueError(
            f"rope has {positions} positions; {queries} queries and {problem.keys} keys need "
            f"{max(queries, problem.keys)}"
        )
    if problem.diagonal < 0:
        raise ValueError(
            f"with causal_align='bottom_right', {queries} queries on {problem.keys} keys would "
            "have negative rotary positions; rotate query and key before the call"
        )
    problem.cos = rope.cos.reshape(tables, 1, positions, width)
    problem.sin = rope.sin.reshape(tables, 1, positions, width)
    problem.interleaved = rope.interleaved

"""Turns a problem's tensors into kernel arguments, without waiting for the device."""

import torch

from attn8.backends.triton.kernels.arguments import (
    KEY_TILE,
    QUERY_SLOT,
    SAMPLE,
    Axis,
    Extent,
    Rotary,
    Source,
    Strided,
)
from attn8.numerics.inputs import read_offsets
from attn8.spec.problem import Operand, Problem
from attn8.spec.recipe import PADDING_BIAS

LONGEST = 2**29  # Token indices, and their sums, are 32-bit. Memory offsets are 64-bit.


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def strided(x: torch.Tensor) -> Strided:
    if x.dtype == torch.bfloat16:
        x = x.view(torch.int16)
    elif x.dtype.itemsize == 1 and x.dtype != torch.int8:
        x = x.view(torch.uint8)
    return Strided(x, *(0 if n == 1 else step for n, step in zip(x.shape, x.stride(), strict=True)))


def source(operand: Operand) -> Source:
    descale = None if operand.descale is None else strided(operand.descale)
    block, data = min(operand.block, LONGEST), operand.data.resolve_neg()
    return Source(strided(data), descale, block, float(operand.zero_point), data.shape[3])


def rotary(problem: Problem) -> Rotary | None:
    if problem.cos is None or problem.sin is None:
        return None
    return Rotary(strided(problem.cos.float()), strided(problem.sin.float()), problem.cos.shape[3])


def extent(problem: Problem) -> Extent:
    if problem.query_offsets is not None and problem.query_offsets.is_cpu:
        read_offsets(problem)
    return Extent(
        _axis(problem, [problem.query], problem.query_offsets, QUERY_SLOT.value),
        _axis(problem, [problem.key, problem.value], problem.key_offsets, KEY_TILE.value),
        problem.key.data.shape[1],
        problem.group,
        LONGEST if problem.left is None else min(problem.left, LONGEST),
        LONGEST if problem.right is None else min(problem.right, LONGEST),
        int(problem.bottom_right),
    )


def _axis(problem: Problem, operands: list[Operand], given: torch.Tensor | None, size: int) -> Axis:
    batch, _, tokens, _ = operands[0].data.shape
    if given is None:
        return Axis(tokens, None, None, batch * -(-tokens // size))
    offsets = given.to(problem.device, torch.int32).contiguous()
    lengths = offsets.diff()
    valid = (offsets[0] == 0) & (offsets[-1] == tokens) & (lengths >= 0).all()
    for operand in operands:
        if operand.descale is not None and operand.block:
            valid &= (lengths <= min(LONGEST, operand.descale.shape[2] * operand.block)).all()
    torch._assert_async(valid, "cu_seqlens must rise from 0 to the tokens, within the descales")
    offsets = offsets * valid  # Until that assertion fires, no kernel leaves its buffers.

    sequences = len(offsets) - 1
    slots = tokens // size + sequences
    firsts = offsets[:-1] // size + torch.arange(sequences, device=problem.device)
    owners = torch.searchsorted(firsts, torch.arange(slots, device=problem.device), right=True) - 1
    return Axis(tokens, offsets, owners.int(), slots)


def mask_summary(problem: Problem) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """For each key head: which keys some query sees, and a sample of those that are no padding."""
    if problem.mask is None:
        return None, None
    batch, key_heads = problem.key.data.shape[:2]
    strongest = problem.mask.amax(2)
    if strongest.shape[1] > 1:
        strongest = strongest.unflatten(1, (key_heads, -1)).amax(2)
    strongest = strongest.expand(batch, key_heads, problem.keys)
    if strongest.dtype == torch.bool:
        seen = prominent = strongest
    else:
        seen, prominent = strongest != -torch.inf, strongest > PADDING_BIAS
        prominent = torch.where(prominent.any(-1, keepdim=True), prominent, seen)
    counts = prominent.contiguous().cumsum(-1)
    ranks = torch.arange(SAMPLE.value, device=problem.device) * counts[..., -1:] // SAMPLE.value
    sample = torch.searchsorted(counts, ranks, right=True, out_int32=True)
    return seen.contiguous().view(torch.uint8), sample

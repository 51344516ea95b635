"""Turns a problem's tensors into kernel arguments, without waiting for the device."""

from collections.abc import Sequence

import torch

from attn8.backends.triton.kernels.arguments import (
    SAMPLE,
    TILE,
    Axis,
    Extent,
    Source,
    Strided,
    disguised,
)
from attn8.numerics.inputs import read_offsets
from attn8.spec.problem import Operand, Problem, compact
from attn8.spec.recipe import PADDING_BIAS
from attn8.torch_private import assert_on_device

LONGEST = 2**29  # Token indices, and their sums, are 32-bit. Memory offsets are 64-bit.


def steps(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    return [0 if n == 1 else step for n, step in zip(shape, strides, strict=True)]


def _readable(x: torch.Tensor) -> torch.Tensor:
    if x.dtype.itemsize == 1 and x.dtype != torch.int8:
        return x.view(torch.uint8)
    return x.resolve_neg() if x.is_neg() else x


def strided(x: torch.Tensor) -> Strided:
    x = _readable(x)
    return Strided(x, *steps(x.shape, x.stride()))


def source(operand: Operand) -> Source:
    stored = *strided(operand.data), operand.data.shape[3]
    if operand.descale is None:
        return Source(*stored)
    block = int(min(operand.block, LONGEST))
    return Source(*stored, *strided(operand.descale)[:4], block, float(operand.zero_point))


def rotary(problem: Problem) -> tuple[Strided | None, Strided | None]:
    if problem.cos is None or problem.sin is None:
        return None, None
    return strided(problem.cos), strided(problem.sin)


def sinks(problem: Problem) -> torch.Tensor | None:
    return None if problem.sinks is None else problem.sinks.float().contiguous()


def band(problem: Problem) -> tuple[int, int, int]:
    left, right = (LONGEST if x is None else min(x, LONGEST) for x in (problem.left, problem.right))
    return left, right, int(problem.bottom_right)


def extent(problem: Problem) -> Extent:
    if problem.query_offsets is not None and problem.query_offsets.is_cpu:
        read_offsets(problem)
    return Extent(
        _axis(problem, [problem.query], problem.query_offsets),
        _axis(problem, [problem.key, problem.value], problem.key_offsets),
        problem.key.data.shape[1],
        problem.group,
        *band(problem),
    )


def _axis(problem: Problem, operands: list[Operand], given: torch.Tensor | None) -> Axis:
    (batch, _, tokens, _), size = operands[0].data.shape, TILE.value
    if given is None:
        return Axis(disguised(tokens), disguised(batch * -(-tokens // size)))
    offsets = given.to(problem.device, torch.int32).contiguous()
    lengths = offsets.diff()
    valid = (offsets[0] == 0) & (offsets[-1] == tokens) & (lengths >= 0).all()
    for operand in operands:
        if operand.descale is not None and operand.block:
            valid &= (lengths <= min(LONGEST, operand.descale.shape[2] * operand.block)).all()
    assert_on_device(valid, "cu_seqlens must rise from 0 to the tokens, within the descales")
    offsets = offsets * valid  # Until that assertion fires, no kernel leaves its buffers.

    sequences = len(offsets) - 1
    slots = tokens // size + sequences
    firsts = offsets[:-1] // size + torch.arange(sequences, device=problem.device)
    owners = torch.searchsorted(firsts, torch.arange(slots, device=problem.device), right=True) - 1
    return Axis(disguised(tokens), disguised(slots), offsets, owners.int())


def mask_summary(problem: Problem) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """For each key head: which keys some query sees, and a sample of those that are no padding."""
    if problem.mask is None:
        return None, None
    batch, key_heads = problem.key.data.shape[:2]
    strongest = compact(problem.mask).amax(2)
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

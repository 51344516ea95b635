"""Small random calls that the binaries of a user's call can run, and a judge of their results.

Triton specialises on integers that are 1 or multiples of 16, so those keep that property.
"""

from dataclasses import replace

import torch

from attn8.backends.protocol import Tensors
from attn8.numerics.exact import unfused
from attn8.spec.problem import PER_PACKED_TOKEN, Operand, Problem

# Multiples of 16, with a last tile that is not full. Eight tiles of keys fill every pipeline.
QUERIES, KEYS = 400, 1008
KEYS_ON_HOPPER = 4080  # Its warps take the turns of a ring, and need time to drift apart.
_BATCH = 2
_LONGEST_REACH = 384  # Of a window, or of a block of descales.
_BOUNDS = {"auto": 0.05, "int8": 0.05, "int16": 0.006, "fp8": 0.1}  # For each head.


class Noise:
    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int) -> torch.Tensor:
        options = {"dtype": torch.float32, "device": self._device, "generator": self._generator}
        return torch.randn(shape, **options)  # type: ignore[call-overload,no-any-return]

    def like(
        self, x: torch.Tensor, shape: tuple[int, ...], spread: float = 1, mean: float = 0
    ) -> torch.Tensor:
        """With the dtype of x, and its order of axes."""
        x, strides, size = x.resolve_neg(), [0] * x.ndim, 16
        axes = sorted(range(x.ndim), key=lambda axis: (x.stride(axis), -axis))
        for axis in axes:
            if x.stride(axis) == 1 and x.shape[axis] > 1:
                strides[axis], size = 1, size + shape[axis] // 16 * 16
        for axis in axes:
            if x.stride(axis) and not strides[axis]:
                strides[axis], size = size, size * shape[axis]
        memory = self(size + sum(shape)) * spread + mean
        if x.dtype.itemsize == 1 and not x.is_floating_point():
            memory = memory > 0 if x.dtype == torch.bool else memory.clamp(mean - 127, mean + 127)
        return memory.to(x.dtype).as_strided(shape, strides)


def _within_reach(count: int | None) -> int | None:
    return count and min(count, _LONGEST_REACH)


def _operand(noise: Noise, x: Operand, shape: tuple[int, int, int]) -> Operand:
    sizes = (*shape, x.data.shape[3])
    if x.descale is None:
        return Operand(noise.like(x.data, sizes))
    middle, block = 128 * (x.data.dtype == torch.uint8), min(x.block, _LONGEST_REACH)
    blocks = (
        (*shape, 1) if block == PER_PACKED_TOKEN else (_BATCH, shape[1], -(-shape[2] // block), 1)
    )
    descale = noise.like(x.descale, blocks, 1 / 300, 1 / 30)
    return Operand(noise.like(x.data, sizes, 30, middle), descale, block, middle and middle - 3)


def _mask(noise: Noise, x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Plain for the first keys, then mixed, and hidden at the end."""
    varies = [size > 1 and step > 0 for size, step in zip(x.shape, x.stride(), strict=True)]
    sizes = tuple(size if own else 1 for size, own in zip(shape, varies, strict=True))
    mask, keys = noise.like(x, sizes, mean=1), sizes[3]
    mask[..., : keys // 4 + 8].fill_(x.dtype == torch.bool)
    if x.stride().count(1) == 1 or not any(varies[:3]):  # Or those would overlap the others.
        mask[..., keys - keys // 7 :].fill_(False if x.dtype == torch.bool else -torch.inf)
    return mask


def small_call(problem: Problem, queries: int, keys: int, precision: str) -> Problem:
    noise, is_packed = Noise(problem.device), problem.query_offsets is not None
    batch, key_heads = 1 if is_packed else _BATCH, problem.key.data.shape[1]
    key_heads = min(key_heads, 2 + (key_heads - 2) % 16)
    heads = key_heads * problem.group
    small = replace(
        problem,
        query=_operand(noise, problem.query, (batch, heads, queries)),
        key=_operand(noise, problem.key, (batch, key_heads, keys)),
        value=_operand(noise, problem.value, (batch, key_heads, keys)),
        precision=precision,
        given_scale=None,
        left=_within_reach(problem.left),
        right=_within_reach(problem.right),
        softcap=problem.softcap and 4.0,
        sinks=None if problem.sinks is None else noise(heads) + 5,
        tolerance=None,
    )
    if precision == "auto" and problem.query.descale is None and problem.query.data.stride(2):
        sharp = small.query.data[:, :, queries * 2 // 3 :]  # These widen.
        sharp[tuple(slice(None if step else 1) for step in sharp.stride())].mul_(8)
    if problem.mask is not None:
        small.mask = _mask(noise, problem.mask, (batch, heads, queries, keys))
    if problem.cos is not None and problem.sin is not None:
        shape = (min(batch, len(problem.cos)), 1, keys, problem.cos.shape[3])
        small.cos, small.sin = (noise.like(x, shape, 0.1, 0.7) for x in (problem.cos, problem.sin))
    if is_packed:
        small.query_offsets, small.key_offsets = (
            torch.tensor([0, n // 3, n], device=problem.device) for n in (queries, keys)
        )
    return small


def fault_in(problem: Problem, result: Tensors, bound: float | None = None) -> str | None:
    """By attention that is written out in float32, with no fused kernel."""
    want, want_lse = unfused(problem)
    bound = max(bound or _BOUNDS[problem.precision], torch.finfo(problem.out_dtype).eps)
    # Narrow values may average to nearly nothing, which says little of their rounding.
    sizes = want.square().mean((2, 3)).clamp_min(2 / problem.keys)
    error = float(((result[0] - want).square().mean((2, 3)) / sizes).max().sqrt())
    if want_lse is not None and problem.return_lse:
        misses = (result[1] - want_lse).where(result[1] != want_lse, 0.0)
        error = max(error, float(misses.square().mean().sqrt().nan_to_num(torch.inf)))
    return None if error <= bound else f"off by {error:.1%}"

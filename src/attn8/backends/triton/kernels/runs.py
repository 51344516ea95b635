"""Decides which loop takes each tile of keys, and finds runs of tiles for one loop.

Tiles are counted within their sequence.
"""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import (
    INFINITY,
    LN2,
    LOG2E,
    TILE,
    Extent,
    Parts,
    Strided,
)
from attn8.backends.triton.kernels.masks import read_survey
from attn8.backends.triton.kernels.places import notes_of
from attn8.backends.triton.kernels.program import Queries

_SCAN = tl.constexpr(128)  # Tiles that are judged at once.
# With coarser steps, the lean loop's shift of the scores would round too much.
_LARGEST_LEAN_STEP = tl.constexpr(2.0**-8)
_UNDERFLOW = tl.constexpr(200.0)  # So far below the top score, a weight is zero in float32.


@triton.jit
def eight_bits_suffice(
    parts: Parts, slot: tl.tensor, tiles: tl.tensor, inside: tl.tensor, R: tl.constexpr
) -> tl.tensor:
    """For tiles of the workspace. Rounding adds a variance of step^2 / 12 to each term."""
    step_square = tl.load(parts.slot_step_squares + slot)
    key_steps = tl.load(notes_of(parts, tiles, R).key_step, inside, other=0.0)
    key_squares = key_steps * key_steps
    suffice = tl.load(parts.tile_is_regular + tiles, inside, other=0.0) != 0
    suffice &= step_square * key_squares < _LARGEST_LEAN_STEP * _LARGEST_LEAN_STEP / 4
    if R.planes > 0:
        # Both loops ask, and must get one answer: the compiler has no say in what is fused.
        of_keys = key_squares * tl.load(parts.slot_norm_squares + slot)
        norms = tl.load(parts.tile_norm_squares + tiles, inside, other=0.0)
        noise = tl.fma(norms, step_square, of_keys)
        suffice &= noise <= 12 * (R.noise_limit * LOG2E) * (R.noise_limit * LOG2E)
    return suffice


@triton.jit
def _are_lean(
    parts: Parts, extent: Extent, survey: Strided, own: Queries, tiles: tl.tensor,
    R: tl.constexpr, L: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    inside = tiles * TILE < own.end
    lean = eight_bits_suffice(parts, own.slot, own.first_tile + tiles, inside, R)
    if L.banded:
        ahead = tiles * TILE - (own.first // TILE * TILE + own.diagonal)
        lean &= (ahead + TILE - 1 <= extent.right) & (TILE - 1 - ahead <= extent.left)
    if survey is not None:
        lean &= read_survey(survey, own, tiles, inside)[1]
    return lean


@triton.jit
def _first_run(tiles: tl.tensor, chosen: tl.tensor, start: tl.tensor) -> tl.tuple:
    begin = tl.min(tl.where(chosen, tiles, start + _SCAN), 0)
    return begin, tl.min(tl.where(~chosen & (tiles > begin), tiles, start + _SCAN), 0)


@triton.jit
def next_lean_run(
    parts: Parts, extent: Extent, survey: Strided, own: Queries, start: tl.tensor,
    R: tl.constexpr, L: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """It ends after `start`, and may be empty."""
    tiles = start + tl.arange(0, _SCAN)
    return _first_run(tiles, _are_lean(parts, extent, survey, own, tiles, R, L), start)


@triton.jit
def next_careful_run(
    parts: Parts, extent: Extent, survey: Strided, own: Queries, start: tl.tensor,
    least_top: tl.tensor, AFTER_LEAN: tl.constexpr, R: tl.constexpr, L: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`least_top` is the lowest top score of the queries so far, with the keys centred."""
    tiles = start + tl.arange(0, _SCAN)
    inside = tiles * TILE < own.end
    chosen = inside
    if AFTER_LEAN:
        chosen &= ~_are_lean(parts, extent, survey, own, tiles, R, L)
    if survey is not None:
        bias = read_survey(survey, own, tiles, inside)[0]
        norms = tl.load(parts.tile_norm_squares + own.first_tile + tiles, inside, other=0.0)
        # No token has more than twice the typical norm. The rest of the factor is for rounding.
        ceiling = 5 * LN2 * tl.sqrt(norms * tl.load(parts.slot_norm_squares + own.slot))
        chosen &= ~((bias == -INFINITY) | (bias + ceiling < least_top - _UNDERFLOW))
    return _first_run(tiles, chosen, start)

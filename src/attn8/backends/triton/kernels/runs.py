"""Decides which loop takes each tile of keys, and finds runs of tiles for one loop.

Tiles are counted within their sequence.
"""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import (
    INFINITY,
    LN2,
    LOG2E,
    LOWEST,
    TILE,
    WORD,
    Extent,
    Parts,
    Strided,
)
from attn8.backends.triton.kernels.masks import read_survey
from attn8.backends.triton.kernels.places import notes_of, revealed
from attn8.backends.triton.kernels.program import Queries

SCAN = tl.constexpr(128)  # Tiles that are judged at once.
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
    suffice = step_square * key_squares < _LARGEST_LEAN_STEP * _LARGEST_LEAN_STEP / 4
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
) -> tl.tuple:  # fmt: skip
    """Whether a lean loop takes each tile, and whether with 8-bit scores."""
    inside = tiles * TILE < own.end
    lean = tl.load(parts.tile_is_regular + own.first_tile + tiles, inside, other=0.0) != 0
    if L.banded:
        ahead = tiles * TILE - (own.first // TILE * TILE + own.diagonal)
        lean &= (ahead + TILE - 1 <= extent.right) & (TILE - 1 - ahead <= extent.left)
    if survey is not None:
        lean &= read_survey(survey, own, tiles, inside)[1]
    narrow = lean & eight_bits_suffice(parts, own.slot, own.first_tile + tiles, inside, R)
    return lean if L.lists_lean_tiles and R.planes == 1 else narrow, narrow


@triton.jit
def _ceiling(parts: Parts, own: Queries, tiles: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """On the size of a tile's centred scores."""
    norms = tl.load(parts.tile_norm_squares + own.first_tile + tiles, inside, other=0.0)
    # No token has more than twice the typical norm. The rest of the factor is for rounding.
    return 5 * LN2 * tl.sqrt(norms * tl.load(parts.slot_norm_squares + own.slot))


@triton.jit
def list_of(parts: Parts, extent: Extent, slot: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """A slot's lean tiles with wide or with 8-bit scores: their count, then a bit for each tile."""
    words = 1 + (revealed(extent.keys.slots) + SCAN - 1) // SCAN * (SCAN // WORD)
    return parts.tile_lists.to(tl.pointer_type(tl.int32)) + (slot.to(tl.int64) * 2 + WIDE) * words


@triton.jit
def _note_in_list(
    at: tl.tensor, chosen: tl.tensor, start: tl.tensor, writes: tl.tensor
) -> tl.tensor:
    bits = tl.reshape(chosen.to(tl.int32), [SCAN // WORD, WORD]) << tl.arange(0, WORD)[None, :]
    words = tl.sum(bits, 1)
    if writes:
        tl.store(at + 1 + start // WORD + tl.arange(0, SCAN // WORD), words)
    return chosen.to(tl.int32)


@triton.jit
def list_lean_tiles(
    parts: Parts, extent: Extent, survey: Strided, own: Queries, R: tl.constexpr, L: tl.constexpr
) -> tl.tuple:
    """Returns whether there are any, and a score that every query will then reach."""
    writes = own.first % TILE == 0
    narrow_list = list_of(parts, extent, own.slot, False)
    wide_list = list_of(parts, extent, own.slot, True)
    narrows, wides = tl.zeros([SCAN], tl.int32), tl.zeros([SCAN], tl.int32)
    assured = tl.full([SCAN], LOWEST, tl.float32)
    for start in range(0, tl.where(own.first < own.length, tl.cdiv(own.end, TILE), 0), SCAN):
        tiles = start + tl.arange(0, SCAN)
        lean, narrow = _are_lean(parts, extent, survey, own, tiles, R, L)
        narrows += _note_in_list(narrow_list, narrow, start, writes)
        wides += _note_in_list(wide_list, lean & ~narrow, start, writes)
        assured = tl.maximum(assured, tl.where(lean, -_ceiling(parts, own, tiles, lean), LOWEST))
    narrow_count, wide_count = tl.sum(narrows, 0), tl.sum(wides, 0)
    tl.store(narrow_list, narrow_count, writes)
    tl.store(wide_list, wide_count, writes)
    return narrow_count + wide_count > 0, tl.max(assured, 0)


@triton.jit
def _first_run(tiles: tl.tensor, chosen: tl.tensor, start: tl.tensor) -> tl.tuple:
    begin = tl.min(tl.where(chosen, tiles, start + SCAN), 0)
    return begin, tl.min(tl.where(~chosen & (tiles > begin), tiles, start + SCAN), 0)


@triton.jit
def next_lean_run(
    parts: Parts, extent: Extent, survey: Strided, own: Queries, start: tl.tensor,
    R: tl.constexpr, L: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """It ends after `start`, and may be empty."""
    tiles = start + tl.arange(0, SCAN)
    return _first_run(tiles, _are_lean(parts, extent, survey, own, tiles, R, L)[0], start)


@triton.jit
def next_careful_run(
    parts: Parts, extent: Extent, survey: Strided, own: Queries, start: tl.tensor,
    least_top: tl.tensor, AFTER_LEAN: tl.constexpr, R: tl.constexpr, L: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`least_top` is the lowest top score of the queries so far, with the keys centred."""
    tiles = start + tl.arange(0, SCAN)
    inside = tiles * TILE < own.end
    chosen = inside
    if AFTER_LEAN:
        chosen &= ~_are_lean(parts, extent, survey, own, tiles, R, L)[0]
    if survey is not None:
        bias = read_survey(survey, own, tiles, inside)[0]
        ceiling = _ceiling(parts, own, tiles, inside)
        chosen &= ~((bias == -INFINITY) | (bias + ceiling < least_top - _UNDERFLOW))
    return _first_run(tiles, chosen, start)

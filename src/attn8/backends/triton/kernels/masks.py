"""Surveys a mask tile by tile, and applies it where a tile is neither plain nor hidden."""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import INFINITY, TILE, WORD, Extent, Strided
from attn8.backends.triton.kernels.formats import load_floats
from attn8.backends.triton.kernels.places import pointers, revealed, start_of
from attn8.backends.triton.kernels.program import Queries


@triton.jit
def survey_mask(
    mask: Strided, survey: Strided, bits: Strided, extent: Extent, heads: tl.tensor,
    HAS_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each slot and tile of each of the mask's own heads.

    A slot's row of the survey has each tile's highest bias, and whether all its biases are zero.
    A boolean mask is also written as bits: [word, query] for each slot.
    """
    queries, keys = revealed(extent.queries.tokens), revealed(extent.keys.tokens)
    tiles, slots = (keys + TILE - 1) // TILE, (queries + TILE - 1) // TILE if HAS_ROWS else 1
    tile, slot = tl.program_id(0) % tiles, tl.program_id(0) // tiles % slots
    batch, head = (tl.program_id(0) // tiles // slots // heads, tl.program_id(0) // tiles // slots)
    head %= heads
    rows, columns = slot * TILE + tl.arange(0, TILE), tl.arange(0, WORD)
    lowest = tl.full([TILE], INFINITY, tl.float32)
    highest = -lowest
    for word in range(tile * (TILE // WORD), (tile + 1) * (TILE // WORD)):
        own_keys = columns + word * WORD
        inside = (rows < queries)[:, None] & (own_keys < keys)[None, :]
        bias = load_floats(pointers(mask, batch, head, rows, own_keys), inside)
        if bits is not None:
            to = start_of(bits, batch, head) + slot.to(tl.int64) * bits.row + word * TILE
            tl.store(to + rows % TILE, tl.sum((bias != 0).to(tl.int32) << columns[None, :], 1))
            bias = tl.where(bias != 0, 0.0, -INFINITY)
        bias = tl.where(bias == bias, bias, INFINITY)
        lowest = tl.minimum(lowest, tl.min(tl.where(inside, bias, INFINITY), 1))
        highest = tl.maximum(highest, tl.max(tl.where(inside, bias, -INFINITY), 1))
    note = start_of(survey, batch, head) + slot.to(tl.int64) * survey.row + 2 * tile
    tl.store(note, tl.max(highest, 0))
    tl.store(note + 1, ((tl.min(lowest, 0) == 0) & (tl.max(highest, 0) == 0)).to(tl.float32))


@triton.jit
def _row_of_slot(x: Strided, own: Queries) -> tl.tensor:
    return start_of(x, own.sequence, own.head) + (own.first // TILE).to(tl.int64) * x.row


@triton.jit
def read_survey(survey: Strided, own: Queries, tiles: tl.tensor, inside: tl.tensor) -> tl.tuple:
    notes = _row_of_slot(survey, own) + 2 * tiles
    return tl.load(notes, inside, other=0.0), tl.load(notes + 1, inside, other=0.0) != 0


@triton.jit
def apply_mask(
    scores: tl.tensor, mask: Strided, extent: Extent, own: Queries, first_key: tl.tensor,
    L: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`mask` is the bits or the biases. Selections, not sums, hide keys: a NaN stays hidden."""
    rows, columns = tl.arange(0, L.rows), tl.arange(0, scores.shape[1])
    if mask.data.dtype.element_ty == tl.int32:
        at = _row_of_slot(mask, own) + first_key // WORD * TILE + own.first % TILE + rows
        words = tl.where(columns[None, :] < WORD, tl.load(at)[:, None], tl.load(at + TILE)[:, None])
        return tl.where((words >> (columns % WORD)[None, :]) & 1 != 0, scores, -INFINITY)
    else:
        last = own.length - 1  # Rows beyond it are not written, so any bias will do.
        queries = tl.minimum(own.first + rows, last) if L.mask_has_rows else tl.arange(0, 1)
        starts = start_of(mask, own.sequence, own.head) + first_key.to(tl.int64) * mask.column
        starts += queries.to(tl.int64) * mask.row
        inside = (columns < revealed(extent.keys.tokens) - first_key)[None, :]
        bias = load_floats(starts[:, None] + columns.to(tl.int64)[None, :] * mask.column, inside)
        return tl.where(bias == -INFINITY, bias, scores + bias)

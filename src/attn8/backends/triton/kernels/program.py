"""What one program of attend works on, and how it reads the workspace."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import TILE, Extent, Parts
from attn8.backends.triton.kernels.places import (
    carve,
    diagonal,
    first_slot,
    keys_in_reach,
    locate,
    revealed,
    span,
)


class PackedCall(NamedTuple):
    workspace: Any
    layout: Parts
    extent: Extent


class Queries(NamedTuple):
    """The queries that one program attends for."""

    sequence: Any
    head: Any
    first: Any  # Within the sequence.
    length: Any  # Of the sequence.
    slot: Any  # In the workspace, as is the sequence's first tile of keys.
    first_tile: Any
    first_channel: Any  # Of the values.
    diagonal: Any
    begin: Any  # The keys in their reach.
    end: Any


@triton.jit
def _own_queries(extent: Extent, program: tl.tensor, R: tl.constexpr, L: tl.constexpr) -> Queries:
    SPLITS: tl.constexpr = R.value_width // L.channels
    slot, part = program // SPLITS // (TILE // L.rows), program // SPLITS % (TILE // L.rows)
    head, sequence, first = locate(extent.queries, slot)
    first += part * L.rows
    _, _, length = span(extent.queries, sequence)
    begin, end = keys_in_reach(extent, sequence, first, tl.minimum(first + L.rows, length))
    first_tile = head // extent.group * revealed(extent.keys.slots)
    first_tile += first_slot(extent.keys, sequence)
    first_channel = program % SPLITS * L.channels
    shift = diagonal(extent, sequence)
    return Queries(
        sequence, head, first, length, slot, first_tile, first_channel, shift, begin, end
    )


@triton.jit
def orient(call: PackedCall, tile: tl.tensor, R: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """The workspace's parts and the program's queries, worked out anew on reaching a tile.

    Held from the start, they would crowd the sums out of the registers. The compiler cannot know
    that no tile is negative, and so cannot reuse an earlier answer.
    """
    zero = tl.cast(tile, tl.int32) >> 31
    # Last queries first: under causality they take longest.
    program = tl.num_programs(0) - 1 - tl.program_id(0) + zero
    parts = carve(call.workspace, [at + zero for at in call.layout])
    return parts, _own_queries(call.extent, program, R, L)


@triton.jit
def no_sums(L: tl.constexpr) -> tl.tuple:
    """In strips of channels. Multiplied one after the other, they need fewer registers."""
    strips: tl.tuple = ()
    for _ in tl.static_range(L.channels // L.strip):
        strips += (tl.zeros([L.rows, L.strip], tl.float32),)
    return strips


@triton.jit
def first_query(own: Queries) -> tl.tensor:
    """Its index among all those of the workspace."""
    return own.slot.to(tl.int64) * TILE + own.first % TILE


@triton.jit
def load_rows(
    start: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Spelled so that the compiler finds one address for each thread, and constants beside it."""
    AT_ONCE: tl.constexpr = L.threads * 128 // (COLUMNS * start.dtype.element_ty.primitive_bitwidth)
    rows = tl.arange(0, ROWS)[:, None]
    first = start + (rows % AT_ONCE * STRIDE + tl.arange(0, COLUMNS)[None, :])
    return tl.load(first + (rows // AT_ONCE * (AT_ONCE * STRIDE)).to(tl.int64))


@triton.jit
def load_columns(start: tl.tensor, COUNT: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """One float for each column of a product. It reads beyond them, to give every thread one.

    With fewer, each thread would fetch its own columns, and hold an address for every pair.
    """
    x = tl.load(start + tl.arange(0, L.threads if L.threads > COUNT else COUNT))
    for _ in tl.static_range(4):
        if x.shape[0] > COUNT:
            x = tl.split(tl.trans(tl.reshape(x, [2, x.shape[0] // 2])))[0]
    return x[None, :]

"""Finding a program's tokens, in the caller's tensors and in the workspace."""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import (
    NOTES_BESIDE_SUMS,
    TILE,
    Axis,
    Extent,
    Parts,
    Strided,
    TileNotes,
)


@triton.jit
def carve(workspace: tl.tensor, layout: Parts) -> Parts:
    floats = workspace.to(tl.pointer_type(tl.float32))
    return Parts(*[floats + 4 * at.to(tl.int64) for at in layout])


@triton.jit
def notes_of(parts: Parts, tile: tl.tensor, R: tl.constexpr) -> TileNotes:
    sizes = parts.tile_notes + tile.to(tl.int64) * (NOTES_BESIDE_SUMS + R.value_width)
    return TileNotes(
        sizes, sizes + NOTES_BESIDE_SUMS, sizes + TILE, sizes + TILE + 1, sizes + TILE + 2
    )


@triton.jit
def start_of(x: Strided, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x.data + batch.to(tl.int64) * x.batch + head.to(tl.int64) * x.head


@triton.jit
def pointers(
    x: Strided, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    starts = start_of(x, batch, head) + rows.to(tl.int64) * x.row
    return starts[:, None] + columns.to(tl.int64)[None, :] * x.column


@triton.jit
def revealed(count: tl.tensor) -> tl.tensor:
    """Undoes `disguised`."""
    return (count >> 1) - 1


@triton.jit
def span(axis: Axis, sequence: tl.tensor) -> tl.tuple:
    """A sequence's batch item, first token and length."""
    if axis.offsets is None:
        return sequence, sequence * 0, revealed(axis.tokens)
    else:
        first = tl.load(axis.offsets + sequence)
        return sequence * 0, first, tl.load(axis.offsets + sequence + 1) - first


@triton.jit
def row_of(extent: Extent, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Where a head begins in the LSE."""
    heads = extent.key_heads * extent.group
    return (batch.to(tl.int64) * heads + head) * revealed(extent.queries.tokens)


@triton.jit
def first_slot(axis: Axis, sequence: tl.tensor) -> tl.tensor:
    if axis.offsets is None:
        return sequence * ((revealed(axis.tokens) + TILE - 1) // TILE)
    else:
        return tl.load(axis.offsets + sequence) // TILE + sequence


@triton.jit
def locate(axis: Axis, index: tl.tensor) -> tl.tuple:
    """The head and sequence of a slot or tile in the workspace, and its first token within that."""
    head, slot = index // revealed(axis.slots), index % revealed(axis.slots)
    if axis.offsets is None:
        sequence = slot // ((revealed(axis.tokens) + TILE - 1) // TILE)
    else:
        sequence = tl.load(axis.owners + slot)
    return head, sequence, (slot - first_slot(axis, sequence)) * TILE


@triton.jit
def diagonal(extent: Extent, sequence: tl.tensor) -> tl.tensor:
    _, _, queries = span(extent.queries, sequence)
    _, _, keys = span(extent.keys, sequence)
    return (keys - queries) * extent.bottom_right


@triton.jit
def keys_in_reach(
    extent: Extent, sequence: tl.tensor, first_query: tl.tensor, end_query: tl.tensor
) -> tl.tuple:
    _, _, keys = span(extent.keys, sequence)
    shift = diagonal(extent, sequence)
    begin = tl.maximum(0, first_query + shift - extent.left)
    return begin, tl.minimum(keys, end_query + shift + extent.right)

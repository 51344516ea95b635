"""The lean loop for Hopper, in Gluon: Triton's dialect with explicit layouts and warps.

A block stays on its core and takes one slot of queries after another. One warp copies tiles to
shared memory. Two warpgroups take half of the queries each, so that one multiplies while the other
takes exponentials.

It runs after `attend`, which has listed each slot's tiles and attended to all the others. It passes
over the wide tiles and then the 8-bit ones, and merges each result into the output by its LSE.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia import hopper as host

from attn8.backends.triton.kernels.arguments import (
    INFINITY,
    LOG2E,
    NOTES_BESIDE_SUMS,
    TILE,
    WORD,
    Extent,
    Parts,
    Source,
)
from attn8.backends.triton.kernels.formats import store_floats
from attn8.backends.triton.kernels.hopper_loop import ROWS, Ring, attend_slot, product_layout
from attn8.backends.triton.kernels.places import (
    carve,
    first_slot,
    locate,
    revealed,
    row_of,
    span,
    start_of,
)
from attn8.backends.triton.kernels.runs import list_of

_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Renamed in 3.8.


class Maps(NamedTuple):
    """Tiles that the copy engine sees in the workspace."""

    tokens: Any  # Queries or keys.
    value_codes: Any
    notes: Any


class _Job(NamedTuple):
    workspace: Any
    layout: Parts
    extent: Extent
    out: Source
    lse: Any


def describe_tiles(base: Any, shape: list[int], strides: list[int], tile: list[int]) -> Any:
    """On the host: a descriptor whose tiles land as the matrix unit reads them."""
    swizzle = min(128, tile[1] * base.itemsize) if len(tile) == 2 else 0
    layout = gl.NVMMASharedLayout(swizzle, 8 * base.itemsize, len(tile))
    return host.TensorDescriptor(base, shape, strides, tile, layout)


@gluon.jit
def _slot_at(turn: gl.tensor, extent: Extent) -> gl.tensor:
    """Negative when there is none. The direction alternates, which evens out causal lengths."""
    cores, core = gl.num_programs(0), gl.program_id(0)
    slots = extent.key_heads * extent.group * revealed(extent.queries.slots)
    return slots - 1 - turn * cores - gl.where(turn & 1 == 0, core, cores - 1 - core)


@gluon.jit
def _count_at(job: _Job, slot: gl.tensor, WIDE: gl.constexpr) -> gl.tensor:
    at = list_of(carve(job.workspace, job.layout), job.extent, slot, WIDE)
    return gl.load(at, slot >= 0, other=0)


@gluon.jit
def _turns(extent: Extent) -> gl.tensor:
    slots = extent.key_heads * extent.group * revealed(extent.queries.slots)
    return gl.cdiv(slots, gl.num_programs(0))


@gluon.jit
def _claim(
    full: gl.shared_memory_descriptor,
    free: gl.shared_memory_descriptor,
    use: gl.tensor,
    BYTES: gl.constexpr,
) -> gl.tuple:
    """Waits until the next of some buffers is free. Returns it, and the barrier for its copies."""
    index = use % full.shape[0]
    mbarrier.wait(free.index(index), use // full.shape[0] & 1 ^ 1)
    mbarrier.expect(full.index(index), BYTES)
    return index, full.index(index)


@gluon.jit
def _produce(job: _Job, maps: Maps, ring: Ring, WIDE: gl.constexpr, R: gl.constexpr) -> None:
    ROW_BYTES: gl.constexpr = R.width * (2 if WIDE else 1)
    BYTES: gl.constexpr = TILE * (ROW_BYTES + R.value_width + 3 * 4)
    layout, extent = job.layout, job.extent
    first_query = (layout.wide_queries if WIDE else layout.query_codes) // (ROW_BYTES // 16)
    first_key = (layout.wide_keys if WIDE else layout.key_codes) // (ROW_BYTES // 16)
    slots_copied, tiles_copied = 0, 0
    for turn in range(_turns(extent)):
        slot = _slot_at(turn, extent)
        count = _count_at(job, slot, WIDE)
        if count > 0:
            index, full = _claim(
                ring.queries_full, ring.queries_free, slots_copied, TILE * ROW_BYTES
            )
            _copy(maps.tokens, [first_query + slot * TILE, 0], full, ring.queries.index(index))
            slots_copied += 1

            head, sequence, _ = locate(extent.queries, slot)
            first = head // extent.group * revealed(extent.keys.slots)
            first += first_slot(extent.keys, sequence)
            words = list_of(carve(job.workspace, layout), extent, slot, WIDE) + 1
            word, bits = 0, gl.load(words)
            for _tile in range(count):
                while bits == 0:
                    word += 1
                    bits = gl.load(words + word)
                lowest = bits & -bits
                bits ^= lowest
                exponent = lowest.to(gl.float32).to(gl.int32, bitcast=True) >> 23 & 255
                tile = first + word * WORD + exponent - 127

                stage, ready = _claim(ring.full, ring.free, tiles_copied, BYTES)
                _copy(maps.tokens, [first_key + tile * TILE, 0], ready, ring.keys.index(stage))
                row = layout.value_codes // (TILE // 16) + tile * R.value_width
                _copy(maps.value_codes, [row, 0], ready, ring.value_codes.index(stage))
                notes = tile * (NOTES_BESIDE_SUMS + R.value_width)
                _copy(maps.notes, [notes], ready, ring.notes.index(3 * stage))
                _copy(
                    maps.notes, [notes + NOTES_BESIDE_SUMS], ready, ring.notes.index(3 * stage + 1)
                )
                _copy(maps.notes, [notes + TILE], ready, ring.notes.index(3 * stage + 2))
                tiles_copied += 1


@gluon.jit
def _merge(
    job: _Job, slot: gl.tensor, sums: gl.tensor, mass: gl.tensor, log_sum: gl.tensor,
    HALF: gl.constexpr, R: gl.constexpr,
) -> None:  # fmt: skip
    """A row whose LSE is minus infinity has no output yet."""
    parts, extent = carve(job.workspace, job.layout), job.extent
    head, sequence, first = locate(extent.queries, slot)
    batch, first_token, length = span(extent.queries, sequence)
    own = HALF * ROWS + gl.arange(0, ROWS, mass.type.layout)
    wanted, tokens = first + own < length, first_token + first + own
    lse = job.lse + row_of(extent, batch, head) + tokens
    earlier = gl.load(lse, wanted, other=-INFINITY)
    log_sum += gl.load(parts.query_terms + slot.to(gl.int64) * TILE + own)
    ahead = log_sum - earlier
    lesser = gl.exp(-gl.abs(ahead))
    share = gl.where(ahead < 0, lesser, 1.0) / (1 + lesser)
    earlier_share = gl.where(ahead < 0, 1.0, lesser) / (1 + lesser)

    channels = gl.arange(0, R.value_width, gl.SliceLayout(0, sums.type.layout))
    row = (sequence * extent.key_heads + head // extent.group).to(gl.int64) * R.value_width
    # Triton forgets how the arguments of a worker warp are aligned.
    unit = gl.load(gl.multiple_of(parts.value_unit + row, 16) + channels)[None, :]
    centre = gl.load(gl.multiple_of(parts.value_centre + row, 16) + channels)[None, :]
    average = (sums * (1 / mass)[:, None] * unit + centre) * share[:, None]
    starts = gl.multiple_of(start_of(job.out, batch, head) + tokens.to(gl.int64) * job.out.row, 16)
    at = starts[:, None] + channels[None, :]
    inside = wanted[:, None] & (channels < job.out.width // 8 * 8)[None, :]
    before = gl.load(at, inside & (earlier != -INFINITY)[:, None], other=0.0).to(gl.float32)
    store_floats(at, gl.fma(before, earlier_share[:, None], average), inside)
    tl.debug_barrier()  # Four threads read each LSE.
    gl.store(lse, gl.maximum(log_sum, earlier) + gl.log(1 + lesser), wanted)


@gluon.jit
def _consume(
    job: _Job, ring: Ring, HALF: gl.constexpr, WIDE: gl.constexpr, R: gl.constexpr,
) -> None:  # fmt: skip
    ROW: gl.constexpr = gl.SliceLayout(1, product_layout(TILE, 16 if WIDE else 32))
    slots_done, place = 0, (gl.to_tensor(0), gl.to_tensor(0))
    for turn in range(_turns(job.extent)):
        slot = _slot_at(turn, job.extent)
        count = _count_at(job, slot, WIDE)
        if count > 0:
            parts = carve(job.workspace, job.layout)
            each = slot.to(gl.int64) * TILE + HALF * ROWS + gl.arange(0, ROWS, ROW)
            steps = gl.load((parts.wide_query_steps if WIDE else parts.query_steps) + each)
            terms = gl.zeros_like(steps)
            if WIDE:
                steps *= LOG2E
                if not R.wide_is_centred:
                    terms = gl.load(parts.query_terms + each) * LOG2E
            index = slots_done & 1
            mbarrier.wait(ring.queries_full.index(index), slots_done >> 1 & 1)
            query = ring.queries.index(index).slice(HALF * ROWS, ROWS)
            sums, mass, log_sum, place = attend_slot(
                query, (steps, terms), count, place, ring, WIDE, R
            )
            mbarrier.arrive(ring.queries_free.index(index))
            _merge(job, slot, sums, mass, log_sum, HALF, R)
            slots_done += 1


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def _buffers(COUNT: gl.constexpr, tile_map: gl.tensor) -> Any:
    SHAPE: gl.constexpr = _stacked(COUNT, tile_map.block_type.shape)
    return gl.allocate_shared_memory(tile_map.dtype, SHAPE, tile_map.layout)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def _invalidate(barriers: gl.shared_memory_descriptor) -> None:
    for index in gl.static_range(gl.constexpr(barriers.shape[0])):
        mbarrier.invalidate(barriers.index(index))


@gluon.jit
def _pass(job: _Job, maps: Maps, WIDE: gl.constexpr, R: gl.constexpr) -> None:
    STAGES: gl.constexpr = 3 if WIDE else 4
    ring = Ring(
        _buffers(2, maps.tokens), _barriers(2, 1), _barriers(2, 2),
        _buffers(STAGES, maps.tokens), _buffers(STAGES, maps.value_codes),
        _buffers(3 * STAGES, maps.notes), _barriers(STAGES, 1), _barriers(STAGES, 2),
    )  # fmt: skip
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (job, ring, gl.constexpr(0), WIDE, R)),
            (_consume, (job, ring, gl.constexpr(1), WIDE, R)),
            (_produce, (job, maps, ring, WIDE, R)),
        ],
        [4, 1],
        [232, 40],
    )
    _invalidate(ring.queries_full)
    _invalidate(ring.queries_free)
    _invalidate(ring.full)
    _invalidate(ring.free)


@gluon.jit
def attend_on_hopper(
    workspace: gl.tensor, layout: Parts, extent: Extent, token_map: gl.tensor, wide_map: gl.tensor,
    value_map: gl.tensor, note_map: gl.tensor, out: Source, lse: gl.tensor, R: gl.constexpr,
) -> None:  # fmt: skip
    """One program for each core, or fewer."""
    job = _Job(workspace, layout, extent, out, lse)
    if wide_map is not None:
        _pass(job, Maps(wide_map, value_map, note_map), True, R)
    _pass(job, Maps(token_map, value_map, note_map), False, R)

"""One warpgroup's loop over the tiles in Hopper's ring. The arithmetic is that of lean.py."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attn8.backends.triton.kernels.arguments import LN2, LOWEST, TILE
from attn8.backends.triton.kernels.formats import BIAS, encode, in_operand_order
from attn8.backends.triton.kernels.lean import LOG_UNIT_RANGE, dither, log_top

ROWS = gl.constexpr(64)  # Of one warpgroup.
_TILES_BETWEEN_CORRECTIONS = gl.constexpr(128)  # More biases would cost the sums accuracy.
_SECOND_BYTES = gl.constexpr(
    "{.reg .b32 a, b; prmt.b32 a, $1, $2, 0x51; prmt.b32 b, $3, $4, 0x51; "
    "prmt.b32 $0, a, b, 0x5410;}"
)


class Ring(NamedTuple):
    """Shared memory. A barrier says when a buffer is full, and another when it is free again."""

    queries: Any
    queries_full: Any
    queries_free: Any
    keys: Any
    value_codes: Any
    notes: Any  # Three for each stage: the values' sizes, their sums, and the tile's steps.
    full: Any
    free: Any


@gluon.constexpr_function
def product_layout(columns: int, depth: int = 32) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, depth])


@gluon.constexpr_function
def _quarters() -> Any:
    """Each row's mass stays in four parts, one in each thread that holds some of its scores."""
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0]], lanes, [[16, 0], [32, 0]], [], [ROWS.value, 4])


@gluon.jit
def _release(barrier: gl.shared_memory_descriptor) -> None:
    tl.debug_barrier()  # One thread arrives for its warpgroup.
    mbarrier.arrive(barrier)


@gluon.jit
def _next(place: gl.tuple, ring: Ring) -> gl.tuple:
    """A place in the ring is a stage, and the parity of its use."""
    stage, parity = place
    wraps = stage == ring.full.shape[0] - 1
    return gl.where(wraps, 0, stage + 1), parity ^ wraps.to(gl.int32)


@gluon.jit
def _start_scores(query: gl.shared_memory_descriptor, ring: Ring, stage: gl.tensor) -> Any:
    SUM: gl.constexpr = gl.int32 if query.dtype == gl.int8 else gl.float32
    zeros = gl.zeros([ROWS, TILE], SUM, product_layout(TILE, 256 // query.dtype.primitive_bitwidth))
    keys = ring.keys.index(stage).permute((1, 0))
    return hopper.warpgroup_mma(query, keys, zeros, use_acc=False, is_async=True)


@gluon.jit
def _scales(
    products: gl.tensor, queries: gl.tuple, tops: gl.tuple, ring: Ring, stage: gl.tensor,
    WIDE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """`tops` are each row's highest top so far and the unit of its sums, as in lean.py."""
    query_steps, terms = queries
    notes = ring.notes.index(3 * stage + 2).slice(0, 4).load(gl.BlockedLayout([4], [32], [4], [0]))
    steps, others = gl.split(gl.reshape(notes, [1, 2, 2]))
    key_step = gl.sum(gl.split(steps)[1 if WIDE else 0], 0)
    log_size = gl.sum(gl.split(others)[0], 0)

    largest = gl.max(products, 1).to(gl.float32)
    steps = query_steps * key_step
    own_top = (largest * steps - terms if WIDE else largest * steps) + log_size
    peak = gl.maximum(tops[0], own_top)
    top = gl.maximum(own_top, peak - LOG_UNIT_RANGE)
    shift = own_top - top if WIDE else log_size - top
    return (largest, steps, shift, gl.exp2(-log_size)), gl.exp2(tops[1] - top), (peak, top)


@gluon.jit
def _weigh(
    products: gl.tensor, scales: gl.tuple, rescale: gl.tensor, mass: gl.tensor, ring: Ring,
    stage: gl.tensor, WIDE: gl.constexpr, R: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The codes of the weights, and the mass with them."""
    largest, steps, shift, per_size = scales
    COLUMNS: gl.constexpr = gl.SliceLayout(0, products.type.layout)
    # Wide scores may be so large that one multiply-add would round their top too much.
    floats = products - largest[:, None] if WIDE else products.to(gl.float32)
    weights = gl.exp2(gl.fma(floats, steps[:, None], (shift + log_top(R))[:, None]))
    own = gl.sum(gl.sum(gl.reshape(weights, [ROWS, TILE // 8, 4, 2]), 3), 1)
    mass *= gl.convert_layout(rescale, gl.SliceLayout(1, _quarters()), assert_trivial=True)[:, None]
    mass += gl.convert_layout(own, _quarters(), assert_trivial=True) * per_size

    sizes = ring.notes.index(3 * stage).load(COLUMNS)[None, :]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, product_layout(R.value_width), 4)
    if R.value_format == "int8":
        shifted = gl.fma(weights, sizes, dither(gl.arange(0, TILE, COLUMNS))[None, :])
        bits = in_operand_order(shifted.to(gl.int32, bitcast=True), R)
        bits = gl.convert_layout(bits, OPERAND, assert_trivial=True)
        codes = gl.inline_asm_elementwise(_SECOND_BYTES, "=r,r,r,r,r", [bits], gl.int8, True, 4)
    else:
        sized = in_operand_order(weights * sizes, R)
        codes = encode(gl.convert_layout(sized, OPERAND, assert_trivial=True), "fp8", R)
    return codes, mass


@gluon.jit
def _first_sums(ring: Ring, stage: gl.tensor, R: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = product_layout(R.value_width)
    if R.value_format == "int8":
        notes = ring.notes.index(3 * stage + 1).slice(0, R.value_width)
        start = notes.load(gl.SliceLayout(0, LAYOUT)).to(gl.int32, bitcast=True)
        return start[None, :] + gl.zeros([ROWS, R.value_width], gl.int32, LAYOUT)
    else:
        return gl.zeros([ROWS, R.value_width], gl.float32, LAYOUT)


@gluon.jit
def _start_values(codes: gl.tensor, first: gl.tensor, ring: Ring, stage: gl.tensor) -> Any:
    values = ring.value_codes.index(stage).permute((1, 0))
    return hopper.warpgroup_mma(codes, values, first, use_acc=codes.dtype == gl.int8, is_async=True)


@gluon.jit
def _add(totals: gl.tuple, rescale: gl.tensor, products: gl.tensor) -> gl.tuple:
    """`totals` are the sums, and how much of them is the biases of integer products."""
    sums, surplus = totals
    rescale = gl.convert_layout(rescale, surplus.type.layout, assert_trivial=True)
    sums = gl.fma(sums, rescale[:, None], products.to(gl.float32, bitcast=True))
    return sums, gl.fma(surplus, rescale, BIAS) if products.dtype == gl.int32 else surplus


@gluon.jit
def _corrected(totals: gl.tuple) -> gl.tuple:
    return totals[0] - totals[1][:, None], gl.zeros_like(totals[1])


@gluon.jit
def attend_slot(
    query: gl.shared_memory_descriptor, queries: gl.tuple, count: gl.tensor, place: gl.tuple,
    ring: Ring, WIDE: gl.constexpr, R: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The sums, their mass and its log, and the next place in the ring.

    One tile's scores are multiplied beside the values of the tile before.
    """
    SUMS: gl.constexpr = product_layout(R.value_width)
    lowest = gl.full_like(queries[0], LOWEST)
    mass = gl.zeros([ROWS, 4], gl.float32, _quarters())
    sums = gl.zeros([ROWS, R.value_width], gl.float32, SUMS)
    totals = sums, gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SUMS))

    mbarrier.wait(ring.full.index(place[0]), place[1])
    products = hopper.warpgroup_mma_wait(0, deps=[_start_scores(query, ring, place[0])])
    scales, rescale, tops = _scales(products, queries, (lowest, lowest), ring, place[0], WIDE)
    for done in range(1, count, _TILES_BETWEEN_CORRECTIONS):
        for _ in range(gl.minimum(count - done, _TILES_BETWEEN_CORRECTIONS)):
            stage, place = place[0], _next(place, ring)
            codes, mass = _weigh(products, scales, rescale, mass, ring, stage, WIDE, R)
            first = _first_sums(ring, stage, R)
            mbarrier.wait(ring.full.index(place[0]), place[1])
            scoring = _start_scores(query, ring, place[0])
            weighing = _start_values(codes, first, ring, stage)
            products = hopper.warpgroup_mma_wait(1, deps=[scoring])
            scales, later, tops = _scales(products, queries, tops, ring, place[0], WIDE)
            weighed = hopper.warpgroup_mma_wait(0, deps=[weighing])
            _release(ring.free.index(stage))
            totals, rescale = _add(totals, rescale, weighed), later
        totals = _corrected(totals)

    codes, mass = _weigh(products, scales, rescale, mass, ring, place[0], WIDE, R)
    weighing = _start_values(codes, _first_sums(ring, place[0], R), ring, place[0])
    weighed = hopper.warpgroup_mma_wait(0, deps=[weighing])
    _release(ring.free.index(place[0]))
    sums = _corrected(_add(totals, rescale, weighed))[0]

    ROW: gl.constexpr = gl.SliceLayout(1, SUMS)
    mass = gl.convert_layout(gl.sum(mass, 1), ROW, assert_trivial=True)
    unit = gl.convert_layout(tops[1], ROW, assert_trivial=True)
    return sums, mass, (unit - log_top(R) + gl.log2(mass)) * LN2, _next(place, ring)

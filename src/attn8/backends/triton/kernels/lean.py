"""The loop for regular tiles that every query sees whole. Nearly all the time goes here.

Each tile's weights are rounded against that tile's own top score. The sums are kept in the unit of
the latest tile, so that one fused multiply-add both rescales them and adds to them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import LN2, LOWEST, TILE, Parts, Strided
from attn8.backends.triton.kernels.formats import BIAS, BIAS_BITS, encode, holding, in_operand_order
from attn8.backends.triton.kernels.places import notes_of
from attn8.backends.triton.kernels.program import (
    PackedCall,
    Queries,
    first_query,
    load_columns,
    load_rows,
    no_sums,
    orient,
)
from attn8.backends.triton.kernels.runs import next_lean_run

LOG_UNIT_RANGE = tl.constexpr(30.0)  # A lower unit could make the sums overflow.
# Added to a weight, it leaves the weight's whole part, less 128, in the float's second byte.
_TO_SECOND_BYTE = tl.constexpr(49152.0 + 128)
_SECOND_BYTES = tl.constexpr("{.reg .b32 both; prmt.b32 both, $1, $2, 0x51; cvt.u16.u32 $0, both;}")


class TileMaps(NamedTuple):
    """On chips that copy whole tiles by themselves."""

    keys: Any
    value_codes: Any
    first_value_row: Any


@triton.jit
def _load_keys(
    parts: Parts, maps: TileMaps, tile: tl.tensor, R: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    if maps is not None:
        return tl.trans(maps.keys.load([tile * TILE, 0]))
    else:
        start = holding(parts.key_codes, R.score_format, R) + tile.to(tl.int64) * (TILE * R.width)
        return tl.trans(load_rows(start, TILE, R.width, R.width, L))


@triton.jit
def _load_values(
    parts: Parts, maps: TileMaps, row: tl.tensor, R: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    if maps is not None:
        return tl.trans(maps.value_codes.load([maps.first_value_row + row.to(tl.int32), 0]))
    else:
        start = holding(parts.value_codes, R.value_format, R) + row * TILE
        return tl.trans(load_rows(start, L.strip, TILE, TILE, L))


@triton.jit
def log_top(R: tl.constexpr) -> tl.tensor:
    """The top weight is 254, which leaves room for the dither; or 128, which every FP8 holds."""
    return 7.988684686772166 if R.value_format == "int8" else 7.0


@triton.jit
def _multiply(query: tl.tensor, keys: tl.tensor, R: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """The products as floats, what has been added to them, and each row's largest without that."""
    if R.score_format != "int8":
        products = tl.dot(query, keys)
        return products, 0.0, tl.max(products, 1)
    elif L.biased_products:
        start = tl.full([L.rows, TILE], BIAS_BITS, tl.int32)
        products = tl.dot(query, keys, start, out_dtype=tl.int32).to(tl.float32, bitcast=True)
        return products, BIAS, tl.max(products, 1) - BIAS
    else:
        integers = tl.dot(query, keys)
        return integers.to(tl.float32), 0.0, tl.max(integers, 1).to(tl.float32)


@triton.jit
def dither(keys: tl.tensor) -> tl.tensor:
    """The same in each thread of a row, and so a constant of the instruction."""
    turn = (((keys >> 3) * 2 + (keys & 1)) * 13 & 31).to(tl.float32)
    return turn * (1 / 32) + (1 / 64 + _TO_SECOND_BYTE)


@triton.jit
def _round_weights(
    weights: tl.tensor, sizes: tl.tensor, R: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """To 8 bits, less 128. Dithered, or a tail of small weights would all round to zero."""
    shifted = tl.fma(weights, sizes, dither(tl.arange(0, TILE))[None, :])
    bits = in_operand_order(shifted.to(tl.int32, bitcast=True), R)
    if L.has_ptx:  # The compiler would shift each weight first.
        return tl.inline_asm_elementwise(_SECOND_BYTES, "=h,r,r", [bits], tl.int8, True, 2)
    else:
        return (bits >> 8).to(tl.int8)


@triton.jit
def _after(mass: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Adds the mass's sign bit, which is zero, so that a product must wait for the mass.

    Otherwise NVIDIA's assembler sums the weights last, and holds them all until then.
    """
    return start + (mass.to(tl.int32, bitcast=True) >> 31)[:, None]


@triton.jit
def _add_values(
    sums: tl.tuple, rescale: tl.tensor, weights: tl.tensor, mass: tl.tensor, parts: Parts,
    maps: TileMaps, own: Queries, tile: tl.tensor, R: tl.constexpr, L: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Never within the matrix unit: Hopper's FP8 accumulator is narrow.

    Integer products come with BIAS added, which spares their conversion.
    """
    notes = notes_of(parts, tile, R)
    sizes = load_columns(notes.value_sizes, TILE, L)
    if R.value_format == "int8":
        codes = _round_weights(weights, sizes, R, L)
    else:
        codes = encode(in_operand_order(weights * sizes, R), "fp8", R)
    added: tl.tuple = ()
    for strip in tl.static_range(len(sums)):
        channel = own.first_channel + strip * L.strip
        values = _load_values(parts, maps, tile.to(tl.int64) * R.value_width + channel, R, L)
        if R.value_format == "int8":
            start = load_columns(notes.value_sums + channel, L.strip, L).to(tl.int32, bitcast=True)
            start = tl.broadcast_to(start, [L.rows, L.strip])
            if strip == 1 and R.operand_order and L.biased_products:
                start = _after(mass, start)
            products = tl.dot(codes, values, start, out_dtype=tl.int32).to(tl.float32, bitcast=True)
        else:
            products = tl.dot(codes, values)
        added += (tl.fma(sums[strip], rescale[:, None], products),)
    return added


@triton.jit
def _add_run(
    state: tl.tuple, parts: Parts, maps: TileMaps,
    own: Queries, begin: tl.tensor, end: tl.tensor, R: tl.constexpr, L: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    peak, unit, mass, sums = state  # The first two are of score plus size, in log2.
    codes = holding(parts.query_codes, R.score_format, R) + first_query(own) * R.width
    query = load_rows(codes, L.rows, R.width, R.width, L)
    query_steps = tl.load(parts.query_steps + first_query(own) + tl.arange(0, L.rows))
    surplus = tl.zeros([L.rows], tl.float32)
    for index in tl.range(own.first_tile + begin, own.first_tile + end, num_stages=L.stages):
        tile = tl.cast(index, tl.int32)
        notes = notes_of(parts, tile, R)
        products, bias, largest = _multiply(query, _load_keys(parts, maps, tile, R, L), R, L)
        steps, log_size = query_steps * tl.load(notes.key_step), tl.load(notes.log_size)

        top = largest * steps + log_size
        peak = tl.maximum(peak, top)
        top = tl.maximum(top, peak - LOG_UNIT_RANGE)
        rescale, unit = tl.exp2(unit - top), top
        shift = (log_size + log_top(R)) - top - bias * steps
        weights = tl.exp2(tl.fma(products, steps[:, None], shift[:, None]))

        mass = mass * rescale + tl.sum(weights, 1) * tl.exp2(-log_size)
        sums = _add_values(sums, rescale, weights, mass, parts, maps, own, tile, R, L)
        surplus = tl.fma(surplus, rescale, BIAS)
    if R.value_format == "int8":  # A run is short enough that this costs the sums no accuracy.
        sums = [strip - surplus[:, None] for strip in sums]
    return peak, unit, mass, sums


@triton.jit
def attend_leanly(
    call: PackedCall, maps: TileMaps, survey: Strided, R: tl.constexpr, L: tl.constexpr
) -> tl.tuple:
    """Returns the state that the careful loop goes on from."""
    own = orient(call, 0, R, L)[1]
    lowest, mass = tl.full([L.rows], LOWEST, tl.float32), tl.zeros([L.rows], tl.float32)
    state = (lowest, lowest, mass, no_sums(L))
    end = own.begin // TILE
    while end * TILE < own.end:
        parts_now, own_now = orient(call, end, R, L)
        begin, end = next_lean_run(parts_now, call.extent, survey, own_now, end, R, L)
        state = _add_run(state, parts_now, maps, own_now, begin, end, R, L)

    _, unit, mass, sums = state
    blind = mass == 0
    log_sum = tl.where(blind, LOWEST, (unit - log_top(R) + tl.log2(mass)) * LN2)
    shares = tl.where(blind, 0.0, 1 / mass)[:, None]
    return log_sum, tl.where(blind, 0.0, 1.0), [strip * shares for strip in sums], end

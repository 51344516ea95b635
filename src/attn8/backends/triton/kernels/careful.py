"""The loop for every other tile: edges, masks, a soft cap, and what 8 bits cannot resolve.

Its state is each row's top score, in natural units, and the mass and sums relative to that.
"""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import INFINITY, LN2, TILE, Extent, Parts, Strided
from attn8.backends.triton.kernels.formats import (
    REMAINDER_SCALE,
    encode,
    holding,
    in_operand_order,
    nearest_integer,
)
from attn8.backends.triton.kernels.masks import apply_mask
from attn8.backends.triton.kernels.places import notes_of
from attn8.backends.triton.kernels.program import (
    PackedCall,
    Queries,
    first_query,
    load_columns,
    load_rows,
    orient,
)
from attn8.backends.triton.kernels.runs import next_careful_run
from attn8.backends.triton.kernels.softmax import capped, weigh, within_band

_KEYS = tl.constexpr(64)  # Half a tile, which leaves registers for the options.


@triton.jit
def _place_in_tile(first: tl.tensor) -> tl.tensor:
    """Triton 3.6 forgets that it is a whole half, and would load single bytes."""
    return tl.multiple_of(first & (TILE - 1), _KEYS)


@triton.jit
def _load_tokens(
    narrow: tl.tensor, wide: tl.tensor, tile: tl.tensor, first: tl.tensor, COUNT: tl.constexpr,
    PLANE: tl.constexpr, R: tl.constexpr, L: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The finest codes that there are."""
    if R.planes > 0:
        start = holding(wide, "fp16", R) + (tile.to(tl.int64) * R.planes + PLANE) * (TILE * R.width)
    else:
        start = holding(narrow, R.score_format, R) + tile.to(tl.int64) * (TILE * R.width)
    return load_rows(start + _place_in_tile(first) * R.width, COUNT, R.width, R.width, L)


@triton.jit
def _load_queries(
    parts: Parts, own: Queries, PLANE: tl.constexpr, R: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    return _load_tokens(
        parts.query_codes, parts.wide_queries, own.slot, own.first, L.rows, PLANE, R, L
    )


@triton.jit
def _multiply(
    query: tl.tensor, parts: Parts, own: Queries, first_key: tl.tensor, R: tl.constexpr,
    L: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The products, and the keys' step."""
    tile = own.first_tile + first_key // TILE
    keys = tl.trans(_load_tokens(parts.key_codes, parts.wide_keys, tile, first_key, _KEYS, 0, R, L))
    products = tl.dot(query, keys).to(tl.float32)
    if R.planes == 2:  # Triton 3.6 to 3.8 miscompile a chain through one accumulator on sm_103.
        rest = _load_tokens(parts.key_codes, parts.wide_keys, tile, first_key, _KEYS, 1, R, L)
        products = tl.fma(tl.dot(query, tl.trans(rest)), 1 / REMAINDER_SCALE, products)
        of_queries = tl.dot(_load_queries(parts, own, 1, R, L), keys)
        products = tl.fma(of_queries, 1 / REMAINDER_SCALE, products)
    notes = notes_of(parts, tile, R)
    return products, tl.load(notes.wide_key_step if R.planes > 0 else notes.key_step)


@triton.jit
def _add_values(
    sums: tl.tuple, shrink: tl.tensor, weights: tl.tensor, parts: Parts, own: Queries,
    first_key: tl.tensor, R: tl.constexpr, L: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    tile, place = own.first_tile + first_key // TILE, _place_in_tile(first_key)
    notes = notes_of(parts, tile, R)
    weights *= load_columns(notes.value_sizes + place, _KEYS, L)
    TOP: tl.constexpr = 128.0 if R.value_format == "fp8" else 16383.0
    largest = tl.maximum(tl.max(weights, 1), 1e-34)
    steps = largest * tl.exp2(tl.load(notes.log_size)) / TOP
    weights = in_operand_order(weights * (TOP / largest)[:, None], R)
    if R.value_format == "int8":  # Two products of 7 bits each.
        integers = nearest_integer(weights)
        high, codes = (integers >> 7).to(tl.int8), (integers & 127).to(tl.int8)
    else:
        codes = encode(weights, R.value_format, R)

    row = tile.to(tl.int64) * R.value_width + own.first_channel
    start = holding(parts.value_codes, R.value_format, R) + row * TILE + place
    added: tl.tuple = ()
    for strip in tl.static_range(len(sums)):
        values = tl.trans(load_rows(start + strip * L.strip * TILE, L.strip, _KEYS, TILE, L))
        if R.value_format == "int8":
            products = tl.dot(codes, values, tl.dot(high, values) * 128, out_dtype=tl.int32)
        else:
            products = tl.dot(codes, values)
        added += (tl.fma(products.to(tl.float32), steps[:, None], sums[strip] * shrink[:, None]),)
    return added


@triton.jit
def _hide(
    scores: tl.tensor, parts: Parts, extent: Extent, mask: Strided, own: Queries,
    first_key: tl.tensor, L: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    flaws = parts.key_flaws + own.first_tile.to(tl.int64) * TILE + first_key
    scores += load_columns(flaws, _KEYS, L)
    if mask is not None:
        scores = apply_mask(scores, mask, extent, own, first_key, L)
    if L.banded:
        ahead = first_key - (own.first + own.diagonal + tl.arange(0, L.rows))
        scores = within_band(scores, extent, ahead)
    return scores


@triton.jit
def _query_terms(parts: Parts, own: Queries, L: tl.constexpr) -> tl.tensor:
    return tl.load(parts.query_terms + first_query(own) + tl.arange(0, L.rows))


@triton.jit
def _least_top(
    top: tl.tensor, parts: Parts, softcap: tl.tensor, own: Queries, R: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    if softcap is not None:
        top -= softcap
    elif not R.wide_is_centred:
        top -= _query_terms(parts, own, L)
    return tl.min(tl.where(own.first + tl.arange(0, L.rows) < own.length, top, INFINITY), 0)


@triton.jit
def _add_run(
    state: tl.tuple, parts: Parts, extent: Extent, mask: Strided, softcap: tl.tensor, own: Queries,
    begin: tl.tensor, end: tl.tensor, R: tl.constexpr, L: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    top, mass, sums = state
    query, each = _load_queries(parts, own, 0, R, L), first_query(own) + tl.arange(0, L.rows)
    if R.planes > 0:
        query_steps = tl.load(parts.wide_query_steps + each)
    else:
        query_steps = tl.load(parts.query_steps + each) * LN2
    first_half = tl.maximum(begin * TILE, own.begin) // _KEYS
    end_half = (tl.minimum(end * TILE, own.end) + _KEYS - 1) // _KEYS
    for half in tl.range(first_half, end_half, num_stages=L.careful_stages):
        first_key = tl.cast(half, tl.int32) * _KEYS
        products, key_step = _multiply(query, parts, own, first_key, R, L)
        scores = products * (query_steps * key_step)[:, None]
        if softcap is not None:
            if R.wide_is_centred:
                scores += _query_terms(parts, own, L)[:, None]
            scores = capped(scores, softcap)
        scores = _hide(scores, parts, extent, mask, own, first_key, L)
        weights, top, mass, shrink = weigh(scores, top, mass)
        sums = _add_values(sums, shrink, weights, parts, own, first_key, R, L)
    return top, mass, sums


@triton.jit
def attend_carefully(
    so_far: tl.tuple, call: PackedCall, mask: Strided, survey: Strided, softcap: tl.tensor,
    assured_top: tl.tensor, AFTER_LEAN: tl.constexpr, R: tl.constexpr, L: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The top comes in with the keys centred, and goes out as that of the true scores.

    Every query will meet a centred score of at least `assured_top`, here or elsewhere.
    """
    top, mass, sums, reached = so_far
    parts, own = orient(call, reached, R, L)
    IS_CENTRED: tl.constexpr = R.wide_is_centred and softcap is None
    if AFTER_LEAN and not IS_CENTRED:
        top = tl.where(mass == 0, top, top + _query_terms(parts, own, L))

    state, end = (top, mass, sums), own.begin // TILE
    while end * TILE < own.end:
        parts_now, own_now = orient(call, end, R, L)
        least_top = 0.0
        if survey is not None:
            least_top = _least_top(state[0], parts_now, softcap, own_now, R, L)
            least_top = tl.maximum(least_top, assured_top)
        begin, end = next_careful_run(
            parts_now, call.extent, survey, own_now, end, least_top, AFTER_LEAN, R, L
        )
        if begin < end:
            state = _add_run(
                state, parts_now, call.extent, mask, softcap, own_now, begin, end, R, L
            )

    top = state[0]
    if IS_CENTRED:
        parts, own = orient(call, end, R, L)
        top += _query_terms(parts, own, L)
    return top, state[1], state[2], end

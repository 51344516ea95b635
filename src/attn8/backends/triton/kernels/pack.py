"""Codes each input in one pass: descale, RoPE, centre, balance, rotate, round, transpose.

A token that is not finite gets codes that mean nothing, and a NaN in its step or its flaw.
"""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import (
    INFINITY,
    LOG2E,
    TILE,
    Extent,
    Parts,
    Source,
    Strided,
)
from attn8.backends.triton.kernels.formats import (
    BIAS_BITS,
    REMAINDER_SCALE,
    binade,
    encode,
    holding,
    inverse_binade,
    key_at,
    row_sizes,
)
from attn8.backends.triton.kernels.places import (
    carve,
    keys_in_reach,
    locate,
    notes_of,
    revealed,
    span,
)
from attn8.backends.triton.kernels.rotation import load_hadamard, rotate
from attn8.backends.triton.kernels.sources import (
    read_descale,
    read_keys,
    read_queries,
    read_values,
)

_WIDE_BINADE = tl.constexpr(2.0**14)  # Of the largest wide code.
# Sizes of V are relative to the head's usual token. Above this no weight that counts underflows.
_SMALLEST_SIZE = tl.constexpr(2.0**-40)
# The lean loop rounds weight times size to 8 bits, so a smaller token would lose its weight.
_MOST_SIZE_RATIO = tl.constexpr(16.0)


@triton.jit
def _step_for(largest: tl.tensor, R: tl.constexpr) -> tl.tensor:
    return tl.maximum(largest, 1e-30) / (127.0 if R.score_format == "int8" else R.fp8_top)


@triton.jit
def _wide_step_for(largest: tl.tensor) -> tl.tensor:
    return binade(tl.maximum(largest, 1e-30)) / _WIDE_BINADE


@triton.jit
def _own_step(descale: tl.tensor, DTYPE: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    """The step that keeps FP8 codes as they are. Halved, E4M3FN's are FNUZ's."""
    FACTOR: tl.constexpr = 2.0 if DTYPE == "float8_e4m3fn" and R.fp8_top < 448 else 1.0
    return tl.maximum(tl.abs(descale) * FACTOR, 1e-37)


@triton.jit
def _typical(squares: tl.tensor, counted: tl.tensor) -> tl.tensor:
    """The mean, unless one token would then have more than twice the noise that it predicts."""
    mean = tl.sum(squares, 0) / tl.maximum(tl.sum(counted.to(tl.float32), 0), 1.0)
    return tl.maximum(mean, tl.max(squares, 0) / 4)


@triton.jit
def _store_tile(codes: tl.tensor, tile: tl.tensor, x: tl.tensor) -> None:
    rows, columns = tl.arange(0, x.shape[0]), tl.arange(0, x.shape[1])
    start = codes + tile.to(tl.int64) * (x.shape[0] * x.shape[1])
    tl.store(start + (rows[:, None] * x.shape[1] + columns[None, :]), x)


@triton.jit
def _store_wide(to: tl.tensor, tile: tl.tensor, x: tl.tensor, R: tl.constexpr) -> None:
    codes, high = holding(to, "fp16", R), x.to(tl.float16)
    _store_tile(codes, tile * R.planes, high)
    if R.planes == 2:
        _store_tile(
            codes, tile * 2 + 1, ((x - high.to(tl.float32)) * REMAINDER_SCALE).to(tl.float16)
        )


@triton.jit
def _of_channels(part: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(part + row.to(tl.int64) * WIDTH + tl.arange(0, WIDTH))[None, :]


@triton.jit
def _pack_queries(
    parts: Parts, extent: Extent, query: Source, cos: Strided, sin: Strided, scale: tl.tensor,
    slot: tl.tensor, R: tl.constexpr,
) -> None:  # fmt: skip
    head, sequence, first = locate(extent.queries, slot)
    _, _, queries = span(extent.queries, sequence)
    tokens = first + tl.arange(0, TILE)
    which = (sequence, head, tokens, tokens < queries)
    given = read_queries(query, extent, cos, sin, which, R)
    row = sequence * extent.key_heads + head // extent.group
    each = slot.to(tl.int64) * TILE + tl.arange(0, TILE)
    balance, gain = _of_channels(parts.balance, row, R.width), tl.abs(scale) * LOG2E
    sign = tl.where(scale < 0, -1.0, 1.0)
    x = given * (balance * sign)
    sizes, finite = row_sizes(x)
    terms = tl.sum(given * _of_channels(parts.key_centre, row, R.width), 1) * scale
    tl.store(parts.query_terms + each, tl.where(finite, terms, 0.0))
    norm_squares = tl.where(finite, tl.sum(x * x, 1) * gain * gain, 0.0)
    tl.store(parts.slot_norm_squares + slot, _typical(norm_squares, tokens < queries))
    if R.planes > 0:  # Only powers of two leave the caller's numbers unrounded.
        steps = _wide_step_for(sizes)
        wide = given * (binade(balance) * sign) * inverse_binade(steps)[:, None]
        _store_wide(parts.wide_queries, slot, wide, R)
        steps *= tl.abs(scale)
        tl.store(parts.wide_query_steps + each, tl.where(finite, steps, float("nan")))

    if R.score_format != "none":
        if R.pass_through:
            steps, unit = (
                _own_step(read_descale(query, extent.queries, which), R.query_dtype, R),
                1.0,
            )
        else:
            x, unit = rotate(x, load_hadamard(parts.hadamard, R.width))
            sizes, finite = row_sizes(x)
            steps = _step_for(sizes, R)
        codes = encode(x * (1 / steps)[:, None], R.score_format, R)
        _store_tile(holding(parts.query_codes, R.score_format, R), slot, codes)
        steps *= gain * unit
        tl.store(parts.query_steps + each, tl.where(finite, steps, float("nan")))
        tl.store(parts.slot_step_squares + slot, _typical(steps * steps, tokens < queries))


@triton.jit
def _keys_of(extent: Extent, seen_keys: tl.tensor, tile: tl.tensor, order: tl.tensor) -> tl.tuple:
    """Only the keys that some query sees are wanted."""
    head, sequence, first = locate(extent.keys, tile)
    _, _, queries = span(extent.queries, sequence)
    begin, end = keys_in_reach(extent, sequence, 0, queries)
    tokens = first + order
    seen = (tokens >= begin) & (tokens < end)
    if seen_keys is not None:
        row = (sequence * extent.key_heads + head).to(tl.int64)
        seen &= tl.load(seen_keys + row * revealed(extent.keys.tokens) + tokens, seen, other=0) != 0
    return sequence, head, tokens, seen


@triton.jit
def _pack_keys(
    parts: Parts, extent: Extent, key: Source, cos: Strided, sin: Strided, which: tl.tuple,
    tile: tl.tensor, R: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns which keys are finite, and their typical squared norm."""
    sequence, head, _, seen = which
    given = read_keys(key, extent, cos, sin, which, R)
    row, notes = sequence * extent.key_heads + head, notes_of(parts, tile, R)
    centre = _of_channels(parts.key_centre, row, R.width)
    inverse = _of_channels(parts.inverse_balance, row, R.width)
    centred = given - seen.to(tl.float32)[:, None] * centre
    x = centred * inverse
    sizes, finite = row_sizes(x)
    norm_square = _typical(tl.where(finite, tl.sum(x * x, 1), 0.0), seen)
    if R.planes > 0:
        largest = tl.max(sizes, 0)
        if not R.wide_is_centred:
            largest += tl.max(tl.abs(centre) * inverse)
        step = _wide_step_for(2 * largest)  # The balance is less than twice its binade.
        wide = centred if R.wide_is_centred else given
        wide *= inverse_binade(_of_channels(parts.balance, row, R.width))
        _store_wide(parts.wide_keys, tile, wide * inverse_binade(step), R)
        tl.store(notes.wide_key_step, step)

    if R.score_format != "none":
        if R.pass_through:
            step = tl.max(_own_step(read_descale(key, extent.keys, which), R.key_dtype, R), 0)
            unit = 1.0
        else:
            x, unit = rotate(x, load_hadamard(parts.hadamard, R.width))
            step = _step_for(tl.max(row_sizes(x)[0], 0), R)
        codes = encode(x * (1 / step), R.score_format, R)
        _store_tile(holding(parts.key_codes, R.score_format, R), tile, codes)
        tl.store(notes.key_step, step * unit)
    return finite, norm_square


@triton.jit
def _top_codes(tokens: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Varied, so that equal values round differently and their errors average out."""
    turn = ((tokens % 64 * 39 + tokens // 64 % 64 * 25) % 64).to(tl.float32)
    return 127.0 - turn * (1 / 6 if R.value_format == "int8" else 1.0)


@triton.jit
def _pack_values(
    parts: Parts, extent: Extent, value: Source, which: tl.tuple, tile: tl.tensor, R: tl.constexpr
) -> tl.tuple:
    """Returns which tokens are finite, and whether they are of like sizes."""
    sequence, head, tokens, seen = which
    x = read_values(value, extent, which, R)
    row = sequence * extent.key_heads + head
    x -= _of_channels(parts.value_centre, row, R.value_width)
    x *= _of_channels(parts.inverse_value_unit, row, R.value_width)
    sizes, finite = row_sizes(x)
    finite |= ~seen
    if R.pass_through:
        steps = _own_step(read_descale(value, extent.keys, which), R.value_dtype, R)
        sizes = steps / tl.load(parts.value_unit + row.to(tl.int64) * R.value_width)
    else:
        sizes = tl.where(seen, sizes, 0.0) / _top_codes(tokens, R)
    sizes = tl.maximum(sizes, _SMALLEST_SIZE)
    x *= tl.where(seen, 1 / sizes, 0.0)[:, None]
    if R.value_format != "int8":  # A weight of zero would not hide a NaN.
        x = tl.where((seen & finite)[:, None], x, 0.0)
    codes = encode(x, R.value_format, R)
    _store_tile(holding(parts.value_codes, R.value_format, R), tile, tl.trans(codes))
    notes = notes_of(parts, tile, R)
    if R.value_format == "int8":
        sums = (tl.sum(codes.to(tl.int32), 0) * 128 + BIAS_BITS).to(tl.float32, bitcast=True)
        tl.store(notes.value_sums + tl.arange(0, R.value_width), sums)

    largest = tl.max(sizes, 0)
    tl.store(notes.value_sizes + tokens % TILE, sizes / largest)
    tl.store(notes.log_size, tl.log2(largest))
    return finite, tl.min(sizes, 0) * _MOST_SIZE_RATIO >= largest


@triton.jit
def _pack_tile(
    parts: Parts, extent: Extent, key: Source, value: Source, cos: Strided, sin: Strided,
    seen_keys: tl.tensor, tile: tl.tensor, R: tl.constexpr,
) -> None:  # fmt: skip
    positions = tl.arange(0, TILE)
    which = _keys_of(extent, seen_keys, tile, positions)
    finite, norm_square = _pack_keys(parts, extent, key, cos, sin, which, tile, R)
    reordered = _keys_of(extent, seen_keys, tile, key_at(positions, R))
    finite_values, alike = _pack_values(parts, extent, value, reordered, tile, R)

    place = key_at(key_at(positions, R), R)  # Three such moves are none.
    finite &= tl.gather(finite_values.to(tl.int32), place, 0) != 0
    flaws = tl.where(which[3], tl.where(finite, 0.0, float("nan")), -INFINITY)
    tl.store(parts.key_flaws + tile.to(tl.int64) * TILE + positions, flaws)
    all_finite = tl.min(finite.to(tl.int32), 0) > 0
    tl.store(parts.tile_norm_squares + tile, tl.where(all_finite, norm_square, INFINITY))
    tl.store(parts.tile_is_regular + tile, tl.min((flaws == 0).to(tl.float32), 0) * alike)


@triton.jit
def pack(
    workspace: tl.tensor, layout: Parts, extent: Extent, query: Source, key: Source, value: Source,
    cos: Strided, sin: Strided, seen_keys: tl.tensor, scale: tl.tensor, R: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile of keys and values, and then one for each slot of queries."""
    parts, program = carve(workspace, layout), tl.program_id(0)
    tiles = extent.key_heads * revealed(extent.keys.slots)
    if program < tiles:
        _pack_tile(parts, extent, key, value, cos, sin, seen_keys, program, R)
    else:
        _pack_queries(parts, extent, query, cos, sin, scale, program - tiles, R)

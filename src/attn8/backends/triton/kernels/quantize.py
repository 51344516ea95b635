"""Quantizes each input in one pass: descale, RoPE, centre, balance, rotate, round, transpose."""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import (
    INFINITY,
    KEY_TILE,
    QUERY_SLOT,
    Codes,
    Extent,
    Rotary,
    Source,
    Statistics,
)
from attn8.backends.triton.kernels.common import (
    binade,
    diagonal,
    encode,
    keys_in_reach,
    locate,
    needs_widening,
    read_descale,
    read_tokens,
    span,
)

QUERY_ROWS = tl.constexpr(64)  # Queries for each program.
_FP16_TOP = tl.constexpr(1024.0)
# Sizes of V are relative to the head's usual token. Above this no weight that counts underflows.
_SMALLEST_SIZE = tl.constexpr(2.0**-40)


@triton.jit
def _rotate(x: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """An orthonormal Hadamard transform of each block of up to 64 channels."""
    SIZE: tl.constexpr = 64 if WIDTH > 64 else WIDTH
    index = tl.arange(0, SIZE)
    parity = index[:, None] & index[None, :]
    parity ^= parity >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    hadamard = (1 - 2 * (parity & 1)).to(tl.float16)
    size = tl.maximum(binade(tl.max(tl.abs(x), 1)), 1e-30)[:, None]
    blocks = tl.reshape((x / size).to(tl.float16), [ROWS * WIDTH // SIZE, SIZE])
    return tl.reshape(tl.dot(blocks, hadamard), [ROWS, WIDTH]) * (size * SIZE**-0.5)


@triton.jit
def _top(FORMAT: tl.constexpr, FP8_TOP: tl.constexpr) -> tl.tensor:
    return 127.0 if FORMAT == "int8" else FP8_TOP if FORMAT == "fp8" else _FP16_TOP


@triton.jit
def _own_step(descale: tl.tensor, DTYPE: tl.constexpr, FP8_TOP: tl.constexpr) -> tl.tensor:
    """The step that keeps FP8 codes as they are. Halved, E4M3FN's are FNUZ's."""
    factor: tl.constexpr = 2.0 if DTYPE == "float8_e4m3fn" and FP8_TOP < 448 else 1.0
    return tl.maximum(tl.max(tl.abs(descale), 1) * factor, 1e-37)


@triton.jit
def _note_grain(grain: tl.tensor, steps: tl.tensor, x: tl.tensor) -> None:
    tl.atomic_max(grain, tl.max(steps, 0))
    tl.atomic_max(grain + 1, tl.max(tl.sum(x * x, 1), 0))


@triton.jit
def quantize_queries(
    query: Source,
    rotary: Rotary,
    extent: Extent,
    statistics: Statistics,
    codes: Codes,
    R: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = QUERY_SLOT // QUERY_ROWS
    part, slot = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS % extent.queries.slots
    head = tl.program_id(0) // PARTS // extent.queries.slots
    sequence, first = locate(extent.queries, slot, QUERY_SLOT)
    row = sequence * extent.key_heads + head // extent.group
    if R.heads == "wide":  # noqa: SIM102 (decided when compiling)
        if not needs_widening(statistics, row):
            return

    offsets, channels = part * QUERY_ROWS + tl.arange(0, QUERY_ROWS), tl.arange(0, R.width)
    _, _, queries = span(extent.queries, sequence)
    tokens = first + offsets
    wanted = tokens < queries
    x, finite = read_tokens(
        query, extent.queries, rotary, sequence, head, tokens, wanted, diagonal(extent, sequence),
        R.width, R.query_dtype, R.interleaved,
    )  # fmt: skip
    at = row * R.width + channels
    gain = tl.load(statistics.query_gain + at)
    key_centre = tl.load(statistics.key_centre + at) * tl.load(statistics.key_gain + at)
    terms = tl.sum(x * gain[None, :] * key_centre[None, :], 1)
    centre = tl.load(
        statistics.query_centre + (row * extent.group + head % extent.group) * R.width + channels
    )

    if R.pass_through:
        descale = read_descale(query, extent.queries, sequence, head, tokens, wanted)
        steps = _own_step(descale, R.query_dtype, R.fp8_top)
        x /= steps[:, None]
        steps *= tl.load(statistics.query_gain + row * R.width)
    else:
        x = tl.where((wanted & finite)[:, None], (x - centre[None, :]) * gain[None, :], 0.0)
        if R.score_format != "fp16":
            x = _rotate(x, QUERY_ROWS, R.width)
        steps = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) / _top(R.score_format, R.fp8_top)
        if R.heads == "narrow":
            _note_grain(statistics.grain + 4 * row, steps, x)
        x /= steps[:, None]

    start = (head * extent.queries.slots + slot).to(tl.int64) * QUERY_SLOT
    to = codes.queries + start * (R.width * R.room) + offsets[:, None] * R.width + channels[None, :]
    tl.store(to, encode(x, codes.queries, R.score_format, R.round_by_hand))
    tl.store(codes.query_steps + start + offsets, tl.where(finite, steps, float("nan")))
    tl.store(codes.query_terms + start + offsets, terms)


@triton.jit
def _quantize_values(
    value: Source,
    extent: Extent,
    statistics: Statistics,
    codes: Codes,
    sequence: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    seen: tl.tensor,
    start: tl.tensor,
    R: tl.constexpr,
) -> tl.tensor:
    """Returns the log2 of each token's size: minus infinity if unseen, NaN if not finite."""
    row = sequence * extent.key_heads + head
    offsets, channels = tl.arange(0, KEY_TILE), tl.arange(0, R.value_width)
    x, finite = read_tokens(
        value,
        extent.keys,
        None,
        sequence,
        head,
        tokens,
        seen,
        0,
        R.value_width,
        R.value_dtype,
        False,
    )
    unit = tl.load(statistics.value_unit + row)
    if R.pass_through:
        descale = read_descale(value, extent.keys, sequence, head, tokens, seen)
        size = _own_step(descale, R.value_dtype, R.fp8_top) / unit
    else:
        centre = tl.load(statistics.value_centre + row * R.value_width + channels)
        x = tl.where((seen & finite)[:, None], x - centre[None, :], 0.0)
        # Codes end between 64 and 128. Varying that from token to token makes the rounding errors
        # of equal weights and equal values independent, so that they average out.
        top_code = 64.0 + (tokens % 64 * 39 + tokens // 64 % 64 * 25) % 64
        size = tl.max(tl.abs(x), 1) / unit / top_code
    size = tl.maximum(size, _SMALLEST_SIZE)
    to = (
        codes.value_codes
        + start * (R.value_width * R.value_room)
        + channels[None, :] * KEY_TILE
        + offsets[:, None]
    )
    tl.store(
        to, encode(x / unit / size[:, None], codes.value_codes, R.value_format, R.round_by_hand)
    )

    log2_size = tl.where(seen, tl.where(finite, tl.log2(size), float("nan")), -INFINITY)
    tl.store(codes.value_sizes + start + offsets, log2_size)
    tl.store(codes.value_masses + start + offsets, 1 / size)
    return log2_size


@triton.jit
def quantize_keys_and_values(
    key: Source,
    value: Source,
    rotary: Rotary,
    extent: Extent,
    seen_keys: tl.tensor,
    statistics: Statistics,
    codes: Codes,
    R: tl.constexpr,
) -> None:
    slot, head = tl.program_id(0) % extent.keys.slots, tl.program_id(0) // extent.keys.slots
    sequence, first = locate(extent.keys, slot, KEY_TILE)
    row = sequence * extent.key_heads + head
    if R.heads == "wide":  # noqa: SIM102 (decided when compiling)
        if not needs_widening(statistics, row):
            return

    offsets, channels = tl.arange(0, KEY_TILE), tl.arange(0, R.width)
    _, _, queries = span(extent.queries, sequence)
    begin, end = keys_in_reach(extent, sequence, 0, queries)
    tokens = first + offsets
    seen = (tokens >= begin) & (tokens < end)
    if seen_keys is not None:
        seen &= (
            tl.load(seen_keys + row.to(tl.int64) * extent.keys.tokens + tokens, seen, other=0) != 0
        )
    start = tl.program_id(0).to(tl.int64) * KEY_TILE
    log2_size = _quantize_values(
        value, extent, statistics, codes, sequence, head, tokens, seen, start, R
    )

    x, finite = read_tokens(
        key,
        extent.keys,
        rotary,
        sequence,
        head,
        tokens,
        seen,
        0,
        R.width,
        R.key_dtype,
        R.interleaved,
    )
    at = row * R.width + channels
    centre, gain = tl.load(statistics.key_centre + at), tl.load(statistics.key_gain + at)
    conditioned = tl.where((seen & finite)[:, None], (x - centre[None, :]) * gain[None, :], 0.0)
    for member in range(extent.group):
        query_centre = tl.load(
            statistics.query_centre + (row * extent.group + member) * R.width + channels
        )
        terms = tl.sum(
            conditioned * (query_centre * tl.load(statistics.query_gain + at))[None, :], 1
        )
        if not R.sizes_join_late:
            terms += log2_size
        tile = ((head * extent.group + member) * extent.keys.slots + slot).to(tl.int64)
        tl.store(codes.key_terms + tile * KEY_TILE + offsets, tl.where(finite, terms, float("nan")))

    if R.pass_through:
        descale = read_descale(key, extent.keys, sequence, head, tokens, seen)
        step = tl.max(_own_step(descale, R.key_dtype, R.fp8_top), 0)
        x /= step
        step *= tl.load(statistics.key_gain + row * R.width)
    else:
        if R.score_format != "fp16":
            conditioned = _rotate(conditioned, KEY_TILE, R.width)
        steps = tl.maximum(tl.max(tl.abs(conditioned), 1), 1e-30) / _top(R.score_format, R.fp8_top)
        if R.heads == "narrow":
            _note_grain(statistics.grain + 4 * row + 2, steps, conditioned)
        step = tl.max(steps, 0)
        x = conditioned / step
    to = codes.keys + start * (R.width * R.room) + offsets[:, None] * R.width + channels[None, :]
    tl.store(to, encode(x, codes.keys, R.score_format, R.round_by_hand))
    tl.store(codes.key_steps + tl.program_id(0), step)

"""The flash attention loop."""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import (
    INFINITY,
    KEY_TILE,
    LN2,
    LOG2E,
    QUERY_SLOT,
    Codes,
    Extent,
    Statistics,
    Strided,
)
from attn8.backends.triton.kernels.common import (
    decode,
    diagonal,
    encode,
    first_slot,
    keys_in_reach,
    locate,
    needs_widening,
    pointers,
    span,
)

_LOWEST = tl.constexpr(-3.4028234663852886e38)
# Weights are lifted to near the top of every FP8, so that a long low tail keeps its digits.
_LIFT = tl.constexpr(7.0)

_LARGEST_FLOAT16 = tl.constexpr(65504.0)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = x + x * square * (-1.0 / 3 + square * (2.0 / 15 - square * (17.0 / 315)))
    # The quotient cancels near zero, and is 1 to the last bit from 10 on.
    growth = tl.exp2(tl.where(x > 10.0, 10.0, x) * (2 * LOG2E))
    return tl.where(square < 0.04, series, (growth - 1) / (growth + 1))


@triton.jit
def _apply_mask(
    scores: tl.tensor, at: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Selections, not sums, hide keys, so that a hidden NaN stays hidden."""
    stored = tl.load(at, inside, other=0)
    if DTYPE == "bool":
        return tl.where(stored != 0, scores, -INFINITY)
    else:
        bias = decode(stored, DTYPE)
        return tl.where(bias == -INFINITY, bias, scores + bias)


@triton.jit
def _join_sizes(
    scores: tl.tensor, log2_size: tl.tensor, base: tl.tensor, top: tl.tensor
) -> tl.tuple:
    """Takes out the running maximum before V's sizes join, or a huge bias would swallow them."""
    scores = tl.where(log2_size[None, :] == -INFINITY, -INFINITY, scores)
    new_base = tl.maximum(base, tl.max(scores, 1))
    joined = (scores - new_base[:, None]) * LOG2E + log2_size[None, :]
    top = tl.maximum(top + (base - new_base) * LOG2E, _LOWEST)
    return tl.where(scores == -INFINITY, scores, joined), new_base, top


@triton.jit
def _store(at: tl.tensor, x: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr) -> None:
    if DTYPE == "bfloat16":
        bits = x.to(tl.int32, bitcast=True)
        rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        tl.store(at, rounded.to(tl.int16), inside)
    elif DTYPE == "float16":
        # Rounding errors must not turn the largest values into infinities.
        overflows = (tl.abs(x) > _LARGEST_FLOAT16) & (tl.abs(x) != float("inf"))
        top = tl.where(x < 0, -_LARGEST_FLOAT16, _LARGEST_FLOAT16)
        tl.store(at, tl.where(overflows, top, x).to(tl.float16), inside)
    else:
        tl.store(at, x.to(at.dtype.element_ty), inside)


@triton.jit
def attend(
    codes: Codes,
    statistics: Statistics,
    extent: Extent,
    mask: Strided,
    softcap: tl.tensor,
    sinks: tl.tensor,
    out: Strided,
    lse: Strided,
    value_width: tl.tensor,
    R: tl.constexpr,
    ROWS: tl.constexpr,
    BANDED: tl.constexpr,
    MASK_DTYPE: tl.constexpr,
    MASK_HAS_ROWS: tl.constexpr,
    OUT_DTYPE: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = QUERY_SLOT // ROWS
    # Last queries first: under causality they take longest.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    part, slot = program % PARTS, program // PARTS % extent.queries.slots
    head = program // PARTS // extent.queries.slots
    sequence, first = locate(extent.queries, slot, QUERY_SLOT)
    first += part * ROWS
    batch, first_token, queries = span(extent.queries, sequence)
    row = sequence * extent.key_heads + head // extent.group
    if first >= queries:
        return
    if R.heads != "all":  # noqa: SIM102 (decided when compiling)
        if needs_widening(statistics, row) != (R.heads == "wide"):
            return

    rows, columns = tl.arange(0, ROWS), tl.arange(0, KEY_TILE)
    channels, value_channels = tl.arange(0, R.width), tl.arange(0, R.value_width)
    start = (head * extent.queries.slots + slot).to(tl.int64) * QUERY_SLOT
    in_slot = part * ROWS + rows
    query = tl.load(
        codes.queries + start * (R.width * R.room) + in_slot[:, None] * R.width + channels[None, :]
    )
    query_steps = tl.load(codes.query_steps + start + in_slot)
    if softcap is not None:
        query_terms = tl.load(codes.query_terms + start + in_slot)

    own_slot = first_slot(extent.keys, sequence, KEY_TILE)
    key_slots = (head // extent.group * extent.keys.slots + own_slot).to(tl.int64)
    key_terms = codes.key_terms + (head * extent.keys.slots + own_slot).to(tl.int64) * KEY_TILE
    begin, end = keys_in_reach(extent, sequence, first, tl.minimum(first + ROWS, queries))
    own_key = first + diagonal(extent, sequence)

    top = tl.full([ROWS], _LOWEST, tl.float32)
    base = tl.full([ROWS], _LOWEST if R.sizes_join_late else 0.0, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, R.value_width], tl.float32)
    for tile in range(begin // KEY_TILE, (end + KEY_TILE - 1) // KEY_TILE):
        key_slot, first_key = key_slots + tile, tl.cast(tile, tl.int32) * KEY_TILE
        key = codes.keys + key_slot * (KEY_TILE * R.width * R.room)
        product = tl.dot(query, tl.load(key + columns[None, :] * R.width + channels[:, None]))
        steps = query_steps * tl.load(codes.key_steps + key_slot)
        scores = (
            product.to(tl.float32) * steps[:, None]
            + tl.load(key_terms + first_key + columns)[None, :]
        )

        if softcap is not None:
            scores = softcap * _tanh((scores + query_terms[:, None]) * (LN2 / softcap))
        elif R.sizes_join_late:
            scores *= LN2
        if mask is not None:
            mask_rows = first + rows if MASK_HAS_ROWS else tl.arange(0, 1)
            at = pointers(mask, batch, head, mask_rows, first_key + columns)
            inside = (mask_rows < queries)[:, None] & (first_key + columns < extent.keys.tokens)[
                None, :
            ]
            scores = _apply_mask(scores, at, inside, MASK_DTYPE)
        if BANDED:
            ahead = first_key - own_key
            if (ahead + KEY_TILE - 1 > extent.right) | (ROWS - 1 - ahead > extent.left):
                distance = ahead + columns[None, :] - rows[:, None]
                scores = tl.where(
                    (distance <= extent.right) & (-distance <= extent.left), scores, -INFINITY
                )
        if R.sizes_join_late:
            log2_size = tl.load(codes.value_sizes + key_slot * KEY_TILE + columns)
            scores, base, top = _join_sizes(scores, log2_size, base, top)

        new_top = tl.maximum(top, tl.max(scores, 1) - _LIFT)
        weights = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        top = new_top
        masses = tl.load(codes.value_masses + key_slot * KEY_TILE + columns)
        mass = mass * shrink + tl.sum(weights * masses[None, :], 1)
        value = codes.value_codes + key_slot * (KEY_TILE * R.value_width * R.value_room)
        values = tl.load(value + value_channels[None, :] * KEY_TILE + columns[:, None])
        coded = encode(weights, codes.value_codes, R.value_format, R.round_by_hand)
        if R.value_format == "fp8":
            # Two levels: summing inside the dot would stay in Hopper's narrow FP8 accumulator.
            sums = tl.fma(sums, shrink[:, None], tl.dot(coded, values))
        else:
            sums = tl.dot(coded, values, sums * shrink[:, None])

    blind = mass == 0
    log_sum = base + (top + tl.log2(mass)) * LN2
    if softcap is None:
        log_sum += tl.load(codes.query_terms + start + in_slot) * LN2
    log_sum = tl.where(blind, -INFINITY, log_sum)
    share = tl.where(blind, 0.0, 1.0)
    if sinks is not None:
        sink = tl.load(sinks + head)
        total = tl.maximum(log_sum, sink) + tl.log(1 + tl.exp(-tl.abs(log_sum - sink)))
        share = tl.where(blind, 0.0, tl.exp(log_sum - total))
        log_sum = tl.where(blind, sink, total)

    centre = tl.load(statistics.value_centre + row * R.value_width + value_channels)
    average = sums / tl.where(blind, 1.0, mass)[:, None] * tl.load(statistics.value_unit + row)
    wanted = (first + rows < queries)[:, None]
    tokens = first_token + first + rows
    at = pointers(out, batch, head, tokens, value_channels)
    inside_out = wanted & (value_channels < value_width)[None, :]
    _store(at, (average + centre[None, :]) * share[:, None], inside_out, OUT_DTYPE)
    if lse is not None:
        tl.store(pointers(lse, batch, head, tokens, tl.arange(0, 1)), log_sum[:, None], wanted)

"""Chooses, from a sample of a head's tokens, how to centre and scale them."""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import (
    INFINITY,
    SAMPLE,
    Extent,
    Rotary,
    Source,
    Statistics,
)
from attn8.backends.triton.kernels.common import binade, diagonal, keys_in_reach, read_tokens, span

_FEWEST_NARROW_OUTPUTS = tl.constexpr(1024)


@triton.jit
def _spread_evenly(begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    return begin + (tl.arange(0, SAMPLE).to(tl.int64) * (end - begin) // SAMPLE).to(tl.int32)


@triton.jit
def _moments(x: tl.tensor) -> tl.tuple:
    """The centre and spread of each channel, and the median size of a token."""
    size = tl.max(tl.abs(x), 1)
    usable = size > 0
    below = tl.sum((usable[None, :] & (size[None, :] < size[:, None])).to(tl.int32), 1)
    median = tl.max(tl.where(usable & (2 * below < tl.sum(usable.to(tl.int32), 0)), size, 0.0), 0)
    ordinary = usable & (size * 0.25 <= median)
    share = (ordinary.to(tl.float32) / tl.maximum(tl.sum(ordinary.to(tl.int32), 0), 1))[:, None]
    centre = tl.sum(x * share, 0)
    # Centring would enlarge the small tokens, which under causality may be all that a query sees.
    smallest = tl.min(tl.where(usable, size, INFINITY), 0)
    centre = tl.where(tl.max(tl.abs(centre), 0) * 0.125 <= smallest, centre, 0.0)
    return centre, tl.sum(tl.abs(x - centre[None, :]) * share, 0), median


@triton.jit
def _root_size(spread: tl.tensor, median: tl.tensor, width: tl.tensor) -> tl.tensor:
    """No channel counts as very quiet: the sample may have missed its peaks."""
    floor = tl.maximum(tl.sum(spread / width, 0) / 16, tl.where(median > 0, median * 1e-5, 1.0))
    return tl.sqrt(tl.maximum(spread, floor))


@triton.jit
def take_statistics(
    query: Source,
    key: Source,
    value: Source,
    rotary: Rotary,
    extent: Extent,
    key_sample: tl.tensor,
    statistics: Statistics,
    root_scale: tl.tensor,
    sign: tl.tensor,
    R: tl.constexpr,
) -> None:
    """One program for each sequence and key head."""
    row = tl.program_id(0)
    sequence, head = row // extent.key_heads, row % extent.key_heads
    channels, value_channels = tl.arange(0, R.width), tl.arange(0, R.value_width)
    _, _, queries = span(extent.queries, sequence)
    begin, end = keys_in_reach(extent, sequence, 0, queries)

    tokens = _spread_evenly(0, queries)
    query_spread, query_median = tl.zeros([R.width], tl.float32), 0.0
    for member in range(extent.group):
        x, _finite = read_tokens(
            query, extent.queries, rotary, sequence, head * extent.group + member, tokens,
            tokens < queries, diagonal(extent, sequence), R.width, R.query_dtype, R.interleaved,
        )  # fmt: skip
        centre, spread, median = _moments(x)
        at = (row * extent.group + member) * R.width + channels
        tl.store(statistics.query_centre + at, centre * (not R.pass_through))
        query_spread += spread / extent.group
        query_median = tl.maximum(query_median, median)

    if key_sample is None:
        tokens = _spread_evenly(begin, end)
    else:
        tokens = tl.load(key_sample + row * SAMPLE + tl.arange(0, SAMPLE))
    seen = (tokens >= begin) & (tokens < end)
    x, _finite = read_tokens(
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
    centre, spread, median = _moments(x)
    tl.store(statistics.key_centre + row * R.width + channels, centre * (not R.pass_through))

    if R.pass_through:
        balance, signs = tl.full([R.width], 1.0, tl.float32), 1.0
    else:
        balance = _root_size(spread, median, key.width) / _root_size(
            query_spread, query_median, key.width
        )
        # Irregular signs, so that the rotation does not gather a regular pattern in one channel.
        signs = tl.where(((channels * channels * 7 + channels * 3) >> 3) % 5 < 2, -1.0, 1.0)
    tl.store(statistics.query_gain + row * R.width + channels, signs * sign * root_scale * balance)
    tl.store(statistics.key_gain + row * R.width + channels, signs * root_scale / balance)

    values, _finite = read_tokens(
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
    value_centre, _spread, median = _moments(values)
    at = row * R.value_width + value_channels
    tl.store(statistics.value_centre + at, value_centre * (not R.pass_through))
    # With only zeros to go by, a low unit leaves room for tokens of nearly any size.
    tl.store(statistics.value_unit + row, tl.where(median > 1e-37, binade(median), 2.0**-70))
    # Over so few outputs FP8's errors do not average out, and speed is no object: widen the head.
    grain = tl.where(queries.to(tl.int64) * value.width < _FEWEST_NARROW_OUTPUTS, 1.0, 0.0)
    tl.store(statistics.grain + 4 * row + tl.arange(0, 4), tl.zeros([4], tl.float32) + grain)

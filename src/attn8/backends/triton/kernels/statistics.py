"""Chooses, from a sample of a head's tokens, how to centre and scale them."""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import (
    INFINITY,
    SAMPLE,
    Extent,
    Parts,
    Source,
    Strided,
)
from attn8.backends.triton.kernels.formats import binade, row_sizes
from attn8.backends.triton.kernels.places import carve, keys_in_reach, span
from attn8.backends.triton.kernels.rotation import store_hadamard
from attn8.backends.triton.kernels.sources import read_keys, read_queries, read_values

# A smaller centre, relative to its channel's spread, may be only the sample's noise.
_CLEAR_CENTRE = tl.constexpr(0.6)
# More would ruin a loud channel of V wherever a quiet one has a peak that the sample missed.
_MOST_DAMPING = tl.constexpr(16.0)


@triton.jit
def _spread_evenly(begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    return begin + (tl.arange(0, SAMPLE).to(tl.int64) * (end - begin) // SAMPLE).to(tl.int32)


@triton.jit
def _moments(x: tl.tensor, CENTRED: tl.constexpr) -> tl.tuple:
    """The centre and spread of each channel, and the median size of a token."""
    size = row_sizes(x)[0]
    usable = size > 0
    x = tl.where(usable[:, None], x, 0.0)
    below = tl.sum((usable[None, :] & (size[None, :] < size[:, None])).to(tl.int32), 1)
    median = tl.max(tl.where(usable & (2 * below < tl.sum(usable.to(tl.int32), 0)), size, 0.0), 0)
    ordinary = usable & (size * 0.25 <= median)
    share = (ordinary.to(tl.float32) / tl.maximum(tl.sum(ordinary.to(tl.int32), 0), 1))[:, None]
    centre = tl.sum(x * share, 0)
    # Centring would enlarge the small tokens, which under causality may be all that a query sees.
    smallest = tl.min(tl.where(usable, size, INFINITY), 0)
    centre = tl.where(tl.max(tl.abs(centre), 0) * 0.125 <= smallest, centre * CENTRED, 0.0)
    return centre, tl.sum(tl.abs(x - centre[None, :]) * share, 0), median


@triton.jit
def _root_size(spread: tl.tensor, median: tl.tensor, width: tl.tensor) -> tl.tensor:
    """No channel counts as very quiet: the sample may have missed its peaks."""
    floor = tl.maximum(tl.sum(spread / width, 0) / 16, tl.where(median > 0, median * 1e-5, 1.0))
    return tl.sqrt(tl.maximum(spread, floor))


@triton.jit
def _note_values(
    x: tl.tensor, width: tl.tensor, parts: Parts, row: tl.tensor, R: tl.constexpr
) -> None:
    centre, spread, median = _moments(x, not R.pass_through)
    centre = tl.where(tl.abs(centre) >= _CLEAR_CENTRE * spread, centre, 0.0)
    # With only zeros to go by, a low unit leaves room for tokens of nearly any size.
    unit = tl.where(median > 1e-37, binade(median), 2.0**-70)
    damping = tl.full([R.value_width], 1.0, tl.float32)
    if not R.pass_through:
        usual = tl.sum(tl.minimum(spread, 2 * tl.sum(spread / width, 0)) / width, 0)
        loudness = spread / tl.maximum(2 * usual, 1e-37)
        damping = tl.minimum(tl.maximum(loudness, damping), _MOST_DAMPING)
    at = row * R.value_width + tl.arange(0, R.value_width)
    tl.store(parts.value_centre + at, centre)
    tl.store(parts.value_unit + at, unit / _MOST_DAMPING * damping)
    tl.store(parts.inverse_value_unit + at, 1 / (unit / _MOST_DAMPING * damping))


@triton.jit
def sample_head(
    extent: Extent, query: Source, key: Source, value: Source, cos: Strided, sin: Strided,
    key_sample: tl.tensor, R: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Of this program's sequence and key head: the keys' centre, the roots of the sizes of Q's and
    K's channels, and some values.
    """
    sequence, head = tl.program_id(0) // extent.key_heads, tl.program_id(0) % extent.key_heads
    _, _, queries = span(extent.queries, sequence)

    tokens = _spread_evenly(0, queries)
    query_spread, query_median = tl.zeros([R.width], tl.float32), 0.0
    for member in range(extent.group):
        own = (sequence, head * extent.group + member, tokens, tokens < queries)
        _centre, spread, median = _moments(read_queries(query, extent, cos, sin, own, R), False)
        query_spread += spread / extent.group
        query_median = tl.maximum(query_median, median)

    begin, end = keys_in_reach(extent, sequence, 0, queries)
    if key_sample is None:
        tokens = _spread_evenly(begin, end)
    else:
        tokens = tl.load(key_sample + tl.program_id(0).to(tl.int64) * SAMPLE + tl.arange(0, SAMPLE))
    which = (sequence, head, tokens, (tokens >= begin) & (tokens < end))
    keys, values = read_keys(key, extent, cos, sin, which, R), read_values(value, extent, which, R)
    centre, spread, median = _moments(keys, not R.pass_through)
    query_root = _root_size(query_spread, query_median, key.width)
    return centre, query_root, _root_size(spread, median, key.width), values


@triton.jit
def take_statistics(
    workspace: tl.tensor, layout: Parts, extent: Extent, query: Source, key: Source, value: Source,
    cos: Strided, sin: Strided, key_sample: tl.tensor, R: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence and key head."""
    parts, row = carve(workspace, layout), tl.program_id(0).to(tl.int64)
    sample = sample_head(extent, query, key, value, cos, sin, key_sample, R)
    centre, query_root, key_root, values = sample
    at = row * R.width + tl.arange(0, R.width)
    tl.store(parts.key_centre + at, centre)
    tl.store(parts.balance + at, 1.0 if R.pass_through else key_root / query_root)
    tl.store(parts.inverse_balance + at, 1.0 if R.pass_through else query_root / key_root)
    _note_values(values, value.width, parts, row, R)
    if row == 0:
        store_hadamard(parts.hadamard)

"""Reads the caller's tokens as floats: descaled, and rotated by position."""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import Axis, Extent, Source, Strided
from attn8.backends.triton.kernels.formats import load_floats
from attn8.backends.triton.kernels.places import diagonal, pointers, span


@triton.jit
def read_descale(source: Source, axis: Axis, which: tl.tuple) -> tl.tensor:
    """`which` is a sequence, a head, tokens, and whether each is wanted."""
    sequence, head, tokens, wanted = which
    _, first, _ = span(axis, sequence)
    blocks = tl.where(source.block == 0, first + tokens, tokens // tl.maximum(source.block, 1))
    at = source.descale + sequence.to(tl.int64) * source.descale_batch
    at += head.to(tl.int64) * source.descale_head
    return tl.load(at + blocks.to(tl.int64) * source.descale_row, wanted, other=0.0)


@triton.jit
def _read(
    source: Source, axis: Axis, which: tl.tuple, channels: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    sequence, head, tokens, wanted = which
    batch, first, _ = span(axis, sequence)
    inside = wanted[:, None] & (channels < source.width)[None, :]
    x = load_floats(pointers(source, batch, head, first + tokens, channels), inside, DTYPE)
    if source.descale is not None:
        x = tl.where(
            inside, (x - source.zero_point) * read_descale(source, axis, which)[:, None], 0
        )
    return x


@triton.jit
def _read_rotated(
    source: Source, axis: Axis, cos: Strided, sin: Strided, which: tl.tuple, shift: tl.tensor,
    DTYPE: tl.constexpr, R: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    channels = tl.arange(0, R.width)
    x = _read(source, axis, which, channels, DTYPE)
    if cos is not None:
        sequence, head, tokens, wanted = which
        HALF: tl.constexpr = R.rotary_width // 2
        if R.interleaved:
            leads = channels % 2 == 0
            even, odd = tl.split(tl.reshape(x, [x.shape[0], R.width // 2, 2]))
            partner = tl.reshape(tl.join(odd, even), x.shape)
        else:
            leads = channels < HALF
            partner = _read(source, axis, which, (channels + HALF) % R.rotary_width, DTYPE)
        turns = wanted[:, None] & (channels < R.rotary_width)[None, :]
        turned = x * load_floats(pointers(cos, sequence, head, tokens + shift, channels), turns)
        sines = load_floats(pointers(sin, sequence, head, tokens + shift, channels), turns)
        x = tl.where(turns, turned + tl.where(leads[None, :], -partner, partner) * sines, x)
    return x


@triton.jit
def read_queries(
    query: Source, extent: Extent, cos: Strided, sin: Strided, which: tl.tuple, R: tl.constexpr
) -> tl.tensor:
    """Floats [tokens, width]. Those that are not wanted are zeros."""
    shift = diagonal(extent, which[0])
    return _read_rotated(query, extent.queries, cos, sin, which, shift, R.query_dtype, R)


@triton.jit
def read_keys(
    key: Source, extent: Extent, cos: Strided, sin: Strided, which: tl.tuple, R: tl.constexpr
) -> tl.tensor:
    return _read_rotated(key, extent.keys, cos, sin, which, 0, R.key_dtype, R)


@triton.jit
def read_values(value: Source, extent: Extent, which: tl.tuple, R: tl.constexpr) -> tl.tensor:
    return _read(value, extent.keys, which, tl.arange(0, R.value_width), R.value_dtype)

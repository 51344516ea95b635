"""Reading the caller's tensors, finding a program's tokens, and rounding."""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import (
    INFINITY,
    LOG2E,
    Axis,
    Extent,
    Rotary,
    Source,
    Statistics,
    Strided,
)
from attn8.spec.recipe import NOISE_LIMIT_BESIDE_FP8

_NOISE_LIMIT = tl.constexpr(NOISE_LIMIT_BESIDE_FP8)


@triton.jit
def pointers(
    x: Strided, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    start = x.data + batch.to(tl.int64) * x.batch + head.to(tl.int64) * x.head
    return start + rows.to(tl.int64)[:, None] * x.row + columns.to(tl.int64)[None, :] * x.column


@triton.jit
def _decode_fp8(
    bits: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, is_nan: tl.tensor
) -> tl.tensor:
    magnitude = bits & 127
    normal = ((magnitude << (23 - MANTISSA)) + ((127 - BIAS) << 23)).to(tl.float32, bitcast=True)
    subnormal = magnitude.to(tl.float32) * (1.0 / (1 << (BIAS - 1 + MANTISSA)))
    size = tl.where(magnitude < (1 << MANTISSA), subnormal, normal)
    return tl.where(is_nan, float("nan"), tl.where(bits > 127, -size, size))


@triton.jit
def decode(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """bfloat16 and FP8 arrive as integers: not every chip, nor the interpreter, converts them."""
    if DTYPE == "bfloat16":
        x = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "float8_e4m3fn":
        x = _decode_fp8(stored.to(tl.int32), 3, 7, (stored & 127) == 127)
    elif DTYPE == "float8_e4m3fnuz":
        x = _decode_fp8(stored.to(tl.int32), 3, 8, stored == 128)
    elif DTYPE == "float8_e5m2":
        x = _decode_fp8(stored.to(tl.int32), 2, 15, (stored & 127) >= 124)
    else:
        x = stored.to(tl.float32)
    return x


@triton.jit
def span(axis: Axis, sequence: tl.tensor) -> tl.tuple:
    """A sequence's batch item, first token and length."""
    if axis.offsets is None:
        return sequence, sequence * 0, sequence * 0 + axis.tokens
    else:
        first = tl.load(axis.offsets + sequence)
        return sequence * 0, first, tl.load(axis.offsets + sequence + 1) - first


@triton.jit
def first_slot(axis: Axis, sequence: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    if axis.offsets is None:
        return sequence * ((axis.tokens + SIZE - 1) // SIZE)
    else:
        return tl.load(axis.offsets + sequence) // SIZE + sequence


@triton.jit
def locate(axis: Axis, slot: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """A slot's sequence, and its first token within that."""
    if axis.offsets is None:
        sequence = slot // ((axis.tokens + SIZE - 1) // SIZE)
    else:
        sequence = tl.load(axis.owners + slot)
    return sequence, (slot - first_slot(axis, sequence, SIZE)) * SIZE


@triton.jit
def diagonal(extent: Extent, sequence: tl.tensor) -> tl.tensor:
    _, _, queries = span(extent.queries, sequence)
    _, _, keys = span(extent.keys, sequence)
    return (keys - queries) * extent.bottom_right


@triton.jit
def keys_in_reach(
    extent: Extent, sequence: tl.tensor, first_query: tl.tensor, end_query: tl.tensor
) -> tl.tuple:
    _, _, keys = span(extent.keys, sequence)
    shift = diagonal(extent, sequence)
    begin = tl.maximum(0, first_query + shift - extent.left)
    return begin, tl.minimum(keys, end_query + shift + extent.right)


@triton.jit
def read_descale(
    source: Source,
    axis: Axis,
    sequence: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    _, first, _ = span(axis, sequence)
    blocks = tl.where(source.block == 0, first + tokens, tokens // tl.maximum(source.block, 1))
    at = pointers(source.descale, sequence, head, blocks, tl.arange(0, 1))
    return tl.load(at, wanted[:, None], other=0.0)


@triton.jit
def _read_channels(
    source: Source,
    axis: Axis,
    sequence: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    batch, first, _ = span(axis, sequence)
    inside = wanted[:, None] & (channels < source.width)[None, :]
    x = decode(
        tl.load(pointers(source.stored, batch, head, first + tokens, channels), inside), DTYPE
    )
    if source.descale is not None:
        x = (x - source.zero_point) * read_descale(source, axis, sequence, head, tokens, wanted)
    return tl.where(inside, x, 0.0)


@triton.jit
def read_tokens(
    source: Source,
    axis: Axis,
    rotary: Rotary,
    sequence: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    shift: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """Float values [tokens, WIDTH], and which tokens are finite. All others are zeros."""
    channels = tl.arange(0, WIDTH)
    x = _read_channels(source, axis, sequence, head, tokens, wanted, channels, DTYPE)
    if rotary is not None:
        half = rotary.width // 2
        if INTERLEAVED:
            leads, partners = channels % 2 == 0, channels ^ 1
        else:
            leads, partners = channels < half, (channels + half) % rotary.width
        partner = _read_channels(source, axis, sequence, head, tokens, wanted, partners, DTYPE)
        turns = wanted[:, None] & (channels < rotary.width)[None, :]
        cos = tl.load(pointers(rotary.cos, sequence, head, tokens + shift, channels), turns, 1.0)
        sin = tl.load(pointers(rotary.sin, sequence, head, tokens + shift, channels), turns, 0.0)
        x = x * cos + tl.where(leads[None, :], -partner, partner) * sin
    finite = tl.min((tl.abs(x) < INFINITY).to(tl.int32), 1) > 0
    return tl.where(finite[:, None], x, 0.0), finite


@triton.jit
def binade(x: tl.tensor) -> tl.tensor:
    """The largest power of two that is at most |x|."""
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def round_to_e4m3(x: tl.tensor) -> tl.tensor:
    shifter = tl.maximum(binade(x), 1.0 / 64) * (1.5 * (1 << 20))
    return (x + shifter) - shifter


@triton.jit
def encode(x: tl.tensor, like: tl.tensor, FORMAT: tl.constexpr, BY_HAND: tl.constexpr) -> tl.tensor:
    """x in the element type of the pointer `like`."""
    if FORMAT == "int8":
        x = tl.floor(x + 0.5)
    elif FORMAT == "fp8" and BY_HAND:
        x = round_to_e4m3(x)
    return x.to(like.dtype.element_ty)


@triton.jit
def needs_widening(statistics: Statistics, row: tl.tensor) -> tl.tensor:
    """Rounding to a step adds a variance of step^2 / 12 to each term of the dot product."""
    grain = statistics.grain + 4 * row
    query_step, key_step = tl.load(grain), tl.load(grain + 2)
    noise = query_step * query_step * tl.load(grain + 3) + key_step * key_step * tl.load(grain + 1)
    return noise > 12 * (_NOISE_LIMIT * LOG2E) * (_NOISE_LIMIT * LOG2E)

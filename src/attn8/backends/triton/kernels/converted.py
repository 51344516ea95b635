"""A linear layer on converted weights, whose stored codes go straight into the product.

One kernel rotates and quantizes the tokens, and one multiplies. A token that 8 bits cannot resolve
then gets a second plane, of what its rounding left, and is multiplied again.
"""

# Triton grows a tuple only by adding another, and takes no annotation on it.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment,misc"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn8.backends.triton.kernels.formats import encode, load_floats, row_sizes
from attn8.backends.triton.kernels.linear import (
    WIDENED_AT_ONCE,
    WIDENED_OUTPUTS,
    Coded,
    Matrix,
    load_codes,
    own_tile,
    place_of,
    unresolved_tokens,
    write_rows,
    write_tile,
)
from attn8.backends.triton.kernels.places import revealed
from attn8.backends.triton.kernels.rotation import as_operand
from attn8.spec import weight_format

_SLICE, _BAND = tl.constexpr(weight_format.SLICE), tl.constexpr(weight_format.BAND)
_OFFSETS = tl.constexpr(-0x7F7F7F80)  # 128 in each byte of a word.


class Stored(NamedTuple):
    """Where the parts of the weight begin, in words. Every field is a tl.constexpr."""

    gains: Any
    steps: Any
    inverse_sizes: Any
    codes: Any
    # A token's slices are [outer, inner]. Butterflies mix the inner ones, and a product the outer.
    outer: Any
    inner: Any


@triton.jit
def _floats(weight: tl.tensor, first: tl.constexpr) -> tl.tensor:
    return weight.to(tl.pointer_type(tl.float32)) + first


@triton.jit
def _butterflies(tiles: tl.tuple, DISTANCE: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    mixed = ()
    for i in tl.static_range(COUNT):
        if i & DISTANCE:
            mixed = mixed + (tiles[i - DISTANCE] - tiles[i],)
        else:
            mixed = mixed + (tiles[i] + tiles[i + DISTANCE],)
    return mixed


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, IS_FINE: tl.constexpr) -> tl.tensor:
    """A fine one has 16 bits, from two terms of each side."""
    first_a, first_b = as_operand(a), as_operand(b)
    sums = tl.dot(first_a, first_b)
    if IS_FINE:
        sums = tl.dot(as_operand(a - first_a.to(tl.float32)), first_b, sums)
        sums = tl.dot(first_a, as_operand(b - first_b.to(tl.float32)), sums)
    return sums


@triton.jit
def _code_plane(
    x: Matrix, weight: tl.tensor, coded: Coded, mixing: tl.tensor, first: tl.tensor,
    IS_SECOND: tl.constexpr, L: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A tile has a row for each token and outer slice. `coded.hadamard` orders its channels."""
    HEIGHT: tl.constexpr = L.rows * L.held
    row, column = tl.arange(0, HEIGHT)[:, None], tl.arange(0, _SLICE)[None, :]
    token, channel = first + row // L.held, row % L.held * (S.inner * _SLICE) + column
    is_inside = (token < revealed(x.rows)) & (row % L.held < S.outer)
    tiles = ()
    for i in tl.static_range(S.inner):
        own = channel + i * _SLICE
        floats = load_floats(
            x.data + token.to(tl.int64) * L.inputs + own, is_inside & (own < L.inputs)
        )
        gains = tl.load(_floats(weight, S.gains) + own, row % L.held < S.outer, other=0.0)
        tiles = tiles + (floats * gains,)
    for stage in tl.static_range(4):
        if 1 << stage < S.inner:
            tiles = _butterflies(tiles, 1 << stage, S.inner)

    within = tl.load(coded.hadamard + tl.arange(0, _SLICE)[:, None] * _SLICE + column)
    across = tl.load(mixing + row * HEIGHT + tl.arange(0, HEIGHT)[None, :])
    UNIT: tl.constexpr = (S.inner * _SLICE) ** -0.5
    at = coded.codes + token.to(tl.int64) * L.padded + channel
    rotated = ()
    sizes, are_finite = tl.zeros([HEIGHT], tl.float32), tl.full([HEIGHT], 1, tl.int32)
    for i in tl.static_range(S.inner):
        tile = _product(tiles[i], within, IS_SECOND)
        if L.rows > 1:  # The zeros between tokens would not stop a NaN.
            are_finite &= row_sizes(tile)[1].to(tl.int32)
            tile = tl.where(are_finite[:, None] != 0, tile, 0.0)
        tile = _product(across, tile, IS_SECOND) * UNIT
        if IS_SECOND:
            step = tl.load(coded.steps + token, is_inside, other=0.0)
            tile -= tl.load(at + i * _SLICE, is_inside, other=0).to(tl.float32) * step
        own_sizes, is_finite = row_sizes(tile)
        sizes, are_finite = tl.maximum(sizes, own_sizes), are_finite & is_finite.to(tl.int32)
        rotated = rotated + (tile,)

    steps = tl.maximum(tl.max(tl.reshape(sizes, [L.rows, L.held]), 1), 1e-35) / 127
    steps = tl.where(tl.min(tl.reshape(are_finite, [L.rows, L.held]), 1) != 0, steps, float("nan"))
    per_step = tl.reshape(tl.broadcast_to((1 / steps)[:, None], [L.rows, L.held]), [HEIGHT])
    squares, tokens = tl.zeros([HEIGHT], tl.float32), first + tl.arange(0, L.rows)
    if IS_SECOND:
        at += coded.first_weight.to(tl.int64) * L.padded
    for i in tl.static_range(S.inner):
        scaled = rotated[i] * per_step[:, None]
        tl.store(at + i * _SLICE, encode(scaled, "int8", L), is_inside)
        squares += tl.sum(scaled * scaled, 1)
    if IS_SECOND:
        tl.store(coded.steps + coded.first_weight + tokens, steps)
    else:
        tl.store(coded.steps + tokens, steps)
        tl.store(coded.squares + tokens, tl.sum(tl.reshape(squares, [L.rows, L.held]), 1))
        tl.store(coded.margins + tokens, 0)


@triton.jit
def code_tokens(
    x: Matrix, weight: tl.tensor, coded: Coded, mixing: tl.tensor, L: tl.constexpr, S: tl.constexpr
) -> None:
    _code_plane(x, weight, coded, mixing, tl.program_id(0) * L.rows, False, L, S)


@triton.jit
def code_remainders(
    x: Matrix, weight: tl.tensor, coded: Coded, mixing: tl.tensor, L: tl.constexpr, S: tl.constexpr
) -> None:
    """Most programs find no unresolved token."""
    first = tl.program_id(0) * L.rows
    if tl.min(tl.load(coded.margins + first + tl.arange(0, L.rows)), 0) < 0:
        _code_plane(x, weight, coded, mixing, first, True, L, S)


@triton.jit
def _weight_codes(
    weight: tl.tensor, first: tl.tensor, depth: tl.tensor, ROWS: tl.constexpr, L: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[output, channel]. Past the last band, it repeats that."""
    rows, words = first + tl.arange(0, ROWS), depth // 4 + tl.arange(0, L.depth // 4)
    bands = tl.minimum(rows // _BAND, (L.outputs - 1) // _BAND).to(tl.int64)
    starts = bands * (L.padded // 4 * _BAND) + rows % _BAND
    at = weight.to(tl.pointer_type(tl.int32)) + S.codes + starts[:, None] + words[None, :] * _BAND
    signed = tl.load(at) ^ _OFFSETS
    even = tl.join(signed.to(tl.int8), (signed >> 16).to(tl.int8))
    odd = tl.join((signed >> 8).to(tl.int8), (signed >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), [ROWS, L.depth])


@triton.jit
def multiply_codes(
    weight: tl.tensor, coded: Coded, token_map: tl.tensor, bias: tl.tensor, out: Matrix,
    noise_limit: tl.tensor, L: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """The weights go on the left, which Hopper can take from registers."""
    first_token, first_output = own_tile(L)
    sums = tl.zeros([L.tile_outputs, L.tile_tokens], tl.int32)
    for depth in range(0, L.padded, L.depth):
        w = _weight_codes(weight, first_output, depth, L.tile_outputs, L, S)
        x = load_codes(coded, token_map, first_token, depth, L.tile_tokens, L)
        sums = tl.dot(w, tl.trans(x), sums, out_dtype=tl.int32)
    outputs = first_output + tl.arange(0, L.tile_outputs)
    steps = tl.load(_floats(weight, S.steps) + outputs, outputs < L.outputs, other=1.0)
    shares = steps * tl.load(
        _floats(weight, S.inverse_sizes) + outputs, outputs < L.outputs, other=0.0
    )
    squares = tl.sum(tl.where(shares > 0, 1 / (shares * shares), 0.0), 0)
    write_tile(tl.trans(sums), coded, steps, squares, bias, out, noise_limit, L)


@triton.jit
def widen_codes(
    weight: tl.tensor, coded: Coded, bias: tl.tensor, out: Matrix, L: tl.constexpr, S: tl.constexpr
) -> None:
    """Multiplies both planes of the unresolved tokens. Most programs find none."""
    first, unresolved, first_output = unresolved_tokens(coded, out, L)
    count = tl.sum(unresolved, 0)
    if count == 0:
        return
    outputs, ranks = first_output + tl.arange(0, WIDENED_OUTPUTS), tl.cumsum(unresolved, 0)
    steps = tl.load(_floats(weight, S.steps) + outputs, outputs < L.outputs, other=0.0)
    for done in range(0, count, WIDENED_AT_ONCE):
        wanted = done + tl.arange(0, WIDENED_AT_ONCE)
        rows = first + place_of(ranks, tl.minimum(wanted, count - 1))
        both = tl.interleave(rows, rows + coded.first_weight)
        sums = tl.zeros([2 * WIDENED_AT_ONCE, WIDENED_OUTPUTS], tl.int32)
        for depth in range(0, L.padded, L.depth):
            channels = depth + tl.arange(0, L.depth)
            x = tl.load(coded.codes + both.to(tl.int64)[:, None] * L.padded + channels[None, :])
            w = _weight_codes(weight, first_output, depth, WIDENED_OUTPUTS, L, S)
            sums = tl.dot(x, tl.trans(w), sums, out_dtype=tl.int32)
        planes = sums.to(tl.float32) * tl.load(coded.steps + both)[:, None]
        y = tl.sum(tl.reshape(planes, [WIDENED_AT_ONCE, 2, WIDENED_OUTPUTS]), 1) * steps[None, :]
        write_rows(y, rows, wanted < count, outputs, bias, out, L)

"""A linear layer, X W^T + b: balance the channels, quantize both sides, multiply, and widen.

Each call quantizes float weights again. That costs one pass over them, and leaves no codes that
could go stale or take memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import INFINITY, INTERPRETED
from attn8.backends.triton.kernels.formats import (
    binade,
    encode,
    inverse_binade,
    load_floats,
    store_floats,
)
from attn8.backends.triton.kernels.places import revealed
from attn8.backends.triton.kernels.rotation import BLOCK, load_hadamard, rotate, store_hadamard

BALANCED = tl.constexpr(64)  # Channels for each program of `balance`.
_WIDENED_BITS = tl.constexpr(10)
# For each program of `widen`.
WIDENED_TOKENS, WIDENED_OUTPUTS = tl.constexpr(1 << _WIDENED_BITS.value), tl.constexpr(64)
WIDENED_AT_ONCE = tl.constexpr(32)
_SAMPLED_ROWS = tl.constexpr(64)
_QUIETEST_COLUMN = tl.constexpr(1 / 16)  # Of the mean: the sample may have missed its peaks.
_GROUP = tl.constexpr(8)  # Tiles of tokens that take turns, so that their weights stay in L2.
_RMS_PER_MEAN = tl.constexpr(1.2533)  # Of a Gaussian's magnitude.
# A token's margin is summed as an integer, which no order of additions changes.
_MARGIN_UNIT = tl.constexpr(2.0**16)
# The most that a tile of outputs counts, so that a few loud ones cannot hide the others.
_MOST_MARGIN = tl.constexpr(3.0)
_NOT_FINITE = tl.constexpr(-4 * 2**16)


class Matrix(NamedTuple):
    """The tokens, the weights or the outputs, as the caller holds them. Strides are in elements."""

    data: Any
    rows: int  # Disguised.
    row: int
    column: int


class Coded(NamedTuple):
    """The rows of the tokens and then those of the weights. Each part is padded to whole tiles."""

    codes: Any  # [row, padded channel]
    steps: Any
    squares: Any  # The sum over a row's codes. NaN for a row that is not finite.
    gains: Any  # For each channel: a power of two that multiplies X and divides W.
    margins: Any  # For each token: negative if 8 bits cannot resolve its outputs.
    hadamard: Any
    first_weight: Any  # With converted weights: the first row of the tokens' second plane.


class Layer(NamedTuple):
    """What the kernels are specialised on. Every field is a tl.constexpr."""

    inputs: Any
    outputs: Any
    padded: Any  # The inputs, in whole steps of `depth`.
    depth: Any  # Channels that are multiplied at once.
    held: Any  # The inputs, up to a power of two.
    rows: Any  # That a program quantizes at once.
    tile_tokens: Any
    tile_outputs: Any


@triton.jit
def read(x: Matrix, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return load_floats(x.data + rows.to(tl.int64) * x.row + columns.to(tl.int64) * x.column, inside)


@triton.jit
def _sizes(weights: Matrix, columns: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """The mean magnitude of each column, over a sample of the rows."""
    rows = (tl.arange(0, _SAMPLED_ROWS) * L.outputs // _SAMPLED_ROWS)[:, None]
    sizes = tl.abs(read(weights, rows, columns[None, :], (columns < L.inputs)[None, :]))
    return tl.sum(tl.where(sizes < INFINITY, sizes / _SAMPLED_ROWS, 0.0), 0)


@triton.jit
def balance(weights: Matrix, coded: Coded, L: tl.constexpr) -> None:
    """A loud input tends to meet quiet weights. The two share that difference."""
    columns = tl.program_id(0) * BALANCED + tl.arange(0, BALANCED)
    usual = tl.sum(_sizes(weights, tl.arange(0, 32) * L.inputs // 32, L) / 32, 0)
    relative = tl.where(usual > 1e-30, _sizes(weights, columns, L) / usual, 1.0)
    # The factor makes it the nearest power of two.
    tl.store(coded.gains + columns, binade(tl.sqrt(2 * tl.maximum(relative, _QUIETEST_COLUMN))))
    if tl.program_id(0) == 0:
        store_hadamard(coded.hadamard)


@triton.jit
def _quantize_rows(
    x: Matrix, coded: Coded, first: tl.tensor, programs: tl.tensor, IS_WEIGHTS: tl.constexpr,
    L: tl.constexpr,
) -> None:  # fmt: skip
    channels = tl.arange(0, L.held)[None, :]
    gains = tl.load(coded.gains + channels, channels < L.padded, other=1.0)
    gains, hadamard = (
        inverse_binade(gains) if IS_WEIGHTS else gains,
        load_hadamard(coded.hadamard, BLOCK),
    )
    for start in tl.range(first * L.rows, revealed(x.rows), programs * L.rows, num_stages=2):
        rows = start + tl.arange(0, L.rows)
        wanted = rows < revealed(x.rows)
        floats = read(x, rows[:, None], channels, wanted[:, None] & (channels < L.inputs))
        rotated, unit = rotate(floats * gains, hadamard)
        steps = tl.maximum(tl.max(tl.abs(rotated), 1), 1e-35) / 127
        scaled = rotated * (1 / steps)[:, None]
        to = (rows + coded.first_weight if IS_WEIGHTS else rows).to(tl.int64)
        codes = encode(scaled, "int8", L)
        tl.store(coded.codes + to[:, None] * L.padded + channels, codes, channels < L.padded)
        tl.store(coded.steps + to, steps * unit)
        tl.store(coded.squares + to, tl.sum(scaled * scaled, 1))
        if not IS_WEIGHTS:
            tl.store(coded.margins + rows, 0)


@triton.jit
def quantize(
    tokens: Matrix, weights: Matrix, coded: Coded, token_programs: tl.tensor, L: tl.constexpr
) -> None:
    """The first programs share the tokens, and the others the weights."""
    program, split = tl.program_id(0), revealed(token_programs)
    if program < split:
        _quantize_rows(tokens, coded, program, split, False, L)
    else:
        _quantize_rows(weights, coded, program - split, tl.num_programs(0) - split, True, L)


@triton.jit
def load_codes(
    coded: Coded, tile_map: tl.tensor, first: tl.tensor, depth: tl.tensor, ROWS: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if tile_map is not None:
        return tile_map.load([first, depth])
    else:
        start = coded.codes + first.to(tl.int64) * L.padded + depth
        return tl.load(start + (tl.arange(0, ROWS)[:, None] * L.padded + tl.arange(0, L.depth)))


@triton.jit
def _margins(
    signal: tl.tensor, token_squares: tl.tensor, weight_squares: tl.tensor, count: tl.tensor,
    limit: tl.tensor, L: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`signal` is the sum of a tile's magnitudes. Rounding a code adds a variance of 1 / 12."""
    noise = tl.sqrt((token_squares + weight_squares / count) / 12)
    margin = signal * (_RMS_PER_MEAN * limit) / (noise * count) - 1
    margin = tl.where(token_squares * weight_squares == 0, 0.0, tl.minimum(margin, _MOST_MARGIN))
    counted = (margin * (count * (_MARGIN_UNIT / L.outputs))).to(tl.int32)
    return tl.where(noise < INFINITY, counted, _NOT_FINITE)


@triton.jit
def own_tile(L: tl.constexpr) -> tl.tuple:
    """The first token and output. There is one program for each tile of the output."""
    ACROSS: tl.constexpr = (L.outputs + L.tile_outputs - 1) // L.tile_outputs
    group, place = tl.program_id(0) // (_GROUP * ACROSS), tl.program_id(0) % (_GROUP * ACROSS)
    height = tl.minimum(tl.num_programs(0) // ACROSS - group * _GROUP, _GROUP)
    return (group * _GROUP + place % height) * L.tile_tokens, place // height * L.tile_outputs


@triton.jit
def multiply(
    coded: Coded, token_map: tl.tensor, weight_map: tl.tensor, bias: tl.tensor, out: Matrix,
    noise_limit: tl.tensor, L: tl.constexpr,
) -> None:  # fmt: skip
    first_token, first_output = own_tile(L)
    first_weight = coded.first_weight + first_output
    sums = tl.zeros([L.tile_tokens, L.tile_outputs], tl.int32)
    for depth in range(0, L.padded, L.depth):
        x = load_codes(coded, token_map, first_token, depth, L.tile_tokens, L)
        w = load_codes(coded, weight_map, first_weight, depth, L.tile_outputs, L)
        sums = tl.dot(x, tl.trans(w), sums, out_dtype=tl.int32)
    own = tl.arange(0, L.tile_outputs)
    is_output = first_output + own < L.outputs
    steps = tl.load(coded.steps + first_weight + own, is_output, other=1.0)
    squares = tl.load(coded.squares + first_weight + own, is_output, other=0.0)
    write_tile(sums, coded, steps, tl.sum(squares, 0), bias, out, noise_limit, L)


@triton.jit
def write_tile(
    sums: tl.tensor, coded: Coded, steps: tl.tensor, squares: tl.tensor, bias: tl.tensor,
    out: Matrix, noise_limit: tl.tensor, L: tl.constexpr,
) -> None:  # fmt: skip
    """`steps` are those of the tile's weights, and `squares` is the sum over all their codes."""
    first_token, first_output = own_tile(L)
    tokens = first_token + tl.arange(0, L.tile_tokens)
    outputs = first_output + tl.arange(0, L.tile_outputs)
    is_token, is_output = tokens < revealed(out.rows), outputs < L.outputs
    token_steps = tl.load(coded.steps + tokens, is_token, other=1.0)
    products = sums.to(tl.float32)
    if L.outputs % L.tile_outputs:
        products = tl.where(is_output[None, :], products, 0.0)
    signal = tl.sum(tl.abs(products), 1)
    y = products * token_steps[:, None] * steps[None, :]
    if bias is not None:  # It may cancel what the products have in common.
        y += load_floats(bias + outputs, is_output)[None, :]
        per_step = tl.where(steps > 0, 1 / steps, 0.0)
        signal = tl.minimum(signal, tl.sum(tl.abs(y) * per_step[None, :], 1) / token_steps)
    at = out.data + tokens.to(tl.int64)[:, None] * L.outputs + outputs[None, :]
    _store(at, y, is_token[:, None] & is_output[None, :])

    count = tl.minimum(L.outputs - first_output, L.tile_outputs).to(tl.float32)
    token_squares = tl.load(coded.squares + tokens, is_token, other=0.0)
    margins = _margins(signal, token_squares, squares, count, noise_limit, L)
    tl.atomic_add(coded.margins + tokens, margins, is_token, sem="relaxed")


@triton.jit
def _store(at: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    """As in torch, what float16 cannot hold becomes infinite."""
    if at.dtype.element_ty == tl.bfloat16 and INTERPRETED:
        store_floats(at, x, inside)
    else:
        tl.store(at, x, inside)


@triton.jit
def _float_products(
    tokens: Matrix, weights: Matrix, rows: tl.tensor, outputs: tl.tensor, AS: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    sums = tl.zeros([rows.shape[0], outputs.shape[0]], tl.float32)
    STEP: tl.constexpr = 1024 // AS.primitive_bitwidth
    for depth in tl.range(0, L.inputs, STEP, num_stages=3):
        channels = (depth + tl.arange(0, STEP))[None, :]
        x = read(tokens, rows[:, None], channels, channels < L.inputs).to(AS)
        w = read(weights, outputs[:, None], channels, channels < L.inputs).to(AS)
        sums = tl.dot(x, tl.trans(w), sums, input_precision="ieee")
    return sums


@triton.jit
def place_of(ranks: tl.tensor, nth: tl.tensor) -> tl.tensor:
    """Bisects for the first rank above each `nth`."""
    place = tl.zeros_like(nth)
    for bit in tl.static_range(_WIDENED_BITS - 1, -1, -1):
        later = place + (1 << bit)
        place = tl.where(tl.gather(ranks, later - 1, 0) <= nth, later, place)
    return place


@triton.jit
def unresolved_tokens(coded: Coded, out: Matrix, L: tl.constexpr) -> tl.tuple:
    """Of a program that widens: its first token, which of its tokens are, and its first output."""
    ACROSS: tl.constexpr = (L.outputs + WIDENED_OUTPUTS - 1) // WIDENED_OUTPUTS
    first = tl.program_id(0) // ACROSS * WIDENED_TOKENS
    own = first + tl.arange(0, WIDENED_TOKENS)
    margins = tl.load(coded.margins + own, own < revealed(out.rows), other=0)
    return first, (margins < 0).to(tl.int32), tl.program_id(0) % ACROSS * WIDENED_OUTPUTS


@triton.jit
def write_rows(
    y: tl.tensor, rows: tl.tensor, is_wanted: tl.tensor, outputs: tl.tensor, bias: tl.tensor,
    out: Matrix, L: tl.constexpr,
) -> None:  # fmt: skip
    if bias is not None:
        y += load_floats(bias + outputs, outputs < L.outputs)[None, :]
    at = out.data + rows.to(tl.int64)[:, None] * L.outputs + outputs[None, :]
    _store(at, y, is_wanted[:, None] & (outputs < L.outputs)[None, :])


@triton.jit
def widen(
    tokens: Matrix, weights: Matrix, coded: Coded, bias: tl.tensor, out: Matrix, L: tl.constexpr
) -> None:
    """Multiplies the unresolved tokens again, in floats. Most programs find none."""
    AS: tl.constexpr = out.data.dtype.element_ty if not INTERPRETED else tl.float32
    first, unresolved, first_output = unresolved_tokens(coded, out, L)
    count = tl.sum(unresolved, 0)
    if count == 0:
        return
    outputs, ranks = first_output + tl.arange(0, WIDENED_OUTPUTS), tl.cumsum(unresolved, 0)
    for done in range(0, count, WIDENED_AT_ONCE):
        wanted = done + tl.arange(0, WIDENED_AT_ONCE)
        rows = first + place_of(ranks, tl.minimum(wanted, count - 1))
        y = _float_products(tokens, weights, rows, tl.minimum(outputs, L.outputs - 1), AS, L)
        write_rows(y, rows, wanted < count, outputs, bias, out, L)

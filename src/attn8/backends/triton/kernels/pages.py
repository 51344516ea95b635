"""Multiplies by one block of a cache where it lies. numerics/page_codes.py has the format."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import INFINITY
from attn8.backends.triton.kernels.formats import load_floats
from attn8.numerics import page_codes

PAGE = tl.constexpr(page_codes.PAGE)
_CHUNK = tl.constexpr(16)  # Terms of a float32 product that are held at once.
_HALF_TOP = tl.constexpr(2.0**14)


class Channels(NamedTuple):
    """Of the keys or of the values. Every field is a tl.constexpr."""

    width: Any
    padded: Any  # As in a page.
    held: Any  # A power of two.
    is_key: Any


class Block(NamedTuple):
    header: Any
    body: Any
    bits: Any


class Rows(NamedTuple):
    """Floats that lie in the caller's layout: the queries, or a page's worth of open tokens."""

    start: Any
    first: Any
    count: Any
    row: Any
    column: Any


@triton.jit
def block_at(table: tl.tensor, index: tl.tensor) -> Block:
    header, body = tl.load(table + 3 * index), tl.load(table + 3 * index + 1)
    return Block(
        tl.multiple_of(header.to(tl.pointer_type(tl.uint8)), 16),
        tl.multiple_of(body.to(tl.pointer_type(tl.uint8)), 16),
        tl.load(table + 3 * index + 2).to(tl.int32),
    )


@triton.jit
def lows_and_steps(block: Block, channels: tl.tensor, C: tl.constexpr) -> tl.tuple:
    lows = block.header.to(tl.pointer_type(tl.float32))
    steps = (block.header + 4 * C.padded).to(tl.pointer_type(tl.bfloat16))
    inside = channels < C.padded
    return tl.load(lows + channels, inside, other=0.0), load_floats(steps + channels, inside)


@triton.jit
def _sizes(block: Block, tokens: tl.tensor, C: tl.constexpr) -> tl.tensor:
    sizes = (block.header + 6 * C.padded).to(tl.pointer_type(tl.bfloat16))
    return load_floats(sizes + tokens, tokens < PAGE)


@triton.jit
def _narrow_codes(block: Block, C: tl.constexpr) -> tl.tuple:
    """Codes of 4 or 8 bits less their middle, which float16 holds exactly; and that middle."""
    tokens, channels = tl.arange(0, PAGE), tl.arange(0, C.held)
    pairs = (block.bits == 4).to(tl.int32)
    if C.is_key:
        rows = channels[:, None]
        stored = tl.load(block.body + (rows >> pairs) * PAGE + tokens[None, :], rows < C.padded, 0)
    else:
        rows, columns = tokens[:, None], channels[None, :]
        stored = tl.load(block.body + (rows >> pairs) * C.padded + columns, columns < C.padded, 0)
    codes = (stored.to(tl.int16) >> ((rows & pairs) * 4).to(tl.int16)) & (255 >> 4 * pairs)
    middle = (128 >> 4 * pairs).to(tl.float32)
    # In the mantissa of 1024, an integer is added to it.
    floats = (codes | 0x6400).to(tl.int16).to(tl.float16, bitcast=True)
    return floats - (1024 + middle).to(tl.float16), middle


@triton.jit
def _in_half(x: tl.tensor) -> tl.tuple:
    """Float16, and each row's unit."""
    unit = tl.maximum(tl.max(tl.abs(x), 1), 1e-30)[:, None] / _HALF_TOP
    return (x * (1 / unit)).to(tl.float16), unit


@triton.jit
def narrow_scores(query: tl.tensor, block: Block, C: tl.constexpr) -> tl.tensor:
    lows, steps = lows_and_steps(block, tl.arange(0, C.held), C)
    codes, middle = _narrow_codes(block, C)
    stepped, unit = _in_half(query * steps[None, :])
    offsets = tl.sum(query * (lows + middle * steps)[None, :], 1)
    return tl.dot(stepped, codes) * unit + offsets[:, None]


@triton.jit
def narrow_sums(weights: tl.tensor, block: Block, C: tl.constexpr) -> tl.tensor:
    lows, steps = lows_and_steps(block, tl.arange(0, C.held), C)
    codes, middle = _narrow_codes(block, C)
    sized, unit = _in_half(weights * _sizes(block, tl.arange(0, PAGE), C)[None, :])
    offsets = (tl.sum(sized.to(tl.float32), 1)[:, None] * unit) * (lows + middle * steps)[None, :]
    return tl.dot(sized, codes) * unit * steps[None, :] + offsets


@triton.jit
def _floats(
    block: Block, opened: Rows, tokens: tl.tensor, channels: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """[token, channel], from a block of 16 or 32 bits, or else from the open tokens."""
    inside = (channels < C.width)[None, :]
    if block is None:
        own = (opened.first + tokens)[:, None]
        at = opened.start + own.to(tl.int64) * opened.row
        x = load_floats(at + channels[None, :] * opened.column, inside & (own < opened.count))
    else:
        by_token = tokens[:, None] * C.padded + channels[None, :]
        if block.bits == 32:
            x = tl.load(block.body.to(tl.pointer_type(tl.float32)) + by_token, inside, other=0.0)
        else:
            lows, steps = lows_and_steps(block, channels, C)
            offsets = channels[None, :] * PAGE + tokens[:, None] if C.is_key else by_token
            codes = tl.load(block.body.to(tl.pointer_type(tl.uint16)) + offsets, inside, other=0)
            x = codes.to(tl.float32) * steps[None, :] + lows[None, :]
            if not C.is_key:
                x *= _sizes(block, tokens, C)[:, None]
    return x


@triton.jit
def read_query(query: Rows, channels: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Its `start` and `first` are those of each row."""
    inside = (query.first < query.count)[:, None] & (channels < C.width)[None, :]
    return load_floats(query.start[:, None] + channels.to(tl.int64)[None, :] * query.column, inside)


@triton.jit
def fine_scores(query: Rows, block: Block, opened: Rows, C: tl.constexpr) -> tl.tensor:
    scores = tl.zeros([query.first.shape[0], PAGE], tl.float32)
    for first in range(0, C.padded, _CHUNK):
        channels = first + tl.arange(0, _CHUNK)
        keys = tl.trans(_floats(block, opened, tl.arange(0, PAGE), channels, C))
        scores = tl.dot(read_query(query, channels, C), keys, scores, input_precision="ieee")
    return scores


@triton.jit
def fine_sums(
    weights: tl.tensor, seen: tl.tensor, block: Block, opened: Rows, C: tl.constexpr
) -> tl.tensor:
    """A token that is not finite spoils only the rows that see it."""
    ROWS: tl.constexpr = weights.shape[0]
    sums = tl.zeros([ROWS, C.held], tl.float32)
    chunks = tl.reshape(tl.where(seen, weights, -1.0), [ROWS, PAGE // _CHUNK, _CHUNK])
    for chunk in range(PAGE // _CHUNK):
        is_own = (tl.arange(0, PAGE // _CHUNK) == chunk)[None, :, None]
        own = tl.sum(tl.where(is_own, chunks, 0.0), 1)
        x = _floats(block, opened, tl.arange(0, _CHUNK) + chunk * _CHUNK, tl.arange(0, C.held), C)
        finite = tl.min((tl.abs(x) < INFINITY).to(tl.int32), 1) > 0
        own = tl.where(own < 0, 0.0, tl.where(finite[None, :], own, float("nan")))
        sums = tl.dot(own, tl.where(finite[:, None], x, 0.0), sums, input_precision="ieee")
    return sums

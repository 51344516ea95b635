"""Codes Q, K and V for FlashAttention: E4M3, with one descale for each key head.

FP8 needs its scale only roughly, so a sample guesses it and one pass codes the tokens. A second
launch codes again any head whose guess was far off, and otherwise ends at once.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import INTERPRETED, TILE, Extent, Source, Strided
from attn8.backends.triton.kernels.formats import binade, encode, row_sizes
from attn8.backends.triton.kernels.places import locate, revealed, span
from attn8.backends.triton.kernels.rotation import load_hadamard, rotate, store_hadamard
from attn8.backends.triton.kernels.sources import read_keys, read_queries, read_values
from attn8.backends.triton.kernels.statistics import sample_head

ROWS = tl.constexpr(64)  # Of one program.
_TOP = tl.constexpr(448.0)
_USUAL_CODE = tl.constexpr(
    4.0
)  # It leaves room for tokens 20 times as large, or 100 times smaller.
_LEAST_TOP = tl.constexpr(2.0)  # Under such a largest code, the usual ones would be subnormal.


class Coded(NamedTuple):
    """The codes are [batch, token, head, channel]."""

    query_codes: Any
    key_codes: Any
    value_codes: Any
    conditioning: Any  # [batch and key head, the keys' centre and the balance, channel]
    scales: Any  # [the guessed descale, the largest size and the final descale; Q, K and V; head]
    scale_stride: int
    hadamard: Any


@triton.jit
def _scale_at(coded: Coded, row: tl.tensor, KIND: tl.constexpr, OF: tl.constexpr) -> tl.tensor:
    return coded.scales + (3 * KIND + OF) * coded.scale_stride + row


@triton.jit
def guess_scales(
    coded: Coded, extent: Extent, query: Source, key: Source, value: Source, cos: Strided,
    sin: Strided, R: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each batch item and key head."""
    row, channels = tl.program_id(0).to(tl.int64), tl.arange(0, R.width)
    centre, query_root, key_root, values = sample_head(extent, query, key, value, cos, sin, None, R)
    tl.store(coded.conditioning + row * 2 * R.width + channels, centre)
    tl.store(coded.conditioning + (row * 2 + 1) * R.width + channels, key_root / query_root)
    balanced = tl.sum(query_root * key_root / R.width, 0)
    usual = (balanced, balanced, tl.sum(row_sizes(values)[0] / (3 * values.shape[0]), 0))
    for operand in tl.static_range(3):
        tl.store(_scale_at(coded, row, 0, operand), tl.maximum(usual[operand] / _USUAL_CODE, 1e-30))
        tl.store(_scale_at(coded, row, 1, operand), 0.0)
    if row == 0:
        store_hadamard(coded.hadamard)


@triton.jit
def _descale(coded: Coded, row: tl.tensor, is_second: tl.tensor, OF: tl.constexpr) -> tl.tuple:
    """And whether this launch codes with it."""
    guess = tl.load(_scale_at(coded, row, 0, OF))
    largest = tl.load(_scale_at(coded, row, 1, OF), is_second, other=0.0)
    is_off = (largest > _TOP * guess) | ((largest > 0) & (largest < _LEAST_TOP * guess))
    descale = tl.where(is_off, tl.maximum(binade(largest) / 128, 1e-37), guess)
    tl.store(_scale_at(coded, row, 2, OF), descale, is_second)
    return descale, is_off | (is_second == 0)


@triton.jit
def _store(
    to: tl.tensor, x: tl.tensor, unit: tl.tensor, usable: tl.tensor, descale: tl.tensor,
    largest: tl.tensor, wanted: tl.tensor, R: tl.constexpr,
) -> None:  # fmt: skip
    """Rows that are not finite or not usable become NaN."""
    sizes, finite = row_sizes(x)
    sizes, finite = tl.where(wanted, sizes * unit, 0.0), finite & usable
    # Floats that are not negative have the order of their bits.
    bits = tl.max(sizes, 0).to(tl.int32, bitcast=True)
    tl.atomic_max(largest.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")
    codes = encode(x * tl.where(finite, unit / descale, float("nan"))[:, None], "fp8", R)
    codes = codes.to(tl.uint8, bitcast=True)
    if INTERPRETED:  # It has no NaN in FP8.
        codes = tl.where(finite[:, None], codes, 127).to(tl.uint8)
    tl.store(to[:, None] + tl.arange(0, R.width)[None, :], codes, wanted[:, None])


@triton.jit
def _tokens_of(axis: tl.tuple, heads: tl.tensor, program: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """Which tokens a program reads, and where their codes go."""
    head, batch, first = locate(axis, program // (TILE // ROWS))
    tokens = first + program % (TILE // ROWS) * ROWS + tl.arange(0, ROWS)
    length = span(axis, batch)[2]
    places = ((batch.to(tl.int64) * length + tokens) * heads + head) * R.width
    return (batch, head, tokens, tokens < length), places


@triton.jit
def _conditioning(coded: Coded, row: tl.tensor, R: tl.constexpr) -> tl.tuple:
    at = coded.conditioning + row.to(tl.int64) * 2 * R.width + tl.arange(0, R.width)
    return tl.load(at)[None, :], tl.load(at + R.width)[None, :]


@triton.jit
def _code_queries(
    coded: Coded, extent: Extent, query: Source, cos: Strided, sin: Strided, program: tl.tensor,
    is_second: tl.tensor, R: tl.constexpr,
) -> None:  # fmt: skip
    which, places = _tokens_of(extent.queries, extent.key_heads * extent.group, program, R)
    row = which[0] * extent.key_heads + which[1] // extent.group
    descale, codes_now = _descale(coded, row, is_second, 0)
    if codes_now:
        x = read_queries(query, extent, cos, sin, which, R) * _conditioning(coded, row, R)[1]
        x, unit = rotate(x, load_hadamard(coded.hadamard, R.width))
        largest = _scale_at(coded, row, 1, 0)
        _store(coded.query_codes + places, x, unit, which[3], descale, largest, which[3], R)


@triton.jit
def _code_keys_and_values(
    coded: Coded, extent: Extent, key: Source, value: Source, cos: Strided, sin: Strided,
    program: tl.tensor, is_second: tl.tensor, R: tl.constexpr,
) -> None:  # fmt: skip
    """A weight of zero would not hide a value that is not finite, so its key carries the NaN."""
    which, places = _tokens_of(extent.keys, extent.key_heads, program, R)
    row = which[0] * extent.key_heads + which[1]
    key_descale, codes_keys = _descale(coded, row, is_second, 1)
    value_descale, codes_values = _descale(coded, row, is_second, 2)
    if codes_keys | codes_values:
        values, keys = (
            read_values(value, extent, which, R),
            read_keys(key, extent, cos, sin, which, R),
        )
        finite_values = row_sizes(values)[1]
        values = tl.where(finite_values[:, None], values, 0.0)
        to, largest = coded.value_codes + places, _scale_at(coded, row, 1, 2)
        _store(to, values, 1.0, which[3], value_descale, largest, which[3], R)

        centre, balance = _conditioning(coded, row, R)
        keys, unit = rotate((keys - centre) * (1 / balance), load_hadamard(coded.hadamard, R.width))
        to, largest = coded.key_codes + places, _scale_at(coded, row, 1, 1)
        _store(to, keys, unit, finite_values, key_descale, largest, which[3], R)


@triton.jit
def code_heads(
    coded: Coded, extent: Extent, query: Source, key: Source, value: Source, cos: Strided,
    sin: Strided, launch: tl.tensor, R: tl.constexpr,
) -> None:  # fmt: skip
    """Programs for the keys and values, and then for the queries. `launch` is 0 or 1, disguised."""
    program, is_second = tl.program_id(0), revealed(launch) == 1
    key_programs = extent.key_heads * revealed(extent.keys.slots) * (TILE // ROWS)
    if program < key_programs:
        _code_keys_and_values(coded, extent, key, value, cos, sin, program, is_second, R)
    else:
        _code_queries(coded, extent, query, cos, sin, program - key_programs, is_second, R)

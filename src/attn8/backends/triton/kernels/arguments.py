"""The bundles that the kernels take. Tensors arrive as pointers; strides are in elements.

No field may be called `values` or `type`: Triton's tuples keep those names for themselves. No tuple
within another may hold a 1, which Triton 3.6 loses.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton import knobs

# Tokens that share their notes: a slot of queries, or a tile of keys. A program's queries divide
# this, so neither the layout nor any decision depends on the schedule.
TILE = tl.constexpr(128)
INTERPRETED = tl.constexpr(knobs.runtime.interpret)
WORD = tl.constexpr(32)  # Bits of an integer.
SAMPLE = tl.constexpr(32)
LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)


class Strided(NamedTuple):
    """[batch, head, row, column]"""

    data: Any
    batch: int
    head: int
    row: int
    column: int


class Source(NamedTuple):
    """Q, K or V as the caller holds it. It begins as a Strided does."""

    data: Any
    batch: int
    head: int
    row: int
    column: int
    width: int
    descale: Any = None
    descale_batch: int | None = None
    descale_head: int | None = None
    descale_row: int | None = None
    block: int | None = None  # Zero for one descale per packed token.
    zero_point: float | None = None


class Axis(NamedTuple):
    """The queries or the keys of all sequences, and their slots in the workspace."""

    tokens: int  # Disguised, as are the slots.
    slots: int
    offsets: Any = None  # None for a plain batch.
    owners: Any = None  # For packed sequences, the sequence of each slot.


def disguised(count: int) -> int:
    """Triton would compile again for a count of 1, and for multiples of 16."""
    return 2 * count + 3


def count_of(disguise: int) -> int:
    return (disguise - 3) // 2


class Extent(NamedTuple):
    queries: Axis
    keys: Axis
    key_heads: int
    group: int
    left: int
    right: int
    bottom_right: int


class Parts(NamedTuple):
    """The workspace: offsets in units of 16 bytes as an argument, and pointers within a kernel."""

    key_codes: Any  # [tile, token, channel]
    value_codes: Any  # [tile, channel, token]
    query_codes: Any  # [slot, token, channel]
    wide_queries: Any  # [slot, plane, token, channel], in float16.
    wide_keys: Any
    # For each token.
    query_steps: Any  # With the keys' steps, they give scores in units of log2.
    wide_query_steps: Any  # These give natural units.
    query_terms: Any  # What centring the keys took from the scores.
    key_flaws: Any  # Zero, or NaN if not finite, or minus infinity if no query sees it.
    # For each slot or tile. The squares are typical ones, and at least a quarter of the largest.
    slot_step_squares: Any
    slot_norm_squares: Any
    tile_norm_squares: Any
    tile_is_regular: Any  # Full, finite, and with values of like sizes.
    tile_notes: Any  # A TileNotes for each.
    tile_lists: Any  # For each slot, on Hopper: see runs.list_of.
    # [sequence, key head, channel]
    key_centre: Any
    balance: Any  # Multiplies Q and divides K.
    inverse_balance: Any
    value_centre: Any
    value_unit: Any
    inverse_value_unit: Any
    hadamard: Any  # One for all.


class TileNotes(NamedTuple):
    """What the lean loop reads beside the codes. It lies together, so that one address serves."""

    value_sizes: Any  # For each token, relative to the tile's size.
    value_sums: Any  # For each channel, in int32: BIAS_BITS, and what weights of 128 give.
    key_step: Any
    log_size: Any
    wide_key_step: Any


NOTES_BESIDE_SUMS = tl.constexpr(TILE.value + 4)  # Floats, with padding to 16 bytes.


class Recipe(NamedTuple):
    """What a kernel is specialised on. Every field is a tl.constexpr."""

    width: Any  # Padded to a power of two, like value_width.
    value_width: Any
    query_dtype: Any  # Names from torch.
    key_dtype: Any
    value_dtype: Any
    rotary_width: Any
    interleaved: Any
    score_format: Any  # "int8" or "fp8", or "none" with only wide codes.
    value_format: Any  # "int8", "fp8" or "fp16"
    planes: Any  # Of the wide codes: none, float16, or that and its remainder.
    wide_is_centred: Any  # If not, wide codes are the caller's 16-bit numbers, unrounded.
    noise_limit: Any
    fp8: Any  # The chip's type for it, which may be float16.
    fp8_top: Any
    round_by_hand: Any  # Where no conversion to FP8 can be relied on.
    pass_through: Any  # Q, K and V are FP8 already, and keep their codes.
    operand_order: Any  # Whether V's keys are in the order of NVIDIA's matrix operands.


class Loop(NamedTuple):
    """What only attend is specialised on. Every field is a tl.constexpr."""

    rows: Any  # Queries and value channels of one program.
    channels: Any
    strip: Any  # The channels of one product.
    threads: Any
    stages: Any
    careful_stages: Any
    banded: Any
    mask_has_rows: Any
    has_ptx: Any
    lists_lean_tiles: Any  # For Hopper's own kernel, instead of attending to them.
    biased_products: Any  # Whether an accumulator's first value is free, unlike a conversion.

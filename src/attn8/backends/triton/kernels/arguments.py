"""The bundles that the kernels take. Tensors arrive as pointers; strides are in elements.

No field may be called `values` or `type`: Triton's tuples keep those names for themselves.
"""

from typing import Any, NamedTuple

import triton.language as tl

KEY_TILE = tl.constexpr(64)
QUERY_SLOT = tl.constexpr(128)  # Every query tile divides this, so no layout depends on the tile.
SAMPLE = tl.constexpr(32)
LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
INFINITY = tl.constexpr(float("inf"))


class Strided(NamedTuple):
    """[batch, head, row, column]"""

    data: Any
    batch: int
    head: int
    row: int
    column: int


class Source(NamedTuple):
    """Q, K or V as the caller holds it."""

    stored: Strided
    descale: Strided | None
    block: int  # Zero for one descale per packed token.
    zero_point: float
    width: int


class Rotary(NamedTuple):
    cos: Strided
    sin: Strided
    width: int


class Axis(NamedTuple):
    """The queries or the keys of all sequences, and their slots in the packed buffers."""

    tokens: int
    offsets: Any  # None for a plain batch.
    owners: Any  # For packed sequences, the sequence of each slot.
    slots: int


class Extent(NamedTuple):
    queries: Axis
    keys: Axis
    key_heads: int
    group: int
    left: int
    right: int
    bottom_right: int


class Statistics(NamedTuple):
    """One row per sequence and head."""

    query_centre: Any
    key_centre: Any
    value_centre: Any
    query_gain: Any
    key_gain: Any
    value_unit: Any
    grain: Any  # The largest step and squared norm of Q, then of K.


class Codes(NamedTuple):
    """[head, slot, ...]. A slot has room for the widest format that its head may get."""

    queries: Any  # [token, channel]
    keys: Any  # [token, channel]
    value_codes: Any  # [channel, token]
    query_steps: Any
    query_terms: Any
    key_steps: Any  # One per tile.
    key_terms: Any  # One row per query head.
    value_sizes: Any  # log2
    value_masses: Any  # 1 / size


class Recipe(NamedTuple):
    """What a kernel is specialised on. Every field is a tl.constexpr."""

    width: Any  # Padded to a power of two, like value_width.
    value_width: Any
    query_dtype: Any  # Names from torch.
    key_dtype: Any
    value_dtype: Any
    interleaved: Any
    score_format: Any  # "int8", "fp8" or "fp16"
    value_format: Any  # "fp8" or "fp16"
    fp8_top: Any  # The largest number of the chip's FP8.
    round_by_hand: Any  # Where no conversion to FP8 can be relied on.
    pass_through: Any  # Q, K and V are FP8 already, and keep their codes.
    sizes_join_late: Any
    room: Any  # Codes of Q or K that fit the space of one; likewise for V.
    value_room: Any
    heads: Any  # "all", or under auto "narrow" or "wide".

"""What a graph is lowered to: native steps on each token's numbers, and Python between them."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch

from attn8.blocks.graph import BATCH, TOKENS, Shape

# An axis of tokens is BATCH, TOKENS or this. Any other is its size and stride in a token's row.
ALL_TOKENS = "batch and tokens"
Axis = str | tuple[int, int]


class Register(NamedTuple):
    """One of a running block's operands, or the result of a stage or of a Python call."""

    number: int


@dataclass(eq=False)
class Slot:
    """Some numbers for each token."""

    width: int
    # The register whose second axis counts the tokens. None if all tokens have the same numbers.
    sequence: Register | None
    source: Register | None = None  # That holds them as [batch, tokens, width], if steps do not.
    # The source's type, if the program has made it and it is contiguous, so that views will do.
    own_dtype: torch.dtype | None = None


class Value(NamedTuple):
    """A view of a slot."""

    slot: Slot
    axes: tuple[Axis, ...]
    offset: int = 0

    @classmethod
    def dense(cls, slot: Slot, shape: Shape, offset: int = 0) -> "Value":
        axes: list[Axis] = []
        for place, dim in enumerate(shape):
            if isinstance(dim, int):
                axes.append((dim, width_of(shape[place + 1 :])))
            elif BATCH in dim.names:
                axes.append(BATCH if len(dim.names) == 1 else ALL_TOKENS)
            else:
                axes.append(TOKENS)
        return cls(slot, tuple(axes), offset)

    @property
    def is_dense(self) -> bool:
        """Whether a token's numbers lie side by side, in order."""
        own = [x for x in self.axes if not isinstance(x, str) and x[0] > 1]
        return all(x[1] == prod(size for size, _ in own[i + 1 :]) for i, x in enumerate(own))

    def channels(self, axis: int) -> tuple[int, int]:
        own = self.axes[axis]
        assert not isinstance(own, str)
        return own

    def narrowed(self, axis: int, start: int, size: int, step: int = 1) -> "Value":
        axes, stride = list(self.axes), self.channels(axis)[1]
        axes[axis] = size, stride * step
        return Value(self.slot, tuple(axes), self.offset + start * stride)


def width_of(shape: Shape) -> int:
    """The numbers of one token."""
    return prod(dim for dim in shape if isinstance(dim, int))


class Operand(NamedTuple):
    slot: Slot
    offset: int = 0
    group_stride: int = 0
    stride: int = 1


class LinearOperands(NamedTuple):
    weight: Register
    bias: Register | None
    transposed: bool
    setting: Register  # Its precision, and who counts its calls.


class AttentionOperands(NamedTuple):
    """What a step of attention needs, apart from its slots."""

    handler: Register
    key_heads: int
    tensors: tuple[Register, ...]  # Its keys and values, unless they are slots too.
    masks: tuple[Register, ...]  # The first of two is a bias.
    is_causal: bool


@dataclass(eq=False)
class Step:
    op: str  # One of those in csrc/core/ops.inc.
    out: Operand | None
    inputs: tuple[Operand, ...] = ()
    groups: int = 1
    width: int = 1
    number: float = 0.0
    uses: Register | LinearOperands | AttentionOperands | None = None

    @property
    def slots(self) -> list[Slot]:
        return [x.slot for x in (self.out, *self.inputs) if x is not None]

    @property
    def sequence(self) -> Register | None:
        return self.slots[0].sequence

    @property
    def takes_many_tokens(self) -> bool:
        return self.op in ("linear", "attend")


class View(NamedTuple):
    """A value that a Python call or the block's caller needs as a tensor."""

    value: Value
    dtype: torch.dtype


@dataclass(eq=False)
class PythonCall:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # Nests of constants, registers and views.
    results: list[Register]
    has_effects: bool = True


class CacheUse(NamedTuple):
    """A layer of the cache that steps read, or append to, where it lies."""

    layer: Register
    cache: Register
    appended: Any  # The heads of the keys and the values that it gets, or None.
    keys: Register
    values: Register


class Lowered(NamedTuple):
    items: list[Step | PythonCall]
    caches: list[CacheUse]
    result: Any
    registers: int
    by_item: Register | None  # The sequence of what has one row for each item of the batch.

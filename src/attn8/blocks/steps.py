"""What a traced block is made of: steps on each token's numbers, and calls between them."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from math import prod
from typing import Any, NamedTuple

import torch


class UnfusableError(Exception):
    """Says why a block keeps its own forward."""


# csrc/core/steps.h lists them in the same order.
Op = IntEnum(
    "Op",
    "LINEAR ATTEND LOAD LOAD_WEIGHT STORE APPEND FILL COPY SQRT RSQRT TANH SIGMOID "
    "SILU GELU GELU_TANH RELU MEAN NORMALIZE ADD SUB MUL DIV",
    start=0,
)

# An axis of tokens is one of these. Any other is its size and stride among a token's numbers.
BATCH, TOKENS, ALL_TOKENS = "batch", "tokens", "batch and tokens"
Axis = str | tuple[int, int]


class Register(NamedTuple):
    """A tensor of a running block: an argument, or the result of a call or a stage."""

    number: int


@dataclass(eq=False)
class Slot:
    """Some numbers for each token."""

    width: int
    # The register whose second axis counts the tokens. None if all tokens have the same numbers.
    sequence: Register | None
    source: Register | None = None  # That holds them as [batch, tokens, width], if steps do not.


class Value(NamedTuple):
    """A view of a slot."""

    slot: Slot
    axes: tuple[Axis, ...]
    offset: int = 0

    @classmethod
    def dense(cls, slot: Slot, axes: list[Any]) -> "Value":
        """Of axes that are tokens or sizes."""
        sizes = [1 if isinstance(x, str) else x for x in axes]
        own = [x if isinstance(x, str) else (x, prod(sizes[i + 1 :])) for i, x in enumerate(axes)]
        return cls(slot, tuple(own))

    @property
    def features(self) -> list[tuple[int, int]]:
        return [x for x in self.axes if not isinstance(x, str) and x[0] > 1]

    @property
    def width(self) -> int:
        return prod(size for size, _ in self.features)

    @property
    def is_dense(self) -> bool:
        """Whether a token's numbers lie side by side, in order."""
        own = self.features
        return all(x[1] == prod(size for size, _ in own[i + 1 :]) for i, x in enumerate(own))


class Operand(NamedTuple):
    slot: Slot
    offset: int = 0
    group_stride: int = 0
    stride: int = 1


@dataclass(eq=False)
class Step:
    op: Op
    out: Operand | None
    inputs: tuple[Operand, ...] = ()
    groups: int = 1
    width: int = 1
    number: float = 0.0
    name: Any = None  # Of its layer or weight, the register that it uses, or an Attending.

    @property
    def slots(self) -> list[Slot]:
        return [x.slot for x in (self.out, *self.inputs) if x is not None]

    @property
    def sequence(self) -> Register | None:
        return self.slots[0].sequence

    @property
    def takes_many_tokens(self) -> bool:
        return self.op in (Op.LINEAR, Op.ATTEND)


class Attending(NamedTuple):
    """What a step of attention needs, apart from its slots."""

    module: str
    key_heads: int
    tensors: tuple[Register, ...]  # Its keys and values, unless they are slots too.
    mask: Register | None
    is_causal: bool


class View(NamedTuple):
    """A value that a call or the block's caller needs as a tensor."""

    value: Value
    dtype: torch.dtype


@dataclass(eq=False)
class Call:
    """Python that runs between stages. It gets the running block, and then these arguments."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # Nests of constants, registers and views.
    results: list[Register]
    # What can stand for it within one stage: steps, and calls that may run before all steps.
    inline: "list[Step | Call] | None" = None
    # Of such a call: whether it can run now. It gets the same arguments, and changes nothing.
    is_ready: Callable[..., bool] | None = None

"""Whether a call of a linear layer runs in 8 bits."""

from typing import NamedTuple

import torch

from attn8.backends.cpu import leads, machine
from attn8.backends.cpu.profit import TORCH_IS_FASTER
from attn8.backends.protocol import TOO_SMALL
from attn8.spec.weight_format import DTYPES

PRECISIONS = ("auto", "int8", "exact")

# Reading the float weights costs about as much as multiplying them with this many tokens.
_TOKENS_PER_READ = 8
_FEWEST_PRODUCTS = 1_200_000
# From here on a layer is bound by arithmetic, where a matrix unit may be ahead.
_MANY_TOKENS = 16
# Comparing float weights with their codes reads them once, which about half as many repay.
FEWEST_TOKENS_TO_CHECK = 32
# Up to here, reading a float vocabulary head takes longer than multiplying it.
MOST_TOKENS_FOR_A_HEAD = 16

WRITABLE_BY_OTHERS = (
    "another process or library can write to its linear weights, and checking them pays only from "
    f"{FEWEST_TOKENS_TO_CHECK} tokens on; attn8.convert has no such limit"
)
_NO_TUNED_KERNEL = "this CPU has no tuned kernel"


class Outcome(NamedTuple):
    """The output in 8 bits and what computed it, or the reason that there is none."""

    out: torch.Tensor | None = None
    reason: str | None = None
    backend: str = "torch"
    kernel: str | None = None
    widened: int = 0


def why_unsupported(dtype: torch.dtype) -> str | None:
    if dtype in DTYPES:
        return None
    return f"its linear layers take no {str(dtype).removeprefix('torch.')}"


def why_decoded(tokens: int, dtype: torch.dtype, isa: str, backend: str | None) -> str | None:
    """Of a layer that has only its codes."""
    if isa == "scalar" and tokens > _MANY_TOKENS and backend != "cpu":
        return _NO_TUNED_KERNEL
    return why_unsupported(dtype) or (None if tokens else TOO_SMALL)


def why_exact(
    tokens: int, weights: int, dtype: torch.dtype, isa: str, backend: str | None
) -> str | None:
    if reason := why_unsupported(dtype):
        return reason
    if backend == "cpu" and tokens:
        return None
    if not tokens or (tokens + _TOKENS_PER_READ) * weights < _FEWEST_PRODUCTS:
        return TOO_SMALL
    if isa == "scalar":
        return _NO_TUNED_KERNEL
    if tokens > _MANY_TOKENS and leads.of_linear(isa, dtype, machine.threads()) < 1:
        return TORCH_IS_FASTER
    return None

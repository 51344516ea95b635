"""Whether a call of a linear layer runs in 8 bits."""

from typing import NamedTuple

import torch

from attn8.backends.cpu.profit import matrix_unit_speedup
from attn8.backends.protocol import TOO_SMALL

PRECISIONS = ("auto", "int8", "exact")

# With fewer inputs or outputs, quantizing a token takes as long as multiplying it.
_NARROWEST = 64
# Reading the float weights costs about as much as multiplying them with this many tokens.
_TOKENS_PER_READ = 8
_FEWEST_PRODUCTS = 1_200_000
# From here on a layer is bound by arithmetic, where a matrix unit may be ahead.
_MANY_TOKENS = 16
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Outcome(NamedTuple):
    """The output in 8 bits and what computed it, or the reason that there is none."""

    out: torch.Tensor | None = None
    reason: str | None = None
    backend: str = "torch"
    kernel: str | None = None
    widened: int = 0


def why_unsupported(dtype: torch.dtype) -> str | None:
    if dtype in _DTYPES:
        return None
    return f"its linear layers take no {str(dtype).removeprefix('torch.')}"


def is_wide_enough(weight: torch.Tensor) -> bool:
    return min(weight.shape) >= _NARROWEST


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
        return "this CPU has no tuned kernel"
    if tokens > _MANY_TOKENS and isa != "amx" and matrix_unit_speedup(dtype) >= 4:
        return "torch has a matrix unit for this dtype"
    return None

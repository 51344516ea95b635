"""What dispatch needs from a backend. Each question is answered with a reason, or None for no."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import torch

from attn8.spec.problem import Problem

Tensors = tuple[torch.Tensor, torch.Tensor]
Result = TypeVar("Result")

TOO_SMALL = "too small to repay quantizing"
LOST_THE_RACE = "SDPA was as fast on this GPU"
ON_TRIAL = "its GPU kernels are still being tried in another process"
SWITCHED_OFF = "ATTN8_GPU_OFF has turned this kernel off"


class KernelError(RuntimeError):
    """A kernel has turned out to be unusable for a call, which can still run exactly."""

    def __init__(self, reason: str, is_lasting: bool = True) -> None:
        super().__init__(reason)
        self.is_lasting = is_lasting  # Whether every call of that kind would meet it.


class OnTrialError(KernelError):
    """It is not yet known whether a kernel is usable."""

    def __init__(self, wait: Callable[[], None]) -> None:
        super().__init__(ON_TRIAL, is_lasting=False)
        self.wait = wait


def after_trials(run: Callable[[], Result], waits: bool = True) -> Result:
    """For a caller who has asked for the kernel, and so cannot take torch's meanwhile."""
    while True:
        try:
            return run()
        except OnTrialError as trial:
            if not waits:
                raise
            trial.wait()


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@dataclass(frozen=True)
class Packed:
    """A problem in quantized form. It refers to none of the caller's Q, K and V."""

    run: Callable[[], Tensors]
    nbytes: int


class Backend(Protocol):
    name: str
    honours: frozenset[str]  # The options of a Problem. A call with any other is refused.

    def precision_for(self, problem: Problem) -> str:
        """What the problem's precision means here."""

    def kernel(self, device: torch.device) -> str:
        """The name of the code that would run."""

    def unavailable(self, device: torch.device) -> str | None:
        """Why nothing can run on this device."""

    def unsupported(self, problem: Problem) -> str | None:
        """Why this problem cannot run."""

    def unprofitable(self, problem: Problem) -> str | None:
        """Why exact attention would be faster. Like `run` and `pack`, it may raise KernelError."""

    def run(self, problem: Problem) -> Tensors:
        """The output and the LSE, as `problem.outputs` describes them."""

    def pack(self, problem: Problem) -> Packed:
        """The first half of `run`. The second gives the same bits."""


class Measured(NamedTuple):
    """A call that has measured its own error."""

    result: Tensors
    precision: str  # The widest that a head took.
    density: float  # The share of the visible scores that were computed.
    error: float  # The worst head's.


@runtime_checkable
class SkipsWork(Protocol):
    def run_within(
        self, problem: Problem, tolerance: float, precisions: list[str]
    ) -> Measured | None:
        """Each head as sparse and as coarse as it can be. None for a call that must run dense."""


def unsupported_by_kernels(problem: Problem, largest_head: int) -> str | None:
    """The limits that every compiled kernel shares."""
    query, key, value = problem.query.data, problem.key.data, problem.value.data
    if torch.float64 in (problem.out_dtype, query.dtype, key.dtype, value.dtype) or (
        problem.mask is not None and problem.mask.dtype == torch.float64
    ):
        return "the kernels take no float64"
    if max(problem.head_sizes) > largest_head:
        return f"head size {max(problem.head_sizes)} is above {largest_head}"
    return None


def packed_result(result: Tensors) -> Packed:
    """For a path that has no quantized form to keep: the smallest thing to keep is its result."""
    out, lse = result
    return Packed(lambda: (out.clone(), lse.clone()), out.nbytes + lse.nbytes)


def integer_precision(problem: Problem) -> str:
    """For integer kernels. Rounding 8-bit data to other 8 bits would double its error."""
    return "int16" if problem.precision == "auto" and problem.quantized else problem.precision

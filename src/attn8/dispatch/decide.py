"""The one decision: where a call runs, and in which precision.

It depends on the call, the options and what is known of the machine. record() plays no part.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from statistics import fmean

import torch

from attn8.backends.candidates import CANDIDATES, FP8_CANDIDATES, load_backend
from attn8.backends.cpu import NO_KERNELS
from attn8.backends.protocol import (
    LOST_THE_RACE,
    ON_TRIAL,
    SWITCHED_OFF,
    TOO_SMALL,
    Backend,
    KernelError,
    Packed,
    Tensors,
    after_trials,
    warn_once,
)
from attn8.backends.tuning import MEASURED_SLOWER
from attn8.dispatch.tolerance import run_within
from attn8.numerics.exact import exact
from attn8.spec.options import why_not_honoured
from attn8.spec.problem import Problem
from attn8.spec.recipe import LEAST_ERRORS
from attn8.torch_private import in_differentiated_function, is_jit_tracing, run_while_tracing

# With fewer, no number of float keys repays quantizing them.
_FEWEST_QUERIES = 16
# Of all heads. With fewer, exact attention is over before a kernel has started.
_FEWEST_SCORES = 1 << 16
_TIGHTEST = min(LEAST_ERRORS.values())

TOO_FEW_QUERIES = "too few queries to repay quantizing"
GRADIENTS = "gradients are needed (use torch.no_grad() for inference)"
DROPOUT = "dropout is on (use model.eval() for inference)"
TOO_TIGHT = "no low precision meets the tolerance"
_EMPTY = "the tensors are empty"
# The reasons that nobody needs to be warned of. None stands for exact attention by choice.
UNREMARKABLE = (
    None,
    TOO_FEW_QUERIES,
    TOO_SMALL,
    MEASURED_SLOWER,
    LOST_THE_RACE,
    ON_TRIAL,
    SWITCHED_OFF,
    _EMPTY,
)

Warn = Callable[[str], None]


@dataclass(slots=True)
class Decision:
    """A backend, or else exact attention, with the reason unless that is what was asked for."""

    backend: Backend | None = None
    precision: str = "exact"
    reason: str | None = None
    is_forced: bool = False  # Whether the caller named the backend.
    has_failed: bool = False  # Whether the reason is a fault of a kernel, which is always told.
    # With a tolerance, `run` sets these. It changes the first three if the backend gives way.
    density: float = 1.0
    estimated_error: float | None = None

    def settled(self, problem: Problem) -> Problem:
        same = problem.precision == self.precision
        return problem if same else replace(problem, precision=self.precision)

    def run(self, problem: Problem, warn: Warn | None = None) -> Tensors:
        """`warn` hears a reason for exact attention that only running shows."""
        if self.backend is not None and not problem.empty:
            backend, settled, most = self.backend, self.settled(problem), problem.tolerance
            try:
                if most is None:
                    return after_trials(lambda: backend.run(settled), self.is_forced)
                if measured := after_trials(
                    lambda: run_within(backend, settled, most), self.is_forced
                ):
                    result, self.precision, self.density, self.estimated_error = measured
                    return result
                self._give_way(TOO_TIGHT, warn)
            except KernelError as failure:
                self._give_way(str(failure), warn, has_failed=True)
        if self.has_failed and warn is None:
            warn_once(f"attn8 runs exact attention: {self.reason}")
        try:
            return problem.outputs.adopt(*exact(problem, may_read_values=True))
        except RuntimeError as error:
            if "can't allocate memory" not in str(error):
                raise
            raise MemoryError(
                f"no memory for an output of shape {problem.outputs.shape}"
            ) from error

    def summarise(self, parts: list["Decision"]) -> None:
        """Of a call that ran in parts, the roughest speaks for all."""
        roughest = max(parts, key=lambda x: (x.backend is not None, x.estimated_error or 0))
        self.backend, self.precision = roughest.backend, roughest.precision
        self.reason, self.estimated_error = roughest.reason, roughest.estimated_error
        self.density = fmean(x.density for x in parts)

    def pack(self, problem: Problem) -> Packed | None:
        """None if the backend gives way."""
        assert self.backend is not None
        try:
            pack = functools.partial(self.backend.pack, self.settled(problem))
            return after_trials(pack, self.is_forced)
        except KernelError as failure:
            self._give_way(str(failure), None, has_failed=True)
            return None

    def _give_way(self, reason: str, warn: Warn | None, has_failed: bool = False) -> None:
        if self.is_forced and self.backend is not None:
            raise refusal(self.backend.name, reason)
        self.backend, self.precision, self.reason = None, "exact", reason
        self.has_failed = has_failed and reason != ON_TRIAL
        if warn is not None and reason != ON_TRIAL:
            warn(reason)


def why_short(
    query: Sequence[int], keys: int, precision: str, requested: str | None, handicap: int = 1
) -> str | None:
    """The first rule for a batch of float tensors. Short calls ask it before they are described."""
    # FP8 is asked for to judge it, not for its speed.
    if requested is not None or precision in ("fp8", "exact"):
        return None
    if query[-2] < _FEWEST_QUERIES:
        return TOO_FEW_QUERIES
    return TOO_SMALL if prod(query[:-1]) * keys < handicap * _FEWEST_SCORES else None


def decide(problem: Problem, requested: str | None, may_train: bool = True) -> Decision:
    """Raises if the backend that was requested cannot run the problem."""
    if problem.precision == "exact":
        return Decision()
    if NO_KERNELS and requested is None and "cpu" in CANDIDATES.get(problem.device.type, ()):
        return Decision(reason=NO_KERNELS, has_failed=True)
    coded = problem.key.descale is not None and problem.value.descale is not None
    plain = not coded and problem.query_offsets is None
    shape = problem.query.data.shape
    short = why_short(shape, problem.keys, problem.precision, requested) if plain else None
    if short == TOO_FEW_QUERIES:
        return Decision(reason=short)
    if may_train and (training := training_reason(problem)):
        if requested is not None:
            raise refusal(requested, training)
        return Decision(reason=training)
    decision = _first_candidate(problem, requested)
    # A cause that would hold at any size is the more useful one to report.
    return Decision(reason=short) if short and decision.backend else decision


def _first_candidate(problem: Problem, requested: str | None) -> Decision:
    device, options, reason = problem.device, problem.options, None
    first = FP8_CANDIDATES.get(device.type, ()) if problem.precision == "fp8" else ()
    for name in (requested,) if requested else (*first, *CANDIDATES.get(device.type, ())):
        backend = load_backend(name)
        decision = Decision(backend, backend.precision_for(problem), is_forced=bool(requested))
        reason = (
            backend.unavailable(device)
            or (why_not_honoured(options, backend.honours | {"tolerance"}) if options else None)
            or backend.unsupported(problem)
            or (TOO_TIGHT if (problem.tolerance or 1) <= _TIGHTEST else None)
        )
        if reason and requested:
            raise refusal(requested, reason)
        if not reason and not requested:
            try:
                settled = decision.settled(problem)
                reason = _EMPTY if problem.empty else backend.unprofitable(settled)
            except KernelError as failure:
                return Decision(reason=str(failure), has_failed=str(failure) != ON_TRIAL)
        if not reason:
            return decision
    return Decision(reason=reason or f"no kernel runs on {device.type}")


def refusal(backend: str, reason: str) -> ValueError:
    return ValueError(
        f"attn8's backend={backend!r} cannot run this call: {reason}; "
        "with backend=None it runs exactly"
    )


def training_reason(problem: Problem) -> str | None:
    """Why a problem must stay outside the op, where autograd and the random generator see it."""
    if problem.dropout_p > 0:
        return DROPOUT
    if problem.needs_gradients or (
        not torch.compiler.is_compiling() and in_differentiated_function()
    ):
        if torch.compiler.is_exporting():
            return "gradients are needed (call torch.export under torch.no_grad())"
        return GRADIENTS
    return None


def tracing_reason() -> str | None:
    """Why the graph that is being recorded could not hold attn8's operator."""
    if is_jit_tracing():
        return "torch.jit.trace and ONNX cannot hold its operator"
    if torch.compiler.is_compiling() and _is_exporting_onnx():
        return "ONNX cannot hold its operator"
    return None


@run_while_tracing
def _is_exporting_onnx() -> bool:
    onnx = sys.modules.get("torch.onnx")
    return onnx is not None and bool(onnx.is_in_onnx_export())

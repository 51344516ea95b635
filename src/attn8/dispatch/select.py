"""Chooses where a problem runs."""

import functools
from dataclasses import dataclass

from attn8.backends.protocol import Backend, Tensors
from attn8.dispatch.record import Call, call_of
from attn8.numerics.exact import exact
from attn8.spec.problem import Problem

_BY_DEVICE = {"cpu": "cpu", "cuda": "triton"}


@functools.cache
def load_backend(name: str) -> Backend:
    if name == "reference":
        from attn8.backends.reference import ReferenceBackend

        return ReferenceBackend()
    if name == "triton":
        from attn8.backends.triton.backend import TritonBackend

        return TritonBackend()
    from attn8.backends.cpu.backend import CpuBackend

    return CpuBackend()


@dataclass(slots=True)
class Choice:
    """A backend, or else exact attention, with the reason unless that is what was asked for."""

    backend: Backend | None
    fallback: str | None = None

    def run(self, problem: Problem) -> Tensors:
        if self.backend is None or problem.empty:
            return problem.outputs.adopt(*exact(problem, may_read_values=True))
        return self.backend.run(problem)

    def describe(self, problem: Problem, module: str | None) -> Call:
        if self.backend is None:
            return call_of(problem, module, "torch", None, self.fallback)
        return call_of(
            problem, module, self.backend.name, self.backend.kernel(problem.device), None
        )


def choose(problem: Problem, requested: str | None) -> Choice:
    """Also settles what `auto` means for 8-bit inputs, in the problem itself."""
    if problem.precision == "exact":
        return Choice(None)
    name = requested or _BY_DEVICE.get(problem.device.type)
    if name is None:
        return Choice(None, f"no kernel runs on {problem.device.type}")
    if problem.precision == "auto" and problem.quantized and name != "triton":
        problem.precision = "int16"  # Rounding 8-bit data to other 8 bits would double its error.

    backend = load_backend(name)
    reason = backend.unavailable(problem.device) or backend.unsupported(problem)
    if requested is None:
        reason = reason or (
            "the tensors are empty" if problem.empty else backend.unprofitable(problem)
        )
    elif reason:
        raise refusal(requested, reason)
    return Choice(None, reason) if reason else Choice(backend)


def refusal(backend: str, reason: str) -> ValueError:
    return ValueError(
        f"backend={backend!r} cannot run this call: {reason}; with backend=None it runs exactly"
    )


def training_reason(problem: Problem) -> str | None:
    """Why a problem must stay outside the op, where autograd and the random generator see it."""
    if problem.dropout_p > 0:
        return "dropout is on"
    if problem.needs_gradients:
        return "gradients are needed (use torch.no_grad() for inference)"
    return None

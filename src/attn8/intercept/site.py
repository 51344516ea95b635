"""What becomes of an attention call that has been caught.

Where no kernel takes a call, the host's own code runs it, so the result is what it always was.
"""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attn8.backends.cpu import NO_KERNELS
from attn8.cache.cached_tensor import CachedTensor
from attn8.dispatch import op
from attn8.dispatch.attention import shaped
from attn8.dispatch.caller import Caller, Notices
from attn8.dispatch.decide import (
    TOO_FEW_QUERIES,
    UNREMARKABLE,
    Decision,
    decide,
    refusal,
    tracing_reason,
    training_reason,
    why_short,
)
from attn8.dispatch.prepare import Prepared, prepared
from attn8.dispatch.record import BY_CHOICE, note_decision, note_exact, record_exact, recorders
from attn8.intercept.gate import stated_heads, why_short_inputs, why_short_to_follow
from attn8.linear.multiply import multiply
from attn8.spec.describe import describe
from attn8.spec.problem import Problem
from attn8.torch_private import is_traced

_FIRST_RELEASE = Notices("a stored model")


class _Thread(threading.local):
    calls = 0  # That have reached any site, outside compiled code.


this_thread = _Thread()


@dataclass(eq=False)
class Site:
    """How the attention of one module, or of one `enabled` block, is to run."""

    precision: str = "auto"
    backend: str | None = None
    caller: Caller = field(default_factory=Caller)
    by_name: bool = False  # Whether attn_implementation="attn8" put it there, and not `apply`.
    linear: bool = False  # Whether linear layers here run in 8 bits.
    tolerance: float | None = None
    takes_written_out: ClassVar[bool] = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "caller" not in state:
            caller = Caller(state["module"] and state["module"].name, _FIRST_RELEASE)
            state = vars(Site(state["precision"], state["backend"], caller))
        vars(self).update(state)

    def passes(self, query: Any, key: Any, value: Any) -> bool:
        """Whether the call is the host's, as far as a glance can tell. If so, it is noted.

        A short call runs with cold caches, where each function that it enters costs microseconds.
        """
        are_plain = not is_dynamo_compiling() and type(query) is type(key) is Tensor
        if are_plain and not (query.is_nested or key.is_nested):
            shape, key_shape = query.shape, key.shape
            # Under any other tracer, a size that may vary is not an int.
            are_fixed = len(shape) == len(key_shape) > 1 and type(sum(shape) + key_shape[-2]) is int
            is_whole = are_fixed and shape[:-2] >= key_shape[:-2]  # Not broadcast to the keys.
            short = is_whole and why_short(shape, key_shape[-2], self.precision, self.backend)
            if short and (short is TOO_FEW_QUERIES or not query.requires_grad):
                if NO_KERNELS and query.is_cpu:
                    self.caller.warn(NO_KERNELS)
                this_thread.calls += 1
                self.caller.short_calls[short] += 1
                if recorders.open:
                    record_exact(
                        short, map(_shape, (query, key, value)), self.caller, self.tolerance
                    )
                return True
            if self.precision == "exact":
                this_thread.calls += 1
                note_exact(None, map(_shape, (query, key, value)), self.caller)
                return True
        if reason := tracing_reason() if is_traced() else None:
            self.miss(reason)
        return reason is not None

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        **options: Any,
    ) -> torch.Tensor | None:
        """The output, or None if the host is to run the call."""
        options |= {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
        options |= {"scale": scale, "enable_gqa": enable_gqa, "precision": self.precision}
        options["tolerance"] = self.tolerance
        if not torch.compiler.is_compiling():
            this_thread.calls += 1
        if type(key) is CachedTensor:
            return key.attend(query, value, options, self.backend, self.caller)
        try:
            problem, leading = describe(query, key, CachedTensor.plain(value), **options)
        except (TypeError, ValueError) as error:
            self.decline(f"it does not take this call ({error})", (query, key, value))
            return None
        result = self.run(problem)
        return None if result is None else shaped(result, leading, False)

    def prepare(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Prepared | None:
        """The first half of `attend`, for eager code. The result refers to none of the tensors."""
        options |= {"precision": self.precision, "tolerance": self.tolerance}
        try:
            problem, leading = describe(query, key, value, **options)
        except (TypeError, ValueError) as error:
            self.decline(f"it does not take this call ({error})", (query, key, value))
            return None
        decision = self._decide(problem)
        if decision.backend is None:
            note_decision(decision, problem, self.caller)
            return None
        packed = prepared(decision, problem, leading, self.caller.name)
        self.caller.count(None if decision.backend else decision.reason)
        return packed

    def run(self, problem: Problem) -> tuple[torch.Tensor, torch.Tensor] | None:
        if op.is_needed(problem):
            if training := training_reason(problem):
                self.decline(training, tuple(operand.data for operand in problem.operands))
                return None
            return op.run(problem, self.backend, self.caller)
        decision, result = self._decide(problem), None
        if decision.backend is not None:
            result = decision.run(problem, self.caller.warn)
        note_decision(decision, problem, self.caller)
        return result

    def _decide(self, problem: Problem) -> Decision:
        decision = decide(problem, self.backend)
        if decision.reason not in UNREMARKABLE and _would_have_gained(problem):
            self.caller.warn(decision.reason or "")
        return decision

    def why_not_follow(self, query: Sequence[int], keys: int, is_cpu: bool) -> str | None:
        """Of written-out attention, as far as a glance can tell."""
        if self.precision == "exact":
            return BY_CHOICE
        return why_short_to_follow(query, keys, is_cpu, self.precision, self.backend)

    def note_short(self, reason: str, shapes: tuple[Any, ...]) -> None:
        this_thread.calls += 1
        if reason is BY_CHOICE:
            note_exact(None, map(_shape, shapes), self.caller)
            return
        self.caller.short_calls[reason] += 1
        if recorders.open:
            record_exact(reason, map(_shape, shapes), self.caller, self.tolerance)

    def why_not_watch(
        self, inputs: Iterable[Any], widths: tuple[int, ...], module: tuple[Any, ...]
    ) -> str | None:
        """Of a module that may write attention out, and is about to run on these inputs."""
        shapes, is_cpu = [], None
        try:
            for x in inputs:
                if isinstance(x, Tensor):
                    if is_cpu is None:
                        if not x.is_floating_point():
                            return None
                        is_cpu = x.is_cpu
                    shapes.append(x.shape)
            if is_cpu is None:
                return None
            short = why_short_inputs(widths, 0, is_cpu, self.precision, self.backend, *shapes)
        except (RuntimeError, TypeError):  # A nested tensor has no shape, a symbolic one no hash.
            return None
        if short or not (module and (heads := stated_heads(module[0]))):
            return short
        return why_short_inputs(widths, heads, is_cpu, self.precision, self.backend, *shapes)

    def foresee(self, query: Tensor, key: Tensor) -> tuple[str | None, bool]:
        """Why no kernel would take attention on these, and whether that deserves a warning."""
        try:
            options: dict[str, Any] = {"precision": self.precision, "tolerance": self.tolerance}
            problem, _ = describe(query, key, key, **options)
            reason = decide(problem, self.backend).reason
        except (TypeError, ValueError) as error:
            return f"it does not take this call ({error})", True
        return reason, reason is None or (
            reason not in UNREMARKABLE and _would_have_gained(problem)
        )

    def run_parts(
        self, whole: Problem, parts: Iterable[Problem], must_answer: bool
    ) -> Tensor | None:
        """One call, a few of its heads at a time. None if the host is to run it."""
        this_thread.calls += 1
        decision, out = self._decide(whole), None
        if decision.backend is not None or must_answer:
            runs = [
                (own, own.run(x, self.caller.warn)[0]) for x in parts for own in [replace(decision)]
            ]
            out = runs[0][1] if len(runs) == 1 else torch.cat([x.flatten(0, 1) for _, x in runs])
            out, decision = out.view(whole.outputs.shape), _summary([own for own, _ in runs])
        note_decision(decision, whole, self.caller)
        return out

    def multiply(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
    ) -> Tensor | None:
        """A linear layer's output, or None if the layer is to run itself."""
        precision = "int8" if self.precision == "int8" else "auto"
        return multiply(x, weight, bias, transposed, precision, self.backend, self.caller)

    def decline(self, reason: str, operands: tuple[Any, ...]) -> None:
        """For a call that no backend could run. One that was named refuses it."""
        if self.backend is not None and self.precision != "exact":
            raise refusal(self.backend, reason)
        self.miss(reason, operands)

    def miss(self, reason: str, operands: tuple[Any, ...] = (), warns: bool = True) -> None:
        """For a call that is out of attn8's hands. One with known operands is also recorded."""
        if warns and self.precision != "exact":
            self.caller.warn(reason)
        if torch.compiler.is_compiling():
            self.caller.note_traced_call()
            return
        this_thread.calls += 1
        if operands:
            note_exact(reason, map(_shape, operands), self.caller)
        else:
            self.caller.count(reason)


def _would_have_gained(problem: Problem) -> bool:
    decision = decide(replace(problem, dropout_p=0.0), None, may_train=False)
    return decision.backend is not None or decision.reason not in UNREMARKABLE


def _summary(parts: list[Decision]) -> Decision:
    roughest = max(parts, key=lambda x: (x.backend is not None, x.estimated_error or 0))
    return replace(roughest, density=fmean(x.density for x in parts))


def _shape(x: Any) -> tuple[int, ...]:
    """[batch, heads, tokens, channels], of a tensor or of a shape."""
    if isinstance(x, torch.Tensor) and not x.is_nested:
        x = x.shape
    if not isinstance(x, tuple) or len(x) < 2:
        return ()
    padded = (1, 1, *x)
    return torch.Size(padded[:-3]).numel(), *padded[-3:]

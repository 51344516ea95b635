"""Runs an attention call that has been caught.

Where no kernel takes a call, the host's own code runs it, so the result is what it always was.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn8.backends.protocol import Tensors
from attn8.cache.cached_tensor import CachedTensor
from attn8.dispatch import op
from attn8.dispatch.attention import shaped
from attn8.dispatch.caller import Caller
from attn8.dispatch.decide import Decision, decide, refusal, training_reason
from attn8.dispatch.execute import deserves_a_warning, execute
from attn8.dispatch.prepare import Prepared, prepared
from attn8.dispatch.record import note_decision, note_exact
from attn8.spec.describe import Shape, describe
from attn8.spec.method import Method
from attn8.spec.problem import Problem
from attn8.weights.convolve import Convolution
from attn8.weights.multiply import Product
from attn8.weights.products import run_either

_NOT_TAKEN = "it does not take this call ({})"


class Handler:
    """Of one module or `enabled` block. Its methods return None to leave a call to the host."""

    follows_written_out = True

    def __init__(self, method: Method, caller: Caller) -> None:
        self.method, self.caller = method, caller

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        **options: Any,
    ) -> Tensor | None:
        options |= {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
        options |= {"scale": scale, "enable_gqa": enable_gqa}
        if type(key) is CachedTensor:
            return key.attend(
                query, value, options | self.options, self.method.backend, self.caller
            )
        described = self.describe((query, key, CachedTensor.plain(value)), options)
        if described is None or (result := self.run(described[0])) is None:
            return None
        return shaped(result, described[1], False)  # type: ignore[no-any-return]

    @property
    def options(self) -> dict[str, Any]:
        return {"precision": self.method.precision, "tolerance": self.method.tolerance}

    def describe(self, operands: Any, options: dict[str, Any]) -> tuple[Problem, Shape] | None:
        try:
            query, key, value = operands
            return describe(query, key, value, **options, **self.options)
        except (TypeError, ValueError) as error:
            self.decline(_NOT_TAKEN.format(error), operands)
            return None

    def run(self, problem: Problem) -> Tensors | None:
        backend, caller = self.method.backend, self.caller
        if not op.is_needed(problem):
            return execute(problem, backend, caller, partial(self._run_on_a_kernel, problem))
        if training := training_reason(problem):
            self.decline(training, tuple(operand.data for operand in problem.operands))
            return None
        return op.run(problem, backend, caller)

    def _run_on_a_kernel(self, problem: Problem, decision: Decision) -> Tensors | None:
        return decision.run(problem, self.caller.warn) if decision.backend else None

    def prepare(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Prepared | None:
        """The first half of `attend`, for eager code. The result refers to none of the tensors."""
        if (described := self.describe((query, key, value), options)) is None:
            return None
        caller, results = self.caller, []

        def pack(decision: Decision) -> None:
            if decision.backend is not None:
                results.append(prepared(decision, *described, caller.name))

        def note(decision: Decision, problem: Problem, _: object) -> None:
            if results:  # It is recorded when it runs.
                caller.count(None if decision.backend else decision.reason)
            else:
                note_decision(decision, problem, caller)

        execute(described[0], self.method.backend, caller, pack, note)
        return results[0] if results else None

    def foresee(self, query: Tensor, key: Tensor) -> tuple[str | None, bool]:
        """Why no kernel would take attention on these, and whether a miss deserves a warning."""
        try:
            problem, _ = describe(query, key, key, **self.options)
            reason = decide(problem, self.method.backend).reason
        except (TypeError, ValueError) as error:
            return _NOT_TAKEN.format(error), True
        return reason, reason is None or deserves_a_warning(reason, problem)

    def run_parts(
        self, whole: Problem, parts: Iterable[Problem], must_answer: bool
    ) -> Tensor | None:
        """One call, a few of its heads at a time."""

        def run(decision: Decision) -> Tensor | None:
            if decision.backend is None and not must_answer:
                return None
            decisions, outs = [], []
            for part in parts:
                decisions.append(own := replace(decision))
                outs.append(own.run(part, self.caller.warn)[0].flatten(0, 1))
            decision.summarise(decisions)
            return (outs[0] if len(outs) == 1 else torch.cat(outs)).view(whole.outputs.shape)

        return execute(whole, self.method.backend, self.caller, run)

    def multiply(self, product: Product | Convolution) -> Tensor | None:
        """A call of a linear layer or a convolution."""
        return run_either(product, self.method, self.caller)

    def decline(self, reason: str, operands: tuple[Any, ...]) -> None:
        """For a call that no backend could run. One that was named refuses it."""
        if self.method.backend is not None and self.method.precision != "exact":
            raise refusal(self.method.backend, reason)
        self.miss(reason, operands)

    def miss(self, reason: str, operands: tuple[Any, ...] = (), warns: bool = True) -> None:
        """For a call that is out of attn8's hands. One with known operands is also recorded."""
        if warns and self.method.precision != "exact":
            self.caller.warn(reason)
        if torch.compiler.is_compiling():
            self.caller.note_traced_call()
        elif operands:
            note_exact(reason, operands, self.caller)
        else:
            self.caller.count(reason)


class Observer(Handler):
    """For the tools that measure calls, or send them elsewhere."""

    def __init__(self, caller: Caller) -> None:
        super().__init__(Method(backend="reference"), caller)  # A named one gets short calls too.

    def decline(self, reason: str, operands: tuple[Any, ...]) -> None:
        self.miss(reason, operands)

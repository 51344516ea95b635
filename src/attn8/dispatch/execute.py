"""Decides where a call runs, warns if attn8 is idle, runs it, and notes it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from attn8.dispatch.caller import Caller
from attn8.dispatch.decide import UNREMARKABLE, Decision, decide
from attn8.dispatch.record import note_decision
from attn8.spec.problem import Problem

Result = TypeVar("Result")


def execute(
    problem: Problem,
    backend: str | None,
    caller: Caller | None,
    run: Callable[[Decision], Result],
    note: Callable[[Decision, Problem, Caller | None], None] = note_decision,
    may_train: bool = True,
) -> Result:
    """`run` may amend the decision, as a kernel does that gives way."""
    decision = decide(problem, backend, may_train)
    if caller is not None and deserves_a_warning(decision.reason, problem):
        caller.warn(decision.reason or "")
    result = run(decision)
    note(decision, problem, caller)
    return result


def deserves_a_warning(reason: str | None, problem: Problem) -> bool:
    """Not if the call would have been too small anyway."""
    if reason in UNREMARKABLE:
        return False
    at_best = decide(replace(problem, dropout_p=0.0), None, may_train=False)
    return at_best.backend is not None or at_best.reason not in UNREMARKABLE

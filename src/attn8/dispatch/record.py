"""A log of where each call ran."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from attn8.dispatch.caller import Caller, this_thread
from attn8.dispatch.decide import Decision
from attn8.spec.problem import Problem

BY_CHOICE = "exact by choice"


@dataclass(frozen=True)
class Call:
    """One call. Shapes are [batch, heads, tokens, channels].

    Of a linear layer, the input stands as the query and the weights as the key. So do a
    convolution's patches and filters.
    """

    backend: str
    precision: str
    fallback: str | None
    kernel: str | None
    query_shape: tuple[int, ...]
    key_shape: tuple[int, ...]
    value_shape: tuple[int, ...]
    module: str | None
    kind: str = "attention"  # Or "linear", or "convolution".
    widened: int = 0  # Tokens that a linear layer multiplied in floats, or a cache's wider keys.
    density: float = 1.0  # The share of the visible scores that were computed, and not pooled.
    estimated_error: float | None = None  # With a tolerance: the worst head's, on a sample.


class Calls(list[Call]):
    """A list of calls that prints as a table."""

    def __str__(self) -> str:
        rows = [("layer", "shape (B,H,L,S,D)", "backend", "precision", "calls", "fallback")]
        for call, repeats in groupby(self):
            sizes = (*call.query_shape[:3], *call.key_shape[2:])
            shape = ",".join(map(str, sizes)) or "-"
            backend = f"{call.backend} ({call.kernel})" if call.kernel else call.backend
            count = str(len(list(repeats)))
            precision = call.precision
            if call.estimated_error:
                precision += f", {call.density:.0%} computed, error {call.estimated_error:.2%}"
            rows.append((call.module or "-", shape, backend, precision, count, call.fallback or ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    __repr__ = __str__


class _Recorders(threading.local):
    open: tuple[Calls, ...] = ()


recorders = _Recorders()


@contextmanager
def record() -> Iterator[Calls]:
    """Lists the calls that this thread makes through attn8, and where each ran."""
    calls = Calls()
    try:
        recorders.open = (*recorders.open, calls)
        yield calls
    finally:
        recorders.open = tuple(other for other in recorders.open if other is not calls)


def note(call: Call) -> None:
    for calls in recorders.open:
        calls.append(call)


def note_exact(reason: str | None, operands: Iterable[Any], caller: Caller | None) -> None:
    """Counts and records a call that ran exactly. Each operand is a tensor or a shape."""
    if caller is not None:
        caller.count(reason or BY_CHOICE)
    if recorders.open:
        record_exact(reason, operands, caller, None)


def note_short(
    reason: str, operands: Iterable[Any], caller: Caller, tolerance: float | None
) -> None:
    """The same without a lock, for a call that takes microseconds."""
    count_short(reason, caller)
    if recorders.open:
        record_exact(reason, operands, caller, tolerance)


def count_short(reason: str, caller: Caller) -> None:
    this_thread.calls += 1
    caller.short_calls[reason] += 1
    caller.notices.met_attention = True


def record_exact(
    reason: str | None, operands: Iterable[Any], caller: Caller | None, tolerance: float | None
) -> None:
    query, key, value = map(_four_axes, operands)
    module, error = caller.name if caller else None, None if tolerance is None else 0.0
    reason = None if reason is BY_CHOICE else reason
    note(Call("torch", "exact", reason, None, query, key, value, module, estimated_error=error))


def _four_axes(x: Any) -> tuple[int, ...]:
    if isinstance(x, torch.Tensor) and not x.is_nested:
        x = x.shape
    if not isinstance(x, tuple) or len(x) < 2:
        return ()
    padded = (1, 1, *x)
    return torch.Size(padded[:-3]).numel(), *padded[-3:]


def note_decision(decision: Decision, problem: Problem, caller: Caller | None) -> None:
    if caller is not None:
        caller.count(None if decision.backend else decision.reason or BY_CHOICE)
    if recorders.open:
        note(call_of(decision, problem, caller.name if caller else None))


def call_of(decision: Decision, problem: Problem, module: str | None) -> Call:
    query, key, value = (tuple(operand.data.shape) for operand in problem.operands)
    backend = decision.backend
    name, kernel = (backend.name, backend.kernel(problem.device)) if backend else ("torch", None)
    error = None if problem.tolerance is None else decision.estimated_error or 0.0
    return Call(
        name, decision.precision, decision.reason, kernel, query, key, value, module,
        density=decision.density, estimated_error=error,
    )  # fmt: skip

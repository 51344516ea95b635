"""Measures one call in each precision, and chooses among them."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from attn8.dispatch.caller import Caller
from attn8.dispatch.decide import Decision, decide
from attn8.linear.multiply import exact, multiply
from attn8.numerics.metrics import cosine, relative_error
from attn8.plans.plan import WITHIN, Measurements
from attn8.spec.problem import Problem

CANDIDATES = ("auto", "int8", "int16")
Candidates = Mapping[str, dict[str, Any]]  # By name, the options of a Problem.
_TIMINGS = 3
# A later candidate, which is no safer, must win by more than the noise of a few timings.
_CLEAR_GAIN = 0.95


def fastest(layer: Measurements, budget: float) -> str:
    best = "exact"
    for precision in (*CANDIDATES, WITHIN):
        if precision not in layer or layer[precision]["error"] > budget:
            continue
        if layer[precision]["seconds"] < _CLEAR_GAIN * layer[best]["seconds"]:
            best = precision
    return best


def measure_call(
    problem: Problem, candidates: Candidates, backend: str | None, layer: Measurements
) -> None:
    arms = {"exact": (Decision(), problem)}
    for name, options in candidates.items():
        candidate = replace(problem, **options)
        arms[name] = decide(candidate, backend), candidate
    if all(decision.backend is None for decision, _ in arms.values()):
        return
    want = Decision().run(
        replace(problem, out_dtype=torch.promote_types(problem.out_dtype, torch.float32))
    )[0]
    runs = {name: functools.partial(_output, *arm) for name, arm in arms.items()}
    _race(runs, want, layer)


def _output(decision: Decision, problem: Problem) -> torch.Tensor:
    return replace(decision).run(problem)[0]  # A run can change its decision.


def measure_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, transposed: bool,
    backend: str | None, layer: Measurements,
) -> None:  # fmt: skip
    """A linear layer's one candidate is "auto"."""
    caller = Caller()
    runs: dict[str, Callable[[], Any]] = {
        "exact": lambda: exact(x, weight, bias, transposed, x.dtype),
        "auto": lambda: multiply(x, weight, bias, transposed, "auto", backend, caller),
    }
    if runs["auto"]() is not None:  # That has also packed the weights.
        _race(runs, exact(x, weight.float(), bias, transposed, torch.float32), layer)


def _race(
    runs: Mapping[str, Callable[[], torch.Tensor]], want: torch.Tensor, layer: Measurements
) -> None:
    times: dict[str, list[float]] = {precision: [] for precision in runs}
    for turn in range(_TIMINGS):
        for precision, run in runs.items():
            start = _now(want.device)
            out = run()
            times[precision].append(_now(want.device) - start)
            if turn == 0:
                figures = layer.setdefault(precision, {"error": 0.0, "cosine": 1.0, "seconds": 0.0})
                figures["error"] = max(figures["error"], relative_error(out, want))
                figures["cosine"] = min(figures["cosine"], cosine(out, want))
    for precision, samples in times.items():
        layer[precision]["seconds"] += min(samples)


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()

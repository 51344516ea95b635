"""Measures one call in each precision, and chooses among them."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from attn8.backends.candidates import CANDIDATES as KERNELS
from attn8.dispatch.caller import Caller
from attn8.dispatch.decide import UNREMARKABLE, Decision, decide
from attn8.numerics.metrics import cosine, relative_error
from attn8.plans.plan import WITHIN, Measurements
from attn8.spec.method import Method
from attn8.spec.problem import Problem
from attn8.spec.recipe import RECIPES
from attn8.weights.coded import decoded
from attn8.weights.multiply import Product, exact, multiply

CANDIDATES = ("auto", "int8", "int16")
Candidates = Mapping[str, dict[str, Any]]  # By name, the options of a Problem.
_TIMINGS = 3
# A later candidate, which is no safer, must win by more than the noise of a few timings.
_CLEAR_GAIN = 0.95


def fastest(layer: Measurements, budget: float) -> str:
    """Never exact for its speed: dispatch sees to that call by call, and inputs may get longer."""
    within = [x for x in (*CANDIDATES, WITHIN) if x in layer and layer[x]["error"] <= budget]
    best = within[0] if within else "exact"
    for precision in within[1:]:
        is_faster = layer[precision]["seconds"] < _CLEAR_GAIN * layer[best]["seconds"]
        if is_faster and precision != "int16":  # That wins only on short calls, or by noise.
            best = precision
    return best


def is_too_short(problem: Problem, backend: str | None) -> bool:
    """Whether only its size keeps a call from the kernel."""
    reason = decide(problem, backend).reason
    return reason is not None and reason in UNREMARKABLE and not problem.empty


def measure_call(
    problem: Problem, candidates: Candidates, backend: str | None, layer: Measurements
) -> None:
    """The kernel runs even where it would not pay, for its error on longer calls."""
    arms = {"exact": (Decision(), problem)}
    for name, options in candidates.items():
        candidate = replace(problem, **options)
        decision = decide(candidate, backend)
        if is_too_short(candidate, backend):
            candidate, decision = _as_if_long(candidate)
        arms[name] = decision, candidate
    if all(decision.backend is None for decision, _ in arms.values()):
        return
    want = Decision().run(
        replace(problem, out_dtype=torch.promote_types(problem.out_dtype, torch.float32))
    )[0]
    runs = {name: functools.partial(_output, *arm) for name, arm in arms.items()}
    _race(runs, want, layer)


def _as_if_long(problem: Problem) -> tuple[Problem, Decision]:
    outputs = problem.queries * problem.head_sizes[1]
    if problem.tolerance is None and outputs < RECIPES[problem.precision].fewest_outputs:
        problem = replace(problem, precision="int8")  # Or 16 bits would stand in for 8.
    for name in KERNELS.get(problem.device.type, ()):
        with contextlib.suppress(ValueError):  # It would refuse a long call too.
            return problem, replace(decide(problem, name), is_forced=False)
    return problem, Decision()


def _output(decision: Decision, problem: Problem) -> torch.Tensor:
    return replace(decision).run(problem)[0]  # A run can change its decision.


def measure_linear(product: Product, backend: str | None, layer: Measurements) -> None:
    """A linear layer's one candidate is "auto". Its kernel too runs at any size."""
    (x, weight, bias, transposed, _), caller = product, Caller()
    weight = decoded(weight)
    runs: dict[str, Callable[[], Any]] = {
        "exact": lambda: exact(x, weight, bias, transposed, x.dtype),
        "auto": lambda: multiply(product, Method("auto", backend or "cpu"), caller),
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

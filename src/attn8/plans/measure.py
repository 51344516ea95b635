"""Measures one attention call in each precision, and chooses among them."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from attn8.dispatch.decide import Decision, decide
from attn8.numerics.metrics import cosine, relative_error
from attn8.plans.plan import Measurements
from attn8.spec.problem import Problem

CANDIDATES = ("auto", "int8", "int16")
_TIMINGS = 3
# A later candidate, which is no safer, must win by more than the noise of a few timings.
_CLEAR_GAIN = 0.95


def fastest(layer: Measurements, budget: float) -> str:
    best = "exact"
    for precision in CANDIDATES:
        if precision not in layer or layer[precision]["error"] > budget:
            continue
        if layer[precision]["seconds"] < _CLEAR_GAIN * layer[best]["seconds"]:
            best = precision
    return best


def measure_call(
    problem: Problem, precisions: Sequence[str], backend: str | None, layer: Measurements
) -> None:
    arms = {"exact": (Decision(), problem)}
    for precision in precisions:
        candidate = replace(problem, precision=precision)
        arms[precision] = decide(candidate, backend), candidate
    if all(decision.backend is None for decision, _ in arms.values()):
        return
    want = Decision().run(
        replace(problem, out_dtype=torch.promote_types(problem.out_dtype, torch.float32))
    )[0]
    times: dict[str, list[float]] = {precision: [] for precision in arms}
    for turn in range(_TIMINGS):
        for precision, (decision, candidate) in arms.items():
            start = _now(problem.device)
            out = decision.run(candidate)[0]
            times[precision].append(_now(problem.device) - start)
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

"""attn8.calibrate: measures each attention layer on real activations."""

import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from attn8.dispatch.select import Choice, choose
from attn8.integrations.apply import apply, named_modules, remove
from attn8.integrations.plan import Measurements, Plan, layers_like
from attn8.integrations.wrap import site_of, unwrap, wrap
from attn8.numerics.metrics import cosine, relative_error
from attn8.spec.options import check_method, finite_number
from attn8.spec.problem import Problem

_CANDIDATES = ("auto", "int8", "int16")
_TIMINGS = 3
# A later candidate, which is no safer, must win by more than the noise of a few timings.
_CLEAR_GAIN = 0.95


def calibrate(
    model: Any, run: Callable[..., object], *, budget: float = 0.02, backend: str | None = None
) -> Plan:
    """The fastest plan that keeps each layer's relative L2 error within the budget.

    Args:
        run: Runs the model on typical input. It gets the model if it takes an argument. Every layer
            passes on its exact output, so errors do not compound. The model is left as it was.
        backend: As for ``apply``. With None, a layer that no kernel would speed up is left exact.
    """
    if finite_number("budget", budget) < 0:
        raise ValueError(f"budget={budget} must not be negative; 0.02 allows 2% error in a layer")
    measurements = measure_layers(model, run, _CANDIDATES, backend)
    return plan_from(model, measurements, budget)


def plan_from(model: Any, measurements: dict[str, Measurements], budget: float) -> Plan:
    precisions = {
        name: _fastest(measurements.get(name, {}), budget)
        for name in layers_like(measurements, dict(named_modules(model)))
    }
    return Plan(precisions, budget, measurements)


def _fastest(layer: Measurements, budget: float) -> str:
    best = "exact"
    for precision in _CANDIDATES:
        if precision not in layer or layer[precision]["error"] > budget:
            continue
        if layer[precision]["seconds"] < _CLEAR_GAIN * layer[best]["seconds"]:
            best = precision
    return best


def measure_layers(
    model: Any, run: Callable[..., object], precisions: Sequence[str], backend: str | None
) -> dict[str, Measurements]:
    check_method("auto", backend)
    if not callable(run):
        raise TypeError(f"run must be a function that runs the model, not {type(run).__name__}")
    measurements: dict[str, Measurements] = {}

    def observe(name: str, problem: Problem) -> None:
        if problem.dropout_p > 0:
            raise ValueError(f"{name} runs with dropout; call model.eval() before calibrating")
        _measure_call(problem, precisions, backend, measurements.setdefault(name, {}))

    with _observed(model, observe), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        run(model) if _takes_an_argument(run) else run()
    if not measurements:
        raise ValueError("run() met no attention in this model; it must call the model's forward")
    return measurements


def _takes_an_argument(run: Callable[..., object]) -> bool:
    try:
        inspect.signature(run).bind()
    except TypeError:
        return True
    return False


@contextmanager
def _observed(model: Any, observer: Callable[[str, Problem], None]) -> Iterator[None]:
    """Exact attention that shows each call to the observer. Restores an earlier `apply`."""
    modules = [module for _, module in named_modules(model)]
    before = [site_of(module) for module in modules]
    try:
        apply(model, precision="exact")
        for watched in filter(None, map(site_of, modules)):
            watched.observer = observer
        yield
    finally:
        remove(model)
        if any(before):
            apply(model)
            for module, site in zip(modules, before, strict=True):
                unwrap(module)
                if site is not None:
                    wrap(module, site, False)


def _measure_call(
    problem: Problem, precisions: Sequence[str], backend: str | None, layer: Measurements
) -> None:
    arms = {"exact": (Choice(None), problem)}
    for precision in precisions:
        candidate = replace(problem, precision=precision)
        arms[precision] = choose(candidate, backend), candidate
    if all(choice.backend is None for choice, _ in arms.values()):
        return
    want = Choice(None).run(
        replace(problem, out_dtype=torch.promote_types(problem.out_dtype, torch.float32))
    )[0]
    times: dict[str, list[float]] = {precision: [] for precision in arms}
    for turn in range(_TIMINGS):
        for precision, (choice, candidate) in arms.items():
            start = _now(problem.device)
            out = choice.run(candidate)[0]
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

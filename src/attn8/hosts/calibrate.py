"""attn8.calibrate: measures each layer on real activations."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from attn8.dispatch.caller import Caller
from attn8.hosts.modules import named_modules
from attn8.hosts.switch import observed
from attn8.intercept.handler import Observer
from attn8.plans.fit import layers_like, sample_weights
from attn8.plans.measure import (
    CANDIDATES,
    Candidates,
    fastest,
    is_too_short,
    measure_call,
    measure_linear,
)
from attn8.plans.plan import WITHIN, Measurements, Plan
from attn8.spec.checks import check_flag, check_method, checked_tolerance, finite_number
from attn8.spec.problem import Problem
from attn8.weights.convolve import Convolution
from attn8.weights.multiply import Product

_MOST_SHORT_CALLS = 4


class _Measurer(Observer):
    """Measures each call, and leaves it to the host."""

    def __init__(
        self,
        candidates: Candidates,
        backend: str | None,
        measurements: dict[str, Measurements],
        watch: Callable[[str, Problem], None] | None,
        caller: Caller,
    ) -> None:
        super().__init__(caller)
        self.candidates, self.backend = candidates, backend
        self.measurements, self.watch = measurements, watch
        self._short_calls = 0  # They speak for a layer until it has had a long one.
        self._has_had_a_long_call = False

    def run(self, problem: Problem) -> None:
        if problem.dropout_p > 0:
            raise ValueError(
                f"{self.caller.name} runs with dropout; call model.eval() before calibrating"
            )
        layer = self._layer()
        if not is_too_short(problem, self.backend):
            if not self._has_had_a_long_call:
                layer.clear()
            self._has_had_a_long_call = True
            measure_call(problem, self.candidates, self.backend, layer)
        elif not self._has_had_a_long_call and self._short_calls < _MOST_SHORT_CALLS:
            self._short_calls += 1
            measure_call(problem, self.candidates, self.backend, layer)
            for figures in layer.values():  # Each of them would run exactly.
                figures["seconds"] = layer["exact"]["seconds"]
        if self.watch is not None:
            self.watch(self.caller.name or "", problem)

    def run_parts(self, whole: Problem, parts: Iterable[Problem], must_answer: bool) -> None:
        for part in parts:
            self.run(part)

    def multiply(self, product: Product | Convolution) -> None:
        if isinstance(product, Product) and not product.is_head:
            measure_linear(product, self.backend, self._layer())

    def miss(self, reason: str, operands: tuple[Any, ...] = (), warns: bool = True) -> None:
        """Such a call stays exact under any plan."""

    def _layer(self) -> Measurements:
        return self.measurements.setdefault(self.caller.name or "", {})


class _Unsaid(float):
    """A default, told apart from the same number given by the caller."""


_USUAL_BUDGET = _Unsaid(0.02)


def calibrate(
    model: Any,
    run: Callable[..., object],
    *,
    budget: float = _USUAL_BUDGET,
    backend: str | None = None,
    tolerance: float | None = None,
    linear: bool = False,
) -> Plan:
    """The fastest plan that keeps each layer's relative L2 error within the budget.

    Args:
        run: Runs the model on typical input. It gets the model if it takes an argument. Every layer
            passes on its exact output, so errors do not compound. The model is left as it was.
        backend: As for ``apply``.
        tolerance: Also try each layer within this tolerance. It is then the default budget.
        linear: Also plan the linear layers.
    """
    if finite_number("budget", budget) < 0:
        raise ValueError(f"budget={budget} must not be negative; 0.02 allows 2% error in a layer")
    candidates: dict[str, dict[str, Any]] = {name: {"precision": name} for name in CANDIDATES}
    if (tolerance := checked_tolerance(tolerance)) is not None:
        budget = tolerance if isinstance(budget, _Unsaid) else budget
        candidates[WITHIN] = {"tolerance": tolerance}
    measurements = measure_layers(model, run, candidates, backend, linear)
    return plan_from(model, measurements, budget, tolerance)


def plan_from(
    model: Any, measurements: dict[str, Measurements], budget: float, tolerance: float | None = None
) -> Plan:
    modules = dict(named_modules(model))
    chosen = {
        name: fastest(measurements.get(name, {}), budget)
        for name in layers_like(measurements, modules)
    }
    precisions = {name: "auto" if x == WITHIN else x for name, x in chosen.items()}
    tolerances = {name: tolerance for name, x in chosen.items() if tolerance and x == WITHIN}
    weights = {name: x for name in chosen if (x := sample_weights(modules[name]))}
    return Plan(precisions, float(budget), measurements, tolerances, weights)


def measure_layers(
    model: Any,
    run: Callable[..., object],
    candidates: Candidates,
    backend: str | None,
    linear: bool = False,
    watch: Callable[[str, Problem], None] | None = None,
) -> dict[str, Measurements]:
    """`watch` is shown each attention call, with its layer's name."""
    check_method("auto", backend)
    check_flag("linear", linear)
    job = bound(run, model)
    measurements: dict[str, Measurements] = {}
    measurer = functools.partial(_Measurer, candidates, backend, measurements, watch)
    with (
        observed(model, measurer, linear),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        job()
    if not measurements:
        raise ValueError("run() met no attention in this model; it must call the model's forward")
    return measurements


def bound(run: Callable[..., Any], model: Any) -> Callable[[], Any]:
    """Gives it the model, if it takes an argument."""
    if not callable(run):
        raise TypeError(f"run must be a function that runs the model, not {type(run).__name__}")
    try:
        inspect.signature(run).bind()
    except TypeError:
        return functools.partial(run, model)
    return run

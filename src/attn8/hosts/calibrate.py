"""attn8.calibrate: measures each attention layer on real activations."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from attn8.dispatch.caller import Caller, Notices
from attn8.hosts.cover import covered, named_modules
from attn8.intercept.site import Site
from attn8.plans.measure import CANDIDATES, fastest, measure_call
from attn8.plans.plan import Measurements, Plan, layers_like
from attn8.spec.checks import check_method, finite_number
from attn8.spec.problem import Problem


@dataclass(eq=False, kw_only=True)
class _Observer(Site):
    """Shows each call to a function, and leaves it to the host."""

    observe: Callable[[str, Problem], None]

    def passes(self, query: Any, key: Any, value: Any) -> bool:
        return False

    def run(self, problem: Problem) -> None:
        self.observe(self.caller.name or "", problem)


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
    measurements = measure_layers(model, run, CANDIDATES, backend)
    return plan_from(model, measurements, budget)


def plan_from(model: Any, measurements: dict[str, Measurements], budget: float) -> Plan:
    precisions = {
        name: fastest(measurements.get(name, {}), budget)
        for name in layers_like(measurements, dict(named_modules(model)))
    }
    return Plan(precisions, budget, measurements)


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
        measure_call(problem, precisions, backend, measurements.setdefault(name, {}))

    def site_for(name: str) -> Site:
        return _Observer("exact", caller=Caller(name, Notices(met_attention=True)), observe=observe)

    with covered(model, site_for), torch.no_grad(), torch.compiler.set_stance("force_eager"):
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

"""A precision for each attention layer of a model."""

import json
import math
import warnings
from dataclasses import dataclass, field, fields
from typing import Any

from torch import nn

from attn8.plans.fit import has_other_weights, locate
from attn8.spec.checks import check_choice, checked_tolerance, finite_number
from attn8.spec.files import PathLike, read_versioned_json, write_atomically
from attn8.spec.recipe import PRECISIONS
from attn8.stored.formats import VERSIONS, stamped, upgraded

_FORMAT, _VERSION = "attn8-plan", VERSIONS["plan"]

WITHIN = "tolerance"  # Among the measurements, in place of a precision.

# For each precision, "error" (relative L2, at worst), "cosine" (at worst) and "seconds" (in all).
Measurements = dict[str, dict[str, float]]


@dataclass
class Plan:
    """From ``calibrate``, for ``apply(model, plan=...)``. Layers go by their module names."""

    precisions: dict[str, str]
    budget: float | None = None
    measurements: dict[str, Measurements] = field(default_factory=dict)
    tolerances: dict[str, float] = field(default_factory=dict)  # For some of the layers.
    weights: dict[str, list[float]] = field(default_factory=dict)  # A few, to know them again.

    def __getstate__(self) -> dict[str, Any]:
        return stamped("plan", vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded("plan", state)
        vars(self).update({x: y for x, y in state.items() if x not in ("kind", "version")})

    def __post_init__(self) -> None:
        for name, precision in self.precisions.items():
            check_choice(f"the precision of {name!r}", precision, PRECISIONS)
        for name, tolerance in self.tolerances.items():
            if name not in self.precisions:
                raise ValueError(f"{name!r} has a tolerance but no precision; give it 'auto'")
            try:
                checked_tolerance(finite_number("tolerance", tolerance), self.precisions[name])
            except (TypeError, ValueError) as error:
                raise ValueError(f"in {name!r}, {error}") from None

    def save(self, path: PathLike) -> None:
        # JSON has no infinity, which stands for a result that was not finite.
        measurements = {
            name: {
                precision: {key: x if math.isfinite(x) else None for key, x in figures.items()}
                for precision, figures in layer.items()
            }
            for name, layer in self.measurements.items()
        }
        document = {
            "format": _FORMAT,
            "version": _VERSION,
            "budget": self.budget,
            "precisions": self.precisions,
            "tolerances": self.tolerances,
            "measurements": measurements,
            "weights": self.weights,
        }
        write_atomically(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> "Plan":
        document = read_versioned_json(path, _FORMAT, _VERSION)
        known = ("format", "version", *(each.name for each in fields(cls)))
        if unknown := [key for key in document if key not in known]:
            raise ValueError(
                f"{path} has the unknown key {unknown[0]!r}; a plan has {', '.join(known)}"
            )
        precisions, budget = document.get("precisions"), document.get("budget")
        if not isinstance(precisions, dict) or not precisions:
            raise ValueError(f'{path} needs "precisions": a precision for each layer name')
        if budget is not None and (type(budget) not in (int, float) or not math.isfinite(budget)):
            raise ValueError(f'{path} has "budget": {budget!r}; it must be a number')
        if not isinstance(tolerances := document.get("tolerances", {}), dict):
            raise ValueError(f'{path} has "tolerances": {tolerances!r}; give one by layer name')
        try:
            measurements = _read_measurements(document.get("measurements", {}))
            precisions = {k: x.lower() if type(x) is str else x for k, x in precisions.items()}
            weights = _read_weights(document.get("weights", {}))
            return cls(precisions, budget, measurements, tolerances, weights)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def check_fit(self, modules: dict[str, nn.Module]) -> None:
        """The plan must name every module of the classes that it names at all, and no other."""
        self._fitted(modules)

    def _fitted(self, modules: dict[str, nn.Module]) -> "Plan":
        """With the names that its layers have among these modules."""
        self.__post_init__()
        names = locate(self.precisions, modules)
        if changed := [
            name
            for name, stored in self.weights.items()
            if name in names and has_other_weights(stored, modules[names[name]])
        ]:
            warnings.warn(
                f"this plan was calibrated on other weights (in {len(changed)} layers, such as "
                f"{changed[0]!r}), so its errors may not hold; calibrate it again",
                stacklevel=3,
            )

        def renamed(table: dict[str, Any]) -> dict[str, Any]:
            return {names[name]: x for name, x in table.items() if name in names}

        return Plan(renamed(self.precisions), tolerances=renamed(self.tolerances))

    def __str__(self) -> str:
        width = max(map(len, self.precisions), default=0)
        lines = []
        for name, precision in self.precisions.items():
            tolerance = self.tolerances.get(name)
            figures = self.measurements.get(name, {}).get(WITHIN if tolerance else precision, {})
            words = [f"{name:{width}}", f"{precision:5}"]
            words += [f"{figures['error']:.3%}"] if "error" in figures else []
            lines.append("  ".join(words + ([f"tolerance={tolerance:g}"] if tolerance else [])))
        return "\n".join(lines)


def _read_weights(stored: Any) -> dict[str, list[float]]:
    try:
        return {name: [float(x) for x in sample] for name, sample in stored.items()}
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise ValueError('"weights" is damaged; it can be removed without harm') from None


def _read_measurements(stored: Any) -> dict[str, Measurements]:
    try:
        return {
            name: {
                precision: {key: math.inf if x is None else float(x) for key, x in figures.items()}
                for precision, figures in layer.items()
            }
            for name, layer in stored.items()
        }
    except (AttributeError, TypeError, ValueError):
        raise ValueError('"measurements" is damaged; it can be removed without harm') from None

"""A precision for each attention layer of a model."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from attn8.spec.checks import check_choice
from attn8.spec.files import PathLike, read_versioned_json, write_atomically
from attn8.spec.recipe import PRECISIONS

_FORMAT, _VERSION = "attn8-plan", 1

# For each precision, "error" (relative L2, at worst), "cosine" (at worst) and "seconds" (in all).
Measurements = dict[str, dict[str, float]]


@dataclass
class Plan:
    """From ``calibrate``, for ``apply(model, plan=...)``. Layers go by their module names."""

    precisions: dict[str, str]
    budget: float | None = None
    measurements: dict[str, Measurements] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, precision in self.precisions.items():
            check_choice(f"the precision of {name!r}", precision, PRECISIONS)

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
            "measurements": measurements,
        }
        write_atomically(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> "Plan":
        document = read_versioned_json(path, _FORMAT, _VERSION)
        known = ("format", "version", "budget", "precisions", "measurements")
        if unknown := [key for key in document if key not in known]:
            raise ValueError(
                f"{path} has the unknown key {unknown[0]!r}; a plan has {', '.join(known)}"
            )
        precisions, budget = document.get("precisions"), document.get("budget")
        if not isinstance(precisions, dict) or not precisions:
            raise ValueError(f'{path} needs "precisions": a precision for each layer name')
        if budget is not None and (type(budget) not in (int, float) or not math.isfinite(budget)):
            raise ValueError(f'{path} has "budget": {budget!r}; it must be a number')
        try:
            return cls(precisions, budget, _read_measurements(document.get("measurements", {})))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def check_fit(self, modules: dict[str, nn.Module]) -> None:
        """The plan must name every module of the classes that it names at all, and no other."""
        self.__post_init__()
        absent = [name for name in self.precisions if name not in modules]
        unplanned = [
            name for name in layers_like(self.precisions, modules) if name not in self.precisions
        ]
        differences = [
            f"{label}: {', '.join(map(repr, names))}"
            for label, names in (("not in the model", absent), ("not in the plan", unplanned))
            if names
        ]
        if differences:
            raise ValueError(
                f"the plan does not fit this model ({'; '.join(differences)}); calibrate it again"
            )

    def __str__(self) -> str:
        width = max(map(len, self.precisions), default=0)
        lines = []
        for name, precision in self.precisions.items():
            error = self.measurements.get(name, {}).get(precision, {}).get("error")
            lines.append(
                f"{name:{width}}  {precision:5}" + ("" if error is None else f"  {error:.3%}")
            )
        return "\n".join(lines)


def layers_like(names: dict[str, Any], modules: dict[str, nn.Module]) -> list[str]:
    classes = {type(modules[name]) for name in names if name in modules}
    return [name for name, module in modules.items() if type(module) in classes]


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

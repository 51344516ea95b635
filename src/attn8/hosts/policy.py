"""What the user asked of a model. Everything else is derived from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from attn8.plans.plan import Plan
from attn8.spec.checks import check_choice
from attn8.spec.method import Method
from attn8.weights.decide import PRECISIONS
from attn8.weights.layers import is_transposed

Setting = TypeVar("Setting")


@dataclass(frozen=True)
class Policy:
    """An entry of a table holds for the module of that name and for all inside it."""

    method: Method = field(default_factory=Method)
    linear: bool = False
    strict: bool = False
    skip: tuple[str, ...] = ()
    plan: Plan | None = None  # `fitted` turns it into the next two tables.
    attention: Mapping[str, Method] = field(default_factory=dict)
    linear_layers: Mapping[str, str] = field(default_factory=dict)
    reaches: Mapping[str, bool] = field(default_factory=dict)  # False where attn8 is to stay out.
    by_name: bool = False  # Whether attn_implementation="attn8" asked for it, and not `apply`.
    convolutions: bool = False

    def for_attention(self, name: str) -> Method | None:
        """None for a module that is left alone."""
        if not _nearest(self.reaches, name, True):
            return None
        if self.skips(name):
            return Method("exact", self.method.backend)
        return _nearest(self.attention, name, self.method)

    def for_weights(self, name: str, is_coded: bool, is_convolution: bool) -> Method | None:
        """Of a linear layer or a convolution. None for one that is left alone."""
        is_wanted = is_coded or (self.convolutions if is_convolution else self.linear)
        precision = _nearest(self.linear_layers, name, "auto" if is_wanted else "exact")
        precision = "exact" if self.skips(name) else precision
        if (precision == "exact" and not is_coded) or not _nearest(self.reaches, name, True):
            return None
        return Method(precision, self.method.backend)

    def moved(self, names: Iterable[str], prefix: str) -> "Policy":
        """For a checkpoint's model within a task's wrapper, or out of one."""
        spellings = (
            y for x in self.skip for y in (x, f"{prefix}.{x}", x.removeprefix(f"{prefix}."))
        )
        fitting = (x for x in spellings if any(_matches(name, x) for name in names))
        return replace(self, skip=tuple(dict.fromkeys(fitting)))

    def skips(self, name: str) -> bool:
        return any(_matches(name, pattern) for pattern in self.skip)

    def without(self, names: Iterable[str]) -> "Policy":
        return replace(self, reaches={**self.reaches, **dict.fromkeys(names, False)})

    def fitted(self, modules: dict[str, nn.Module], suited: set[str]) -> "Policy":
        """With the plan's layers under this model's names. Raises if it or a glob does not fit."""
        attention, linear_layers = {}, {}
        plan = Plan({}) if self.plan is None else self.plan._fitted(modules)
        for name, precision in plan.precisions.items():
            if is_transposed(modules[name]) is None:
                attention[name] = Method(precision, self.method.backend, plan.tolerances.get(name))
                continue
            if name in plan.tolerances:
                raise ValueError(
                    f"the plan gives a tolerance to {name!r}; only attention takes one"
                )
            check_choice(f"the precision of the linear layer {name!r}", precision, PRECISIONS)
            if precision != "exact" and name not in suited:
                raise ValueError(
                    f"the plan gives {precision} to {name!r}; "
                    "output heads, routers and narrow layers must be exact"
                )
            linear_layers[name] = precision
        for pattern in self.skip:
            if not any(_matches(name, pattern) for name in modules):
                examples = [name for name in modules if "att" in name.lower()][:3]
                raise ValueError(
                    f"skip pattern {pattern!r} matches no module; "
                    f"names look like {', '.join(examples or list(modules)[:4])}"
                )
        return replace(self, plan=None, attention=attention, linear_layers=linear_layers)


def checked_globs(skip: str | Iterable[str]) -> tuple[str, ...]:
    patterns = (skip,) if isinstance(skip, str) else tuple(skip)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip takes globs of module names, not {pattern!r}")
    return patterns


def _matches(name: str, pattern: str) -> bool:
    """Whether the glob names this module, or one around it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _nearest(table: Mapping[str, Setting], name: str, default: Setting) -> Setting:
    while name and name not in table:
        name = name.rpartition(".")[0]
    return table.get(name, default)

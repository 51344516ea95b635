"""attn8.apply, attn8.remove and attn8.stats."""

import functools
import glob
import os
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from attn8.dispatch.caller import Caller, Notices, Stats, total
from attn8.hosts.cover import cover, matches, named_modules, suited_linear_layers, uncover
from attn8.hosts.estimators import Standing, cancel, networks, order, standing_of
from attn8.intercept.site import Site
from attn8.intercept.wrap import site_of
from attn8.linear.decide import PRECISIONS
from attn8.linear.layers import is_transposed
from attn8.plans.plan import Plan
from attn8.spec.checks import check_choice, check_flag, check_method, checked_tolerance

Model = TypeVar("Model")


def apply(
    model: Model,
    *,
    precision: str = "auto",
    backend: str | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    skip: str | Iterable[str] = (),
    tolerance: float | None = None,
    linear: bool = False,
    strict: bool = False,
) -> Model:
    """Runs the attention of a model, or of a diffusers pipeline's denoisers, through attn8.

    Works in place, replaces any earlier ``apply``, and returns the model. An estimator of TabPFN
    or TabICL may be applied before or after its fit.

    Args:
        plan: A precision for each layer, from ``calibrate``, or the path of a saved one.
        skip: Globs of module names. These modules, and those inside them, stay exact.
        tolerance: As for ``attention``, in each layer.
        linear: Also run the linear layers in 8 bits. Heads and routers stay exact.
        strict: Raise RuntimeError where a warning would say that attn8 is idle.
    """
    check_method(precision, backend)
    tolerance = checked_tolerance(tolerance, precision)
    check_flag("linear", linear)
    check_flag("strict", strict)
    if plan is not None:
        if precision != "auto":
            raise ValueError(
                f"a plan sets each layer's precision; leave out precision={precision!r}"
            )
        if tolerance is not None:
            raise ValueError("a plan sets each layer's tolerance; pass tolerance to calibrate")
        plan = plan if isinstance(plan, Plan) else Plan.load(plan)
    patterns = [skip] if isinstance(skip, str) else list(skip)
    options = precision, backend, plan, patterns, tolerance, linear, strict
    if networks(model) is None:
        cover_with(*options, model)
    else:
        order(model, Standing(functools.partial(cover_with, *options)))
    return model


def cover_with(
    precision: str, backend: str | None, plan: Plan | None, skip: list[str],
    tolerance: float | None, linear: bool, strict: bool, model: Any,
) -> None:  # fmt: skip
    """A pickled estimator names this function, and holds its arguments in this order."""
    modules = dict(named_modules(model))
    precisions, tolerances = {}, {}
    if plan is not None:
        plan = plan._fitted(modules)
        precisions, tolerances = plan.precisions, plan.tolerances
        _check_linear_layers(plan, modules, suited_linear_layers(model))
    skipped = _skipped(modules, skip)

    notices = Notices(type(model).__name__, strict)

    def site_for(name: str) -> Site:
        caller = Caller(name, notices)
        if name in skipped:
            return Site("exact", backend, caller)
        if is_transposed(modules[name]) is None:
            own, within = precisions.get(name, precision), tolerances.get(name, tolerance)
            return Site(own, backend, caller, linear=linear, tolerance=within)
        return Site(
            precisions.get(name, "auto"), backend, caller, linear=linear or name in precisions
        )

    exact = (name for name, own in precisions.items() if own == "exact")
    linear_layers = [glob.escape(x) for x in exact if is_transposed(modules[x]) is not None]
    cover(model, site_for, [*skip, *linear_layers])


def remove(model: Model) -> Model:
    """Undoes ``apply``, and returns the model."""
    sites = [site_of(module) for _, module in named_modules(model)]
    if not all(site is None or site.by_name for site in sites):
        uncover(model)
        if named := sys.modules.get("attn8.hosts.transformers.named"):
            named.follow_names(model)
    if standing_of(model):
        cancel(model)
    return model


def stats(model: Any) -> Stats:
    """Counts the attention calls of an applied model, or of a part of one, over all threads."""
    sites = [site_of(module) for _, module in named_modules(model)]
    if not (any(sites) or standing_of(model)):
        raise ValueError(f"attn8 is not applied to this {type(model).__name__}; call attn8.apply")
    return total(site.caller for site in sites if site is not None)


def _check_linear_layers(plan: Plan, modules: dict[str, nn.Module], suited: set[str]) -> None:
    for name, precision in plan.precisions.items():
        if name in plan.tolerances and is_transposed(modules[name]) is not None:
            raise ValueError(f"the plan gives a tolerance to {name!r}; only attention takes one")
        if precision != "exact" and is_transposed(modules[name]) is not None:
            check_choice(f"the precision of the linear layer {name!r}", precision, PRECISIONS)
            if name not in suited:
                raise ValueError(
                    f"the plan gives {precision} to {name!r}; "
                    "output heads, routers and narrow layers must be exact"
                )


def _skipped(modules: dict[str, nn.Module], patterns: list[str]) -> set[str]:
    skipped = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip takes globs of module names, not {pattern!r}")
        found = {name for name in modules if matches(name, pattern)}
        if not found:
            examples = ", ".join(
                [name for name in modules if "att" in name.lower()][:3] or list(modules)[:4]
            )
            raise ValueError(
                f"skip pattern {pattern!r} matches no module; names look like {examples}"
            )
        skipped |= found
    return skipped

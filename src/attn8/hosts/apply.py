"""attn8.apply, attn8.remove and attn8.stats."""

import copy
import os
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from attn8.dispatch.caller import Stats, total
from attn8.hosts.install import install_policy, uninstall
from attn8.hosts.modules import named_modules
from attn8.hosts.patch import handler_of, patch_of
from attn8.hosts.policy import Policy
from attn8.hosts.tabular import estimators
from attn8.hosts.tabular.libraries import networks
from attn8.plans.plan import Plan
from attn8.spec.checks import check_flag, check_method, checked_tolerance
from attn8.spec.method import Method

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
        plan = copy.deepcopy(plan) if isinstance(plan, Plan) else Plan.load(plan)
    patterns = (skip,) if isinstance(skip, str) else tuple(skip)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip takes globs of module names, not {pattern!r}")
    policy = Policy(Method(precision, backend, tolerance), linear, strict, patterns, plan)
    if networks(model) is None:
        install_policy(model, policy)
    else:
        estimators.apply(model, policy)
    return model


def remove(model: Model) -> Model:
    """Undoes ``apply``, and returns the model."""
    patches = [patch for _, module in named_modules(model) if (patch := patch_of(module))]
    if not all(patch.installation.policy.by_name for patch in patches):
        for own in {patch.installation for patch in patches}:  # This may be a part of its model.
            handlers = (x.handler for x in patches if x.installation is own and x.handler)
            own.policy = own.policy.without(x.caller.name or "" for x in handlers)
        uninstall(model)
        if named := sys.modules.get("attn8.hosts.transformers.named"):
            named.follow_names(model)
    if estimators.policy_of(model):
        estimators.release(model)
    return model


def stats(model: Any) -> Stats:
    """Counts the attention calls of an applied model, or of a part of one, over all threads."""
    handlers = [handler for _, module in named_modules(model) if (handler := handler_of(module))]
    if not (handlers or estimators.policy_of(model)):
        raise ValueError(f"attn8 is not applied to this {type(model).__name__}; call attn8.apply")
    return total(handler.caller for handler in handlers)

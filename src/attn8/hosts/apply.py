"""attn8.apply, attn8.convert, attn8.remove and attn8.stats."""

import copy
import inspect
import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from attn8.dispatch.caller import Notices, Stats, total
from attn8.hosts import transformers
from attn8.hosts.classify import OF_WEIGHTS
from attn8.hosts.convert import (
    code_weights,
    decode_weights,
    float_shares,
    has_coded_weights,
    note_in_configs,
)
from attn8.hosts.four_bits import Example, to_four_bits
from attn8.hosts.install import install, install_policy, uninstall
from attn8.hosts.modules import fixed, named_modules, suited_linear_layers, with_autoencoders
from attn8.hosts.patch import Installation, handler_of, patch_of
from attn8.hosts.policy import Policy, checked_globs
from attn8.hosts.tabular import estimators
from attn8.hosts.tabular.libraries import networks
from attn8.plans.plan import Plan
from attn8.spec.checks import check_bits, check_flag, check_method, checked_tolerance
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
    convolutions: bool = False,
    strict: bool = False,
) -> Model:
    """Runs the attention of a model, or of a diffusers pipeline's denoisers, through attn8.

    Works in place, replaces any earlier ``apply``, and returns the model. An estimator of TabPFN
    or TabICL may be applied before or after its fit.

    Args:
        plan: A precision for each layer, from ``calibrate``, or the path of a saved one.
        skip: Globs of module names. These modules, and those inside them, stay exact.
        tolerance: As for ``attention``, in each layer.
        linear: Also run the linear layers in 8 bits. Routers and tasks' heads stay exact.
        convolutions: Also run the convolutions in 8 bits, on a CPU. Of a pipeline, this takes in
            the VAE too.
        strict: Raise RuntimeError where a warning would say that attn8 is idle.
    """
    policy = _policy(precision, backend, plan, skip, tolerance, linear, convolutions, strict)
    if networks(model) is None:
        install_policy(with_autoencoders(model) if convolutions else model, policy)
    else:
        estimators.apply(model, policy)
    return model


def convert(
    model: Model, *, bits: int = 8, example: Example | None = None, **apply_options: Any
) -> Model:
    """``apply(model, linear=True)``, with the float weights dropped.

    Linear layers, experts, token embeddings and the vocabulary head then take about a quarter of
    float32's memory, or half of bfloat16's. Works in place, and returns the model.

    Args:
        bits: With 4, linear layers take about 4.6 bits for each weight, after a calibration of some
            minutes. A causal language model writes the text for that itself.
        example: For any other model in 4 bits: takes the model and runs your job, as for ``check``.
    """
    return _convert(model, bits, example, apply_options, is_for_good=True)


def convert_on_trial(
    model: Model, *, bits: int = 8, example: Example | None = None, **apply_options: Any
) -> Model:
    """Within a `Switch`, which gives the float weights back. No config changes."""
    return _convert(model, bits, example, apply_options, is_for_good=False)


def _convert(
    model: Model, bits: int, example: Any, apply_options: dict[str, Any], is_for_good: bool
) -> Model:
    check_bits(bits)
    if example is not None and not callable(example):
        raise TypeError(
            f"example takes a function that runs your job, not a {type(example).__name__}"
        )
    if example is not None and bits == 8:
        raise ValueError("8 bits need no calibration; pass bits=4, or leave out example")
    given = inspect.signature(apply).bind(model, **{"linear": True} | apply_options)
    given.apply_defaults()
    policy = _policy(**given.kwargs)
    if not policy.linear:
        raise ValueError("convert always runs linear layers in 8 bits; leave out linear=False")
    if networks(model) is not None:
        raise TypeError("an estimator loads its networks anew at each fit; use attn8.apply")
    parts = with_autoencoders(model) if policy.convolutions else model
    transformers.refuse_if_too_old(module for _, module in named_modules(parts))
    fitted = policy.fitted(dict(named_modules(parts)), suited_linear_layers(parts))
    try:
        if bits == 4:
            with torch.inference_mode(False):  # Calibrating takes gradients.
                code_weights(parts, fitted)
                to_four_bits(model, fitted, example)
        else:
            code_weights(parts, fitted)
    finally:  # An interrupted call leaves a model that is converted in part, and right.
        if is_for_good and any(has_coded_weights(module) for _, module in named_modules(parts)):
            note_in_configs(parts, fitted)
    install(parts, Installation(fitted, Notices(type(model).__name__, fitted.strict)))
    return model


def _policy(
    precision: str,
    backend: str | None,
    plan: Any,
    skip: Any,
    tolerance: Any,
    linear: Any,
    convolutions: Any,
    strict: Any,
) -> Policy:
    check_method(precision, backend)
    tolerance = checked_tolerance(tolerance, precision)
    check_flag("linear", linear)
    check_flag("convolutions", convolutions)
    check_flag("strict", strict)
    if plan is not None:
        if precision != "auto":
            raise ValueError(
                f"a plan sets each layer's precision; leave out precision={precision!r}"
            )
        if tolerance is not None:
            raise ValueError("a plan sets each layer's tolerance; pass tolerance to calibrate")
        plan = copy.deepcopy(plan) if isinstance(plan, Plan) else Plan.load(plan)
    method = Method(precision, backend, tolerance)
    return Policy(method, linear, strict, checked_globs(skip), plan, convolutions=convolutions)


def remove(model: Model) -> Model:
    """Undoes ``apply``, and returns the model. A converted one gets its codes' values as floats."""
    patches = [patch for _, module in named_modules(model) if (patch := patch_of(module))]
    parts = fixed(model)  # A VAE is among the roots only while it shows a trace of attn8.
    if any(has_coded_weights(module) for _, module in named_modules(parts)):
        decode_weights(parts)
    if not all(patch.installation.policy.by_name for patch in patches):
        for own in {patch.installation for patch in patches}:  # This may be a part of its model.
            handlers = (x.handler for x in patches if x.installation is own and x.handler)
            own.policy = own.policy.without(x.caller.name or "" for x in handlers)
        uninstall(parts)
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
    counts = total(handler.caller for handler in handlers)
    patches = [patch for _, module in named_modules(model) if (patch := patch_of(module))]
    policies = [
        x.installation.policy
        for x in patches
        if x.role.kind in OF_WEIGHTS or x.installation.policy.linear
    ]
    return replace(counts, float_weights=float_shares(model, policies[0])) if policies else counts

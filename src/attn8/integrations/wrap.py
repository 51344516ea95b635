"""Runs one module's forward with attention intercepted.

The wrapper is an attribute of the instance, so the class and every other model stay as they are.
A pickled model names `run_forward`, `Wrapping`, `Site` and `ModuleName`: keep them importable.
"""

import functools
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from attn8.dispatch.record import is_recording
from attn8.integrations.intercept import Interceptor, Site, Tally, this_thread

Forward = Callable[..., Any]


class _Pass(threading.local):
    """The forward pass under way. One interceptor serves it all, since each costs on every op."""

    interceptor: Interceptor | None = None
    bypassed = False


_pass = _Pass()


@dataclass
class Wrapping:
    site: Site | None  # None once removed, for a wrapper that another library has built upon.
    replaced: Forward | None  # The instance's own forward, if it had one.
    warn_if_no_attention: bool
    is_torch_encoder: bool
    is_torch_encoder_layer: bool
    short_inputs: list[torch.Size] | None = (
        None  # Shapes that led only to calls not worth catching.
    )
    version: int = 1


def wrap(module: nn.Module, site: Site, is_root: bool) -> None:
    wrapping = Wrapping(
        site,
        vars(module).get("forward"),
        is_root,
        isinstance(module, nn.TransformerEncoder),
        isinstance(module, nn.TransformerEncoderLayer),
    )
    wrapper = functools.partial(run_forward, wrapping, module.forward)
    vars(module)["forward"] = functools.update_wrapper(wrapper, module.forward, updated=())
    vars(module)["_attn8"] = wrapping


def unwrap(module: nn.Module) -> None:
    wrapping = vars(module).pop("_attn8", None)
    if wrapping is None:
        return
    forward = vars(module).get("forward")
    if not (isinstance(forward, functools.partial) and forward.args[:1] == (wrapping,)):
        wrapping.site = None
    elif wrapping.replaced is None:
        del vars(module)["forward"]
    else:
        vars(module)["forward"] = wrapping.replaced


def site_of(module: nn.Module) -> Site | None:
    wrapping: Wrapping | None = getattr(module, "_attn8", None)
    return None if wrapping is None else wrapping.site


def run_forward(wrapping: Wrapping, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    site = wrapping.site
    if site is None:
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():
        with Interceptor(site):
            return forward(*args, **kwargs)
    if _pass.bypassed:
        return forward(*args, **kwargs)
    if wrapping.is_torch_encoder:
        return _run_torch_encoder(forward, args, kwargs)
    if wrapping.is_torch_encoder_layer and args and args[0].is_nested:
        items = [
            run_forward(wrapping, forward, x[None], *args[1:], **kwargs)[0]
            for x in args[0].unbind()
        ]
        return torch.nested.as_nested_tensor(items)

    interceptor = _pass.interceptor
    if interceptor is None:
        return _run_outermost(wrapping, site, forward, args, kwargs)
    outer = interceptor.site
    try:
        interceptor.site = site
        return forward(*args, **kwargs)
    finally:
        interceptor.site = outer


def _run_outermost(
    wrapping: Wrapping, site: Site, forward: Forward, args: Any, kwargs: dict[str, Any]
) -> Any:
    # Interception would slow every op of a decoding step, only to decline its attention. A mask
    # grows from step to step without changing that.
    named = (x for name, x in kwargs.items() if "mask" not in name)
    shapes = [
        x.shape for x in (*args, *named) if type(x) is torch.Tensor and x.is_cpu and not x.is_nested
    ]
    if shapes == wrapping.short_inputs and not is_recording():
        try:
            _pass.bypassed = True
            return forward(*args, **kwargs)
        finally:
            _pass.bypassed = False

    tally, outer_tally = Tally(), this_thread.tally
    try:
        this_thread.tally = tally
        _pass.interceptor = Interceptor(site)
        with _pass.interceptor:
            result = forward(*args, **kwargs)
    finally:
        _pass.interceptor, this_thread.tally = None, outer_tally
    if outer_tally is not None:
        outer_tally.calls += tally.calls
        outer_tally.all_short &= tally.all_short
    if shapes and tally.calls and tally.all_short and site.backend is site.observer is None:
        wrapping.short_inputs = shapes
    if wrapping.warn_if_no_attention:
        wrapping.warn_if_no_attention = False
        if not tally.calls and not _has_compiled_parts(forward):
            warnings.warn(
                "attn8 met no attention in this forward pass, so it changed nothing; it catches "
                "scaled_dot_product_attention, not attention written out as matrix products",
                stacklevel=3,
            )
    return result


def _has_compiled_parts(forward: Forward) -> bool:
    """Calls in compiled code are not counted."""
    module = getattr(forward, "__self__", None)
    return isinstance(module, nn.Module) and any(
        hasattr(part, "_orig_mod") or part._compiled_call_impl is not None
        for part in module.modules()
    )


def _run_torch_encoder(forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
    """TransformerEncoder zeroes its padding, but only if it sees no mode; its layers enter one."""
    interceptor = _pass.interceptor
    if interceptor is None or torch.overrides._get_current_function_mode() is not interceptor:
        return forward(*args, **kwargs)
    try:
        _pass.interceptor = None
        with torch.overrides._pop_mode_temporarily():
            return forward(*args, **kwargs)
    finally:
        _pass.interceptor = interceptor

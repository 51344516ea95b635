"""Runs one module's forward with attention intercepted.

The wrapper is an attribute of the instance, so the class and every other model stay as they are.
A pickled model names `keep_unfused`, copies of `run_forward`, `Wrapping`, `Site` and
`ModuleName`: keep them importable.
"""

import functools
import threading
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from attn8.dispatch.record import is_recording
from attn8.integrations.intercept import Interceptor, Site, Tally, this_thread

Forward = Callable[..., Any]
Signature = tuple[object, ...]
_MOST_SIGNATURES = 64
_PLAIN = (type(None), bool, int, str)
_COPY = "run_forward_of_"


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
    is_multi_head: bool
    is_torch_encoder: bool
    is_torch_encoder_layer: bool
    # Inputs for which no kernel was worth it, so that interception would only slow every op.
    futile_inputs: set[Signature] = field(default_factory=set)
    version: int = 1


def wrap(module: nn.Module, site: Site, is_root: bool) -> None:
    wrapping = Wrapping(
        site,
        vars(module).get("forward"),
        is_root,
        isinstance(module, nn.MultiheadAttention),
        isinstance(module, nn.TransformerEncoder),
        isinstance(module, nn.TransformerEncoderLayer),
    )
    wrapper = functools.partial(
        __getattr__(_COPY + type(module).__name__), wrapping, module.forward
    )
    vars(module)["forward"] = functools.update_wrapper(wrapper, module.forward, updated=())
    vars(module)["_attn8"] = wrapping
    if wrapping.is_torch_encoder_layer:
        module.register_forward_pre_hook(keep_unfused)


def unwrap(module: nn.Module) -> None:
    wrapping = vars(module).pop("_attn8", None)
    if wrapping is None:
        return
    for key in [key for key, hook in module._forward_pre_hooks.items() if hook is keep_unfused]:
        del module._forward_pre_hooks[key]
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
        return _trace(wrapping, site, forward, args, kwargs)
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


def __getattr__(name: str) -> Forward:
    """A copy of run_forward for one class, since torch.compile limits the graphs per function."""
    if not name.startswith(_COPY):
        raise AttributeError(name)
    code = run_forward.__code__.replace(co_name=name, co_qualname=name)
    return globals().setdefault(name, types.FunctionType(code, globals()))  # type: ignore[no-any-return]


def _trace(wrapping: Wrapping, site: Site, forward: Forward, args: Any, kwargs: Any) -> Any:
    # Under tracing a mode does not turn torch's fused attention off, but a query of its own does.
    if wrapping.is_multi_head and args:
        args = (args[0].view_as(args[0]), *args[1:])
    elif wrapping.is_multi_head:
        kwargs = {**kwargs, "query": kwargs["query"].view_as(kwargs["query"])}
    with Interceptor(site):
        return forward(*args, **kwargs)


def keep_unfused(module: nn.Module, args: Any) -> None:
    """A TransformerEncoderLayer with any hook leaves its fused path, even under tracing."""


def _run_outermost(
    wrapping: Wrapping, site: Site, forward: Forward, args: Any, kwargs: dict[str, Any]
) -> Any:
    step, whole = _signatures(args, kwargs)
    if not wrapping.futile_inputs.isdisjoint((step, whole)) and not is_recording():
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
    futile = step if tally.all_short else whole if tally.unprofitable == tally.calls else None
    if futile and tally.calls and not (site.backend or site.observer):
        if len(wrapping.futile_inputs) >= _MOST_SIGNATURES:
            wrapping.futile_inputs.clear()
        wrapping.futile_inputs.add(futile)
    if wrapping.warn_if_no_attention:
        wrapping.warn_if_no_attention = False
        if not tally.calls and not _has_compiled_parts(forward):
            warnings.warn(
                "attn8 met no attention in this forward pass, so it changed nothing; it catches "
                "scaled_dot_product_attention, not attention written out as matrix products",
                stacklevel=3,
            )
    return result


def _signatures(args: Any, kwargs: dict[str, Any]) -> tuple[Signature, Signature | None]:
    """What decides the number of queries, and what decides all shapes, if that can be told.

    From one decoding step to the next, only the cache and the masks grow.
    """
    step: list[object] = []
    whole: list[object] | None = [torch.is_autocast_enabled("cpu")]
    for name, x in (*enumerate(args), *kwargs.items()):
        if type(x) is torch.Tensor and not x.is_nested:
            x = (x.shape, x.dtype, x.device)
            if "mask" not in str(name):
                step.append(x)
        elif type(x) not in _PLAIN:
            whole = None
        if whole is not None:
            whole.append((name, x))
    return tuple(step), tuple(whole) if step and whole else None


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

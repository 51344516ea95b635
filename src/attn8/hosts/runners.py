"""For each kind of module, the function that runs in place of its forward.

Each calls the forward itself, and not through a helper, since torch.compile keeps only a few graphs
for any one function. `runner_for` gives each class a copy for the same reason.
"""

import functools
import types
from types import BuiltinFunctionType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from attn8.backends.cpu import NO_KERNELS
from attn8.dispatch.caller import this_thread
from attn8.dispatch.record import note_short
from attn8.hosts import classify
from attn8.hosts.fusing.call import UNFUSED, run_fused
from attn8.hosts.fusing.turns import WithLoops
from attn8.hosts.own_code import ProductFinder, grouped_experts
from attn8.hosts.patch import Forward, Patch, Target, has_own_forward
from attn8.hosts.torch_nn import call_encoder_layer, call_multi_head, with_one_mask
from attn8.images import pending
from attn8.images.rules import Adopting
from attn8.intercept.gate import why_not_watch
from attn8.intercept.mode import Interceptor, run_under, run_with
from attn8.torch_private import is_traced, mode_count, unfused_encoder_layer
from attn8.weights.layers import is_transposed_by
from attn8.weights.multiply import Product

_WRITTEN_OUT = "{} writes its attention out in a way that attn8 does not follow"


def run_unwatched(patch: Patch, target: Target, /, *args: Any, **kwargs: Any) -> Any:
    if patch.handler is None or is_compiling() or not mode_count():
        return target.forward()(*args, **kwargs)
    return run_with(None, target.forward(), args, kwargs)


def run_watched(patch: Patch, target: Target, /, *args: Any, **kwargs: Any) -> Any:
    handler, role, forward = patch.handler, patch.role, target.forward()
    if handler is None:
        return forward(*args, **kwargs)
    if is_compiling():
        with (mode := Interceptor(handler)):
            result = forward(*args, **kwargs)
        has_attended = mode.follower is not None and mode.follower.has_attended
        if role.writes_out and not (has_attended or role.watches or role.asks):
            handler.miss(_WRITTEN_OUT.format(target.class_name))
        return result
    short = None if role.watches else why_not_watch(handler.method, (*args, *kwargs.values()))
    calls = this_thread.calls
    result = run_with(None if short else handler, forward, args, kwargs)
    if short:
        handler.caller.notices.met_attention = True
    if role.writes_out and this_thread.calls == calls:
        if short:
            note_short(short, ((), (), ()), handler.caller, handler.method.tolerance)
        else:
            handler.miss(_WRITTEN_OUT.format(target.class_name))
    return result


def run_multi_head(patch: Patch, target: Target, /, *args: Any, **kwargs: Any) -> Any:
    handler, forward = patch.handler, target.forward()
    if handler is None:
        return forward(*args, **kwargs)
    if not is_compiling():
        return call_multi_head(target.module(), handler, forward, args, kwargs)
    # Under tracing a mode does not turn torch's fused attention off, but a query of its own does.
    if args:
        args = (args[0].view_as(args[0]), *args[1:])
    elif "query" in kwargs:
        kwargs = {**kwargs, "query": kwargs["query"].view_as(kwargs["query"])}
    with Interceptor(handler):
        return forward(*args, **kwargs)


def run_encoder_layer(patch: Patch, target: Target, /, *args: Any, **kwargs: Any) -> Any:
    handler, layer, forward = patch.handler, target.module(), target.forward()
    if handler is None:
        return forward(*args, **kwargs)

    def watched(*given: Any, **options: Any) -> Any:
        return run_with(handler, forward, given, options)

    def unfused(*given: Any, **options: Any) -> Any:
        if has_own_forward(layer):
            return watched(*given, **options)
        is_block = patch.role.is_block and not is_compiling()
        if is_block and (plain := with_one_mask(layer, given, options)):  # noqa: SIM102
            if (out := run_fused(patch, target, plain, {})) is not UNFUSED:
                return out
        return run_with(None, unfused_encoder_layer, (layer, *given), options)

    return call_encoder_layer(layer, handler, (forward, unfused, watched), args, kwargs)


def run_linear(patch: Patch, target: Target, /, *args: Any, **kwargs: Any) -> Any:
    handler, module = patch.handler, target.module()
    # Code that is patched in runs itself.
    is_stock = type(functional.linear) is BuiltinFunctionType
    transposed = is_transposed_by(type(module).forward) if is_stock else None
    if handler is not None and transposed is not None and len(args) + len(kwargs) == 1:
        (x,), weight = (*args, *kwargs.values()), module.weight
        if type(weight) is Tensor and weight.is_cpu and not is_traced():
            handler.caller.warn("the weights of a linear layer are computed anew for each call")
        elif isinstance(x, Tensor):
            product = Product(x, weight, module.bias, transposed, patch.role.kind == classify.HEAD)
            if (out := run_with(None, handler.multiply, (product,), {})) is not None:
                return out
    return target.forward()(*args, **kwargs)


def run_products(patch: Patch, target: Target, /, *args: Any, **kwargs: Any) -> Any:
    handler, module, forward = patch.handler, target.module(), target.forward()
    if handler is None:
        return forward(*args, **kwargs)
    if is_compiling():
        with ProductFinder(handler, module):
            return forward(*args, **kwargs)
    if grouped := grouped_experts(module):
        forward = functools.partial(grouped, module)
    finder = ProductFinder(handler, module)
    result = run_under(finder, forward, args, kwargs)
    if not finder.has_found and any(isinstance(x, Tensor) and x.numel() for x in args):
        handler.caller.warn(
            f"{target.class_name} uses its weights in a way that it does not follow"
        )
    return result


def run_foldable(patch: Patch, target: Target, /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or patch.handler is None or pending.open_scope() is None:
        return patch.runners[-1](patch, target, *args, **kwargs)
    return run_under(Adopting(), patch.runners[-1], (patch, target, *args), kwargs)


def run_block(patch: Patch, target: Target, /, *args: Any, **kwargs: Any) -> Any:
    if patch.handler is not None and not is_compiling():  # noqa: SIM102
        if (out := run_fused(patch, target, args, kwargs)) is not UNFUSED:
            return out
    return patch.runners[-1](patch, target, *args, **kwargs)


def run_stack(patch: Patch, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    if patch.handler is not None and not is_compiling() and not NO_KERNELS:
        target = WithLoops(target)
    return patch.runners[-1](patch, target, *args, **kwargs)


def run_scope(patch: Patch, target: Target, /, *args: Any, **kwargs: Any) -> Any:
    runner = patch.runners[1 + patch.is_root]
    if is_compiling() or patch.handler is None or NO_KERNELS or pending.this_thread.scope:
        return runner(patch, target, *args, **kwargs)
    scope = pending.Scope()
    try:
        pending.this_thread.scope = scope
        return runner(patch, target, *args, **kwargs)
    finally:
        pending.this_thread.scope = None
        scope.close()


def run_padded(patch: Patch, target: Target, /, *args: Any, **kwargs: Any) -> Any:
    runner = patch.runners[-1 - patch.role.is_stack]
    if patch.handler is None or is_compiling() or is_traced() or NO_KERNELS:
        return runner(patch, target, *args, **kwargs)
    call = functools.partial(runner, patch, target, *args, **kwargs)
    return _padding().run(target, call, args, kwargs)


@functools.cache
def _padding() -> Any:
    from attn8.hosts.transformers import padding  # It imports transformers.

    return padding


RUNNERS: dict[str, Forward] = {
    classify.UNWATCHED: run_unwatched,
    classify.WATCHED: run_watched,
    classify.MULTI_HEAD: run_multi_head,
    classify.ENCODER_LAYER: run_encoder_layer,
    classify.LINEAR: run_linear,
    classify.HEAD: run_linear,
    classify.PRODUCTS: run_products,
}


def runner_for(runner: Forward, module: nn.Module) -> Forward:
    return _copy(runner, type(module).__name__)


@functools.cache
def _copy(runner: Any, class_name: str) -> Forward:
    name = f"{runner.__name__}_of_{class_name}"
    code = runner.__code__.replace(co_name=name, co_qualname=name)
    return types.FunctionType(code, runner.__globals__)

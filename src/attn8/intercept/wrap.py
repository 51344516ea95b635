"""Marks modules with their sites, and runs the forward of some with attention intercepted.

Both are attributes of the instance, so the class and every other model stay as they are. A pickled
model names the classes here, `keep_unfused`, `run_linear` and copies of `run_forward`: keep them
importable.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from attn8.intercept.encoders import (
    as_the_fused_layer_reads,
    is_stock,
    reaches_torchs_forward,
    would_fuse,
)
from attn8.intercept.encoders import keep_unfused as keep_unfused
from attn8.intercept.fused import short_call
from attn8.intercept.mode import NO_SUBCLASSES, Interceptor, run_at
from attn8.intercept.outline import Outline
from attn8.intercept.site import Site, this_thread
from attn8.linear.weights import forget
from attn8.torch_private import (
    REPLICATE,
    is_compiled,
    layer_without_pre_hook,
    mode_count,
    remove_pre_hook,
)

Forward = Callable[..., Any]

_VERSION = 4
_COPY = "run_forward_of_"
_NOT_STOCK = (
    "torch's fused encoder layer ignores what this one overrides, and attn8 would not; "
    "torch.backends.mha.set_fastpath_enabled(False) makes both run it"
)
_WRITTEN_OUT = "{} writes its attention out in a way that attn8 does not follow"


@dataclass(eq=False)
class Wrapping:
    site: Site | None  # None once removed, for a wrapper that another library has built upon.
    watches: bool = False  # Whether the module's own code can call SDPA.
    asks: bool = False  # Whether it asks transformers for an attention function.
    is_root: bool = False
    # The name of a class whose code holds written-out attention, and whether it holds no other.
    writes_out: str | None = None
    only_writes_out: bool = False
    # Of a module whose code has two products and a softmax: the channels that its input may have.
    widths: tuple[int, ...] | None = None
    hook: Callable[..., Any] | None = None  # A host's, which unpickling thus imports.
    replaced: Forward | None = None  # The instance's own forward, if it had one.
    transposed: bool | None = None  # Of a linear layer that runs in 8 bits; see `is_transposed`.
    is_multi_head: bool = False
    is_torch_encoder_layer: bool = False
    # A root's: what it looked like, and what to call with it once it looks otherwise.
    outline: Outline | None = None
    cover_again: Callable[[nn.Module], None] | None = None
    skip: tuple[str, ...] = ()  # A root's: globs of the names that stay exact, whatever has them.
    version: int = _VERSION

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _VERSION:
            raise ValueError("this model was stored by a later attn8; upgrade attn8")
        if state["version"] == 1:
            kept = ("site", "replaced", "is_multi_head", "is_torch_encoder_layer")
            watches = not state["is_torch_encoder"]
            state = vars(Wrapping(watches=watches, **{name: state[name] for name in kept}))
        elif state["version"] == 2:
            state = state | {"widths": () if state["writes_out"] else None}
        vars(self).update(state, version=_VERSION)


class ClassForward:
    """The forward that a module's class has at the time of a call.

    It refers to the module weakly, or `del model` would free nothing until the next collection.
    It does hold the module's attributes, so that a forward which outlives its module still runs.
    """

    def __init__(self, module: nn.Module) -> None:
        attributes = vars(module)
        self._class, self._attributes = type(module), attributes
        self._namespaces = [vars(base) for base in self._class.__mro__]
        self._module = weakref.ref(module, functools.partial(_let_go, attributes))

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassForward, (self.module(),)

    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            module = object.__new__(self._class)
            object.__setattr__(module, "__dict__", self._attributes)
        return module

    def traceable(self) -> Forward:
        """Dynamo reads no attribute of a class that is allowed in its graphs, as diffusers' are."""
        for namespace in self._namespaces:
            if "forward" in namespace:
                break
        return namespace["forward"]  # type: ignore[no-any-return]

    def replicate(self) -> nn.Module:
        """nn.DataParallel's copies would otherwise all run the original's weights."""
        module = self.module()
        replica: nn.Module = getattr(type(module), REPLICATE)(module)
        _install(replica, vars(module)["_attn8"])
        return replica


def _let_go(attributes: dict[str, Any], _: object) -> None:
    for name in ("forward", REPLICATE):
        attributes.pop(name, None)


class Wrapper(functools.partial[Any]):
    """Looks, to `inspect` and to hosts, like the forward that it wraps."""

    def __getattr__(self, name: str) -> Any:
        if not (name.startswith("__") and self.args):
            raise AttributeError(name)
        inner = self.args[1]
        if type(inner) is ClassForward:
            module = inner.module()
            inner = types.MethodType(type(module).forward, module)
        if name in ("__name__", "__qualname__", "__code__", "__annotations__", "__globals__"):
            return getattr(inner, name)
        if name == "__wrapped__":
            return inner
        raise AttributeError(name)


def mark(module: nn.Module, wrapping: Wrapping, wraps: bool) -> None:
    vars(module)["_attn8"] = wrapping
    if not wraps:
        return
    wrapping.replaced = vars(module).get("forward")
    wrapping.is_multi_head = isinstance(module, nn.MultiheadAttention)
    wrapping.is_torch_encoder_layer = isinstance(module, nn.TransformerEncoderLayer)
    _install(module, wrapping)
    if wrapping.is_torch_encoder_layer and is_stock(module):
        module.register_forward_pre_hook(keep_unfused)


def _install(module: nn.Module, wrapping: Wrapping) -> None:
    is_a_method = inspect.isfunction(inspect.getattr_static(type(module), "forward", None))
    inner: Any
    if wrapping.replaced is None and is_a_method:
        inner = ClassForward(module)
        vars(module)[REPLICATE] = inner.replicate
    else:
        inner = module.forward
    if wrapping.transposed is None:
        run = functools.partial(__getattr__(_COPY + type(module).__name__), wrapping, inner)
    else:
        run = functools.partial(run_linear, wrapping, inner, type(module).forward)
    vars(module)["forward"] = Wrapper(run.func, *run.args)


def lift(module: nn.Module) -> Callable[[], None] | None:
    """Takes the mark off. The function that it returns puts the same objects back."""
    attributes = vars(module)
    wrapping = attributes.get("_attn8")
    if wrapping is None:
        return None
    names, forward = ["_attn8"], attributes.get("forward")
    if isinstance(getattr(attributes.get(REPLICATE), "__self__", None), ClassForward):
        names.append(REPLICATE)
    if isinstance(forward, functools.partial) and forward.args and forward.args[0] is wrapping:
        names.append("forward")
    taken = {name: attributes.pop(name) for name in names}
    if "forward" in taken and wrapping.replaced is not None:
        attributes["forward"] = wrapping.replaced
    remove_pre_hook(module, keep_unfused)
    site, wrapping.site = wrapping.site, None

    def put_back() -> None:
        attributes.update(taken)
        wrapping.site = site
        if wrapping.is_torch_encoder_layer and is_stock(module):
            module.register_forward_pre_hook(keep_unfused)

    return put_back


def unmark(module: nn.Module) -> None:
    wrapping = vars(module).get("_attn8")
    if wrapping is not None:
        lift(module)
        wrapping.outline = None
        if wrapping.transposed is not None:
            forget(getattr(module, "weight", None))


def site_of(module: Any) -> Site | None:
    wrapping: Wrapping | None = module.__dict__.get("_attn8")
    return None if wrapping is None else wrapping.site


def _marked(root: nn.Module) -> list[tuple[nn.Module, Wrapping]]:
    return [(x, vars(x)["_attn8"]) for x in root.modules() if "_attn8" in vars(x)]


def linear_weights(root: nn.Module) -> list[tuple[Any, bool]]:
    """Of each layer that runs in 8 bits: its weight, and whether that is transposed."""
    return [(x.weight, own.transposed) for x, own in _marked(root) if own.transposed is not None]


def outline_of(root: nn.Module) -> Outline:
    attending = [x for x, own in _marked(root) if own.watches or own.asks or own.widths is not None]
    return Outline(root, attending)


def run_forward(wrapping: Wrapping, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
    forward, is_compiling = inner, torch.compiler.is_compiling()
    module: tuple[nn.Module, ...] = ()
    if type(inner) is ClassForward:
        module = (inner.module(),)
        forward = type(module[0]).forward if not is_compiling else inner.traceable()
    site = wrapping.site
    if site is None:
        return forward(*module, *args, **kwargs)
    if not is_compiling:
        return _run_eagerly(wrapping, site, forward, module, args, kwargs)

    # Under tracing a mode does not turn torch's fused attention off, but a query of its own does.
    if wrapping.is_multi_head and args:
        args = (args[0].view_as(args[0]), *args[1:])
    elif wrapping.is_multi_head:
        kwargs = {**kwargs, "query": kwargs["query"].view_as(kwargs["query"])}
    elif wrapping.is_torch_encoder_layer and module and is_stock(module[0]):
        args, kwargs = as_the_fused_layer_reads(module[0], args, kwargs)
    has_attended = False
    if wrapping.watches or wrapping.widths is not None:
        interceptor = Interceptor(site)
        with interceptor:
            result = forward(*module, *args, **kwargs)
        has_attended = interceptor.shadow is not None and interceptor.shadow.has_attended
    else:
        result = forward(*module, *args, **kwargs)
    if wrapping.only_writes_out and not has_attended:
        site.miss(_WRITTEN_OUT.format(wrapping.writes_out))
    if wrapping.is_root:
        site.caller.expect_attention()
    return result


def run_linear(
    wrapping: Wrapping, inner: ClassForward, known: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """`known` is the forward that attn8 stands in for. One that is patched in runs itself."""
    module: Any = inner.module()
    site, forward = wrapping.site, type(module).forward
    if site is not None and forward is known and len(args) + len(kwargs) == 1:
        call = (*args, *kwargs.values(), module.weight, module.bias, wrapping.transposed)
        out = run_at(None, site.multiply, call, {})
        if out is not None:
            return out
    return forward(module, *args, **kwargs)


def __getattr__(name: str) -> Forward:
    """A copy of run_forward for one class, since torch.compile limits the graphs per function."""
    if not name.startswith(_COPY):
        raise AttributeError(name)
    code = run_forward.__code__.replace(co_name=name, co_qualname=name)
    return globals().setdefault(name, types.FunctionType(code, globals()))  # type: ignore[no-any-return]


def _run_eagerly(
    wrapping: Wrapping, site: Site, forward: Forward, module: Any, args: Any, kwargs: Any
) -> Any:
    if wrapping.cover_again is not None and module:
        if wrapping.outline is None:
            wrapping.outline = outline_of(module[0])
        elif wrapping.outline.differs_from(module[0]):
            wrapping.cover_again(module[0])
    calls, watches, short = this_thread.calls, wrapping.watches, None
    shapes: tuple[Any, ...] = ((), (), ())
    is_fusable = module and (wrapping.is_multi_head or wrapping.is_torch_encoder_layer)
    if is_fusable and (call := short_call(forward, module[0], args, kwargs)):
        (site, short, shapes), watches = call, False
        if wrapping.is_torch_encoder_layer:
            module = (layer_without_pre_hook(module[0], keep_unfused),)
    elif wrapping.is_torch_encoder_layer and module and not is_stock(module[0]):
        source = args[0] if args else kwargs.get("src")
        if reaches_torchs_forward(forward) and would_fuse(module[0], source):
            if forward is nn.TransformerEncoderLayer.forward:
                site.miss(_NOT_STOCK)
            module, watches = (layer_without_pre_hook(module[0], keep_unfused),), False
    elif wrapping.is_torch_encoder_layer and args and _is_nested(args[0]):
        items = [
            _run_eagerly(wrapping, site, forward, module, (x[None], *args[1:]), kwargs)[0]
            for x in args[0].unbind()
        ]
        return torch.nested.as_nested_tensor(items)
    elif wrapping.is_torch_encoder_layer and module:
        args, kwargs = as_the_fused_layer_reads(module[0], args, kwargs)
    elif wrapping.is_multi_head and _is_nested(args[0] if args else kwargs.get("query")):
        site.decline(NO_SUBCLASSES, shapes)
        watches = False  # Only the fused path takes it.
    elif wrapping.widths is not None and not watches:
        short = site.why_not_watch((*args, *kwargs.values()), wrapping.widths, module)
        watches = short is None
    if watches or mode_count():
        result = run_at(site if watches else None, forward, (*module, *args), kwargs)
    else:
        result = forward(*module, *args, **kwargs)
    has_counted = this_thread.calls != calls
    if short and not has_counted and (is_fusable or wrapping.writes_out):
        site.note_short(short, shapes)
    if short or has_counted:
        site.caller.notices.met_attention = True
    elif wrapping.writes_out:
        site.miss(_WRITTEN_OUT.format(wrapping.writes_out))
    is_idle = wrapping.is_root and not site.caller.notices.met_attention
    # Compiled parts may run graphs that another model compiled, and on a GPU they count no calls.
    if is_idle and not (module and any(map(is_compiled, module[0].modules()))):
        site.caller.expect_attention()
    return result


def _is_nested(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_nested

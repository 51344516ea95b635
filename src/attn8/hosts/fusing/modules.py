"""How a capture follows calls of modules, and the copy of them on which it is checked."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from attn8.blocks.capture import host_calls, natives
from attn8.blocks.capture.proxies import target_of
from attn8.blocks.capture.reader import Reader
from attn8.blocks.capture.recorder import Scope
from attn8.blocks.check import Replay
from attn8.blocks.errors import UnfusableError
from attn8.blocks.guards import CONSTANTS, MISSING
from attn8.blocks.weights import Setting
from attn8.hosts import classify, torch_nn
from attn8.hosts.fusing.arguments import transformers_host
from attn8.hosts.patch import Wrapper, without_patch
from attn8.intercept.handler import Handler
from attn8.torch_private import (
    COMPILED_CALL,
    FORWARD_HOOKS,
    MODULE_TABLES,
    children_by_name,
    global_forward_hooks,
    module_calls,
)
from attn8.weights.layers import is_transposed_by

_HOOK = "it has a hook"
_OWN_FORWARD = "a part of it is compiled, or has a forward of its own"
_MADE_IN_PASSING = ("torch.nn.modules.activation", "torch.nn.modules.dropout")
_module_getattr = nn.Module.__getattr__


def substitute(reader: Reader, function: Any) -> Callable[..., Any] | None:
    """What runs in place of a callable while a block is captured."""
    if function is module_calls["_wrapped_call_impl"]:
        return functools.partial(_call, reader)
    if function is _module_getattr:
        return functools.partial(_table_entry, reader)
    if type(function) is Wrapper:
        return functools.partial(_call_wrapper, reader, function)
    if type(function) is type and function.__module__ in _MADE_IN_PASSING:
        return functools.partial(_make, reader, function)
    host = transformers_host()
    return (host and host.substitute(reader, function)) or natives.substitute(reader, function)


def _table_entry(reader: Reader, shown: Any, name: str) -> Any:
    """As nn.Module's `__getattr__`, which takes ten times as long on proxies."""
    attributes, look_up = reader.dict_of(module := target_of(shown)), reader.guards.look_up
    for table in MODULE_TABLES:
        if (found := look_up(look_up(attributes, table), name)) is not MISSING:
            return reader.show(found)
    raise AttributeError(f"{type(module).__name__!r} object has no attribute {name!r}")


def _make(reader: Reader, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """For code such as `nn.Softmax(-1)(x)`. One with weights would draw random numbers."""
    if (
        kind in (nn.PReLU, nn.MultiheadAttention)
        or {*map(type, (*args, *kwargs.values()))} - CONSTANTS
    ):
        raise UnfusableError(f"it makes a {kind.__name__}")
    return reader.show(kind(*args, **kwargs))


def _call(reader: Reader, shown: Any, /, *args: Any, **kwargs: Any) -> Any:
    module, guards = target_of(shown), reader.guards
    attributes, host = reader.dict_of(module), transformers_host()
    if any(guards.length(table) for table in global_forward_hooks):
        raise UnfusableError(_HOOK)
    hooks, pre_hooks = (guards.look_up(attributes, name) for name in FORWARD_HOOKS)
    hooks = target_of([*reader.show(hooks).values()]) if guards.length(hooks) else []
    if guards.length(pre_hooks) or not all(host and host.is_a_collector(x) for x in hooks):
        raise UnfusableError(_HOOK)
    is_stock = reader.in_class(reader.type_of(module), "_call_impl") is module_calls["_call_impl"]
    if not is_stock or guards.look_up(attributes, COMPILED_CALL) not in (None, MISSING):
        raise UnfusableError(_OWN_FORWARD)
    if (forward := guards.look_up(attributes, "forward")) is MISSING:
        result = run_forward(reader, module, args, kwargs)
    elif type(forward) is Wrapper:
        result = reader.call(forward, args, kwargs)
    else:
        raise UnfusableError(_OWN_FORWARD)
    for hook in hooks:
        if guards.ask(host.is_collecting, hook):
            host_calls.collect(reader.recorder, hook, *target_of((args[:1], result)))
    return result


def _call_wrapper(reader: Reader, wrapper: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    if (target := wrapper.args[1]).fixed is not None:
        raise UnfusableError(_OWN_FORWARD)
    return run_forward(reader, target.module(), args, kwargs)


def run_forward(reader: Reader, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Its class's forward, with the handler and the linear layers that its patch gives it."""
    recorder, outer, shown = reader.recorder, reader.recorder.scope, reader.show(module)
    forward = reader.method(module, "forward")
    scope = Scope(outer.handler)
    patch = reader.guards.look_up(reader.dict_of(module), "_attn8")
    if patch is not MISSING and (handler := patch.handler) is not None:
        if patch.is_root:  # Any other is replaced whole.
            reader.guards.look_up(vars(patch), "handler")
        (precision, backend, _), kind = handler.method, patch.role.kind
        if type(handler) is not Handler or backend not in (None, "cpu"):
            raise UnfusableError("another backend was asked for")
        if kind not in classify.OF_WEIGHTS:
            scope = Scope(handler)
        if kind == classify.LINEAR and precision != "exact":
            if is_transposed_by(type(module).forward) is not None:
                layers = {id(target_of(shown.weight)): Setting(precision, handler.caller)}
                scope = Scope(outer.handler, layers)
        elif kind == classify.MULTI_HEAD and reader.show(torch_nn.is_plain_self_attention)(shown):
            forward = functools.partial(reader.show(torch_nn.self_attention), shown)
            policy, name = patch.installation.policy, handler.caller.name
            weights = reader.show(torch_nn.projections)(shown).items()
            layers = {
                id(target_of(weight)): Setting("auto", handler.caller)
                for key, weight in weights
                if precision != "exact" and policy.linear and not policy.skips(f"{name}.{key}")
            }
            scope = Scope(handler, layers)
        elif kind == classify.ENCODER_LAYER:
            if not reader.is_root(module):
                raise UnfusableError("it holds an nn.TransformerEncoderLayer")
            forward = functools.partial(reader.show(torch_nn.unfused_encoder_layer), shown)
    try:
        recorder.scope = scope
        return forward(*args, **kwargs)
    finally:
        recorder.scope = outer


def unpatched_copy(block: nn.Module, replay: Replay) -> Callable[..., Any]:
    """The forward of a copy of its modules, which shares all that they hold."""
    host = transformers_host()
    copies: dict[int, Any] = {id(x): object.__new__(type(x)) for x in block.modules()}

    def copied(x: Any) -> Any:
        if type(x) is types.MethodType:
            return types.MethodType(x.__func__, copied(x.__self__))
        if type(x) is functools.partial:
            return functools.partial(copied(x.func), *map(copied, x.args), **x.keywords)
        return copies.get(id(x), x)

    for module in block.modules():
        own = vars(copy := copies[id(module)])
        own |= {name: copied(x) for name, x in without_patch(module).items()}
        own |= host.for_copy(module, replay) if host else {}
        own[MODULE_TABLES[2]] = {name: copied(x) for name, x in children_by_name(module).items()}
        if type(state := object.__getstate__(module)) is tuple:  # It has slots.
            for name, x in state[1].items():
                object.__setattr__(copy, name, copied(x))
        if isinstance(module, nn.MultiheadAttention) and torch_nn.is_plain_self_attention(module):
            own["forward"] = functools.partial(torch_nn.self_attention, copy)
    root = copies[id(block)]
    if isinstance(root, nn.TransformerEncoderLayer):
        return functools.partial(torch_nn.unfused_encoder_layer, root)
    return types.MethodType(type(root).forward, root)

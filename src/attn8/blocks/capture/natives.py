"""The native functions that a block's code may call, and what each does on proxies."""

import builtins
import collections
import contextvars
import functools
import inspect
import itertools
import math
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor
from torch.overrides import (
    has_torch_function,
    has_torch_function_unary,
    has_torch_function_variadic,
)

from attn8.blocks.capture import containers, operators
from attn8.blocks.capture.proxies import Proxy, target_of
from attn8.blocks.capture.reader import Reader
from attn8.blocks.capture.recorder import Traced
from attn8.blocks.capture.size_proxies import ShapeProxy, fixed, shown
from attn8.blocks.errors import UnfusableError
from attn8.blocks.guards import CONSTANTS, MISSING, WITHHELD
from attn8.torch_private import jit_tracing_state

_BUILTINS = (
    "abs all any bool bytes dict divmod enumerate filter float format frozenset getattr hasattr "
    "hash int iter len list map max min next pow range repr reversed round set slice sorted str "
    "sum tuple vars zip"
)
# They keep no state, and reach their arguments only through what a proxy forwards.
_PURE = {
    id(x): x
    for x in (
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        *(x for home in (math, operator) for x in vars(home).values() if inspect.isbuiltin(x)),
        *(x for x in vars(builtins).values() if type(x) is type and issubclass(x, BaseException)),
        *(functools.partial, functools.reduce, itertools.chain, itertools.islice),
        *(operator.attrgetter, operator.itemgetter, collections.OrderedDict),
        *(torch.finfo, torch.device, torch.promote_types, UnfusableError, *CONSTANTS),
    )
}
# They read the state of the process, and are asked again at each call of the block.
_QUESTIONS = {
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype),
    *(torch.is_autocast_enabled, torch.get_autocast_dtype, torch.get_num_threads),
    *(jit_tracing_state, weakref.ReferenceType.__call__),
}
# They get the real objects, on whose state their results do not depend.
_OF_CODE = {
    *(inspect.signature, issubclass, callable, object.__hash__, type.__repr__),
    *(vars(x)[name] for x in (type, types.UnionType) for name in ("__or__", "__ror__")),
}
_OVERRIDE_CHECKS = (has_torch_function, has_torch_function_unary, has_torch_function_variadic)
_NATIVE = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    types.MethodWrapperType,
)
_NAMES = [vars(x)["__name__"] for x in (type, types.FunctionType)]
_CPU = torch.device("cpu")


def _size(shape: Any, _: torch.dtype, dim: int | None = None) -> Any:
    return shape if dim is None else shape[dim]


# Of a tensor's shape and type, and then the call's other arguments.
_FACTS: dict[str, Callable[..., Any]] = {
    "dtype": lambda _, dtype: dtype,
    "is_floating_point": lambda _, dtype: dtype.is_floating_point,
    "ndim": lambda shape, _: len(shape),
    "dim": lambda shape, _: len(shape),
    "shape": lambda shape, _: shape,
    "size": _size,
    "__len__": lambda shape, _: operator.index(shape[0]),
    "numel": lambda shape, _: shape.numel(),
    "device": lambda *_: _CPU,
    "layout": lambda *_: torch.strided,
    "is_cpu": lambda *_: True,
}
for _name in ("is_cuda", "is_meta", "is_mps", "is_xpu", "is_nested"):
    _FACTS[_name] = lambda *_: False
_FACTS_BY_FUNCTION = {
    (x.__get__ if inspect.isgetsetdescriptor(x := getattr(Tensor, name)) else x): fact
    for name, fact in _FACTS.items()
} | {torch.is_floating_point: _FACTS["is_floating_point"], torch.numel: _FACTS["numel"]}


def is_pure(x: Any) -> bool:
    return id(x) in _PURE or type(x) is numpy.ufunc


def is_a_fact(function: Any) -> bool:
    """Whether it tells something of a tensor that a capture knows."""
    return function in _FACTS_BY_FUNCTION or function == Tensor.requires_grad.__get__  # type: ignore[attr-defined]


def substitute(reader: Reader, function: Any) -> Callable[..., Any] | None:
    """What runs in place of a callable. None for Python code, which runs on proxies."""
    kind = type(function)
    if kind is functools.partial:
        own = reader.show(function)
        return functools.partial(own.func, *own.args, **own.keywords)
    if kind not in (*_NATIVE, types.FunctionType) and not isinstance(function, type):
        return None
    if (rule := operators.rule_for(function)) is not None:
        return functools.partial(_record, reader, rule, function)
    if function in _FACTS_BY_FUNCTION:
        return functools.partial(_fact, reader, _FACTS_BY_FUNCTION[function])
    if function in _SPECIAL:
        return functools.partial(_SPECIAL[function], reader)
    if function in _QUESTIONS:
        return functools.partial(ask, reader, function)
    if function in _OF_CODE:
        return lambda *args: reader.show(function(*map(target_of, args)))
    if kind is types.FunctionType:
        return None
    if isinstance(function, type) and kind.__call__ is type.__call__:
        return functools.partial(reader.make, function)
    return functools.partial(_call_method, reader, function)


def ask(reader: Reader, function: Any, *args: Any) -> Any:
    """Calls a function that changes nothing, and watches its result."""
    targets = target_of(args)
    if any(type(x) is not Proxy and type(x) not in CONSTANTS for x in args) or Traced in map(
        type, targets
    ):
        _refuse(function)
    return reader.show(reader.guards.ask(function, *targets))


def _record(reader: Reader, rule: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = target_of(args), target_of(kwargs)
    return reader.show(operators.record(reader.recorder, rule, function, *given))


def _fact(reader: Reader, fact: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    shape, dtype = reader.recorder.describe(target_of(x))
    sizes = ShapeProxy([shown(dim, reader.recorder.sizes) for dim in shape])
    return fact(sizes, dtype, *args, **kwargs)


def _refuse(function: Any) -> NoReturn:
    name = operators.name_of(function)
    if name in ("__bool__", "item", "__float__", "__int__", "tolist"):
        raise UnfusableError("it depends on a tensor's values")
    raise UnfusableError(f"it calls {name}")


def _call_method(reader: Reader, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Of a built-in type, on an instance behind a proxy."""
    name, owner = getattr(function, "__name__", ""), getattr(function, "__objclass__", None)
    if name == "__get__" and function.__self__ in _NAMES:
        return reader.guards.field(target_of(args[0]), "__name__")
    if name == "__get__" and _is_field(function.__self__, target_of(args[0])):
        return ask(reader, function, *args)
    if name == "__getattribute__" and owner is not None:
        return reader.plain_attribute(owner, target_of(args[0]), args[1])
    if owner is object and name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
        if name == "__ne__":
            equal = reader.method(target_of(args[0]), "__eq__")(args[1])
            return equal if equal is NotImplemented else not equal
        return True if name == "__eq__" and args[0] is args[1] else NotImplemented
    if owner is types.MappingProxyType and name == "__len__":
        return ask(reader, len, *args)
    if owner is types.MappingProxyType and name == "keys":  # As of a signature's parameters.
        return dict.fromkeys(ask(reader, tuple, *args)).keys()
    if owner not in containers.BASES or not args or type(args[0]) is not Proxy:
        _refuse(function)
    if owner is dict and name in ("__getitem__", "get", "__contains__", "__len__"):
        return _read_dict(reader, name, *args)
    given = [reader.copies.of(target_of(x)) if _is_container(x) else x for x in args]
    result = function(*given, **kwargs)
    reader.copies.require_unwritten()
    return result


def _is_container(x: Any) -> bool:
    return type(x) is Proxy and issubclass(type(target_of(x)), containers.BASES)


def _is_field(descriptor: Any, target: Any) -> bool:
    """A slot, a named tuple's field or the like. Those of a tensor would show its memory."""
    if isinstance(target, Tensor | Traced):
        return descriptor is Tensor.requires_grad
    is_member = inspect.ismemberdescriptor(descriptor) or inspect.isgetsetdescriptor(descriptor)
    return is_member or isinstance(target, tuple)


def _read_dict(reader: Reader, name: str, table: Any, key: Any = None, default: Any = None) -> Any:
    real = target_of(table)
    if name == "__len__":
        return reader.guards.length(real)
    hash(key)  # That of a tensor is refused.
    found = reader.copies.item(real, target_of(fixed(key)))
    if name == "__contains__":
        return found is not MISSING
    if found is not MISSING or name == "get":
        return default if found is MISSING else found
    if (fallback := reader.method(real, "__missing__")) is None:
        raise KeyError(key)
    return fallback(key)


def _class_of(reader: Reader, x: Any) -> type:
    """Whatever else the code holds says itself what it stands for."""
    if x is WITHHELD:
        x.refuse()
    return reader.type_of(target_of(x)) if type(x) is Proxy else x.__class__


def _type(reader: Reader, x: Any) -> Any:
    return reader.show(_class_of(reader, x))


def _isinstance(reader: Reader, x: Any, classes: Any) -> bool:
    kind, target = _class_of(reader, x), target_of(x) if type(x) is Proxy else x
    if type(target) is Traced:
        return issubclass(kind, target_of(classes))
    return isinstance(target, target_of(classes))


class _Super:
    def __init__(self, reader: Reader, after: Any = None, instance: Any = None) -> None:
        if after is None:
            frame = sys._getframe(1)
            while type(frame.f_globals) is dict:  # The block's code has other globals.
                frame = frame.f_back  # type: ignore[assignment]
            after, instance = (
                frame.f_locals[x] for x in ("__class__", frame.f_code.co_varnames[0])
            )
        self.given = reader, target_of(after), target_of(instance)

    def __getattribute__(self, name: str) -> Any:
        reader, after, target = object.__getattribute__(self, "given")
        is_a_class = isinstance(target, type)
        kind = target if is_a_class else reader.type_of(target)
        if (found := reader.in_class(kind, name, after)) is MISSING:
            raise AttributeError(name)
        return reader.bound(found, MISSING if is_a_class else target, kind)


def _import(reader: Reader, name: str, _: Any, __: Any, names: Any, level: int) -> Any:
    """Of a module that is loaded, since loading one is an effect."""
    if level or reader.guards.look_up(sys.modules, name) is MISSING:
        raise UnfusableError(f"it imports {name}")
    return reader.copies.item(sys.modules, name if names else name.partition(".")[0])


def _id(reader: Reader, x: Any) -> int:
    if type(x) is not Proxy or type(target_of(x)) is Traced:
        _refuse(id)
    return id(target_of(x))


def _get_variable(reader: Reader, variable: Any, *default: Any) -> Any:
    for own, value in reversed(reader.variables):
        if own is variable:
            return value
    return ask(reader, contextvars.ContextVar.get, variable, *default)


def _set_variable(reader: Reader, variable: Any, value: Any) -> Any:
    reader.variables.append(token := (variable, value))
    return token


def _reset_variable(reader: Reader, variable: Any, token: Any) -> None:
    if not reader.variables or reader.variables.pop() is not token or token[0] is not variable:
        _refuse(contextvars.ContextVar.reset)


_SPECIAL: dict[Any, Callable[..., Any]] = {
    type: _type,
    isinstance: _isinstance,
    super: _Super,
    id: _id,
    **dict.fromkeys(_OVERRIDE_CHECKS, lambda *_: False),
    __import__: _import,
    contextvars.ContextVar.get: _get_variable,
    contextvars.ContextVar.set: _set_variable,
    contextvars.ContextVar.reset: _reset_variable,
}

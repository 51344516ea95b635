"""All that a block's code may read, apart from its arguments, and whether that has changed."""

import dis
import functools
import gc
import struct
import types
from collections.abc import Iterable
from operator import is_
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from attn8.backends.cpu import _native
from attn8.blocks.steps import UnfusableError
from attn8.blocks.trace import PLAIN
from attn8.torch_private import MODULE_INTERNALS, module_tables

_CONTAINERS = (dict, list, set)
_CODE = (types.FunctionType, types.BuiltinFunctionType, type)
_DEEPEST = 4
# Their code depends on nothing but its arguments and the modules' attributes.
_TRUSTED = ("torch", "transformers", "kernels", "math", "einops", "typing")
_EFFECTS = ("print", "open", "input", "globals", "eval", "exec", "__import__")
_OWN = ("_attn8", "forward", *MODULE_INTERNALS)


class Watch:
    """Dicts and lists that are watched whole, and single names in others."""

    def __init__(self, containers: Iterable[Any], names: Iterable[tuple[Any, str]] = ()) -> None:
        self._containers = list({id(x): x for x in containers}.values())
        # They are held so that no other object can take one's address.
        self._contents = [item for x in self._containers for item in (*_items(x), x)]
        self._addresses = struct.pack(f"{len(self._contents)}P", *map(id, self._contents))
        pairs = {(id(space), name): (space, name) for space, name in names}.values()
        self._spaces, self._names = [x for x, _ in pairs], [x for _, x in pairs]
        self._values = list(map(dict.get, self._spaces, self._names))

    def holds(self) -> bool:
        return _native.are_unchanged(self._containers, self._addresses) and all(
            map(is_, map(dict.get, self._spaces, self._names), self._values)
        )


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):  # In the order of its storage, as the native check goes.
        return [x for pair in dict.items(container) for x in pair]
    return list(container)


def attributes(module: nn.Module) -> dict[str, Any]:
    """Those of the user's or the host's own."""
    return {name: x for name, x in vars(module).items() if name not in _OWN}


def containers_of(module: nn.Module) -> list[Any]:
    found = [vars(module), *module_tables(module)]
    for value in attributes(module).values():
        frozen(value, found)
    return found


def frozen(value: Any, containers: list[Any], depth: int = 0) -> Any:
    """A hashable copy, by which blocks of one kind are known. Notes the containers on its way."""
    if type(value) in PLAIN or isinstance(value, _CODE):
        return type(value), value
    if isinstance(value, nn.Module) and not any(module_tables(value)):  # It stands for a function.
        containers += [vars(value), *module_tables(value)[3:]]
        own = attributes(value) | {"forward": vars(value).get("forward")}
        return type(value), frozen(own, [], depth + 1)
    if depth < _DEEPEST and not isinstance(value, torch.Tensor | nn.Module | types.ModuleType):
        is_a_container = isinstance(value, (*_CONTAINERS, tuple))
        if (inner := value if is_a_container else getattr(value, "__dict__", None)) is not None:
            containers += [inner] * (not isinstance(inner, tuple))
            return type(value), *(frozen(x, containers, depth + 1) for x in _items(inner))
    return id(value)


def watch_code(modules: Iterable[nn.Module]) -> Watch:
    """The classes of these modules, and the globals that their forward can reach.

    Raises for code whose effects a trace would miss.
    """
    spaces: list[Any] = []
    names: list[tuple[Any, str]] = []
    seen: set[tuple[int, int]] = set()

    def follow(function: Any, owner: type) -> None:
        if isinstance(function, nn.Module):
            function = type(function).forward
        function = getattr(function, "__func__", None) or getattr(function, "fget", function)
        if isinstance(function, functools.partial):
            function = function.func
        if not isinstance(function, types.FunctionType) or (id(function), id(owner)) in seen:
            return
        seen.add((id(function), id(owner)))
        home = function.__globals__.get("__name__", "")
        is_trusted, used = home.partition(".")[0] in _TRUSTED, _names_in(function.__code__)
        cells = [x.cell_contents for x in function.__closure__ or () if _is_filled(x)]
        if not is_trusted:
            _refuse_effects(function, used, cells)
        reached = cells + [
            vars(x)[y] for x in owner.__mro__ if x is not nn.Module for y in used & vars(x).keys()
        ]
        if not is_trusted or ".models." in home or home.startswith("torch.nn.modules"):
            for space in (function.__globals__, vars(functional)):
                names.extend((space, name) for name in used & space.keys())
            own = [function.__globals__[name] for name in used & function.__globals__.keys()]
            reached += own
            if not is_trusted:
                spaces.extend(
                    _namespace(x) for x in own if isinstance(x, type) and not _is_trusted(x)
                )
        for each in reached:
            follow(each, owner)

    for kind in dict.fromkeys(map(type, modules)):
        spaces += [_namespace(x) for x in kind.__mro__ if x not in (nn.Module, object)]
        for name in ("forward", "__call__"):
            follow(next((vars(x)[name] for x in kind.__mro__[:-2] if name in vars(x)), None), kind)
    for module in modules:
        for value in attributes(module).values():
            follow(value, type(module))
    return Watch(spaces, names)


def _refuse_effects(function: types.FunctionType, used: set[str], cells: list[Any]) -> None:
    codes = _codes_in(function.__code__)
    steps = [step for code in codes for step in dis.get_instructions(code)]
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    values = [function.__globals__[name] for name in loaded & function.__globals__.keys()]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    free = function.__code__.co_freevars
    if (
        any(x.opname in ("STORE_GLOBAL", "IMPORT_NAME") for x in steps)
        or any(x.opname == "STORE_DEREF" and x.argval in free for x in steps)
        or loaded.intersection(_EFFECTS)
        or not all(map(_is_constant, values + defaults))
        or not all(isinstance(x, _CODE) or _is_trusted(x) for x in cells)
    ):
        raise UnfusableError(f"{function.__qualname__} reads or writes state outside the block")


def _is_constant(x: Any) -> bool:
    if isinstance(x, tuple):
        return all(map(_is_constant, x))
    is_own_code = isinstance(x, types.FunctionType | type)
    return type(x) in PLAIN or is_own_code or _is_trusted(x)


def _is_trusted(x: Any) -> bool:
    home = x.__name__ if isinstance(x, types.ModuleType) else isinstance(x, _CODE) and x.__module__
    return bool(home) and str(home).partition(".")[0] in _TRUSTED


def _is_filled(cell: types.CellType) -> bool:
    return bool(gc.get_referents(cell))


def _codes_in(code: types.CodeType) -> list[types.CodeType]:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return [code, *(x for each in inner for x in _codes_in(each))]


def _names_in(code: types.CodeType) -> set[str]:
    return {name for each in _codes_in(code) for name in each.co_names}


def _namespace(kind: type) -> Any:
    """The dict behind a class's read-only view of it."""
    return gc.get_referents(vars(kind))[0]

"""Runs a block's code where it can read the user's objects, but cannot reach them.

The code is the real one, with its globals, closure and arguments replaced by proxies. A proxy notes
a guard for each read, shows whatever it finds as a proxy again, and refuses every write. So the
guards miss nothing, and the run leaves no trace. Native code would look behind a proxy, and is
refused unless `natives` knows it.
"""

import functools
import gc
import types
from collections.abc import Callable
from typing import Any, NoReturn

from attn8.blocks.capture.containers import Copies
from attn8.blocks.capture.proxies import Proxy
from attn8.blocks.capture.recorder import Recorder, Traced
from attn8.blocks.capture.size_proxies import shown
from attn8.blocks.errors import UnfusableError
from attn8.blocks.graph import Symbolic
from attn8.blocks.guards import CONSTANTS, MISSING, Guards

_IMMUTABLE_TYPE = 1 << 8
_CACHED_FUNCTION = type(functools.cache(len))
_METHODS = (
    *(types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    _CACHED_FUNCTION,
)


class _Globals(dict[str, Any]):
    """It stays empty unless the code writes to a global."""

    def __init__(self, reader: "Reader", function: Any) -> None:
        super().__init__(__builtins__={"__import__": reader.show(__import__)})
        self._reader = reader
        self._tables = function.__globals__, function.__builtins__

    def __missing__(self, name: str) -> Any:
        for table in self._tables:
            if (value := self._reader.guards.look_up(table, name)) is not MISSING:
                return self._reader.show(value)
        raise KeyError(name)


class Reader:
    """Python's rules for attributes and calls, on the objects behind proxies."""

    def __init__(
        self, recorder: Recorder, root: Any, is_shown_as_is: Callable[[Any], bool],
        substitute: Callable[["Reader", Any], Callable[..., Any] | None],
    ) -> None:  # fmt: skip
        """No guard refers to `root`, whose caller knows its class and its dict.

        `substitute` gives what runs in place of a callable, and must for all that is native.
        """
        self.recorder, self.guards, self.copies = recorder, recorder.guards, Copies(self)
        self._root, self._is_shown_as_is, self._substitute = root, is_shown_as_is, substitute
        # The context variables that the code has set, with their values. It must reset them.
        self.variables: list[tuple[Proxy, Any]] = []
        self._shown: dict[int, tuple[Any, Any]] = {}
        self._callables: dict[int, Callable[..., Any]] = {}
        self._in_classes: dict[tuple[type, str, type | None], Any] = {}
        self._made: dict[int, dict[str, Any]] = {}  # The attributes of the code's own objects.
        self._globals: list[_Globals] = []
        self._cells: list[tuple[types.CellType, Any]] = []

    def show(self, x: Any) -> Any:
        """What the code gets for this object. One object always gives the same."""
        kind = type(x)
        if kind in CONSTANTS:
            return x
        if kind is Symbolic:
            return shown(x, self.recorder.sizes)
        if id(x) not in self._shown:
            self._shown[id(x)] = self._stand_in_for(x), x
        return self._shown[id(x)][0]

    def _stand_in_for(self, x: Any) -> Any:
        kind = type(x)
        if kind is types.MethodType:
            return types.MethodType(self.show(x.__func__), self.show(x.__self__))
        if kind is slice:
            return slice(*map(self.show, (x.start, x.stop, x.step)))
        if self._is_shown_as_is(x):
            return x
        return self.copies.of(x) if self.copies.suit(kind) else Proxy(self, x)

    def finish(self) -> None:
        """Raises if the code has written to what it was shown."""
        self.copies.require_unwritten()
        for name in (name for table in self._globals for name in table.keys() - {"__builtins__"}):
            raise UnfusableError(f"it writes to the global {name}")
        if self.variables:
            raise UnfusableError("it writes to a context variable")
        if any(_content(cell) is not content for cell, content in self._cells):
            raise UnfusableError("it writes to a variable of an enclosing function")

    def close(self) -> None:
        """Proxies refer to their reader, and would keep the model until the next collection."""
        vars(self).clear()

    def is_root(self, x: Any) -> bool:
        return x is self._root

    def type_of(self, target: Any) -> type:
        if type(target) is Traced:
            return target.kind
        if target is self._root or type(target).__flags__ & _IMMUTABLE_TYPE:
            return type(target)
        return self.guards.type_of(target)

    def dict_of(self, target: Any) -> dict[str, Any]:
        if not type(target).__dictoffset__:
            return _NO_ATTRIBUTES
        return (Guards() if target is self._root else self.guards).dict_of(target)

    def in_class(self, kind: type, name: str, after: type | None = None) -> Any:
        """What the class or its bases have under this name, or those that follow one of them."""
        if (key := (kind, name, after)) not in self._in_classes:
            is_fixed = kind.__flags__ & _IMMUTABLE_TYPE
            bases = kind.__mro__ if is_fixed else self.guards.field(kind, "__mro__")
            found = (
                self._in_own_class(x, name) for x in bases[bases.index(after) + 1 if after else 0 :]
            )
            self._in_classes[key] = next((x for x in found if x is not MISSING), MISSING)
        return self._in_classes[key]

    def _in_own_class(self, kind: type, name: str) -> Any:
        view = _class_dict(kind)
        if kind.__flags__ & _IMMUTABLE_TYPE:
            return view.get(name, MISSING)
        return self.guards.look_up(gc.get_referents(view)[0], name)

    def method(self, target: Any, name: str) -> Any:
        """A special method, which only its class can give it. None if it has none."""
        found = self.in_class(kind := self.type_of(target), name)
        return None if found is MISSING else self.bound(found, target, kind)

    def attribute(self, target: Any, name: str) -> Any:
        try:
            getter = self.in_class(self.type_of(target), "__getattribute__")
            if type(getter) is types.WrapperDescriptorType:
                return self.plain_attribute(getter.__objclass__, target, name)
            return self.method(target, "__getattribute__")(name)
        except AttributeError:
            if type(target) is Traced:
                raise UnfusableError(f"it looks for the attribute {name} on a tensor") from None
            if isinstance(target, types.ModuleType):
                found = self.guards.look_up(self.dict_of(target), "__getattr__")
                fallback = None if found is MISSING else self.show(found)
            else:
                fallback = self.method(target, "__getattr__")
            if fallback is None:
                raise
        return fallback(name)

    def plain_attribute(self, base: type, target: Any, name: str) -> Any:
        """As the native `__getattribute__` of this base gives it."""
        kind = self.type_of(target)
        if name == "__class__" and self.in_class(kind, name) is _CLASS:
            return self.show(kind)
        if base is not type and not self.copies.has_plain_attributes(base):
            if base.__name__ != "_local":
                raise UnfusableError(f"it reads from a {kind.__name__}")
            return self.show(self.guards.ask(base.__getattribute__, target, name))
        found = self.in_class(kind, name)
        is_data = found is not MISSING and self.in_class(type(found), "__set__") is not MISSING
        if name in self._made.get(id(target), ()):
            return self._made[id(target)][name]
        if name == "__dict__" and id(target) in self._made:
            return self._made[id(target)]
        if name == "__dict__" and base is not type and type(found) is types.GetSetDescriptorType:
            return self.show(self.dict_of(target)) if type(target) is not Traced else _no_dict()
        if not is_data and type(target) is not Traced:
            if base is type and (own := self.in_class(target, name)) is not MISSING:
                return self.bound(own, MISSING, target)
            own = MISSING if base is type else self.guards.look_up(self.dict_of(target), name)
            if own is not MISSING:
                return self.show(own)
        if found is MISSING:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        return self.bound(found, target, kind)

    def set_attribute(self, target: Any, name: str, value: Any) -> None:
        found = self.in_class(self.type_of(target), name)
        if id(target) not in self._made or self.in_class(type(found), "__set__") is not MISSING:
            raise UnfusableError(f"it writes to the attribute {name}")
        self._made[id(target)][name] = value

    def make(self, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        """An instance of a plain class, such as a context manager."""
        special = [self.in_class(kind, x) for x in ("__new__", "__setattr__", "__del__")]
        if special != [object.__new__, object.__setattr__, MISSING]:
            raise UnfusableError(f"it makes a {kind.__name__}")
        target: Any = object.__new__(kind)
        own = self.show(target)
        self._made[id(target)] = {}
        if self.in_class(kind, "__init__") is not object.__init__:
            self.method(target, "__init__")(*args, **kwargs)
        return own

    def bound(self, found: Any, target: Any, kind: type) -> Any:
        """What a class's attribute gives for this instance, or for none if that is MISSING."""
        own = type(found)
        if own is staticmethod:
            return self.show(found.__func__)
        if own is classmethod:
            return types.MethodType(self.show(found.__func__), self.show(kind))
        getter = self.in_class(own, "__get__")
        if getter is MISSING or (target is MISSING and type(getter) is not types.FunctionType):
            return self.show(found)
        instance = None if target is MISSING else self.show(target)
        if own in _METHODS:
            return types.MethodType(self.show(found), instance)
        if own is property:
            return self.show(found.fget)(instance)
        if type(getter) is types.FunctionType:
            return self.show(getter)(self.show(found), instance, self.show(kind))
        return self.show(found.__get__)(instance)

    def call(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if id(target) not in self._callables:
            self._callables[id(target)] = self._substitute(self, target) or self._callable(target)
        return self._callables[id(target)](*args, **kwargs)

    def _callable(self, target: Any) -> Any:
        if type(target) is not types.FunctionType:
            return self.method(target, "__call__")
        self._globals.append(table := _Globals(self, target))
        cells = [types.CellType() for _ in target.__closure__ or ()]
        for cell, real in zip(cells, target.__closure__ or (), strict=True):
            if (content := self.guards.field(real, "cell_contents")) is not MISSING:
                cell.cell_contents = self.show(content)
            self._cells.append((cell, _content(cell)))
        code = self.guards.field(target, "__code__")
        # To give it defaults would change no call that has worked.
        defaults, named = (getattr(target, x) and self.guards.field(target, x) for x in _DEFAULTS)
        copy = types.FunctionType(code, table, None, self.show(defaults), tuple(cells))
        copy.__kwdefaults__ = named and dict(self.show(named).items())
        return copy


_NO_ATTRIBUTES: dict[str, Any] = {}
_CLASS = vars(object)["__class__"]
_class_dict = vars(type)["__dict__"].__get__
_DEFAULTS = ("__defaults__", "__kwdefaults__")


def _no_dict() -> NoReturn:
    raise UnfusableError("it reads the attributes of a tensor")


def _content(cell: types.CellType) -> Any:
    return next(iter(gc.get_referents(cell)), MISSING)

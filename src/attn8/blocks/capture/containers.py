"""The built-in containers and arrays that a block's code reads. It gets a copy of each."""

import collections
import contextvars
import functools
import operator
import types
import weakref
from typing import TYPE_CHECKING, Any

import numpy

from attn8.blocks.errors import UnfusableError
from attn8.blocks.guards import MISSING

if TYPE_CHECKING:
    from attn8.blocks.capture.reader import Reader

_SEQUENCES = (tuple, list, set, frozenset, collections.deque, bytearray)
_DICTS = (collections.OrderedDict, dict)
_SCALARS = (int, float, str)  # As the bases of enumerations.
BASES = (*_SEQUENCES, *_DICTS, *_SCALARS)
# Native types that keep their attributes as Python's own classes do.
_PLAIN_ATTRIBUTES = {
    *(object, *BASES, collections.defaultdict, functools.partial, contextvars.ContextVar),
    *(types.SimpleNamespace, types.ModuleType, types.FunctionType, types.BuiltinFunctionType),
    *(types.MappingProxyType, weakref.ReferenceType),
}
# Each call of the block compares all that was copied.
_MOST_ITEMS, _MOST_BYTES = 4096, 1 << 16


class Copies:
    def __init__(self, reader: "Reader") -> None:
        self._reader = reader
        self._copies: dict[int, tuple[Any, Any, Any]] = {}  # With its items, and the original.

    @staticmethod
    def suit(kind: type) -> bool:
        """A dict stays behind a proxy, since code tends to read only a few of its keys."""
        return kind in _SEQUENCES or kind is numpy.ndarray

    @staticmethod
    def has_plain_attributes(kind: type) -> bool:
        return kind in _PLAIN_ATTRIBUTES

    def of(self, x: Any) -> Any:
        """Of the built-in type that it derives from, with its items as the code sees them."""
        if id(x) not in self._copies:
            copy = self._of_array(x) if type(x) is numpy.ndarray else self._of_container(x)
            self._copies[id(x)] = copy, _items(copy), x
        return self._copies[id(x)][0]

    def _of_array(self, x: Any) -> Any:
        if x.dtype.hasobject or x.nbytes > _MOST_BYTES:
            raise UnfusableError("it reads an array that is too large to watch, or holds objects")
        self._reader.guards.ask(_items, x)
        return x.copy()

    def _of_container(self, x: Any) -> Any:
        base: Any = _base_of(x)
        if base in _SCALARS:
            return base.__getnewargs__(x)[0]
        guards, show = self._reader.guards, self._reader.show
        if base.__len__(x) > _MOST_ITEMS:
            raise UnfusableError(f"it reads a {base.__name__} that is too large to watch")
        items = _items(x)
        if base not in (tuple, frozenset):  # Native code checks the built-in types far sooner.
            guards.ask(tuple if type(x) is base else _items, x)
        if type(x) in _DICTS:
            for key in x:
                guards.look_up(x, key)
        if base in _DICTS:
            return base(zip(map(show, items[::2]), map(show, items[1::2]), strict=True))
        if base is collections.deque:
            return base(map(show, items), x.maxlen)
        return base(map(show, items))

    def item(self, table: Any, key: Any) -> Any:
        """Of a dict, as the code sees it, or MISSING."""
        found = self._reader.guards.look_up(table, key)
        return found if found is MISSING else self._reader.show(found)

    def require_unwritten(self) -> None:
        for copy, before, x in self._copies.values():
            now = _items(copy)
            is_same = operator.eq if type(x) is numpy.ndarray else operator.is_
            if len(now) != len(before) or not all(map(is_same, now, before)):
                raise UnfusableError(f"it writes to a {type(x).__name__} that outlives the call")


def _base_of(x: Any) -> type:
    return next(base for base in BASES if issubclass(type(x), base))


def _items(x: Any) -> tuple[Any, ...]:
    """A dict's keys and values alternate. A subclass's own methods do not run."""
    if type(x) is numpy.ndarray:
        return x.shape, x.dtype.str, x.tobytes()
    base: Any = type(x) if type(x) in BASES else _base_of(x)
    if base in _DICTS:
        return tuple([item for pair in base.items(x) for item in pair])
    return () if base in _SCALARS else tuple(base.__iter__(x))

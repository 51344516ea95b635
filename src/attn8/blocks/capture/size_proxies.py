"""What a block's code gets for a shape, and for a size that varies."""

import operator
from collections.abc import Callable
from math import prod
from typing import Any

import torch

from attn8.blocks.capture.sizes import Sizes
from attn8.blocks.graph import Dim, Symbolic

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_FORMULAS = ("add", "sub", "mul", "floordiv", "mod")
# Any other use of a size holds the capture to its present value.
_BINARY = ("truediv", "pow", "and", "or", "xor", "lshift", "rshift")
_OTHERS = ("int", "float", "hash", "repr", "format", "neg", "abs", "round", "divmod", "rdivmod")


class SizeProxy:
    """Passes for an int."""

    __slots__ = ("dim", "sizes")

    def __init__(self, dim: Symbolic, sizes: Sizes) -> None:
        self.dim, self.sizes = dim, sizes

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __index__(self) -> int:
        return self.sizes.fixed(self.dim)

    def __bool__(self) -> bool:
        return self.sizes.compare("ne", self.dim, 0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__index__(), name)


class ShapeProxy(tuple[Any, ...]):
    """Passes for a torch.Size."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return ShapeProxy(found) if type(index) is slice else found

    def numel(self) -> Any:
        return prod(self)


def shown(dim: Dim, sizes: Sizes) -> Any:
    return dim if isinstance(dim, int) else SizeProxy(dim, sizes)


def unknown_length(sizes: Sizes) -> SizeProxy:
    """A size that code may compute with, but not use."""
    return SizeProxy(Symbolic(("length",)), sizes)


def fixed(x: Any) -> Any:
    if type(x) is tuple or type(x) is ShapeProxy:
        return tuple(map(fixed, x))
    return x.__index__() if type(x) is SizeProxy else x


def _operator(name: str, order: int) -> Callable[[SizeProxy, Any], Any]:
    def method(self: SizeProxy, other: Any) -> Any:
        if name in _BINARY or type(other) not in (int, SizeProxy):
            return getattr(operator, f"__{name}__")(*fixed((self, other))[::order])
        pair = (self.dim, other if type(other) is int else other.dim)[::order]
        if name in _COMPARISONS:
            return self.sizes.compare(name, *pair)
        return shown(self.sizes.compute(name, *pair), self.sizes)

    return method


def _of_int(name: str) -> Callable[..., Any]:
    return lambda *args: getattr(int, f"__{name}__")(*fixed(args))


for _name in (*_COMPARISONS, *_FORMULAS, *_BINARY):
    setattr(SizeProxy, f"__{_name}__", _operator(_name, 1))
for _name in (*_FORMULAS, *_BINARY):
    setattr(SizeProxy, f"__r{_name}__", _operator(_name, -1))
for _name in _OTHERS:
    setattr(SizeProxy, f"__{_name}__", _of_int(_name))

"""What a block's code gets for one of the user's objects: all that it does goes to the reader."""

import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from attn8.blocks.capture.size_proxies import ShapeProxy, SizeProxy
from attn8.blocks.errors import UnfusableError

if TYPE_CHECKING:
    from attn8.blocks.capture.reader import Reader


class Proxy:
    """Stands for one of the user's objects, or for a traced tensor."""

    __slots__ = ("pair",)
    __array_ufunc__ = None  # NumPy's numbers then leave their operators to it.

    def __init__(self, reader: "Reader", target: Any) -> None:
        object.__setattr__(self, "pair", (reader, target))

    def __getattribute__(self, name: str) -> Any:
        reader, target = _pair(self)
        return reader.attribute(target, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        reader, target = _pair(self)
        return reader.call(target, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        reader, target = _pair(self)
        reader.set_attribute(target, name, value)

    def __delattr__(self, name: str) -> NoReturn:
        raise UnfusableError(f"it deletes the attribute {name}")

    def __bool__(self) -> bool:
        reader, target = _pair(self)
        method = reader.method(target, "__bool__") or reader.method(target, "__len__")
        return method is None or bool(method())

    def __contains__(self, item: Any) -> bool:
        reader, target = _pair(self)
        method = reader.method(target, "__contains__")
        return any(x is item or x == item for x in self) if method is None else bool(method(item))  # type: ignore[attr-defined]


_pair: Callable[[Proxy], tuple["Reader", Any]] = vars(Proxy)["pair"].__get__


def _special_method(name: str, is_operator: bool) -> Callable[..., Any]:
    def forward(self: Proxy, *args: Any) -> Any:
        reader, target = _pair(self)
        if (method := reader.method(target, name)) is not None:
            return method(*args)
        if is_operator:
            return NotImplemented
        raise UnfusableError(f"it calls {name} of a {reader.type_of(target).__name__}")

    return forward


_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
for _name in f"eq ne lt le gt ge {_ARITHMETIC}".split():
    for _prefix in ("", "r", "i") if _name in _ARITHMETIC.split() else ("",):
        setattr(Proxy, f"__{_prefix}{_name}__", _special_method(f"__{_prefix}{_name}__", True))
_OTHERS = "getitem setitem delitem len iter reversed next hash str repr format int float index"
for _name in f"{_OTHERS} neg pos abs invert enter exit".split():
    setattr(Proxy, f"__{_name}__", _special_method(f"__{_name}__", False))


def target_of(x: Any) -> Any:
    """What the code's value stands for. A size that varies becomes symbolic."""
    kind = type(x)
    if kind is Proxy:
        return _pair(x)[1]
    if kind is SizeProxy:
        return x.dim
    if kind is tuple or kind is list or kind is ShapeProxy:
        return (list if kind is list else tuple)(map(target_of, x))
    if kind is dict:
        return {key: target_of(item) for key, item in x.items()}
    if kind is slice:
        return slice(*map(target_of, (x.start, x.stop, x.step)))
    if kind is types.MethodType:
        return types.MethodType(target_of(x.__func__), target_of(x.__self__))
    return x

"""Lets a cache pass through code that expects tensors of keys and values."""

import re
from typing import Any

import torch

from attn8.cache.reading import Reading
from attn8.dispatch.attention import shaped, solve
from attn8.dispatch.caller import Caller
from attn8.spec.describe import describe
from attn8.spec.stand_in import NEED_NO_VALUES, StandIn
from attn8.torch_private import (
    builtin_sdpa,
    subclasses_disabled,
    tree_map,
    written_arguments,
)

_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_WRITES = re.compile(r"[a-z].*_(\.\w+)?|__set(item)?__")  # By torch's names.
_ALL = slice(None)
_NEW_AXIS_AFTER_HEADS = (_ALL, _ALL, None, _ALL, _ALL)
_STEP_OPTIONS = {
    "attn_mask",
    "dropout_p",
    "is_causal",
    "scale",
    "enable_gqa",
    "precision",
    "tolerance",
}


class CachedTensor(StandIn):
    """Has a shape but no data. Attention reads the cache; any other op gets a float copy.

    It follows the three ops with which transformers repeats each key head for its queries.
    """

    reading: Reading
    is_key: bool
    repeats: int
    shape: torch.Size = torch.Size()  # Hides the property, each use of which would be dispatched.

    def __new__(
        cls, reading: Reading, is_key: bool, shape: Any, like: torch.Tensor, repeats: int = 1
    ) -> "CachedTensor":
        self: CachedTensor = super().__new__(cls, shape, like)
        self.reading, self.is_key, self.repeats = reading, is_key, repeats
        self.shape = torch.Size(shape)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.plain(self).clone()  # type: ignore[no-any-return]

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        """torch's own would swallow the error, and Python would then write to a copy."""
        raise _read_only()

    __isub__ = __imul__ = __itruediv__ = __ipow__ = __iadd__  # type: ignore[assignment]

    def attend(
        self,
        query: torch.Tensor,
        value: Any,
        options: dict[str, Any],
        backend: str | None = None,
        caller: Caller | None = None,
    ) -> torch.Tensor:
        """With these keys. Reads the cache itself if the values are its own too."""
        if not self.pairs_with(query, value):
            problem, leading = describe(query, self.plain(self), self.plain(value), **options)
            return shaped(solve(problem, backend, caller), leading, False)  # type: ignore[no-any-return]
        if self.repeats > 1:
            options = options | {"enable_gqa": True}
        get = options.get
        is_plain = get("is_causal", False) is False and get("dropout_p", 0) == 0
        is_plain = is_plain and options.keys() <= _STEP_OPTIONS
        if is_plain and backend is None and get("precision", "auto") == "auto":
            grouped = get("enable_gqa", False)
            out = self.reading.step(query, get("attn_mask"), get("scale"), grouped, caller)
            if out is not None:
                return out
        return self.reading.attend(self.plain(query), options, backend, caller)  # type: ignore[no-any-return]

    def pairs_with(self, query: torch.Tensor, value: Any) -> bool:
        return (
            type(value) is CachedTensor
            and (self.is_key, value.is_key, len(self.shape), len(value.shape))
            == (True, False, 4, 4)
            and self.reading.contents.open_values is value.reading.contents.open_values
            and self.repeats == value.repeats
            and (self.repeats == 1 or query.shape[1:-2] == self.shape[1:2])
        )

    def _repeated(self, func: Any, args: tuple[Any, ...]) -> "CachedTensor | None":
        shape, repeats = tuple(self.shape), self.repeats
        if func is torch.Tensor.__getitem__ and len(shape) == 4 and repeats == 1:
            is_plain = type(args[0]) is tuple and all(
                type(x) is slice or x is None for x in args[0]
            )
            if not (is_plain and args[0] == _NEW_AXIS_AFTER_HEADS):
                return None
            shape = (*shape[:2], 1, *shape[2:])
        elif len(shape) != 5 or not all(type(x) is int and x > 0 for x in args):
            return None
        elif func is torch.Tensor.expand and repeats == 1 and len(args) == 5:
            if (*args[:2], 1, *args[3:]) != shape:
                return None
            shape, repeats = args, args[2]
        elif func is torch.Tensor.reshape and args == (shape[0], shape[1] * repeats, *shape[3:]):
            shape = args
        else:
            return None
        return CachedTensor(self.reading, self.is_key, shape, self, repeats)

    @staticmethod
    def plain(x: Any) -> Any:
        if type(x) is not CachedTensor:
            return x
        floats = x.reading.floats(x.is_key, x.dtype)
        if floats.shape == x.shape:
            return floats.contiguous()
        return floats[:, :, None].expand(-1, -1, x.repeats, -1, -1).reshape(x.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in NEED_NO_VALUES:
            with subclasses_disabled():
                return func(*args, **kwargs)
        if func is builtin_sdpa:
            call = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs
            if type(key := call.pop("key")) is CachedTensor:
                return key.attend(call.pop("query"), call.pop("value"), call)
        elif args and type(args[0]) is CachedTensor:
            if kwargs.get("inplace") or _WRITES.fullmatch(getattr(func, "__name__", "")):
                raise _read_only()
            if not kwargs and (repeated := args[0]._repeated(func, args[1:])) is not None:
                return repeated
        if type(kwargs.get("out")) is CachedTensor:
            raise _read_only()
        return func(*tree_map(cls.plain, args), **tree_map(cls.plain, kwargs))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(type(x) is CachedTensor for x in written_arguments(func, args, kwargs or {})):
            raise _read_only()
        return func(*tree_map(cls.plain, args), **tree_map(cls.plain, kwargs or {}))


def _read_only() -> TypeError:
    return TypeError(
        "the keys and values of an Attn8Cache cannot be changed in place; use DynamicCache for this"
    )

"""A tensor whose norm, activation or sum waits for the convolution that reads it.

Its value is fixed when it is made: it refers only to memory that no other code can reach. Any use
that no rule covers turns it into a plain tensor with the host's strides, as does the end of the
outermost module's call.
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from attn8.images.terms import Activation, Term, strides_of, write
from attn8.spec.stand_in import NEED_NO_VALUES, StandIn
from attn8.torch_private import (
    functions_disabled,
    is_traced,
    outside_graphs,
    subclasses_disabled,
    take_over,
    tree_map,
    users_of,
    without_dispatch_modes,
)

_FEWEST_REUSED_BYTES = 1 << 18

# By torch's function. Each takes its arguments, and may return None to decline.
RULES: dict[Any, Callable[..., Any]] = {}


class Value(NamedTuple):
    terms: tuple[Term, ...]  # One, or two that are added.
    activation: Activation = Activation.NONE  # Of their sum.
    is_doubled: bool = False  # Whether each pixel stands for two by two.


class Scope:
    """One call of the outermost module that holds convolutions."""

    def __init__(self) -> None:
        self.living = weakref.WeakValueDictionary[int, Pending]()
        self.lock = threading.RLock()
        self._memory: list[Tensor] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """With its channels last. Fresh pages would cost more than filling them does."""
        count, strides = math.prod(shape), strides_of(shape, True)
        if count * dtype.itemsize < _FEWEST_REUSED_BYTES:
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        with self.lock:
            free = [x for x in self._memory if users_of(x)[0] == 1]
            found = next((x for x in free if len(x) == count and x.dtype == dtype), None)
            if found is None:
                self._memory = [x for x in self._memory if users_of(x)[0] > 1]
                del free
                self._memory.append(found := torch.empty(count, dtype=dtype, device="cpu"))
            return found.as_strided(shape, strides)

    def close(self) -> None:
        self._memory.clear()
        for x in list(self.living.values()):
            plain(x)


class _Thread(threading.local):
    scope: Scope | None = None


this_thread = _Thread()


def open_scope() -> Scope | None:
    """This thread's, unless autograd, autocast or a tracer is to see each operation."""
    if is_traced() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return None
    return this_thread.scope


class Pending(StandIn):
    value: Value
    is_last: bool  # Whether the host would have its channels last.
    scope: Scope
    in_inference: bool

    @classmethod
    def of(cls, value: Value, is_last: bool, scope: Scope) -> "Pending":
        image = value.terms[0].image
        shape = image.shape
        if value.is_doubled:
            shape = torch.Size([*shape[:-2], 2 * shape[-2], 2 * shape[-1]])
        self: Pending = cls(shape, image)
        self.value, self.is_last, self.scope = value, is_last, scope
        self.in_inference, scope.living[id(self)] = torch.is_inference_mode_enabled(), self
        return self

    def with_value(self, value: Value, in_place: bool = False) -> "Pending":
        if not in_place:
            return self.of(value, self.is_last, self.scope)
        self.value = value
        return self

    def image(self) -> Tensor:
        """Its numbers, with the channels last. Nobody may write to them."""
        terms, activation, is_doubled = self.value
        image = terms[0].image
        if len(terms) > 1 or not terms[0].is_plain:
            image = write(self.scope.empty(image.shape, image.dtype), terms, activation)
        if is_doubled:
            image = interpolate(image, scale_factor=[1.0] * (image.ndim - 4) + [2.0, 2.0])
        self.value = Value((Term(image),))
        return image

    def term(self, may_activate: bool = True) -> Term:
        terms, _, is_doubled = self.value
        if len(terms) > 1 or is_doubled or (terms[0].activation and not may_activate):
            return Term(self.image())
        return terms[0]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEED_NO_VALUES:
            with subclasses_disabled():
                return func(*args, **(kwargs or {}))
        if open_scope() and (rule := RULES.get(func)):
            with functions_disabled():
                if (out := rule(*args, **(kwargs or {}))) is not None:
                    return out
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*tree_map(plain, args), **tree_map(plain, kwargs or {}))


def plain(x: Any) -> Any:
    if type(x) is not Pending:
        return x
    return _plain_outside_graphs(x) if torch.compiler.is_dynamo_compiling() else _plain(x)


def _plain(x: Any) -> Any:
    if (scope := vars(x).get("scope")) is None:
        return vars(x).get("became", x)
    with scope.lock, functions_disabled():
        if type(x) is Pending:  # Another thread may have been first.
            with torch.inference_mode(x.in_inference), torch.no_grad(), without_dispatch_modes():
                if x.value.is_doubled:
                    x.image()
                terms, activation, _ = x.value
                out = terms[0].image.new_empty_strided(x.shape, strides_of(x.shape, x.is_last))
                take_over(x, write(out, terms, activation))
                del scope.living[id(x)]
    return x


_plain_outside_graphs = outside_graphs(_plain)

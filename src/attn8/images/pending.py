"""A tensor whose norm, activation or sum waits for the convolution that reads it.

Its value is fixed when it is made: it refers only to memory that no other code can reach. Any use
that no rule covers turns it into a plain tensor with the host's strides, as does the end of the
outermost module's call.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from attn8.images import memory
from attn8.images.terms import Activation, Term, strides_of, write
from attn8.spec.stand_in import NEED_NO_VALUES, StandIn
from attn8.torch_private import (
    functions_disabled,
    is_alias,
    is_traced,
    outside_graphs,
    subclasses_disabled,
    take_over,
    tree_map,
    without_dispatch_modes,
)

# By torch's function. Each takes its arguments, and may return None to decline.
RULES: dict[Any, Callable[..., Any]] = {}


class Value(NamedTuple):
    terms: tuple[Term, ...]  # One, or two that are added.
    activation: Activation = Activation.NONE  # Of their sum.
    is_doubled: bool = False  # Whether each pixel stands for two by two.
    margins: tuple[int, ...] = ()  # Of zeros, as `pad` takes them, for every axis of the pixels.

    @property
    def is_resized(self) -> bool:
        return self.is_doubled or bool(self.margins)


class Scope:
    """One call of the outermost module that holds convolutions."""

    def __init__(self) -> None:
        self.living = weakref.WeakValueDictionary[int, Pending]()
        self.lock = threading.RLock()  # Another thread may make its images plain, and no more.

    def close(self) -> None:
        memory.release()
        for x in list(self.living.values()):
            plain(x)
        memory.release()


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
    # A slice and its base become plain together, so that a write to one reaches the other.
    base: "tuple[Pending, Any] | None" = None  # With the index.
    slices: "tuple[weakref.ref[Pending], ...]" = ()

    @classmethod
    def of(cls, value: Value, is_last: bool, scope: Scope) -> "Pending":
        image = value.terms[0].image
        shape = image.shape
        if value.is_doubled:
            shape = torch.Size([*shape[:-2], 2 * shape[-2], 2 * shape[-1]])
        if value.margins:
            more = [*map(sum, zip(value.margins[::2], value.margins[1::2], strict=True)), 0, 0]
            shape = torch.Size(map(sum, zip(shape, more[::-1], strict=True)))
        self: Pending = cls(shape, image)
        self.value, self.is_last, self.scope = value, is_last, scope
        self.in_inference, scope.living[id(self)] = torch.is_inference_mode_enabled(), self
        return self

    def with_value(self, value: Value, in_place: bool = False) -> "Pending | None":
        """None for a write that another tensor would have to see."""
        if not in_place:
            return self.of(value, self.is_last, self.scope)
        if self.base or any(x() is not None for x in self.slices):
            return None
        self.value = value
        return self

    def image(self) -> Tensor:
        """Its numbers, with the channels last. Nobody may write to them."""
        terms, activation, is_doubled, margins = self.value
        image = terms[0].image
        if len(terms) > 1 or not terms[0].is_plain:
            out = image if self._is_alone() else memory.empty(image.shape, image.dtype)
            image = write(out, terms, activation)
        if is_doubled:
            image = interpolate(image, scale_factor=[1.0] * (image.ndim - 4) + [2.0, 2.0])
        image = pad(image, margins) if margins else image
        self.value = Value((Term(image),))
        return image

    def _is_alone(self) -> bool:
        """Whether its first image is dense, and nothing else reads that memory."""
        first, *others = self.value.terms
        others += [y for x in self.scope.living.values() if x is not self for y in x.value.terms]
        is_dense = first.image.movedim(1, -1).is_contiguous()
        return is_dense and not any(is_alias(first.image, x.image) for x in others)

    def term(self, may_activate: bool = True) -> Term:
        terms = self.value.terms
        if len(terms) > 1 or self.value.is_resized or (terms[0].activation and not may_activate):
            return Term(self.image())
        return terms[0]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEED_NO_VALUES:
            with subclasses_disabled():
                return func(*args, **(kwargs or {}))
        if (scope := open_scope()) and (rule := RULES.get(func)) and args:
            with scope.lock, functions_disabled():
                given = args[0] if type(args[0]) in (list, tuple) else args
                is_own = {vars(x).get("scope") for x in given if type(x) is Pending} == {scope}
                if is_own and (out := rule(*args, **(kwargs or {}))) is not None:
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
        if type(x) is Pending and x.base:  # Another thread may have been first.
            _plain(x.base[0])
        elif type(x) is Pending:
            with torch.inference_mode(x.in_inference), torch.no_grad(), without_dispatch_modes():
                if x.value.is_resized:
                    x.image()
                terms, activation, *_ = x.value
                out = terms[0].image.new_empty_strided(x.shape, strides_of(x.shape, x.is_last))
                _become(x, write(out, terms, activation))
    return x


def _become(x: Any, result: Tensor) -> None:
    slices, living = [y for reference in x.slices if (y := reference()) is not None], x.scope.living
    take_over(x, result)
    del living[id(x)]
    for y in slices:
        _become(y, result[y.base[1]])


_plain_outside_graphs = outside_graphs(_plain)

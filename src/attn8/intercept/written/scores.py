"""The tensor that stands for scores or weights until their values are needed.

It keeps each operation with copies of its operands, so it can always give what the model's code
would have computed, whatever has been written to since.
"""

import functools
from typing import Any, Protocol

import torch
from torch import Tensor

from attn8.dispatch.decide import DROPOUT, GRADIENTS
from attn8.intercept.deferred import BEFORE, Aliases, Deferred, Step, mapped
from attn8.intercept.handler import Handler
from attn8.intercept.layout import order_of
from attn8.intercept.operators import ALIASING, METADATA, PRODUCTS, Operation, bind, meaning
from attn8.intercept.written.ending import end
from attn8.intercept.written.formula import DTYPES, Formula, Shape, follow, is_dropout_on, snapshot
from attn8.intercept.written.products import product_of
from attn8.intercept.written.run import run
from attn8.torch_private import functions_disabled, is_traced, subclasses_disabled

NOT_FOLLOWED = "its written-out attention uses {}, in a way that attn8 does not follow"


class Origin(Protocol):
    """One product of queries and keys."""

    reason: str  # Why it did not reach a kernel, should that be so.

    @property
    def handler(self) -> Handler | None:
        """None once attn8 has stopped watching."""


class Scores(Deferred):
    origin: Origin
    formula: Formula | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if meaning(func)[0] != METADATA:
            pending = [x for x in tensors_in(args, kwargs) if _is_watched(x)]
            if len(pending) == 1 and (out := pending[0]._defer(func, args, kwargs)) is not None:
                return out
            for each in pending if len(pending) > 1 else ():
                each.origin.reason = NOT_FOLLOWED.format(_name_of(func))
        return super().__torch_function__(func, types, args, kwargs)

    def _defer(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        handler, call = self.origin.handler, bind(function, args, kwargs)
        others = [x for x in tensors_in(args, kwargs) if x is not self]
        if torch.is_grad_enabled() and any(x.requires_grad for x in others):
            self.origin.reason = GRADIENTS
            return None
        out = None
        if handler and call and all(map(is_plain, others)) and not is_traced():
            if call.name in PRODUCTS:
                out = self._attend(handler, call, probe(function, args, kwargs))
            else:
                out = self._follow(call, function, args, kwargs)
        if out is None:
            drops = call is not None and call.name == "dropout" and is_dropout_on(call)
            self.origin.reason = DROPOUT if drops else NOT_FOLLOWED.format(_name_of(function))
        return out

    def _attend(self, handler: Handler, call: Operation, like: Tensor | None) -> Tensor | None:
        product = None if call.name == "baddbmm" else product_of(call)
        if product is None or like is None or self.formula is None:
            return None
        with subclasses_disabled():
            ending = end(self.formula, product, self)
        out = None if ending is None else run(handler, ending.attention)
        return (
            None
            if ending is None or out is None
            else ending.shaped(out, like.dtype, _memory_order(call))
        )

    def _follow(self, call: Operation, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        reshapes = call.name in ("reshape", "mean")
        like = _reshaped(function, args, kwargs) if reshapes else probe(function, args, kwargs)
        if like is None or like.dtype not in DTYPES or not (reshapes or like.device == self.device):
            return None
        if (reshapes and like.dtype != self.dtype) or (call.in_place and self.aliases.living()[1:]):
            return None
        # A cast reads only the dtype of another tensor.
        keep = _emptied if call.name == "cast" else snapshot
        args, kwargs = mapped(lambda x: x if x is self else keep(x), args, kwargs)
        formula, shape = None, tuple(like.shape)
        if self.formula is not None and call.name != "mean":
            formula = follow(self.formula, bind(function, args, kwargs) or call, self, shape)
        if formula is None and not reshapes:
            return None
        if formula is None:
            self.origin.reason = NOT_FOLLOWED.format(_name_of(function))
        if formula is None and call.name == "reshape" and self.formula is not None:
            return None
        args, kwargs = mapped(lambda x: BEFORE if x is self else x, args, kwargs)
        steps = (*self.steps, Step.now(function, args, kwargs, self.device.type))
        if call.in_place:
            self.formula, self.steps = formula, steps
            Aliases(steps).take(self)
            return self
        shape = shape if formula is None else formula.seen_shape()
        aliases = self.aliases if call.name in ALIASING else None
        out = self.of(steps, shape, self if reshapes else like, aliases)
        out.origin, out.formula = self.origin, formula
        return out


def _memory_order(call: Operation) -> tuple[int, ...] | None:
    """Of the axes of a product's result in memory, if they may be permuted. einsum's are."""
    if call.name != "einsum" or (product := product_of(call)) is None:
        return None
    shapes = (tuple(min(size, 2) for size in x.tensor.shape) for x in product[:2])
    return _einsum_order(call.given["input"], *shapes)


@functools.lru_cache(maxsize=256)
def _einsum_order(equation: str, *shapes: Shape) -> tuple[int, ...]:
    with functions_disabled():
        return order_of(torch.einsum(equation, *(torch.zeros(x, device="cpu") for x in shapes)))


def is_pending(x: Any) -> bool:
    return type(x) is Scores


def _is_watched(x: Any) -> bool:
    """Once it is not, another thread may be computing it."""
    origin = vars(x).get("origin") if is_pending(x) else None
    return origin is not None and origin.handler is not None


def is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_nested


def tensors_in(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    given = (*args, *kwargs.values())
    items = [y for x in given for y in (x if isinstance(x, list | tuple) else (x,))]
    return [x for x in items if isinstance(x, Tensor)]


def probe(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result for empty tensors has the true one's dtype, autocast and promotion included."""
    return _tried(function, *mapped(_emptied, args, kwargs))


def _emptied(x: Any) -> Any:
    if not isinstance(x, Tensor) or x.ndim == 0:
        return x
    return torch.empty((0,) * x.ndim, dtype=x.dtype, device=x.device)


def _reshaped(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    def hollow(x: Any) -> Any:
        return torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x

    return _tried(function, *mapped(hollow, args, kwargs))


def _tried(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    try:
        with functions_disabled():
            result = function(*args, **kwargs)
    except Exception:  # The real call raises it again, with the true shapes.
        return None
    return result if isinstance(result, Tensor) else None


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "a function")
    return str(function.__self__.__name__ if name == "__get__" else name)

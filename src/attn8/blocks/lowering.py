"""Turns each operation that a block may use into steps."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn8.blocks import views
from attn8.blocks.recording import Recording, Scores
from attn8.blocks.steps import (
    BATCH,
    TOKENS,
    Op,
    Slot,
    UnfusableError,
    Value,
)

UNARY = {"sqrt": Op.SQRT, "rsqrt": Op.RSQRT, "tanh": Op.TANH, "sigmoid": Op.SIGMOID}
UNARY |= {"silu": Op.SILU, "relu": Op.RELU}
BINARY = {"add": Op.ADD, "sub": Op.SUB, "mul": Op.MUL, "div": Op.DIV}


class Result(NamedTuple):
    out: Any
    spelling: str


def sizes_of(value: Value) -> list[Any]:
    return [x if isinstance(x, str) else x[0] for x in value.axes]


class Lowering(Recording):
    """`_lower_NAME` takes the result and the arguments of the operation of that name."""

    def _binary(self, name: str, is_reversed: bool, first: Any, second: Any) -> Value:
        return self._each(BINARY[name], *(first, second)[:: -1 if is_reversed else 1])

    def _lower_matmul(self, _: Any, first: Tensor, second: Tensor) -> Scores:
        query, key = self._value(first), self._value(second)
        if len(key.axes) != 4 or (key.axes[0], key.axes[3]) != (BATCH, TOKENS):
            raise UnfusableError("it multiplies matrices outside attention and its linear layers")
        return Scores(query, key)

    def _lower_cast(self, result: Result, x: Tensor, *_: Any, **__: Any) -> Any:
        """Steps compute in float32, so a cast changes only the type that a value is stored in."""
        if not result.out.is_cpu:
            raise UnfusableError("it leaves the CPU")
        known = self._look_up(x)
        return known if result.out is x or isinstance(known, Scores) else self._value(x)

    _lower_clone = _lower_cast

    def _lower_dropout(self, _: Any, x: Tensor, p: float = 0.5, training: bool = True) -> Any:
        if p and training:
            raise UnfusableError("dropout is on")
        return self._look_up(x)

    def _lower_reshape(self, result: Result, x: Tensor, *args: Any, **kwargs: Any) -> Value:
        value = self._value(x)
        if result.out.dtype != x.dtype:
            raise UnfusableError("it reinterprets bits")
        if result.spelling == "unsqueeze":
            return views.unsqueezed(value, *args, *kwargs.values())
        return views.reshaped(self._dense(value), x.shape, result.out.shape)

    def _lower_transpose(self, _: Any, x: Tensor, dim0: int, dim1: int) -> Value:
        return views.transposed(self._value(x), dim0, dim1)

    def _lower_permute(self, _: Any, x: Tensor, *order: Any) -> Value:
        return views.permuted(self._value(x), list(order if type(order[0]) is int else order[0]))

    def _lower_index(self, _: Any, x: Tensor, index: Any) -> Value:
        return views.indexed(self._value(x), index)

    def _lower_split(self, result: Result, x: Tensor, *args: Any, **kwargs: Any) -> list[Value]:
        value, given = self._value(x), args if result.spelling == "unbind" else args[1:]
        axis = (given[0] if given else kwargs.get("dim", 0)) % x.ndim
        if result.spelling == "unbind":
            return [views.selected(value, axis, i) for i in range(len(result.out))]
        sizes = [int(part.shape[axis]) for part in result.out]
        return [views.narrowed(value, axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]

    def _lower_join(self, result: Result, tensors: Any, dim: int = 0) -> Value:
        values = [self._value(x) for x in tensors if x.shape[dim] != 0]
        if result.spelling == "stack" or len({x.slot.sequence for x in values}) != 1:
            raise UnfusableError(f"it calls {result.spelling} on other tokens")
        sizes = sizes_of(values[0])
        sizes[dim] = sum(views.feature(x, dim)[0] for x in values)
        slot = Slot(prod(x for x in sizes if not isinstance(x, str)), values[0].slot.sequence)
        out, start = Value.dense(slot, sizes), 0
        for value in values:
            size = views.feature(value, dim)[0]
            if sizes_of(part := views.narrowed(out, dim, start, size)) != sizes_of(value):
                raise UnfusableError("it joins other tokens")
            self._each(Op.COPY, value, out=part)
            start += size
        return out

    def _lower_neg(self, _: Any, x: Tensor) -> Value:
        return self._each(Op.MUL, x, -1.0)

    def _lower_pow(self, result: Result, x: Tensor, exponent: Any = 2) -> Value:
        if type(exponent) not in (int, float) or exponent not in (2, 3, 0.5, -0.5):
            raise UnfusableError("it takes an unusual power")
        if exponent < 1:
            return self._each(Op.SQRT if exponent > 0 else Op.RSQRT, x)
        square = self._each(Op.MUL, value := self._value(x), value)
        return square if exponent == 2 else self._each(Op.MUL, square, value)

    def _lower_gelu(self, _: Any, x: Tensor, approximate: str = "none") -> Value:
        return self._each(Op.GELU if approximate == "none" else Op.GELU_TANH, x)

    def _lower_mean(self, _: Any, x: Tensor, dim: Any, keepdim: bool = False) -> Value:
        if not keepdim or dim not in (-1, x.ndim - 1, (-1,), [-1]):
            raise UnfusableError("it takes a mean over other than the last axis")
        return self._each(Op.MEAN, x)

    def _lower_layer_norm(
        self, _: Any, x: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None,
        eps: float = 1e-5,
    ) -> Value:  # fmt: skip
        if len(normalized_shape) != 1:
            raise UnfusableError("it normalises several axes")
        value = self._each(Op.NORMALIZE, x, number=eps)
        value = value if weight is None else self._each(Op.MUL, value, weight)
        return value if bias is None else self._each(Op.ADD, value, bias)

    def _lower_rms_norm(
        self, _: Any, x: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> Value:
        if len(normalized_shape) != 1:
            raise UnfusableError("it normalises several axes")
        value, eps = self._value(x), torch.finfo(torch.float32).eps if eps is None else eps
        mean = self._each(Op.MEAN, self._each(Op.MUL, value, value))
        value = self._each(Op.MUL, value, self._each(Op.RSQRT, self._each(Op.ADD, mean, eps)))
        return value if weight is None else self._each(Op.MUL, value, weight)

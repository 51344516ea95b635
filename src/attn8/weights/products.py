"""Finds the products with a weight among the operations of code that attn8 does not replace."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from attn8.dispatch.caller import Caller
from attn8.images.pending import plain
from attn8.spec.method import Method
from attn8.torch_private import is_traced
from attn8.weights.coded import CodedWeight, decoded
from attn8.weights.convolve import Convolution, convolve
from attn8.weights.multiply import UNNAMED, Product, multiply

Multiply = Callable[[Product | Convolution], Tensor | None]

_MATRIX_PRODUCTS = ("matmul", "__matmul__", "mm", "bmm")
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_OF_A_CONVOLUTION = Convolution._fields
_GROUPED_PRODUCTS = ("grouped_mm", "_grouped_mm", "grouped_mm_fallback")


def run_product(
    is_a_weight: Callable[[Any], bool], run: Multiply, name: str, args: Any, kwargs: dict[str, Any]
) -> Tensor | None:
    """None unless this operation multiplies tokens with a weight, and `run` takes it."""
    if name == "linear":
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        if given.keys() <= {"input", "weight", "bias"} and is_a_weight(given.get("weight")):
            return run(Product(given["input"], given["weight"], given.get("bias")))
    elif name in _CONVOLUTIONS:
        given = dict(zip(_OF_A_CONVOLUTION, args, strict=False)) | kwargs
        if "input" in given and "weight" in given and all(x in _OF_A_CONVOLUTION for x in given):
            weight = given["weight"]
            if is_a_weight(weight) and weight.ndim == _CONVOLUTIONS.index(name) + 3:
                return run(Convolution(**given))
    elif name == "convolution" and len(args) == 9 and is_a_weight(args[1]) and not args[6]:
        return run(Convolution._make([*args[:6], args[8]]))
    elif name == "addmm" and len(args) == 3 and not kwargs and is_a_weight(args[2]):
        return run(Product(args[1], args[2], args[0], True))
    elif name in _MATRIX_PRODUCTS and len(args) == 2 and not kwargs and is_a_weight(args[1]):
        x, weight = args
        if weight.ndim == 2 and name != "bmm" and (name != "mm" or x.ndim == 2):
            return run(Product(x, weight, None, True))
        if x.ndim == weight.ndim == 3 and name != "mm" and len(x) == len(weight) > 0:
            return torch.stack([_one(run, x[i], weight[i]) for i in range(len(x))])
    elif name in _GROUPED_PRODUCTS and len(args) > 1 and is_a_weight(args[1]) and not is_traced():
        given_in_order: list[Any] = [*args, *kwargs.values(), None]
        x, weight, offsets, *rest = given_in_order
        is_plain = isinstance(offsets, Tensor) and not offsets.is_floating_point()
        if is_plain and all(y is None for y in rest) and (x.ndim, weight.ndim) == (2, 3):
            out = x.new_zeros(len(x), weight.shape[2])
            for index, (start, end) in enumerate(pairwise([0, *offsets.tolist()])):
                if start < end:
                    out[start:end] = _one(run, x[start:end], weight[index])
            return out  # type: ignore[no-any-return]
    return None


def _one(run: Multiply, x: Tensor, weight: Tensor) -> Tensor:
    if (out := run(Product(x, weight, None, True))) is not None:
        return out
    # Decoding is no part of autograd's graph.
    return x @ (weight if weight.requires_grad and torch.is_grad_enabled() else decoded(weight))


def run_either(given: Product | Convolution, method: Method, caller: Caller) -> Tensor | None:
    if isinstance(given, Convolution):
        return convolve(given, method, caller)
    return multiply(given, method, caller)


# An operator's result must be a plain tensor.
CodedWeight.run_product = functools.partial(
    run_product, lambda x: type(x) is CodedWeight, lambda x: plain(run_either(x, Method(), UNNAMED))
)

"""Brings matmul, bmm, baddbmm and einsum into one form, with a label for each axis."""

import functools
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn8.intercept.operators import Operation
from attn8.torch_private import run_while_tracing

Labels = tuple[str, ...]
Sizes = tuple[tuple[int, ...], tuple[int, ...]]


class Factor(NamedTuple):
    tensor: Tensor
    labels: Labels

    def arranged(self, labels: Labels) -> Tensor:
        """With these axes, which include its own. Those that it lacks have size one."""
        x = self.tensor.permute([self.labels.index(y) for y in labels if y in self.labels])
        for axis, label in enumerate(labels):
            if label not in self.labels:
                x = x.unsqueeze(axis)
        return x

    def size(self, label: str) -> int:
        return self.tensor.shape[self.labels.index(label)] if label in self.labels else 1


class Product(NamedTuple):
    left: Factor
    right: Factor
    summed: str
    labels: Labels  # Of the result.

    def own_labels(self, other: Factor) -> Labels:
        """Those of the result that the other factor lacks."""
        return tuple(label for label in self.labels if label not in other.labels)

    def size(self, label: str) -> int:
        left = self.left.size(label)
        return self.right.size(label) if left == 1 else left


def product_of(call: Operation) -> Product | None:
    """None unless two tensors of fitting shapes are summed over one axis that both have."""
    equation, factors = _factors(call)
    if len(factors) != 2 or not all(isinstance(x, Tensor) and not x.is_nested for x in factors):
        return None
    left, right = factors
    labels = _labels(equation, left.ndim, right.ndim)
    if labels is None:
        return None
    product = Product(Factor(left, labels[0]), Factor(right, labels[1]), labels[2], labels[3])
    if product.left.size(product.summed) != product.right.size(product.summed):
        return None
    for label in product.labels:
        if product.right.size(label) != 1 and product.right.size(label) != product.size(label):
            return None
    return product


def sizes_of(call: Operation) -> Sizes | None:
    """Of query and key as [batch, heads, tokens, channels], were this the product of the two."""
    equation, factors = _factors(call)
    if len(factors) != 2 or not all(isinstance(x, Tensor) for x in factors):
        return None
    return _sizes_by_shape(equation, factors[0].shape, factors[1].shape)


@functools.lru_cache(maxsize=1024)
def _sizes_by_shape(equation: str | None, left: torch.Size, right: torch.Size) -> Sizes | None:
    labels = _labels(equation, len(left), len(right))
    if labels is None:
        return None
    sizes = dict(zip(labels[0], left, strict=True))
    sizes |= {x: size for x, size in zip(labels[1], right, strict=True) if sizes.get(x, 1) == 1}
    queries, keys = ([x for x in labels[3] if x not in other] for other in (labels[1], labels[0]))
    if not (queries and keys):
        return None
    *batch, heads = 1, *(sizes[x] for x in labels[3] if x not in (queries[-1], keys[-1]))
    lead, channels = (prod(batch), heads), sizes[labels[2]]
    return (*lead, sizes[queries[-1]], channels), (*lead, sizes[keys[-1]], channels)


def _factors(call: Operation) -> tuple[str | None, Any]:
    given = call.given
    if call.name == "matmul":
        return None, (given["input"], given.get("other"))
    if call.name == "baddbmm":
        return None, (given.get("batch1"), given.get("batch2"))
    if call.name != "einsum" or not isinstance(given["input"], str):
        return None, ()
    rest = given["rest"]
    return given["input"], rest[0] if len(rest) == 1 and isinstance(rest[0], list | tuple) else rest


@run_while_tracing
def _labels(
    equation: str | None, left_rank: int, right_rank: int
) -> tuple[Labels, Labels, str, Labels] | None:
    """Of the two factors, the axis that is summed, and the result."""
    inputs, arrow, result = (equation or "...ij,...jk->...ik").replace(" ", "").partition("->")
    if not arrow or inputs.count(",") != 1:
        return None
    left_text, right_text = inputs.split(",")
    spare = left_rank - len(left_text) + 3, right_rank - len(right_text) + 3
    left, right = _spelled(left_text, spare[0]), _spelled(right_text, spare[1])
    out = _spelled(result, len({x for x in left + right if x[0] == "."}))
    summed = {*left, *right} - {*out}
    is_plain = (
        (len(left), len(right)) == (left_rank, right_rank)
        and all(len({*labels}) == len(labels) for labels in (left, right, out))
        and len(summed) == 1
        and summed <= {*left} & {*right}
        and {*out} <= {*left, *right}
    )
    return (left, right, summed.pop(), out) if is_plain else None


def _spelled(text: str, spare_axes: int) -> Labels:
    """The axes of an ellipsis are counted from the last, as they broadcast."""
    before, ellipsis, after = text.partition("...")
    return *before, *(f".{i}" for i in range(spare_axes if ellipsis else 0, 0, -1)), *after

"""The second product, which turns a formula and the values into one attention call."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attn8.intercept.layout import laid_out
from attn8.intercept.written.formula import DTYPES, Formula, Placed, Shape
from attn8.intercept.written.products import Product


class Change(NamedTuple):
    """A term of the formula, with four axes."""

    values: Tensor
    factor: float
    mask: Tensor | None
    fills_where: bool


class Attention(NamedTuple):
    """Every tensor has four axes, and broadcasts to the query's batch and heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    softcap: float | None
    changes: list[Change]

    def needs_gradients(self) -> bool:  # torch 2.10 cannot compile a property of a NamedTuple.
        tensors = [self.query, self.key, self.value, *(change.values for change in self.changes)]
        return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


class Ending(NamedTuple):
    attention: Attention
    shape: Shape  # [..., queries, channels]
    axes: list[int]  # The permutation of that shape which the product returns.

    def shaped(self, out: Tensor, dtype: torch.dtype, order: Shape | None) -> Tensor:
        """With its axes in memory in the order that the model's own product gives them."""
        return laid_out(out.reshape(self.shape).permute(self.axes).to(dtype), order)


def end(formula: Formula, product: Product, weights: Tensor) -> Ending | None:
    own, other = product.left, product.right
    if own.tensor is not weights:
        own, other = other, own
    labels = tuple(own.labels[formula.axes.index(axis)] for axis in range(len(formula.axes)))
    lead, channels = formula.shape[:-2], product.own_labels(own)
    if (
        not formula.is_weights
        or labels[-1] != product.summed
        or labels[-2] in other.labels
        or len(channels) != 1
        or other.tensor.dtype not in DTYPES
        or any(product.size(label) != own.size(label) for label in labels)
    ):
        return None
    value = Placed(other.arranged((*labels[:-2], product.summed, channels[0])), lead)
    result = (*labels[:-1], channels[0])
    shape = (*formula.shape[:-1], other.size(channels[0]))
    return Ending(attention_of(formula, value), shape, [result.index(x) for x in product.labels])


def attention_of(formula: Formula, value: Placed) -> Attention:
    # Splitting axes copies nothing, where merging them would copy a mask for every head.
    lead = formula.query.lead
    for other in (*(term.values.lead for term in formula.terms), value.lead):
        lead = other if len(other) > len(lead) else lead
    operands = [_four_axes(x, lead) for x in (formula.query, formula.key, value)]
    if not operands[0].dtype == operands[1].dtype == operands[2].dtype:
        operands = [x.float() for x in operands]
    query = operands[0].expand(math.prod(lead[:-1]), lead[-1] if lead else 1, -1, -1)
    changes = [
        Change(
            _four_axes(term.values, lead),
            term.factor,
            None if term.mask is None else _four_axes(term.mask, lead),
            term.fills_where,
        )
        for term in formula.terms
    ]
    return Attention(query, operands[1], operands[2], formula.scale, formula.softcap, changes)


def _four_axes(placed: Placed, lead: Shape) -> Tensor:
    x = placed.under(lead)
    if x.ndim <= 4:
        return x[(None,) * (4 - x.ndim)]
    if any(size != 1 for size in x.shape[:-3]):
        x = x.expand(*lead[:-1], *x.shape[-3:])
    return x.flatten(0, -4)

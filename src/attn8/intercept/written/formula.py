"""What is known of a tensor of scores or weights that has not been computed.

The functions that follow an operation return None where they do not understand it. They run under
torch.compile too, so they read no tensor's values.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn8.intercept.operators import Operation
from attn8.intercept.written.products import Product
from attn8.spec.problem import compact

Shape = tuple[int, ...]

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Placed(NamedTuple):
    """A matrix for each head. The scores' leading axes may have been reshaped since it joined."""

    tensor: Tensor
    lead: Shape

    def under(self, lead: Shape) -> Tensor:
        x = self.tensor.expand(*self.lead, *self.tensor.shape[-2:])
        return compact(x.reshape(*lead, *x.shape[-2:]), axes=len(lead))


class Term(NamedTuple):
    """Adds values times factor to the scores, or puts that in their place where a mask says so."""

    values: Placed
    factor: float
    mask: Placed | None = None
    fills_where: bool = True


class Formula(NamedTuple):
    """``softcap * tanh(scale * query @ key.mT / softcap)``, then the terms, then maybe softmax."""

    query: Placed
    key: Placed
    shape: Shape  # [..., queries, keys]
    axes: tuple[int, ...]  # The permutation of that shape which the model's code sees.
    scale: float = 1.0
    softcap: float | None = None
    terms: tuple[Term, ...] = ()
    is_weights: bool = False

    def seen_shape(self) -> Shape:  # torch 2.10 cannot compile a property of a NamedTuple.
        return tuple(self.shape[axis] for axis in self.axes)


def snapshot(x: Any) -> Any:
    """A copy that no later write can reach."""
    if isinstance(x, list | tuple) and any(isinstance(item, Tensor) for item in x):
        return [snapshot(item) for item in x]
    return compact(x).clone().expand(x.shape) if isinstance(x, Tensor) else x


def begin(product: Product, call: Operation) -> Formula | None:
    queries, keys = product.own_labels(product.right), product.own_labels(product.left)
    if not (queries and keys):
        return None
    lead = tuple(label for label in product.labels if label not in (queries[-1], keys[-1]))
    labels = (*lead, queries[-1], keys[-1])
    shape = tuple(product.size(label) for label in labels)
    formula = Formula(
        Placed(product.left.arranged((*lead, queries[-1], product.summed)), shape[:-2]),
        Placed(product.right.arranged((*lead, keys[-1], product.summed)), shape[:-2]),
        shape,
        tuple(labels.index(label) for label in product.labels),
    )
    if call.name != "baddbmm":
        return formula
    scaled, beta = _scaled(formula, call.given.get("alpha", 1)), call.given.get("beta", 1)
    if scaled is None or not _is_number(beta):
        return None
    return scaled if beta == 0 else _added(scaled, call.given["input"], beta)


def follow(formula: Formula, call: Operation, own: Tensor, shape: Shape) -> Formula | None:
    """`own` is the argument that the formula stands for, and `shape` that of a reshaped result."""
    name, given = call.name, call.given
    is_first = given.get("input") is own
    if name == "where":
        other = given.get("other" if is_first else "input")
        is_chosen = is_first or given.get("other") is own
        return _filled(formula, given.get("condition"), other, not is_first) if is_chosen else None
    if not is_first and (call.in_place or name not in ("add", "mul")):
        return None
    other = given.get("other" if is_first else "input")
    if name in ("cast", "clone"):
        return formula
    if name == "dropout":
        return None if is_dropout_on(call) else formula
    if name == "reshape":
        return _reshaped(formula, shape)
    if name in ("transpose", "permute"):
        return _permuted(formula, call)
    if formula.is_weights:
        return None
    if name in ("add", "sub") and _is_number(alpha := given.get("alpha", 1)):
        is_plain = is_first or alpha == 1
        return _added(formula, other, alpha if name == "add" else -alpha) if is_plain else None
    if name in ("mul", "div"):
        return _scaled(formula, other, divides=name == "div")
    if name == "masked_fill":
        return _filled(formula, given.get("mask"), given.get("value"), True)
    if name == "tanh" and len(formula.terms) == 0 and formula.softcap is None:
        return formula._replace(softcap=1.0)
    return _normalised(formula, given.get("dim")) if name == "softmax" else None


def is_dropout_on(call: Operation) -> bool:
    return bool(call.given.get("training", True)) and call.given.get("p", 0.5) != 0


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float | torch.SymInt | torch.SymFloat)


def _placed(formula: Formula, x: Any) -> Placed | None:
    """An operand that broadcasts to the scores, with their axes in the formula's order."""
    rank, device = len(formula.shape), formula.query.tensor.device
    if _is_number(x):
        x = torch.full((), x, dtype=torch.float64 if device.type == "cpu" else None, device=device)
    if not isinstance(x, Tensor) or x.ndim > rank or x.is_complex():
        return None
    x = x.to(device) if x.ndim == 0 else x
    x = x[(None,) * (rank - x.ndim)].permute([formula.axes.index(axis) for axis in range(rank)])
    fits = all(x.shape[axis] == 1 or x.shape[axis] == formula.shape[axis] for axis in range(rank))
    return Placed(x, formula.shape[:-2]) if fits and x.device == device else None


def _added(formula: Formula, other: Any, factor: float) -> Formula | None:
    if _is_number(other) and other == 0:
        return formula
    values = _placed(formula, other)
    if values is None:
        return None
    return formula._replace(terms=(*formula.terms, Term(values, factor)))


def _filled(formula: Formula, mask: Any, value: Any, fills_where: bool) -> Formula | None:
    where, values = _placed(formula, mask), _placed(formula, value)
    if formula.is_weights or where is None or values is None or values.tensor.numel() != 1:
        return None
    if where.tensor.dtype != torch.bool:
        return None
    return formula._replace(terms=(*formula.terms, Term(values, 1.0, where, fills_where)))


def _scaled(formula: Formula, by: Any, divides: bool = False) -> Formula | None:
    is_bare = len(formula.terms) == 0 and formula.softcap is None
    if not _is_number(by):
        factor = _placed(formula, by) if is_bare else None
        if factor is None or factor.tensor.shape[-1] != 1:
            return None
        query, by = formula.query.under(factor.lead).float(), factor.tensor.float()
        return formula._replace(query=Placed(query / by if divides else query * by, factor.lead))
    if not 0 < abs(by) < math.inf or (by < 0 and not is_bare):
        return None
    by = 1 / by if divides else by
    return formula._replace(
        scale=formula.scale * by,
        softcap=None if formula.softcap is None else formula.softcap * by,
        terms=tuple(term._replace(factor=term.factor * by) for term in formula.terms),
    )


def _reshaped(formula: Formula, shape: Shape) -> Formula | None:
    before, axes = formula.seen_shape(), formula.axes
    if shape == before:
        return formula
    if shape[-2:] != before[-2:] or axes[:-2] != tuple(range(len(axes) - 2)):
        return None
    last_two = tuple(axis + len(shape) - len(before) for axis in axes[-2:])
    return formula._replace(
        shape=(*shape[:-2], *formula.shape[-2:]), axes=(*range(len(shape) - 2), *last_two)
    )


def _permuted(formula: Formula, call: Operation) -> Formula | None:
    rank = len(formula.axes)
    if call.name == "permute":
        rest = call.given["rest"]
        order = list(rest[0] if len(rest) == 1 and isinstance(rest[0], list | tuple) else rest)
    else:
        order, first, second = list(range(rank)), call.given["dim0"], call.given["dim1"]
        order[first], order[second] = order[second], order[first]
    return formula._replace(axes=tuple(formula.axes[axis] for axis in order))


def _normalised(formula: Formula, dim: Any) -> Formula | None:
    last = len(formula.axes) - 1
    if not isinstance(dim, int) or formula.axes[dim] < last - 1:
        return None
    return (formula if formula.axes[dim] == last else _flipped(formula))._replace(is_weights=True)


def _flipped(formula: Formula) -> Formula:
    """For code that has multiplied the keys by the queries."""

    def flip(x: Placed) -> Placed:
        return Placed(x.tensor.transpose(-1, -2), x.lead)

    last = len(formula.axes) - 1
    return formula._replace(
        query=formula.key,
        key=formula.query,
        shape=(*formula.shape[:-2], formula.shape[-1], formula.shape[-2]),
        axes=tuple(axis if axis < last - 1 else 2 * last - 1 - axis for axis in formula.axes),
        terms=tuple(
            Term(flip(x.values), x.factor, None if x.mask is None else flip(x.mask), x.fills_where)
            for x in formula.terms
        ),
    )

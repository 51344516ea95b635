"""Runs written-out attention on the kernels, which take a single mask.

The changes to the scores are joined into one for a few heads at a time. A key whose score is filled
in counts as hidden; rows in which the filling could have any weight are then computed as written.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from attn8.intercept.handler import Handler
from attn8.intercept.written.ending import Attention, Change
from attn8.numerics.exact import unwatched_matmul
from attn8.spec.problem import Operand, Problem, compact

FILLS_IN_SCORES = "its written-out attention fills in scores that are too high to hide a key"

# Under a bias this low, rounding eats into the scores, and a filling may count again.
_LOWEST_BIAS = -500.0
# A score this far under its row's highest has no weight in float32.
_NEGLIGIBLE = 30.0
# No product of queries and keys comes near this.
_OUT_OF_REACH = -1e30
# Elements of a joined mask: on a CPU it should stay in the cache, and a GPU wants few launches.
_MOST_ON_CPU, _MOST_ON_GPU = 1 << 21, 1 << 26

Index = tuple[slice, slice]


def run(handler: Handler, attention: Attention, must_answer: bool = False) -> Tensor | None:
    """None if the model's own operations are to run. The call is noted either way."""
    with torch.autocast(attention.query.device.type, enabled=False):
        out = _run(handler, attention, must_answer)
        if out is None and must_answer:
            out = attention.query.new_empty(*attention.query.shape[:3], attention.value.shape[3])
            _write_out(attention, out.new_ones(out.shape[:3], dtype=torch.bool), out)
    return out


def _run(handler: Handler, attention: Attention, must_answer: bool) -> Tensor | None:
    operands, changes = attention[:3], attention.changes
    described = handler.describe(operands, {"scale": attention.scale, "softcap": attention.softcap})
    if described is None:
        return None
    problem = described[0]
    if not changes:
        return handler.run_parts(problem, [problem], must_answer)
    filling = _highest_filling(changes)
    if not filling < _LOWEST_BIAS:
        handler.miss(FILLS_IN_SCORES, operands)
        return None
    floor = _LOWEST_BIAS
    if filling > _OUT_OF_REACH:
        floor = max(floor, filling + _largest_score(attention) + _NEGLIGIBLE)
    shape = torch.broadcast_shapes(
        *((x.values if x.mask is None else x.mask).shape for x in changes)
    )
    is_sound = problem.query.data.new_empty(shape[:3], dtype=torch.bool)
    is_boolean = all(change.mask is not None for change in changes)
    corner = is_sound.new_ones((), dtype=torch.bool if is_boolean else torch.float32)

    def parts() -> Iterator[Problem]:
        for index in _parts(shape, _MOST_ON_CPU if corner.is_cpu else _MOST_ON_GPU):
            mask = _joined([_change_at(change, index) for change in changes])
            if is_boolean:
                is_sound[index] = mask.view(torch.uint8).amax(-1).bool() & (floor < 0)
            else:
                is_sound[index] = mask.amax(-1) > floor
            query, key, value = (Operand(_at(x.data, index)) for x in problem.operands)
            yield replace(problem, query=query, key=key, value=value, mask=mask)

    out = handler.run_parts(replace(problem, mask=corner.expand(shape)), parts(), must_answer)
    if out is not None and not is_sound.all():
        _mend(attention, ~is_sound.expand(out.shape[:3]), out)
    return out


def _highest_filling(changes: list[Change]) -> float:
    """The most that a score which was filled in can come to in the end."""
    highest = -math.inf
    for change in changes:
        if change.mask is not None:
            filling = float(change.values) * change.factor
            highest = filling if math.isnan(filling) else max(highest, filling)
        elif highest > -math.inf:
            values = compact(change.values)
            highest += float(values.max() if change.factor > 0 else values.min()) * change.factor
    return highest


def _largest_score(attention: Attention) -> float:
    query, key = (x.float().norm(dim=-1).max().nan_to_num(math.inf) for x in attention[:2])
    return min(abs(attention.scale) * float(query) * float(key), attention.softcap or math.inf)


def _parts(shape: torch.Size, most: int) -> Iterator[Index]:
    """In the order of the output's memory."""

    def slices(size: int, elements_of_each: int) -> list[slice]:
        step = max(1, most // max(1, elements_of_each))
        return [slice(None)] if step >= size else [slice(i, i + step) for i in range(0, size, step)]

    batches, heads = slices(shape[0], shape[1:].numel()), slices(shape[1], shape[2:].numel())
    return itertools.product(batches, heads)


def _at(x: Tensor, index: tuple[slice | Tensor, ...]) -> Tensor:
    return x[
        tuple(i if size != 1 else slice(None) for i, size in zip(index, x.shape, strict=False))
    ]


def _change_at(change: Change, index: tuple[slice | Tensor, ...]) -> Change:
    mask = None if change.mask is None else _at(change.mask, index)
    return change._replace(values=_at(change.values, index), mask=mask)


def _joined(changes: list[Change]) -> Tensor:
    kept = [~x.mask if x.fills_where else x.mask for x in changes if x.mask is not None]
    biases = [
        x.values.float() if x.factor == 1 else x.values.float() * x.factor
        for x in changes
        if x.mask is None
    ]
    if not biases:
        return functools.reduce(torch.logical_and, kept)
    bias = functools.reduce(torch.add, sorted(biases, key=Tensor.numel))
    return bias.where(functools.reduce(torch.logical_and, kept), -math.inf) if kept else bias


def _mend(attention: Attention, rows: Tensor, out: Tensor) -> None:
    last = attention.changes[-1]
    if last.mask is not None and math.isfinite(float(last.values) * last.factor):
        # Padded queries are many, and simple: all their scores are the same.
        is_level = (last.mask if last.fills_where else ~last.mask).all(-1)
        mean = attention.value.mean(-2, keepdim=True, dtype=torch.float32).to(out.dtype)
        torch.where(is_level[..., None], mean, out, out=out)
        rows = rows & ~is_level
    _write_out(attention, rows, out)


def _write_out(attention: Attention, rows: Tensor, out: Tensor) -> None:
    """Computes at least these rows as the model's code would, a block at a time."""
    step = max(1, _MOST_ON_CPU // max(1, out.shape[1] * attention.key.shape[2]))
    for item in rows.flatten(1).any(1).nonzero().flatten().tolist():
        heads = slice(item, item + 1), slice(None)
        key, value = _at(attention.key, heads).float(), _at(attention.value, heads).float()
        for block in rows[item].any(0).nonzero().flatten().split(step):
            index = (*heads, block)
            scores = unwatched_matmul(_at(attention.query, index).float(), key.mT) * attention.scale
            if attention.softcap is not None:
                scores = (scores / attention.softcap).tanh() * attention.softcap
            for change in attention.changes:
                values, factor, mask, fills_where = _change_at(change, index)
                values = values.float() * factor
                if mask is None:
                    scores += values
                else:
                    scores = (
                        values.where(mask, scores) if fills_where else scores.where(mask, values)
                    )
            out[index] = (scores.softmax(-1) @ value).to(out.dtype)

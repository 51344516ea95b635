"""Follows the operations that only rearrange a value's axes."""

from math import prod
from typing import Any

from attn8.blocks.steps import ALL_TOKENS, BATCH, TOKENS, Axis, UnfusableError, Value

_UNIT: Axis = (1, 0)


def permuted(value: Value, order: list[int]) -> Value:
    return value._replace(axes=tuple(value.axes[axis] for axis in order))


def transposed(value: Value, first: int, second: int) -> Value:
    order = list(range(len(value.axes)))
    order[first], order[second] = order[second], order[first]
    return permuted(value, order)


def unsqueezed(value: Value, axis: int) -> Value:
    axis %= len(value.axes) + 1
    return value._replace(axes=(*value.axes[:axis], _UNIT, *value.axes[axis:]))


def narrowed(value: Value, axis: int, start: int, size: int, step: int = 1) -> Value:
    axes = list(value.axes)
    _, stride = feature(value, axis)
    axes[axis] = size, stride * step
    return Value(value.slot, tuple(axes), value.offset + start * stride)


def selected(value: Value, axis: int, index: int) -> Value:
    value = narrowed(value, axis, index % feature(value, axis)[0], 1)
    return value._replace(axes=value.axes[:axis] + value.axes[axis:][1:])


def feature(value: Value, axis: int) -> tuple[int, int]:
    if isinstance(own := value.axes[axis], str):
        raise UnfusableError("it mixes or picks tokens outside attention")
    return own


def indexed(value: Value, index: Any) -> Value:
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(x is None or x is ... or type(x) in (int, slice) for x in items):
        raise UnfusableError("it indexes with a tensor")
    spare = len(value.axes) - sum(x is not None and x is not ... for x in items)
    axis = 0
    for item in items:
        if item is ...:
            axis += spare
        elif item is None:
            value, axis = unsqueezed(value, axis), axis + 1
        elif type(item) is int:
            value = selected(value, axis, item)
        else:
            if any(x is not None for x in (item.start, item.stop, item.step)):
                own = range(feature(value, axis)[0])[item]
                value = narrowed(value, axis, own.start, len(own), own.step)
            axis += 1
    return value


def reshaped(value: Value, before: Any, shape: Any) -> Value:
    """Of a dense value. `before` is its present shape; sizes may be symbolic."""
    sizes = dict(zip(value.axes, before, strict=True))
    moving = [x for x in value.axes if not (type(sizes[x]) is int and sizes[x] == 1)]
    tokens = [x for x in (BATCH, TOKENS, ALL_TOKENS) if x in moving]
    count = prod(sizes[x] for x in tokens)
    if moving[: len(tokens)] != tokens:
        raise UnfusableError("it mixes tokens outside attention")
    lead: list[Any] = []
    if value.slot.sequence is not None:
        # The tokens take two axes if they can, since sizes of one fit either way.
        lead = next(
            (x for x in ([BATCH, TOKENS], [ALL_TOKENS]) if _splits(shape, len(x), value.width)), []
        )
        is_same = TOKENS not in sizes or len(lead) != 2 or shape[1] == sizes[TOKENS]
        if not (lead and is_same and prod(shape[: len(lead)]) == count):
            raise UnfusableError("it mixes tokens outside attention")
    dense = Value.dense(value.slot, [*lead, *map(int, shape[len(lead) :])])
    return dense._replace(offset=value.offset)


def _splits(shape: Any, axes: int, width: int) -> bool:
    return len(shape) > axes and bool(prod(shape[axes:]) == width)

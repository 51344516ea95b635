"""The rules of the calls that only rearrange a tensor, or cut it up and join it."""

import functools
import operator
from typing import Any

import torch

from attn8.blocks.capture.recorder import Recorder, Rule, Traced
from attn8.blocks.capture.sizes import MISMATCH
from attn8.blocks.errors import UnfusableError
from attn8.blocks.graph import Dim, Shape, Symbolic, product, quotient

MIXES_TOKENS = "it mixes or picks tokens outside attention"


def _axis(dim: int, rank: int) -> int:
    return range(rank)[dim]


def _listed(given: tuple[Any, ...]) -> list[Any]:
    """Sizes and axes come one by one, or in one sequence."""
    items = given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given
    return [x if isinstance(x, Symbolic) else operator.index(x) for x in items]


def _channels(shape: Shape, axis: int) -> int:
    if isinstance(size := shape[axis], Symbolic):
        raise UnfusableError(MIXES_TOKENS)
    return size


def _completed(recorder: Recorder, before: Shape, wanted: list[Dim]) -> Shape:
    """Without its -1, and with the names back on sizes that the code has turned into numbers."""
    whole = product(before)
    for axis in range(len(before) + 1):
        rest = quotient(whole, product(tuple(x for x in wanted if x != -1)))
        # What is left is no product of channels with tokens, unless these lie before the -1.
        is_clean = rest is not None and (isinstance(rest, int) or rest.factor == 1)
        if rest is not None and wanted.count(-1) == (rest != 1 or -1 in wanted) and is_clean:
            return tuple(rest if x == -1 else x for x in wanted)
        if axis < min(len(before), len(wanted)) and wanted[axis] not in (-1, before[axis]):  # noqa: SIM102
            if recorder.sizes.compare("eq", before[axis], wanted[axis]):
                wanted[axis] = before[axis]
    raise UnfusableError(MIXES_TOKENS)


def _reshape(recorder: Recorder, input: Any, *sizes: Any, shape: Any = None) -> Traced:
    wanted = _listed(sizes or (shape,))
    completed = _completed(recorder, recorder.node(input).shape, wanted)
    return recorder.view("reshape", input, shape=completed)


def _flatten(recorder: Recorder, input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = recorder.node(input).shape
    start, end = _axis(start_dim, len(shape)), _axis(end_dim, len(shape)) + 1
    if end - start == 1:
        return input
    flat = *shape[:start], product(shape[start:end]), *shape[end:]
    return recorder.view("reshape", input, shape=flat)


def _unflatten(recorder: Recorder, input: Any, dim: int, sizes: Any) -> Traced:
    shape = recorder.node(input).shape
    axis = _axis(dim, len(shape))
    inner = _completed(recorder, shape[axis : axis + 1], _listed((sizes,)))
    return recorder.view("reshape", input, shape=(*shape[:axis], *inner, *shape[axis + 1 :]))


def _squeeze(recorder: Recorder, input: Any, dim: int | None = None) -> Traced:
    shape = recorder.node(input).shape
    axes = range(len(shape)) if dim is None else [_axis(dim, len(shape))]
    gone = [axis for axis in axes if recorder.sizes.compare("eq", shape[axis], 1)]
    for axis in gone:
        _channels(shape, axis)
    kept = tuple(size for axis, size in enumerate(shape) if axis not in gone)
    return recorder.view("reshape", input, shape=kept)


def _unsqueeze(recorder: Recorder, input: Any, dim: int) -> Traced:
    shape = recorder.node(input).shape
    axis = _axis(dim, len(shape) + 1)
    return recorder.view("reshape", input, shape=(*shape[:axis], 1, *shape[axis:]))


def _permute(recorder: Recorder, input: Any, *order: Any, dims: Any = None) -> Traced:
    shape = recorder.node(input).shape
    axes = tuple(_axis(x, len(shape)) for x in _listed(order or (dims,)))
    if sorted(axes) != [*range(len(shape))]:
        raise UnfusableError(MISMATCH)
    return recorder.view("permute", input, axes, shape=tuple(shape[x] for x in axes))


def transpose(recorder: Recorder, input: Any, dim0: int, dim1: int) -> Traced:
    order = [*range(len(recorder.node(input).shape))]
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(recorder, input, order)


def _narrow(recorder: Recorder, input: Any, axis: int, part: slice) -> Traced:
    shape = recorder.node(input).shape
    is_from_start = part.start in (None, 0) and part.step in (None, 1)
    if is_from_start and (
        part.stop is None or recorder.sizes.compare("ge", part.stop, shape[axis])
    ):
        memory = recorder.traced(input).memory
        return Traced(recorder.node(input), memory, memory.writes)
    if isinstance(shape[axis], Symbolic):
        return _some_tokens(recorder, input, axis, part)
    kept = range(_channels(shape, axis))[part]
    if kept.step < 0:
        raise UnfusableError(MISMATCH)
    narrower = *shape[:axis], len(kept), *shape[axis + 1 :]
    return recorder.view("slice", input, axis, kept.start, kept.step, shape=narrower)


def _some_tokens(recorder: Recorder, input: Any, axis: int, part: slice) -> Traced:
    """The first or the last, as many as an argument has. Joint attention parts its streams so."""
    shape, sizes, start = recorder.node(input).shape, recorder.sizes, part.start or 0
    bound = start or part.stop
    if part.step not in (None, 1) or not isinstance(bound, Symbolic) or (start and part.stop):
        raise UnfusableError(MIXES_TOKENS)
    count = sizes.as_sequence(sizes.compute("sub", shape[axis], start) if start else bound)
    if count is None or not sizes.compare("gt", bound, 0):
        raise UnfusableError(MIXES_TOKENS)
    narrower = *shape[:axis], count, *shape[axis + 1 :]
    return recorder.view("slice", input, axis, start, 1, shape=narrower)


def _select(recorder: Recorder, input: Any, axis: int, index: int) -> Traced:
    start = range(_channels(recorder.node(input).shape, axis))[index]
    return _squeeze(recorder, _narrow(recorder, input, axis, slice(start, start + 1)), axis)


def _index(recorder: Recorder, input: Any, index: Any) -> Traced:
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(x is None or x is ... or type(x) in (int, slice) for x in items):
        raise UnfusableError("it indexes with a tensor")
    spare = len(recorder.node(input).shape) - sum(x is not None and x is not ... for x in items)
    out, axis = _narrow(recorder, input, 0, slice(None)), 0
    for item in items:
        if item is ...:
            axis += spare
        elif item is None:
            out, axis = _unsqueeze(recorder, out, axis), axis + 1
        elif type(item) is int:
            out = _select(recorder, out, axis, item)
        else:
            out, axis = _narrow(recorder, out, axis, item), axis + 1
    return out


def _split(recorder: Recorder, input: Any, split_size: Any, dim: int = 0) -> tuple[Traced, ...]:
    shape = recorder.node(input).shape
    axis = _axis(dim, len(shape))
    if isinstance(shape[axis], Symbolic) and isinstance(split_size, tuple | list):
        first, second = split_size
        recorder.sizes.require_equal(recorder.sizes.compute("add", first, second), shape[axis])
        return tuple(_narrow(recorder, input, axis, x) for x in (slice(first), slice(first, None)))
    whole = _channels(shape, axis)
    if isinstance(split_size, int):
        split_size = [min(split_size, whole - x) for x in range(0, whole, split_size)]
    recorder.sizes.require_equal(sum(split_size), whole)
    starts = [sum(split_size[:place]) for place in range(len(split_size))]
    parts = [slice(x, x + size) for x, size in zip(starts, split_size, strict=True)]
    return tuple(_narrow(recorder, input, axis, part) for part in parts)


def _chunk(recorder: Recorder, input: Any, chunks: int, dim: int = 0) -> tuple[Traced, ...]:
    return _split(recorder, input, -(-_channels(recorder.node(input).shape, dim) // chunks), dim)


def _unbind(recorder: Recorder, input: Any, dim: int = 0) -> tuple[Traced, ...]:
    shape = recorder.node(input).shape
    axis = _axis(dim, len(shape))
    return tuple(_select(recorder, input, axis, x) for x in range(_channels(shape, axis)))


def _cat(recorder: Recorder, tensors: Any, dim: int = 0) -> Traced:
    nodes = [recorder.node(x) for x in tensors]
    shape = nodes[0].shape
    axis = _axis(dim, len(shape))
    if len({(x.shape[:axis], x.shape[axis + 1 :]) for x in nodes}) != 1:
        raise UnfusableError("it joins other tokens")
    sizes = [x.shape[axis] for x in nodes]
    if all(isinstance(x, Symbolic) for x in sizes):
        total = functools.reduce(functools.partial(recorder.sizes.compute, "add"), sizes)
    else:
        total = sum(_channels(x.shape, axis) for x in nodes)
    joined = *shape[:axis], total, *shape[axis + 1 :]
    dtypes: list[Any] = [x.dtype for x in nodes]
    dtype = functools.reduce(torch.promote_types, dtypes)
    return recorder.new("cat", nodes, axis, shape=joined, dtype=dtype)


def _stack(recorder: Recorder, tensors: Any, dim: int = 0) -> Traced:
    return _cat(recorder, [_unsqueeze(recorder, x, dim) for x in tensors], dim)


RULES: dict[str, Rule] = {
    "view": _reshape,
    "reshape": _reshape,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "permute": _permute,
    "transpose": transpose,
    "swapaxes": transpose,
    "__getitem__": _index,
    "split": _split,
    "split_with_sizes": _split,
    "chunk": _chunk,
    "unbind": _unbind,
    "cat": _cat,
    "concat": _cat,
    "stack": _stack,
}

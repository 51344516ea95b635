"""Recognises rotary embedding, ``x * cos + partner(x) * sin``, in a graph from torch.compile."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from attn8.intercept.operators import function_of, meaning
from attn8.numerics.inputs import rotate
from attn8.torch_private import tree_leaves

# A partner is made of these alone, so one trial shows what it does to any input.
_REARRANGEMENTS = ("cast", "index", "neg", "join", "split", "reshape")
_UNSQUEEZE = (torch.unsqueeze, torch.Tensor.unsqueeze)
_AXES = [0, 1, 2, 3]


@dataclass
class Rotation:
    result: Node
    source: Node
    cos: Node
    sin: Node
    interleaved: bool
    axes: list[int]  # The permutation from the result's axes to those that attention sees.


def find_rotation(operand: Any, attention: Node) -> Rotation | None:
    """The rotation that makes this operand, if attention is its only user."""
    node, user, axes = operand, attention, _AXES
    while isinstance(node, Node) and _users(node) == [user]:
        name = _name(node)
        if name == "add" and len(node.args) == 2 and not node.kwargs:
            return _match_sum(node, axes)
        if name in ("transpose", "permute") and (order := _permutation(node)):
            axes = [order[axis] for axis in axes]
        elif name == "reshape" and axes == _AXES and (repeat := _head_repeat(node)):
            node = repeat
        elif name != "cast" or not _keeps_precision(node):
            return None
        node, user = node.all_input_nodes[0], node
    return None


def same_value(a: Any, b: Any) -> bool:
    """Whether two nodes are one, or view one node in the same way."""
    if not (isinstance(a, Node) and isinstance(b, Node)):
        if isinstance(a, tuple | list) and isinstance(b, tuple | list):
            return len(a) == len(b) and all(map(same_value, a, b))
        return type(a) is type(b) and bool(a == b)
    return a is b or (
        _name(a) in _REARRANGEMENTS
        and a.target == b.target
        and same_value(a.args, b.args)
        and same_value(list(a.kwargs.items()), list(b.kwargs.items()))
    )


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _name(node: Any) -> str:
    """Of its operator. Empty for an unknown one, and for one that writes to its input."""
    name, in_place = meaning(function_of(node))
    return "" if in_place else name


def _users(node: Node) -> list[Node]:
    """One entry for each use of the node's values."""
    return [
        user
        for user in node.users
        for argument in tree_leaves((user.args, user.kwargs))
        if argument is node and function_of(user) is not torch.Tensor.size
    ]


def _keeps_precision(cast: Node) -> bool:
    before, after = example(cast.args[0]), example(cast)
    return bool(
        after.dtype.is_floating_point and after.dtype.itemsize > 1 and after.device == before.device
    )


def _permutation(node: Node) -> list[int] | None:
    given: Any = node.args[1:]
    given = given[0] if len(given) == 1 else given
    if node.kwargs or example(node).ndim != 4 or not all(type(axis) is int for axis in given):
        return None
    if _name(node) == "permute":
        return [axis % 4 for axis in given]
    order = list(_AXES)
    order[given[0]], order[given[1]] = order[given[1]], order[given[0]]
    return order


def _head_repeat(reshape: Node) -> Node | None:
    """The first step of ``x[:, :, None].expand(...).reshape(...)``, which copies key heads."""
    expand: Any = reshape.args[0]
    if _name(expand) != "expand" or _users(expand) != [reshape]:
        return None
    index: Any = expand.args[0]
    adds_an_axis = _name(index) == "index" or function_of(index) in _UNSQUEEZE
    if not adds_an_axis or _users(index) != [expand]:
        return None
    whole = slice(None)
    if index.args[1] not in (2, (whole, whole, None), (whole, whole, None, whole, whole)):
        return None
    before, after = example(index.args[0]).shape, example(reshape).shape
    kept = len(before) == len(after) == 4 and all(before[axis] == after[axis] for axis in (0, 2, 3))
    return index if kept else None


def _match_sum(result: Node, axes: list[int]) -> Rotation | None:
    products: Any = result.args
    if axes[3] != 3 or not all(_name(x) == "mul" and not x.kwargs for x in products):
        return None
    for straight, turned in (products, products[::-1]):
        for own, cos in (straight.args, straight.args[::-1]):
            source = own
            while function_of(source) is torch.Tensor.float:
                source = source.args[0]
            if not all(isinstance(example(x), torch.Tensor) for x in (source, cos, *turned.args)):
                continue
            if example(source).shape != example(result).shape or example(source).ndim != 4:
                continue
            for partner, sin in (turned.args, turned.args[::-1]):
                interleaved = _pairing(partner, source)
                if interleaved is not None:
                    return Rotation(result, source, cos, sin, interleaved, axes)
    return None


def _pairing(partner: Node, source: Node) -> bool | None:
    """True if `partner` pairs the channels of `source` interleaved, False if half-split."""
    like = example(source)
    shape = [_hint(size) for size in like.shape]
    if shape[-1] % 2:
        return None
    generator = torch.Generator(like.device).manual_seed(0)
    probe = torch.randn(shape, generator=generator, device=like.device).to(like.dtype)
    try:
        found = _evaluate(partner, {source: probe})
    except LookupError:
        return None
    ones = probe.new_ones(shape[-2:])
    for interleaved in (False, True):
        if torch.equal(found.float(), rotate(probe, 0 * ones, ones, interleaved).float()):
            return interleaved
    return None


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _evaluate(node: Node, known: dict[Node, Any]) -> Any:
    if node in known:
        return known[node]
    if isinstance(example(node), int | torch.SymInt):
        return _hint(example(node))
    if _name(node) not in _REARRANGEMENTS:
        raise LookupError(node.name)
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: _evaluate(x, known))
    if isinstance(node.target, str):
        known[node] = operator.methodcaller(node.target, *args[1:], **kwargs)(args[0])
    else:
        known[node] = node.target(*args, **kwargs)
    return known[node]

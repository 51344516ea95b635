"""What a block computes, as a list of operations. Blocks that compute alike print alike."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

# The names of the first two sizes of the hidden states.
BATCH, TOKENS = "batch", "tokens"


@dataclass(frozen=True, slots=True)
class Symbolic:
    """A size that differs from call to call: a number times some named sizes."""

    names: tuple[str, ...]
    factor: int = 1

    def __repr__(self) -> str:
        return "*".join([*[str(self.factor)] * (self.factor != 1), *self.names])


Dim = int | Symbolic
Shape = tuple[Dim, ...]


def product(dims: Shape) -> Dim:
    factor, names = 1, list[str]()
    for dim in dims:
        factor *= dim if isinstance(dim, int) else dim.factor
        names += () if isinstance(dim, int) else dim.names
    return Symbolic(tuple(sorted(names)), factor) if names and factor else factor


def quotient(dim: Dim, by: Dim) -> Dim | None:
    """None unless it is whole for all sizes."""
    dim, by = (Symbolic((), x) if isinstance(x, int) else x for x in (dim, by))
    names = list(dim.names)
    for name in by.names:
        if name not in names:
            return None
        names.remove(name)
    if not by.factor or dim.factor % by.factor:
        return None
    return product((Symbolic(tuple(names), dim.factor // by.factor),))


@dataclass(eq=False, slots=True)
class Node:
    op: str
    args: tuple[Any, ...] = ()  # Nodes and constants, in any nest of tuples, lists and dicts.
    shape: Shape = ()
    dtype: torch.dtype | None = None  # None if it is no tensor.


@dataclass(eq=False)
class Graph:
    """A node "input" is one of the call's tensors, "cache" is its cache, and "bound" is something
    of the block's own, such as a weight. Their one argument is their place among the operands."""

    nodes: list[Node] = field(default_factory=list)
    result: Any = None

    def add(self, op: str, *args: Any, shape: Shape = (), dtype: torch.dtype | None = None) -> Node:
        self.nodes.append(node := Node(op, args, shape, dtype))
        return node

    def rewritten(self, rule: Callable[["Graph", Node], Node | None]) -> "Graph":
        """The rule may add nodes to the new graph, and return the one that replaces this node."""
        new, replacements = Graph(), dict[Node, Node]()
        for old in self.nodes:
            node = Node(old.op, map_nest(replacements.get, Node, old.args), old.shape, old.dtype)
            if (replacement := rule(new, node)) is None:
                new.nodes.append(node)
            replacements[old] = replacement or node
        new.result = map_nest(replacements.get, Node, self.result)
        return new

    def lines(self, size: Callable[[Dim], Dim] = lambda x: x) -> list[str]:
        names = {node: _Name(f"%{number}") for number, node in enumerate(self.nodes)}
        lines = []
        for node, name in names.items():
            args = ", ".join(
                map(repr, map_nest(size, Symbolic, map_nest(names.get, Node, node.args)))
            )
            kind = f": {str(node.dtype).removeprefix('torch.')}{[*map(size, node.shape)]}"
            lines.append(f"{name}{kind if node.dtype else ''} = {node.op}({args})")
        return [*lines, f"return {map_nest(names.get, Node, self.result)!r}"]

    def __str__(self) -> str:
        return "\n".join(self.lines())


class _Name(str):
    __repr__ = str.__str__


def map_nest(function: Callable[[Any], Any], kind: Any, nest: Any) -> Any:
    """Replaces each item of this kind, in plain tuples, lists and dicts at any depth."""
    own = type(nest)
    if own is tuple or own is list:
        return own([map_nest(function, kind, x) for x in nest])
    if own is dict:
        return {key: map_nest(function, kind, x) for key, x in nest.items()}
    return function(nest) if issubclass(own, kind) else nest


def items_in(kind: type, nest: Any) -> Iterator[Any]:
    found: list[Any] = []
    map_nest(found.append, kind, nest)
    return iter(found)

"""Turns each call of torch into a node. Only the shapes and types of its results are worked out."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn8.blocks.capture.sizes import Sizes
from attn8.blocks.errors import UnfusableError
from attn8.blocks.graph import Graph, Node, Shape, Symbolic, map_nest
from attn8.blocks.guards import CONSTANTS, Guards
from attn8.weights.coded import CodedWeight

Rule = Callable[..., Any]  # Gets the recorder, and then the arguments of a call.

_description = attrgetter("shape", "dtype", "is_cpu")


@dataclass(eq=False)
class Memory:
    """What a tensor may share with its views. A write makes a new node, which they do not see."""

    is_writable: bool = True
    writes: int = 0


@dataclass(eq=False)
class Traced:
    """A tensor of the code that is being recorded."""

    node: Node
    memory: Memory
    writes: int = 0  # Those to its memory that its node has seen.
    kind: type = Tensor


class Scope(NamedTuple):
    """What the running module lends to the calls within it."""

    handler: Any = None  # Of attention.
    layers: dict[int, Any] | None = None  # By the id of a weight, how its products run in 8 bits.


def hidden_place(tensors: list[Tensor]) -> int:
    for place, x in enumerate(tensors):
        if x.ndim == 3 and x.is_floating_point():
            return place
    raise UnfusableError("it takes no [batch, tokens, channels]")


class Recorder:
    def __init__(self, sizes: Sizes, guards: Guards, tensors: list[Tensor]) -> None:
        self.graph, self.sizes, self.guards, self.scope = Graph(), sizes, guards, Scope()
        # A program's operands are the call's tensors, its cache, and then these.
        self.bound: list[Any] = []
        self._first_bound = len(tensors) + 1
        self._weights: dict[int, Traced] = {}
        self.hidden = hidden_place(tensors)
        order = dict.fromkeys([self.hidden, *range(len(tensors))])
        shapes = {number: sizes.shape_of(tensors[number], number) for number in order}
        self.inputs = [
            Traced(
                self.graph.add("input", number, shape=shapes[number], dtype=x.dtype),
                Memory(is_writable=False),
                kind=type(x),
            )
            for number, x in enumerate(tensors)
        ]
        self.cache = self.graph.add("cache", len(tensors))

    def bind(self, value: Any, shape: Shape = (), dtype: torch.dtype | None = None) -> Node:
        self.bound.append(value)
        place = self._first_bound + len(self.bound) - 1
        return self.graph.add("bound", place, shape=shape, dtype=dtype)

    def value_of(self, node: Node) -> Any:
        return self.bound[node.args[0] - self._first_bound] if node.op == "bound" else None

    def traced(self, x: Any) -> Traced:
        """A tensor that no call has made is a weight, wherever the code has found it."""
        if type(x) is Traced:
            return x
        if id(x) not in self._weights:
            self._weights[id(x)] = Traced(self.bind(x, *self.describe(x)), Memory(False))
        return self._weights[id(x)]

    def describe(self, x: Any) -> tuple[Shape, torch.dtype]:
        if type(x) is Traced:
            assert x.node.dtype is not None
            return x.node.shape, x.node.dtype
        if not isinstance(x, Tensor):
            raise UnfusableError(f"it computes with a {type(x).__name__}")
        if type(x) not in (Tensor, torch.nn.Parameter, CodedWeight) or x.layout != torch.strided:
            raise UnfusableError("a weight is of another library's type")
        if type(x) is CodedWeight:
            shape, dtype, is_cpu = self.guards.look_up(self.guards.dict_of(x), "description")
        else:
            shape, dtype, is_cpu = self.guards.ask(_description, x)
        if not is_cpu:
            raise UnfusableError("a weight is not on the CPU")
        return tuple(shape), dtype

    def node(self, x: Any) -> Node:
        own = self.traced(x)
        if own.writes != own.memory.writes:
            raise UnfusableError("it reads a tensor that was overwritten through another")
        return own.node

    def operand(self, x: Any) -> Node | float:
        if isinstance(x, Symbolic):
            return float(self.sizes.fixed(x))
        return float(x) if isinstance(x, numbers.Real) else self.node(x)

    def new(self, op: str, *args: Any, shape: Shape, dtype: torch.dtype | None) -> Traced:
        return Traced(self.graph.add(op, *args, shape=shape, dtype=dtype), Memory())

    def view(self, op: str, x: Any, *args: Any, shape: Shape) -> Traced:
        node, memory = self.node(x), self.traced(x).memory
        view = self.graph.add(op, node, *args, shape=shape, dtype=node.dtype)
        return Traced(view, memory, memory.writes)

    def overwrite(self, x: Any, result: Traced) -> Traced:
        own = self.traced(x)
        if not own.memory.is_writable:
            raise UnfusableError("it writes to an argument, a weight or its cache's tensors")
        if result.node.shape != own.node.shape or result.node.dtype != own.node.dtype:
            raise UnfusableError("it writes a result of another shape or type in place")
        own.memory.writes += 1
        own.node, own.writes = result.node, own.memory.writes
        return own

    def exported(self, nest: Any) -> Any:
        """What the code hands on, as nodes and constants. Its receiver may keep the tensors."""
        return map_nest(self._exported, object, nest)

    def _exported(self, x: Any) -> Any:
        if isinstance(x, Symbolic):
            return self.sizes.fixed(x)
        if type(x) in CONSTANTS:
            return x
        if not isinstance(x, Traced | Tensor):
            raise UnfusableError(f"it hands on a {type(x).__name__}")
        self.traced(x).memory.is_writable = False
        return self.node(x)

    def results(self, call: Node, *descriptions: tuple[Shape, torch.dtype]) -> tuple[Traced, ...]:
        """Of a node that gives several tensors, which others may hold too."""
        return tuple(
            Traced(self.graph.add("item", call, place, shape=shape, dtype=dtype), Memory(False))
            for place, (shape, dtype) in enumerate(descriptions)
        )

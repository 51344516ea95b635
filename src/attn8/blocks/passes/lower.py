"""Turns a graph's nodes into steps on each token's row. Attention and the cache stay Python."""

from typing import Any

import torch

from attn8.blocks import calls
from attn8.blocks.capture.reshaping import MIXES_TOKENS
from attn8.blocks.errors import UnfusableError
from attn8.blocks.graph import BATCH, TOKENS, Dim, Graph, Node, Shape, Symbolic, map_nest, product
from attn8.blocks.steps import (
    ALL_TOKENS,
    LinearOperands,
    Lowered,
    Operand,
    PythonCall,
    Register,
    Slot,
    Step,
    Value,
    View,
    width_of,
)
from attn8.spec.weight_format import DTYPES

_BATCH = Symbolic((BATCH,))
_MOST_CONSTANTS = 1 << 16  # Of one weight, which each run of steps copies.
_NO_STEP = {
    "matmul": "it multiplies matrices outside attention and its linear layers",
    "softmax": "it takes a softmax outside attention, or writes that out in an unusual way",
}


class Lowering:
    """`_lower_OP` takes a node and its arguments. Any other operation is a step of its name."""

    def __init__(self, graph: Graph, operands: int) -> None:
        self._graph, self._registers = graph, operands
        self._items: list[Step | PythonCall] = []
        self._held: dict[Node, Register] = {}  # The nodes that are tensors, or other objects.
        self._values: dict[Node, Value] = {}  # Those that steps can read.
        self._calls: dict[Node, list[Register]] = {}
        self._sequences: dict[Dim, Register] = {}
        self._spread: dict[tuple[Slot, Register | None], Slot] = {}  # To other tokens.

    def run(self) -> Lowered:
        for node in self._graph.nodes:
            if node.op in _NO_STEP:
                raise UnfusableError(_NO_STEP[node.op])
            if (lower := getattr(self, f"_lower_{node.op}", None)) is not None:
                value = lower(node, *node.args)
            else:
                value = self._each(node.op, node.shape, *map(self._value, node.args))
            if value is not None:
                self._values[node] = value
        result = self._exported(self._graph.result)
        return Lowered(self._items, [], result, self._registers, self._sequences.get(1))

    def _value(self, x: Node | float) -> Value:
        if not isinstance(x, Node):
            self._items.append(Step("fill", Operand(slot := Slot(1, None)), number=x))
            return Value(slot, ())
        if x not in self._values:
            self._values[x] = self._loaded(x, self._held[x])
        return self._values[x]

    def _loaded(self, node: Node, register: Register) -> Value:
        shape, width = node.shape, width_of(node.shape)
        if node.op == "bound" and node.dtype in DTYPES and 0 < width <= _MOST_CONSTANTS:
            slot = Slot(width, None)
            self._items.append(Step("load_weight", Operand(slot), width=width, uses=register))
        elif (
            node.op == "input"
            and node.dtype in DTYPES
            and len(shape) == 3
            and shape[0] in (_BATCH, 1)
        ):
            slot = Slot(width, self._sequences.setdefault(shape[1], register), register)
        elif node.op == "input" and node.dtype in DTYPES and len(shape) == 2 and shape[1] == width:
            # A row for each item of the batch counts as one token. Any other is one for each token.
            is_by_item = shape[0] == _BATCH
            rows = self._rows_from(calls.as_rows, register, int(is_by_item))
            slot = Slot(
                width, self._sequences.setdefault(1 if is_by_item else shape[0], rows), rows
            )
        else:
            raise UnfusableError("it computes with a tensor that is no row for each token")
        return Value.dense(slot, shape)

    def _new(
        self, shape: Shape, sequence: Register | None, source: Register | None = None
    ) -> Value:
        tokens = product(tuple(dim for dim in shape if not isinstance(dim, int)))
        own = [dim for dim, register in self._sequences.items() if register == sequence] or [1]
        if tokens not in (own[0], product((_BATCH, own[0]))):
            raise UnfusableError("it combines tensors of other tokens")
        return Value.dense(Slot(width_of(shape), sequence, source), shape)

    def _each(
        self, op: str, shape: Shape, *values: Value, number: float = 0.0, out: Value | None = None
    ) -> Value:
        """One step over values that broadcast to the shape. It writes to `out`, or a new slot."""
        if op != "copy" or len({x.slot.sequence for x in values} - {None}) > 1:
            values = tuple(self._readable(x, shape, values) for x in values)
        sequences = {x.slot.sequence for x in values} - {None}
        wide = [axis for axis, dim in enumerate(shape) if isinstance(dim, int) and dim > 1]
        if len(sequences) > 1 or not width_of(shape):
            raise UnfusableError("it combines tensors of other tokens")
        if op in ("mean", "normalize") and len(shape) - 1 not in wide:
            raise UnfusableError("it reduces other than a token's channels")

        def operand(value: Value) -> Operand:
            axes = ((1, 0),) * (len(shape) - len(value.axes)) + value.axes
            for axis, own in zip(axes, Value.dense(value.slot, shape).axes, strict=True):
                if axis[0] != 1 and str in (type(axis), type(own)) and axis != own:
                    raise UnfusableError("it combines tensors of other tokens")
            strides = [int(axes[i][1]) if axes[i][0] != 1 else 0 for i in wide]
            *_, group_stride, stride = 0, 1, *strides
            if len(wide) > 2:
                raise UnfusableError("it computes on channels that lie apart")
            return Operand(value.slot, value.offset, group_stride if len(wide) == 2 else 0, stride)

        groups, width = [1, 1, *(width_of(shape[axis : axis + 1]) for axis in wide)][-2:]
        result = (*shape[:-1], 1) if op == "mean" else shape
        out = out or self._new(result, next(iter(sequences), None))
        inputs = tuple(map(operand, values))
        self._items.append(Step(op, operand(out), inputs, groups, width, number))
        return out

    def _readable(self, value: Value, shape: Shape, others: tuple[Value, ...]) -> Value:
        """With its channels side by side, and with a row for each token of the result."""
        strides = [x[1] for x in value.axes if not isinstance(x, str) and x[0] > 1]
        sequences = {x.slot.sequence for x in others} - {None}
        wanted = next((self._sequences[x] for x in shape if x in self._sequences and x != 1), None)
        is_spread = len(sequences) > 1 and value.slot.sequence not in (None, wanted) and wanted
        is_a_part = value.slot.width != width_of(own := self._shape_of(value))
        if strides[-1:] > [1] or (is_spread and is_a_part):
            value = self._each("copy", own, value)
        if not is_spread:
            return value
        if (key := (value.slot, wanted)) not in self._spread:
            rows = self._rows_from(calls.for_each_token, self._rows(value.slot), wanted)
            self._spread[key] = Slot(value.slot.width, wanted, rows)
        return value._replace(slot=self._spread[key])

    def _shape_of(self, value: Value) -> Shape:
        tokens = next((x for x, own in self._sequences.items() if own == value.slot.sequence), 1)
        dims = {BATCH: _BATCH, TOKENS: tokens, ALL_TOKENS: product((_BATCH, tokens))}
        return tuple(dims[x] if isinstance(x, str) else x[0] for x in value.axes)

    def _rows(self, slot: Slot) -> Register | View:
        """As a tensor of [batch, tokens, width]."""
        return slot.source or View(Value(slot, (BATCH, TOKENS, (slot.width, 1))), torch.float32)

    def _rows_from(self, function: Any, *arguments: Any) -> Register:
        return self._call(function, arguments, 1, has_effects=False)[0]

    def _dense(self, node: Node) -> Value:
        value = self._value(node)
        return value if value.is_dense else self._each("copy", node.shape, value)

    def _exported(self, nest: Any) -> Any:
        """With a register or a view in place of each node."""
        return map_nest(self._tensor, Node, nest)

    def _tensor(self, node: Node) -> Register | View:
        if node in self._held:
            return self._held[node]
        value = self._value(node)
        if value.slot.sequence is None or node.dtype is None:
            raise UnfusableError("it hands on what it has computed from weights alone")
        is_foreign = value.slot.source and value.slot.own_dtype != node.dtype
        return View(self._each("copy", node.shape, value) if is_foreign else value, node.dtype)

    def _new_registers(self, count: int) -> list[Register]:
        self._registers += count
        return [*map(Register, range(self._registers - count, self._registers))]

    def _call(
        self, function: Any, arguments: Any, results: int, has_effects: bool = True
    ) -> list[Register]:
        registers = self._new_registers(results)
        self._items.append(
            PythonCall(function, self._exported(tuple(arguments)), registers, has_effects)
        )
        return registers

    def _lower_input(self, node: Node, place: int) -> None:
        self._held[node] = Register(place)

    _lower_cache = _lower_bound = _lower_input

    def _lower_cast(self, _: Node, x: Node) -> Value:
        """Steps compute in float32, so a cast changes only the type that a value is stored in."""
        return self._value(x)

    def _lower_mean(self, _: Node, x: Node) -> Value:
        return self._each("mean", x.shape, self._value(x))

    def _lower_normalize(self, _: Node, x: Node, eps: float) -> Value:
        return self._each("normalize", x.shape, self._value(x), number=eps)

    def _lower_permute(self, _: Node, x: Node, order: tuple[int, ...]) -> Value:
        value = self._value(x)
        return value._replace(axes=tuple(value.axes[axis] for axis in order))

    def _lower_slice(self, node: Node, x: Node, axis: int, start: Any, step: int) -> Value:
        if isinstance(count := node.shape[axis], Symbolic):
            value, like = self._with_tokens_at(axis, x), self._sequence_of(count)
            rows = self._rows_from(calls.some_tokens, self._rows(value.slot), like, start != 0)
            return value._replace(slot=Slot(value.slot.width, like, rows))
        return self._value(x).narrowed(axis, start, width_of(node.shape[axis : axis + 1]), step)

    def _lower_reshape(self, node: Node, x: Node) -> Value:
        if _without_ones(x.shape) == _without_ones(node.shape):
            value = self._value(x)
            axes = (axis for axis, dim in zip(value.axes, x.shape, strict=True) if dim != 1)
            return value._replace(axes=tuple((1, 0) if d == 1 else next(axes) for d in node.shape))
        if not (_has_tokens_first(x.shape) and _has_tokens_first(node.shape)):
            raise UnfusableError(MIXES_TOKENS)
        value = self._dense(x)
        return Value.dense(value.slot, node.shape, value.offset)

    def _lower_cat(self, node: Node, parts: list[Node], axis: int) -> Value:
        if isinstance(node.shape[axis], Symbolic):
            return self._joined_tokens(node, parts, axis)
        parts = [x for x in parts if x.shape[axis]]
        out, start = self._new(node.shape, self._value(parts[0]).slot.sequence), 0
        for part in parts:
            size = (value := self._value(part)).channels(axis)[0]
            self._each("copy", part.shape, value, out=out.narrowed(axis, start, size))
            start += size
        return out

    def _with_tokens_at(self, axis: int, node: Node) -> Value:
        value = self._value(node)
        if not axis or (value.axes[0], value.axes[axis]) != (BATCH, TOKENS) or len(node.shape) < 3:
            raise UnfusableError(MIXES_TOKENS)
        return value

    def _sequence_of(self, count: Dim) -> Register:
        inputs = (x for x in self._graph.nodes if x.op == "input" and x.shape[1:2] == (count,))
        return self._sequences.setdefault(count, self._held[next(inputs)])

    def _joined_tokens(self, node: Node, parts: list[Node], axis: int) -> Value:
        for part in parts:
            self._with_tokens_at(axis, part)
        rows, count = self._rows_from(calls.joined_tokens, parts, axis), node.shape[axis]
        slot = Slot(width_of(node.shape), self._sequences.setdefault(count, rows), rows, node.dtype)
        others = [*node.shape[:axis], *node.shape[axis + 1 :]]
        batch, tokens, *rest = Value.dense(slot, (others[0], count, *others[1:])).axes
        return Value(slot, (batch, *rest[: axis - 1], tokens, *rest[axis - 1 :]))

    def _lower_linear(
        self, node: Node, x: Node, weight: Node, bias: Node | None, transposed: bool, setting: Node
    ) -> Value:
        value, width = self._dense(x), width_of(x.shape)
        if value.slot.sequence is None or width != x.shape[-1]:
            raise UnfusableError("a linear layer takes other than one row for each token")
        out, rows = self._new(node.shape, value.slot.sequence), Operand(value.slot, value.offset)
        uses = LinearOperands(*self._exported((weight, bias, transposed, setting)))
        self._items.append(Step("linear", Operand(out.slot), (rows,), 1, width, uses=uses))
        return out

    def _lower_attention(self, node: Node, function: Any, arguments: Any, plain: Any) -> None:
        self._calls[node] = self._call(function, arguments, 2)

    def _lower_update_cache(self, node: Node, *arguments: Any) -> None:
        self._calls[node] = self._call(calls.update_cache, arguments, 2)

    def _lower_read_cache(self, node: Node, *arguments: Any) -> None:
        self._calls[node] = self._call(calls.read_cache, arguments, 2)

    def _lower_mark_cache(self, _: Node, *arguments: Any) -> None:
        self._call(calls.mark_cache, arguments, 0)

    def _lower_collect(self, _: Node, *arguments: Any) -> None:
        self._call(calls.collect, arguments, 0)

    def _lower_item(self, node: Node, call: Node, place: int) -> Value | None:
        if call.op == "attention" and place == 0:
            return self._attention_output(node, call, self._calls[call][0])
        self._held[node] = self._calls[call][place]
        return None

    def _attention_output(self, node: Node, call: Node, source: Register | None) -> Value:
        query = self._value(call.args[1][0])
        if (query.axes[0], query.axes[2]) != (BATCH, TOKENS):
            raise UnfusableError("its attention is not over [batch, heads, tokens, channels]")
        return self._new(node.shape, query.slot.sequence, source)


def _without_ones(shape: Shape) -> Shape:
    return tuple(dim for dim in shape if dim != 1)


def _has_tokens_first(shape: Shape) -> bool:
    """The batch and then the tokens, as two axes or as one, before any channels."""
    own = _without_ones(shape)
    tokens = [dim for dim in own if isinstance(dim, Symbolic)]
    is_in_order = len(tokens) < 2 or tokens[0] == _BATCH
    return (
        is_in_order and own[: len(tokens)] == tuple(tokens) and all(x.factor == 1 for x in tokens)
    )

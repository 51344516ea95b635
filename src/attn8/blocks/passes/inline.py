"""The lowering in which attention and the cache's updates are steps too.

What Python remains needs no step's result, so it runs first, and the steps make one native call.
"""

from typing import Any

import torch

from attn8.blocks import calls
from attn8.blocks.graph import BATCH, TOKENS, Graph, Node, Symbolic, items_in
from attn8.blocks.passes.lower import Lowering
from attn8.blocks.steps import (
    AttentionOperands,
    Lowered,
    Operand,
    PythonCall,
    Register,
    Step,
    Value,
    View,
    width_of,
)

_WIDEST_HEAD = 512


class _NeedsPythonError(Exception):
    pass


def lowered_inline(graph: Graph, operands: int) -> Lowered | None:
    try:
        return _InlineLowering(graph, operands).run()
    except _NeedsPythonError:
        return None


def _require(holds: object) -> None:
    if not holds:
        raise _NeedsPythonError


class _InlineLowering(Lowering):
    def __init__(self, graph: Graph, operands: int) -> None:
        super().__init__(graph, operands)
        self._outputs: dict[Node, Value] = {}
        self._masks: dict[Node, list[Register]] = {}  # Those that each layer of the cache must fit.

    def run(self) -> Lowered:
        lowered = super().run()
        python = [x for x in lowered.items if isinstance(x, PythonCall)]
        steps = [x for x in lowered.items if isinstance(x, Step)]
        _require(not any(items_in(View, [x.arguments for x in python])))
        _require(len({step.sequence for step in steps} - {None}) == 1)
        return lowered._replace(items=[*python, *steps])

    def _heads(self, node: Node) -> Operand:
        """Of [batch, heads, tokens, channels], with dense channels."""
        slot, axes, offset = value = self._value(node)
        _require((axes[0], axes[2]) == (BATCH, TOKENS) and value.channels(3)[1] == 1)
        return Operand(slot, offset, value.channels(1)[1])

    def _expect_plain(self, node: Node, rows: Register | None, like: list[Node]) -> Any:
        layer, cache = self._exported(node.args[:2])
        heads = tuple((x.shape[1], x.shape[3], x.dtype) for x in like)
        hidden = self._sequences.get(Symbolic((TOKENS,)))
        _require(hidden is not None)
        given = layer, cache, rows, heads, hidden, self._masks.setdefault(node, [])
        self._conditions.append(PythonCall(calls.is_plain_cache, given, []))
        return heads

    def _lower_update_cache(self, node: Node, *arguments: Any) -> None:
        layer, cache, key, value, *_ = arguments
        new = [self._heads(key), self._heads(value)]
        rows = new[0].slot.sequence
        heads = self._expect_plain(node, rows, [key, value])
        self._calls[node] = self._call(calls.grow_cache, (layer, cache, rows, heads), 2)
        for own, (count, width, _), to in zip(new, heads, self._calls[node], strict=True):
            self._items.append(Step("append", None, (own,), count, width, uses=to))

    def _lower_read_cache(self, node: Node, *arguments: Any) -> None:
        self._expect_plain(node, None, [])
        super()._lower_read_cache(node, *arguments)

    def _lower_attention(self, node: Node, function: Any, arguments: Any, plain: Any) -> None:
        query, key, value = arguments[:3]
        _require(plain is not None and query.shape[0] == key.shape[0])
        _require(key.shape[1] == value.shape[1])
        heads, key_heads = width_of(query.shape[1:2]), width_of(key.shape[1:2])
        width = width_of(query.shape[3:])
        _require(heads % key_heads == 0 and value.shape[3] == width <= _WIDEST_HEAD)
        tensors = tuple(self._held[x] for x in (key, value) if x in self._held)
        _require(len(tensors) != 1)
        inputs = tuple(map(self._heads, arguments[: 3 - len(tensors)]))
        masks = self._mask_registers(plain["masks"], query, key)
        like = Node("item", (), (query.shape[0], query.shape[2], heads, width))
        self._outputs[node] = out = self._attention_output(like, node, None)
        uses = AttentionOperands(
            self._held[plain["handler"]], key_heads, tensors, masks, plain["is_causal"]
        )
        scale = width**-0.5 if plain["scale"] is None else plain["scale"]
        to = Operand(out.slot, 0, width)
        self._items.append(Step("attend", to, inputs, heads, width, scale, uses))

    def _mask_registers(self, masks: list[Node], query: Node, key: Node) -> tuple[Register, ...]:
        _require(len(masks) < 2 or (len(masks) == 2 and masks[0].dtype != torch.bool))
        for mask in masks:
            _require(mask.op == "input" and len(mask.shape) == 4)
            _require(mask.dtype in (torch.bool, torch.float32, query.dtype))
        registers = [self._held[mask] for mask in masks]
        if key.op == "item":
            self._masks[key.args[0]] += registers
        return tuple(registers)

    def _lower_item(self, node: Node, call: Node, place: int) -> Value | None:
        return (
            self._outputs[call] if call in self._outputs else super()._lower_item(node, call, place)
        )

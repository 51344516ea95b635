"""The lowering in which attention and the cache's updates are steps too.

What Python remains needs no step's result, so it runs first, and the steps make one native call.
"""

from typing import Any

import torch

from attn8.blocks.graph import BATCH, TOKENS, Graph, Node, Symbolic, items_in
from attn8.blocks.passes.lower import Lowering
from attn8.blocks.steps import (
    AttentionOperands,
    CacheUse,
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
        self._caches: list[CacheUse] = []

    def run(self) -> Lowered:
        lowered = super().run()
        python = [x for x in lowered.items if isinstance(x, PythonCall)]
        steps = [x for x in lowered.items if isinstance(x, Step)]
        _require(not any(items_in(View, [x.arguments for x in python])))
        _require(len({step.sequence for step in steps} - {None}) == 1)
        # A call that turns out not to fit must have changed nothing.
        _require(not any(x.has_effects for x in python))
        of_caches = {x for use in self._caches for x in (use.keys, use.values)}
        _require(of_caches.isdisjoint(items_in(Register, lowered.result)))
        return lowered._replace(items=[*python, *steps], caches=self._caches)

    def _heads(self, node: Node) -> Operand:
        """Of [batch, heads, tokens, channels], with dense channels."""
        slot, axes, offset = value = self._value(node)
        _require((axes[0], axes[2]) == (BATCH, TOKENS) and value.channels(3)[1] == 1)
        return Operand(slot, offset, value.channels(1)[1])

    def _use_cache(self, node: Node, appended: Any) -> list[Register]:
        self._calls[node] = both = self._new_registers(2)
        layer, cache = self._exported(node.args[:2])
        self._caches.append(CacheUse(layer, cache, appended, *both))
        return both

    def _lower_update_cache(self, node: Node, *arguments: Any) -> None:
        key, value = arguments[2:4]
        heads = tuple((x.shape[1], x.shape[3], x.dtype) for x in (key, value))
        _require(heads[0] == heads[1] and key.shape[2] == Symbolic((TOKENS,)))
        for own, to in zip((key, value), self._use_cache(node, heads), strict=True):
            self._items.append(Step("append", None, (self._heads(own),), *heads[0][:2], uses=to))

    def _lower_read_cache(self, node: Node, *arguments: Any) -> None:
        self._use_cache(node, None)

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
        masks = self._mask_registers(plain["masks"], query)
        like = Node("item", (), (query.shape[0], query.shape[2], heads, width))
        self._outputs[node] = out = self._attention_output(like, node, None)
        uses = AttentionOperands(
            self._held[plain["handler"]], key_heads, tensors, masks, plain["is_causal"]
        )
        scale = width**-0.5 if plain["scale"] is None else plain["scale"]
        to = Operand(out.slot, 0, width)
        self._items.append(Step("attend", to, inputs, heads, width, scale, uses))

    def _mask_registers(self, masks: list[Node], query: Node) -> tuple[Register, ...]:
        _require(len(masks) < 2 or (len(masks) == 2 and masks[0].dtype != torch.bool))
        for mask in masks:
            _require(mask.op == "input" and len(mask.shape) == 4)
            _require(mask.dtype in (torch.bool, torch.float32, query.dtype))
        return tuple(self._held[mask] for mask in masks)

    def _lower_item(self, node: Node, call: Node, place: int) -> Value | None:
        return (
            self._outputs[call] if call in self._outputs else super()._lower_item(node, call, place)
        )

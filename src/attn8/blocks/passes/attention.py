"""Recognises attention in each of its forms, and makes one kind of node of it.

That node has the Python call that computes it, that call's arguments, and its plain meaning if it
has one. Its first item is [batch, tokens, heads, channels].
"""

from typing import Any

import torch

from attn8.blocks import calls
from attn8.blocks.errors import UnfusableError
from attn8.blocks.graph import Graph, Node

_SWAPPED_LAST = (0, 1, 3, 2)


def match_attention(graph: Graph) -> Graph:
    return graph.rewritten(lambda new, x: _FORMS[x.op](new, x) if x.op in _FORMS else None)


def _plain(masks: list[Any], is_causal: bool, scale: float | None, handler: Node) -> dict[str, Any]:
    """No more than SDPA with these masks added, so that a short call can be a native step."""
    masks = [x for x in masks if x is not None]
    return {"masks": masks, "is_causal": is_causal, "scale": scale, "handler": handler}


def _heads_first(graph: Graph, call: Node, like: Node) -> Node:
    batch, heads, tokens, width = like.shape
    out = graph.add("item", call, 0, shape=(batch, tokens, heads, width), dtype=like.dtype)
    return graph.add("permute", out, (0, 2, 1, 3), shape=like.shape, dtype=like.dtype)


def _sdpa(graph: Graph, node: Node) -> Node:
    query, key, value, mask, is_causal, scale, enable_gqa, handler = node.args
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise UnfusableError("its queries and keys have other heads")
    plain = None if is_causal and mask is not None else _plain([mask], is_causal, scale, handler)
    given = query, key, value, mask, options, handler
    return _heads_first(graph, graph.add("attention", calls.sdpa, given, plain), node)


def _of_host(graph: Graph, node: Node) -> Node:
    *operands, mask, options, meaning, function, handler = node.args
    plain = None
    if meaning is not None:
        is_causal, scale, bias = meaning
        plain = _plain([options.get(bias), mask], is_causal, scale, handler)
    return graph.add("attention", calls.host_attention, (*operands, mask, options, function), plain)


def _written_out(graph: Graph, node: Node) -> Node | None:
    """Back from the second product: a softmax, biases, scaling, and the first product."""
    weights, value = node.args
    if (softmax := _before_casts(weights)).op != "softmax":
        return None
    scores, handler = _before_casts(softmax.args[0]), softmax.args[1]
    biases, scale = list[Node](), 1.0
    while scores.op == "add" and any(map(_is_bias, scores.args)):
        inner, bias = sorted(scores.args, key=_is_bias)
        if not isinstance(inner, Node):
            return None
        biases.insert(0, bias)
        scores = _before_casts(inner)
    while scores.op in ("mul", "div") and isinstance(factor := scores.args[1], float) and factor:
        scale *= factor if scores.op == "mul" else 1 / factor
        scores = _before_casts(scores.args[0])
    if scores.op != "matmul" or scores.shape != softmax.shape:
        return None
    query, transposed = scores.args
    if not query.shape[:2] == transposed.shape[:2] == value.shape[:2]:
        return None
    given = query, _transposed(graph, transposed), value, biases, scale, handler
    plain = _plain(biases, False, scale, handler)
    return _heads_first(graph, graph.add("attention", calls.written_out, given, plain), node)


def _before_casts(node: Node) -> Node:
    while node.op == "cast":
        node = node.args[0]
    return node


def _is_bias(x: Any) -> bool:
    return isinstance(x, Node) and x.op == "input" and len(x.shape) == 4 and x.dtype != torch.bool


def _transposed(graph: Graph, node: Node) -> Node:
    if node.op == "permute" and node.args[1] == _SWAPPED_LAST:
        return node.args[0]  # type: ignore[no-any-return]
    shape = tuple(node.shape[axis] for axis in _SWAPPED_LAST)
    return graph.add("permute", node, _SWAPPED_LAST, shape=shape, dtype=node.dtype)


_FORMS = {"sdpa": _sdpa, "host_attention": _of_host, "matmul": _written_out}

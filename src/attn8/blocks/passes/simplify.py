"""Two passes that leave less to lower."""

from typing import Any

from attn8.blocks.graph import Graph, Node, items_in

_EFFECTS = ("attention", "update_cache", "mark_cache", "collect")


def without_dead_nodes(graph: Graph) -> Graph:
    needed = set(items_in(Node, graph.result))
    for node in reversed(graph.nodes):
        if node in needed or node.op in _EFFECTS:
            needed.update([node, *items_in(Node, node.args)])
    return Graph([node for node in graph.nodes if node in needed], graph.result)


def decomposed(graph: Graph) -> Graph:
    """With norms, powers and negation as the operations that have a native step."""
    return graph.rewritten(_decompose)


def _decompose(graph: Graph, node: Node) -> Node | None:
    def add(op: str, *args: Any, like: Node = node) -> Node:
        return graph.add(op, *args, shape=like.shape, dtype=like.dtype)

    call: tuple[Any, ...] = node.op, *node.args
    match call:
        case "neg", x:
            return add("mul", x, -1.0)
        case "pow", x, 0.5 | -0.5 as exponent:
            return add("sqrt" if exponent > 0 else "rsqrt", x)
        case "pow", x, exponent:
            square = add("mul", x, x)
            return square if exponent == 2 else add("mul", square, x)
        case "layer_norm", x, eps, weight, bias:
            x = add("normalize", x, eps)
            x = x if weight is None else add("mul", x, weight)
            return x if bias is None else add("add", x, bias)
        case "rms_norm", x, eps, weight:
            mean = graph.add("mean", add("mul", x, x), shape=(*x.shape[:-1], 1), dtype=x.dtype)
            x = add("mul", x, add("rsqrt", add("add", mean, eps, like=mean), like=mean))
            return x if weight is None else add("mul", x, weight)
    return None

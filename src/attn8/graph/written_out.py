"""Shows the products of a graph, and what reads them, to the follower of written-out attention."""

from typing import Any

from torch.fx import Graph, Node

from attn8.dispatch.caller import Caller, Notices
from attn8.intercept.handler import Handler
from attn8.intercept.operators import FOLLOWED, PRODUCTS, function_of, meaning
from attn8.intercept.written.traced import TracedFollower
from attn8.spec.method import Method

_HANDLER = Handler(Method(), Caller(None, Notices('a graph of backend="attn8"')))


def follow_products(graph: Graph) -> None:
    names = {node: meaning(function_of(node))[0] for node in graph.nodes}
    if "softmax" not in names.values():
        return
    scores: set[Node] = set()  # Or weights, or whatever else may come of a product.
    shown = []
    for node, name in names.items():
        if name in PRODUCTS or scores.intersection(node.all_input_nodes):
            shown.append(node)
            if name in FOLLOWED:
                scores.add(node)
    if not shown:
        return
    with graph.inserting_before(shown[0]):
        follower = graph.call_function(_new_follower)
    for node in shown:
        if (function := function_of(node)) is not None:
            node.op, node.target = "call_function", _through(function)
            node.args = (follower, *node.args)
        elif node.op != "output":
            with graph.inserting_before(node):
                graph.call_method("forget_all", (follower,))


def _new_follower() -> TracedFollower:
    return TracedFollower(_HANDLER, counts=False)


def _through(function: Any) -> Any:
    def shown(follower: TracedFollower, /, *args: Any, **kwargs: Any) -> Any:
        return follower.call(function, args, kwargs)

    return shown

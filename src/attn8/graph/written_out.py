"""Shows the products of a graph, and what reads them, to the follower of written-out attention."""

from typing import Any

import torch
from torch.fx import Graph, Node

from attn8.dispatch.caller import Caller, Notices
from attn8.intercept.site import Site
from attn8.intercept.written.shadow import Shadow
from attn8.intercept.written.vocabulary import PRODUCTS, meaning

_SITE = Site(caller=Caller(None, Notices('a graph of backend="attn8"')))


def follow_products(graph: Graph) -> None:
    names = {node: meaning(_function_of(node))[0] for node in graph.nodes}
    if "softmax" not in names.values():
        return
    scores: set[Node] = set()  # Or weights, or whatever else may come of a product.
    shown = []
    for node, name in names.items():
        if name in PRODUCTS or scores.intersection(node.all_input_nodes):
            shown.append(node)
            if name:
                scores.add(node)
    if not shown:
        return
    with graph.inserting_before(shown[0]):
        shadow = graph.call_function(_new_shadow)
    for node in shown:
        if (function := _function_of(node)) is not None:
            node.op, node.target = "call_function", _through(function)
            node.args = (shadow, *node.args)
        elif node.op != "output":
            with graph.inserting_before(node):
                graph.call_method("forget_all", (shadow,))


def _function_of(node: Node) -> Any:
    if node.op == "call_method":
        return getattr(torch.Tensor, str(node.target), None)
    return node.target if node.op == "call_function" else None


def _new_shadow() -> Shadow:
    return Shadow(_SITE, counts=False)


def _through(function: Any) -> Any:
    def shown(shadow: Shadow, /, *args: Any, **kwargs: Any) -> Any:
        return shadow.call(function, args, kwargs)

    return shown

"""``torch.compile(model, backend="attn8")``: folds RoPE into attention, then Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from attn8.dispatch.attention import attention
from attn8.graph.rope_pattern import Rotation, example, find_rotation, same_value
from attn8.graph.written_out import follow_products
from attn8.intercept.operators import function_of, meaning
from attn8.spec.rope import Rope
from attn8.torch_private import argument_names, builtin_sdpa, compile_with_inductor

_OP = torch.ops.attn8.attention.default
_OP_ARGUMENTS = argument_names(_OP)
_SDPA_ARGUMENTS = ["query", "key", "value"]


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    rewrite(module)
    return compile_with_inductor(module, example_inputs, mode, options)  # type: ignore[no-any-return]


def rewrite(module: GraphModule, take_over_sdpa: bool = True) -> int:
    """Sends attention to attn8, and returns how many calls took in their rotary embedding."""
    folded = 0
    for node in list(module.graph.nodes):
        if take_over_sdpa and node.target is builtin_sdpa:
            node.target = _attention_with_rope
            if rope := _take_rope(
                node, dict(zip(_SDPA_ARGUMENTS, node.args, strict=False)) | node.kwargs
            ):
                node.update_kwarg("rope", rope)
                folded += 1
        elif node.target is _OP:
            arguments = dict(zip(_OP_ARGUMENTS, node.args, strict=True))
            plain = all(arguments[name] is None for name in ("cos", "query_offsets"))
            if plain and (rope := _take_rope(node, arguments)):
                for name, setting in zip(("cos", "sin", "interleaved"), rope, strict=True):
                    node.update_arg(_OP_ARGUMENTS.index(name), setting)
                folded += 1
    if take_over_sdpa:
        follow_products(module.graph)
    module.recompile()
    return folded


def _attention_with_rope(*args: Any, rope: Any = None, **kwargs: Any) -> Any:
    return attention(*args, **kwargs, rope=None if rope is None else Rope(*rope))


def _take_rope(node: Node, arguments: dict[str, Any]) -> tuple[Node, Node, bool] | None:
    """Cuts the rotations of query and key out of the graph, if they are alike."""
    query, key = (find_rotation(arguments[name], node) for name in ("query", "key"))
    if query is None or key is None or query.result is key.result:
        return None
    if (query.interleaved, query.axes) != (key.interleaved, key.axes):
        return None
    if not same_value((query.cos, query.sin), (key.cos, key.sin)):
        return None
    if not (_fits(query, arguments["query"]) and _fits(key, arguments["key"])):
        return None
    if _may_mutate(query, node) or _may_mutate(key, node):
        return None

    graph = node.graph
    for rotation in (query, key):
        with graph.inserting_before(rotation.result):
            unrotated = graph.call_method("to", (rotation.source, example(rotation.result).dtype))
        unrotated.meta.update(rotation.result.meta)
        rotation.result.replace_all_uses_with(unrotated)
    with graph.inserting_before(node):
        cos, sin = (graph.call_function(_as_table, (x, query.axes)) for x in (query.cos, query.sin))
    return cos, sin, query.interleaved


def _as_table(table: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return table[(None,) * (4 - table.ndim)].permute(axes)


def _fits(rotation: Rotation, operand: Node) -> bool:
    """Whether the tables vary as Rope's do: by position and channel, and not by head."""
    cos, sin = example(rotation.cos), example(rotation.sin)
    if cos.shape != sin.shape or not (cos.is_floating_point() and sin.is_floating_point()):
        return False
    padded = (1,) * (4 - cos.ndim) + tuple(cos.shape)
    _, heads, positions, width = (padded[axis] for axis in rotation.axes)
    return bool(heads == 1 and (positions, width) == tuple(example(operand).shape[2:]))


def _may_mutate(rotation: Rotation, attention_node: Node) -> bool:
    """Whether the source or the tables could change between the rotation and attention."""
    node = min(rotation.result.all_input_nodes)
    while node is not attention_node:
        name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
        in_place = meaning(function_of(node))[1] or name.split(".")[0].endswith("_")
        if node.op.startswith("call") and (
            in_place or "out" in node.kwargs or node.kwargs.get("inplace")
        ):
            return True
        node = node.next
    return False

"""Joins the programs of consecutive blocks into one.

The graph has a node "block" for each, with its program and its operands. What a block computes is
an "item" of that node, with its register there.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from attn8.blocks.errors import UnfusableError
from attn8.blocks.graph import BATCH, TOKENS, Graph, Node, items_in, map_nest
from attn8.blocks.program import Program, Stage
from attn8.blocks.steps import CacheUse, Register, View


def register_of(program: Program, view: View) -> Register:
    """That of a result which is a whole tensor of rows. Raises for any other."""
    slot, axes, offset = view.value
    if slot.source or offset or axes != (BATCH, TOKENS, (slot.width, 1)):
        raise UnfusableError("it returns a view")
    return program.stored[slot, view.dtype]


def joined(graph: Graph, operands: int) -> Program:
    blocks = [x for x in graph.nodes if x.op == "block"]
    items = {x.args: x for x in graph.nodes if x.op == "item"}
    last_readers: dict[Node, Any] = {x: block for block in blocks for x in block.args[1]}
    last_readers |= dict.fromkeys(items_in(Node, graph.result))
    held = {x: Register(x.args[0]) for x in graph.nodes if x.op in ("input", "cache", "bound")}
    spare = defaultdict[Any, list[Register]](list)  # Rows that no later block reads, by their kind.
    stages, caches = list[Any](), list[CacheUse]()
    for block in blocks:
        program, given = block.args
        (stage,) = program.parts
        own = {Register(place): held[x] for place, x in enumerate(given)}
        own |= {
            x: spare[width, dtype].pop() for x, width, dtype in stage.outputs if spare[width, dtype]
        }
        for number in range(len(given), program.registers):
            own.setdefault(Register(number), Register(operands + number - len(given)))
        operands += program.registers - len(given)
        held |= {items[block, x]: own[x] for x, _, _ in stage.outputs if (block, x) in items}
        for x in dict.fromkeys(given):
            if x.op == "item" and last_readers[x] is block:
                spare[x.shape[2], x.dtype].append(held[x])
        renamed = _renamed_stage(stage, own)
        stages.append(replace(renamed, sequence=(stages or [renamed])[0].sequence))
        caches += _renamed(program.caches, own)
    return Program(stages, caches, map_nest(held.get, Node, graph.result), {}, operands)


def _renamed_stage(stage: Stage, names: dict[Register, Register]) -> Stage:
    fields = ("sequence", "layers", "weights", "tensors", "outputs", "handlers")
    noted = [replace(step, uses=_renamed(step.uses, names)) for step in stage.noted]
    return replace(stage, noted=noted, **{x: _renamed(getattr(stage, x), names) for x in fields})


def _renamed(nest: Any, names: dict[Register, Register]) -> Any:
    if type(nest) is Register:
        return names[nest]
    if isinstance(nest, tuple | list):
        return getattr(nest, "_make", type(nest))([_renamed(x, names) for x in nest])
    return nest

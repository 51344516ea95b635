"""Joins the steps between Python calls into stages, each of which is one native call."""

from itertools import groupby
from typing import Any

import torch

from attn8.blocks.graph import items_in
from attn8.blocks.passes.layout import Layout
from attn8.blocks.program import Program, Stage, Stored
from attn8.blocks.steps import (
    AttentionOperands,
    Lowered,
    Operand,
    PythonCall,
    Register,
    Slot,
    Step,
    View,
)


def in_stages(lowered: Lowered) -> Program:
    items, caches, result, registers, _ = lowered
    constants = [x for x in items if isinstance(x, Step) and x.sequence is None]
    items = [x for x in items if x not in constants]
    runs = [list(x) for _, x in groupby(items, lambda x: x.sequence if isinstance(x, Step) else x)]
    arguments = [x.arguments for x in items if isinstance(x, PythonCall)]
    views = items_in(View, [result, arguments])
    wanted = [(x.value.slot, x.dtype) for x in views if not x.value.slot.source]
    for run in (x for x in runs if isinstance(x[0], Step)):
        wanted += [(slot, torch.float32) for slot in _read_from_elsewhere(run) if not slot.source]
    stored = {key: Register(registers + i) for i, key in enumerate(dict.fromkeys(wanted))}
    parts = [x[0] if isinstance(x[0], PythonCall) else _stage(x, constants, stored) for x in runs]
    return Program(parts, caches, result, stored, registers + len(stored))


def _read_from_elsewhere(steps: list[Any]) -> list[Slot]:
    written = {step.out.slot for step in steps if step.out}
    slots = (x.slot for step in steps for x in step.inputs if x.slot.sequence is not None)
    return [slot for slot in dict.fromkeys(slots) if slot not in written]


def _stage(steps: list[Any], constants: list[Step], stored: Stored) -> Stage:
    stage = Stage(steps[0].sequence)
    stage.noted = [step for step in steps if step.takes_many_tokens]
    stage.handlers = [step.uses.handler for step in steps if step.op == "attend"]
    ordered = _with_loads_and_stores(_with_layers_side_by_side(steps), stored, stage)
    runs = [list(run) for _, run in groupby(ordered, lambda x: x.takes_many_tokens and x.op)]
    runs = [[*_constants_for(run, constants), *run] for run in runs]
    layout = Layout(runs)
    stage.sizes = layout.sizes
    for number, run in enumerate(runs):
        for step in run:
            index, attention = _number_operands(step, stage)
            places = [layout.place(x, number) for x in [step.out, *step.inputs, *[None] * 3][:4]]
            sizes = step.groups, step.width, index
            stage.steps.append((step.op, sizes, step.number, places, attention, step in constants))
    return stage


def _number_operands(step: Step, stage: Stage) -> tuple[int, tuple[Any, ...]]:
    """The index of what the step uses, and what attention needs besides."""
    tensors, own = stage.tensors, step.uses
    if isinstance(own, AttentionOperands):
        if tensors[-2:] != list(own.tensors):  # As they are after a cache's update.
            tensors += own.tensors
        index = len(tensors) - len(own.tensors)
        tensors += own.masks
        flags = bool(own.tensors), len(own.masks), own.is_causal
        return index, (own.key_heads, len(tensors) - len(own.masks), *flags)
    tables: dict[str, list[Any]] = {"linear": stage.layers, "load_weight": stage.weights}
    used = tables.get(step.op, tensors)
    if own is not None and (own not in used or step.op == "linear"):
        used.append(own)
    index = 0 if own is None else len(used) - 1 - used[::-1].index(own)
    return index, (0, 0, False, 0, False)


def _with_layers_side_by_side(steps: list[Step]) -> list[Step]:
    """Those that read one input then share a turn of the threads."""
    ordered: list[Step] = []
    for step in steps:
        layers = (i for i, x in enumerate(ordered) if x.op == step.op == "linear")
        same = [i for i in layers if ordered[i].inputs == step.inputs]
        ordered.insert(same[-1] + 1 if same else len(ordered), step)
    return ordered


def _with_loads_and_stores(steps: list[Step], stored: Stored, stage: Stage) -> list[Step]:
    unloaded, result = set(_read_from_elsewhere(steps)), []
    for step in steps:
        for slot in dict.fromkeys(x.slot for x in step.inputs if x.slot in unloaded):
            unloaded.remove(slot)
            register = slot.source or stored[slot, torch.float32]
            result.append(Step("load", Operand(slot), width=slot.width, uses=register))
        result.append(step)
    last_writers = {step.out.slot: step for step in steps if step.out}
    for (slot, dtype), register in stored.items():
        if slot in last_writers:
            at = result.index(last_writers[slot]) + 1
            while at < len(result) and result[at].takes_many_tokens:
                at += 1
            result.insert(at, Step("store", None, (Operand(slot),), 1, slot.width, uses=register))
            stage.outputs.append((register, slot.width, dtype))
    return result


def _constants_for(run: list[Step], constants: list[Step]) -> list[Step]:
    needed, found = {x.slot for step in run for x in step.inputs}, []
    for step in reversed(constants):
        if step.out is not None and step.out.slot in needed:
            needed |= {x.slot for x in step.inputs}
            found.append(step)
    return found[::-1]

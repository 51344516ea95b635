"""Cuts a trace into native stages and the calls between them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch

from attn8.blocks.layout import Layout
from attn8.blocks.steps import Attending, Call, Op, Operand, Register, Slot, Step, View

Stored = dict[tuple[Slot, torch.dtype], int]  # The register that holds a slot in some type.


@dataclass(eq=False)
class Stage:
    """What one native call does, whichever block's weights it gets."""

    sequence: Register
    steps: list[tuple[Any, ...]] = field(default_factory=list)
    sizes: tuple[int, int] = (0, 0)
    layers: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    tensors: list[int] = field(default_factory=list)  # The registers that it reads or writes.
    outputs: list[tuple[int, int, torch.dtype]] = field(default_factory=list)  # With their width.
    noted: list[Step] = field(default_factory=list)  # Its linear layers and attention, in order.
    attending: list[str] = field(default_factory=list)  # The modules whose attention it runs.


@dataclass(eq=False)
class Program:
    parts: list[Stage | Call]
    result: Any  # A nest of constants, registers and views.
    stored: Stored
    registers: int


def build(items: list[Step | Call], result: Any, registers: int) -> Program:
    constants = [x for x in items if isinstance(x, Step) and x.sequence is None]
    items = _without_dead_steps([x for x in items if x not in constants], result)
    runs = [list(x) for _, x in groupby(items, lambda x: x.sequence if isinstance(x, Step) else x)]
    wanted = [(x.value.slot, x.dtype) for x in _views_in([result, *map(_arguments, items)])]
    for run in (x for x in runs if isinstance(x[0], Step)):
        wanted += [(slot, torch.float32) for slot in _read_from_elsewhere(run) if not slot.source]
    stored = {key: registers + index for index, key in enumerate(dict.fromkeys(wanted))}
    parts = [x[0] if isinstance(x[0], Call) else _stage(x, constants, stored) for x in runs]
    return Program(parts, result, stored, registers + len(stored))


def build_whole(items: list[Step | Call], result: Any, registers: int) -> Program | None:
    """For few tokens: one stage, with its attention and its cache's updates as steps."""
    if not all(x.inline for x in items if isinstance(x, Call)):
        return None
    expanded = [y for x in items for y in ([x] if isinstance(x, Step) else x.inline or ())]
    calls = [x for x in expanded if isinstance(x, Call)]
    if any(_views_in([x.arguments for x in calls])):
        return None
    program = build([*calls, *(x for x in expanded if isinstance(x, Step))], result, registers)
    return program if len(program.parts) == len(calls) + 1 else None


def _arguments(item: Step | Call) -> Any:
    return item.arguments if isinstance(item, Call) else ()


def _views_in(nest: Any) -> Iterator[View]:
    if isinstance(nest, View):
        yield nest
    elif type(nest) in (tuple, list, dict):
        for x in nest.values() if type(nest) is dict else nest:
            yield from _views_in(x)


def _without_dead_steps(items: list[Step | Call], result: Any) -> list[Any]:
    needed, kept = {view.value.slot for view in _views_in(result)}, []
    for item in reversed(items):
        if isinstance(item, Call):
            needed |= {view.value.slot for view in _views_in(item.arguments)}
        elif item.out is None or item.out.slot in needed:
            needed |= {x.slot for x in item.inputs}
        else:
            continue
        kept.append(item)
    return kept[::-1]


def _read_from_elsewhere(steps: list[Any]) -> list[Slot]:
    written = {step.out.slot for step in steps if step.out}
    slots = (x.slot for step in steps for x in step.inputs if x.slot.sequence is not None)
    return [slot for slot in dict.fromkeys(slots) if slot not in written]


def _stage(steps: list[Any], constants: list[Step], stored: Stored) -> Stage:
    stage = Stage(steps[0].sequence)
    stage.noted = [step for step in steps if step.takes_many_tokens]
    stage.attending = [step.name.module for step in steps if step.op is Op.ATTEND]
    ordered = _with_loads_and_stores(_with_layers_side_by_side(steps), stored, stage)
    runs = [list(run) for _, run in groupby(ordered, lambda x: x.takes_many_tokens)]
    runs = [[*_constants_for(run, constants), *run] for run in runs]
    layout = Layout(runs)
    stage.sizes = layout.sizes
    for number, run in enumerate(runs):
        for step in run:
            index, attention = _number_names(step, stage)
            places = [layout.place(x, number) for x in [step.out, *step.inputs, *[None] * 3][:4]]
            head = step.op, step.groups, step.width, index
            stage.steps.append((head, step.number, places, attention, step in constants))
    return stage


def _number_names(step: Step, stage: Stage) -> tuple[int, tuple[Any, ...]]:
    """The index of what the step names, and what attention needs besides."""
    tensors, own = stage.tensors, step.name
    if isinstance(own, Attending):
        keys_and_values = [x.number for x in own.tensors]
        if tensors[-2:] != keys_and_values:  # As they are after a cache's update.
            tensors += keys_and_values
        index = len(tensors) - len(keys_and_values)
        tensors += [own.mask.number] if own.mask is not None else []
        flags = bool(own.tensors), own.mask is not None, own.is_causal
        return index, (own.key_heads, len(tensors) - 1, *flags)
    tables: dict[Op, list[Any]] = {Op.LINEAR: stage.layers, Op.LOAD_WEIGHT: stage.weights}
    names = tables.get(step.op, tensors)
    if own is not None and (own not in names or step.op is Op.LINEAR):
        names.append(own)
    index = 0 if own is None else len(names) - 1 - names[::-1].index(own)
    return index, (0, 0, False, False, False)


def _with_layers_side_by_side(steps: list[Step]) -> list[Step]:
    """Those that read one input then share a turn of the threads."""
    ordered: list[Step] = []
    for step in steps:
        layers = (i for i, x in enumerate(ordered) if x.op is step.op is Op.LINEAR)
        same = [i for i in layers if ordered[i].inputs == step.inputs]
        ordered.insert(same[-1] + 1 if same else len(ordered), step)
    return ordered


def _with_loads_and_stores(steps: list[Step], stored: Stored, stage: Stage) -> list[Step]:
    unloaded, result = set(_read_from_elsewhere(steps)), []
    for step in steps:
        for slot in dict.fromkeys(x.slot for x in step.inputs if x.slot in unloaded):
            unloaded.remove(slot)
            register = slot.source.number if slot.source else stored[slot, torch.float32]
            result.append(Step(Op.LOAD, Operand(slot), width=slot.width, name=register))
        result.append(step)
    last_writers = {step.out.slot: step for step in steps if step.out}
    for (slot, dtype), register in stored.items():
        if slot in last_writers:
            at = result.index(last_writers[slot]) + 1
            while at < len(result) and result[at].takes_many_tokens:
                at += 1
            result.insert(at, Step(Op.STORE, None, (Operand(slot),), 1, slot.width, name=register))
            stage.outputs.append((register, slot.width, dtype))
    return result


def _constants_for(run: list[Step], constants: list[Step]) -> list[Step]:
    needed, found = {x.slot for step in run for x in step.inputs}, []
    for step in reversed(constants):
        if step.out is not None and step.out.slot in needed:
            needed |= {x.slot for x in step.inputs}
            found.append(step)
    return found[::-1]

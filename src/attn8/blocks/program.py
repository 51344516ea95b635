"""Cuts a trace into native stages and the calls between them, and lays out each stage's memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch

from attn8.blocks.steps import Call, Op, Operand, Register, Slot, Step, View

_OF_TOKEN, _OF_THREAD = 0, 1
_ALIGN = 16


@dataclass(eq=False)
class Stage:
    """What one native call does, whichever block's weights it gets."""

    sequence: Register
    steps: list[tuple[Any, ...]] = field(default_factory=list)
    sizes: list[int] = field(default_factory=lambda: [0, 0])
    layers: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    tensors: list[int] = field(default_factory=list)  # The registers that it loads or stores.
    outputs: list[tuple[int, int, torch.dtype]] = field(default_factory=list)  # With their width.


@dataclass(eq=False)
class Program:
    parts: list[Stage | Call]
    result: Any  # A nest of constants, registers and views.
    stored: dict[tuple[Slot, torch.dtype], int]  # The register behind each view.
    registers: int


def build(items: list[Step | Call], result: Any, registers: int) -> Program:
    constants = [x for x in items if isinstance(x, Step) and _sequence(x) is None]
    items = _without_dead_steps([x for x in items if x not in constants], result)
    runs = [list(run) for _, run in groupby(items, _part_of)]
    stored: dict[tuple[Slot, torch.dtype], int] = {}
    calls = [x.arguments for x in items if isinstance(x, Call)]
    for view in views_in([result, calls]):
        stored.setdefault((view.value.slot, view.dtype), registers + len(stored))
    for run in (x for x in runs if isinstance(x[0], Step)):
        for slot in _read_from_elsewhere(run):
            if slot.source is None:
                stored.setdefault((slot, torch.float32), registers + len(stored))
    parts = [x[0] if isinstance(x[0], Call) else _stage(x, constants, stored) for x in runs]
    return Program(parts, result, stored, registers + len(stored))


def views_in(nest: Any) -> Iterator[View]:
    if isinstance(nest, View):
        yield nest
    elif type(nest) in (tuple, list, dict):
        for x in nest.values() if type(nest) is dict else nest:
            yield from views_in(x)


def _sequence(step: Step) -> Register | None:
    assert step.out is not None
    return step.out.slot.sequence


def _part_of(item: Step | Call) -> object:
    return _sequence(item) if isinstance(item, Step) else item


def _without_dead_steps(items: list[Step | Call], result: Any) -> list[Any]:
    needed, kept = {view.value.slot for view in views_in(result)}, []
    for item in reversed(items):
        if isinstance(item, Call):
            needed |= {view.value.slot for view in views_in(item.arguments)}
        elif item.out is not None and item.out.slot in needed:
            needed |= {x.slot for x in item.inputs}
        else:
            continue
        kept.append(item)
    return kept[::-1]


def _read_from_elsewhere(steps: list[Any]) -> list[Slot]:
    written = {step.out.slot for step in steps}
    slots = (x.slot for step in steps for x in step.inputs if x.slot.sequence is not None)
    return [slot for slot in dict.fromkeys(slots) if slot not in written]


def _stage(steps: list[Any], constants: list[Step], stored: dict[Any, int]) -> Stage:
    stage = Stage(steps[0].out.slot.sequence)
    ordered: list[Step] = []
    for (
        step
    ) in steps:  # Layers that read one input go side by side, to share a turn of the threads.
        same = [
            i
            for i, x in enumerate(ordered)
            if x.op is step.op is Op.LINEAR and x.inputs == step.inputs
        ]
        ordered.insert(same[-1] + 1 if same else len(ordered), step)
    ordered = _with_loads_and_stores(ordered, stored, stage)
    runs = [list(run) for _, run in groupby(ordered, lambda x: x.op is Op.LINEAR)]
    runs = [[*_constants_for(run, constants), *run] for run in runs]
    places = _places(runs, stage.sizes)
    for number, run in enumerate(runs):
        for step in run:
            names = {Op.LINEAR: stage.layers, Op.LOAD_WEIGHT: stage.weights}.get(
                step.op, stage.tensors
            )
            if step.name is not None and step.name not in names:
                names.append(step.name)  # type: ignore[attr-defined]
            head = (
                step.op,
                step.groups,
                step.width,
                0 if step.name is None else names.index(step.name),
            )  # type: ignore[attr-defined]
            operands = [step.out, *step.inputs, None, None][:3]
            own = [_place(x, places, number) for x in operands]
            stage.steps.append((head, step.number, *own, step in constants))
    return stage


def _with_loads_and_stores(steps: list[Step], stored: dict[Any, int], stage: Stage) -> list[Step]:
    unloaded, result = set(_read_from_elsewhere(steps)), []
    last_writers = {step.out.slot: step for step in steps if step.out}
    for step in steps:
        for slot in dict.fromkeys(x.slot for x in step.inputs if x.slot in unloaded):
            unloaded.remove(slot)
            register = slot.source.number if slot.source else stored[slot, torch.float32]
            result.append(Step(Op.LOAD, Operand(slot), width=slot.width, name=register))
        result.append(step)
    for (slot, dtype), register in stored.items():
        if slot in last_writers:
            at = result.index(last_writers[slot]) + 1
            while at < len(result) and result[at].op is Op.LINEAR:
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


Places = dict[tuple[Slot, int | None], tuple[int, int]]


def _places(runs: list[list[Step]], sizes: list[int]) -> Places:
    """The area and offset of each slot: in all runs of steps, or else in one of them."""
    uses: dict[Slot, set[int]] = {}
    for number, run in enumerate(runs):
        for x in (x for step in run for x in (step.out, *step.inputs) if x is not None):
            uses.setdefault(x.slot, set()).update(
                [number, -1] if run[0].op is Op.LINEAR else [number]
            )
    spans: dict[tuple[Slot, int | None], list[int]] = {}
    time = 0
    for number, run in enumerate(runs):
        end = time + len(run) - 1
        for step in run:
            for x in filter(None, (step.out, *step.inputs)):
                is_shared = x.slot.sequence is not None and len(uses[x.slot]) > 1
                span = spans.setdefault((x.slot, None if is_shared else number), [time, time])
                # Constants serve every token, and layers that go side by side run at once.
                span[1] = end if x.slot.sequence is None or step.op is Op.LINEAR else time
            time += 1
    places: Places = {}
    for key, (start, _) in spans.items():
        area, offset = _OF_TOKEN if key[1] is None else _OF_THREAD, 0
        alive = [
            (at, x[0].width)
            for x, (own, at) in places.items()
            if own == area and spans[x][1] >= start
        ]
        for at, width in sorted(alive):
            if offset + _padded(key[0].width) > at:
                offset = max(offset, at + _padded(width))
        places[key] = area, offset
        sizes[area] = max(sizes[area], offset + _padded(key[0].width))
    return places


def _padded(width: int) -> int:
    return -(-width // _ALIGN) * _ALIGN


def _place(x: Operand | None, places: Places, run: int) -> tuple[int, int, int, int]:
    if x is None:
        return _OF_THREAD, 0, 0, 0
    area, offset = places.get((x.slot, run)) or places[x.slot, None]
    return area, offset + x.offset, x.group_stride, x.stride

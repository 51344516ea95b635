"""Whether attention of many tokens can run within the native call, and in what precision."""

import functools
from typing import Any

import torch
from torch import Tensor

from attn8.backends.protocol import TOO_SMALL
from attn8.blocks.passes.layout import OF_SEQUENCE
from attn8.blocks.program import Program
from attn8.blocks.steps import AttentionOperands, Register
from attn8.dispatch.decide import Decision, decide
from attn8.intercept.handler import Handler
from attn8.spec.describe import describe
from attn8.spec.problem import Problem

Decided = tuple[Decision, Problem]

# Of one sequence. Each thread may hold one, and a longer one has left the caches anyway.
_MOST_FLOATS = 1 << 23
_MOST_JOINED = 1 << 21  # Of two masks, for the heads that share keys.


def key_counts(program: Program, registers: list[Any], tokens: int) -> dict[Register, int]:
    """What attention will find in each layer of the cache."""
    counts = {}
    for use in program.caches:
        held = registers[use.keys.number]
        is_tensor = isinstance(held, Tensor)
        counts[use.keys] = held.shape[2] if is_tensor else held.length + tokens * bool(use.appended)
    return counts


def decisions(program: Program, registers: list[Any], hidden: Tensor) -> list[Decided]:
    """For each step of attention. None at all, unless each goes to the CPU's kernel or is small."""
    stages, (batch, tokens, _) = program.stages, hidden.shape
    if len(program.parts) > len(stages):
        return []  # Its tables need Python.
    if tokens * max(stage.sizes[OF_SEQUENCE] for stage in stages) > _MOST_FLOATS:
        return []
    keys, found = key_counts(program, registers, tokens), []
    known: dict[Any, Decided | None] = {}  # The blocks of a stack mostly ask the same.
    for step in (x for stage in stages for x in stage.noted):
        if not isinstance(own := step.uses, AttentionOperands):
            continue
        handler = registers[own.handler.number]
        if type(handler) is not Handler or handler.method.tolerance is not None:
            return []
        count = keys.get(own.tensors[0], 0) if own.tensors else tokens
        if len(own.masks) > 1 and step.groups // own.key_heads * tokens * count > _MOST_JOINED:
            return []
        shapes = (batch, step.groups, tokens, step.width), (batch, own.key_heads, count, step.width)
        if (call := (shapes, step.number, own.masks, own.is_causal, handler.method)) not in known:
            query, key = (_without_values(shape, hidden.dtype) for shape in shapes)
            mask = registers[own.masks[0].number] if own.masks else None
            options = {"attn_mask": mask, "is_causal": own.is_causal, "scale": step.number}
            known[call] = _decided(handler, query, key, options)
        if (decided := known[call]) is None:
            return []
        found.append(decided)
    return found


def _decided(handler: Handler, query: Tensor, key: Tensor, options: Any) -> Decided | None:
    try:
        problem, _ = describe(query, key, key, **options, enable_gqa=True, **handler.options)
        decision = decide(problem, handler.method.backend, may_train=False)
    except (TypeError, ValueError):
        return None  # The call from Python will say why.
    is_native = decision.backend.name == "cpu" if decision.backend else decision.reason == TOO_SMALL
    return (decision, problem) if is_native else None


@functools.lru_cache(maxsize=64)
def _without_values(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty((), dtype=dtype, device="cpu").expand(shape)

"""Whether a block's attention can run in low precision without leaving its native call."""

import functools
from typing import Any

import torch
from torch import Tensor

from attn8.blocks.passes.layout import OF_SEQUENCE
from attn8.blocks.program import Program
from attn8.blocks.steps import AttentionOperands
from attn8.dispatch.decide import Decision, decide
from attn8.intercept.handler import Handler
from attn8.spec.describe import describe
from attn8.spec.problem import Problem

Decided = tuple[Decision, Problem]

# Of one sequence. Each thread may hold one, and a longer one has left the caches anyway.
_MOST_FLOATS = 1 << 23
_MOST_JOINED = 1 << 21  # Of two masks, for the heads that share keys.


def decided_for_the_kernel(program: Program, operands: list[Any], hidden: Tensor) -> list[Decided]:
    """For each step of attention. None at all, unless the CPU's kernel takes every one."""
    stage, (batch, tokens, _), found = program.stages[0], hidden.shape, []
    if len(program.parts) > 1 or tokens * stage.sizes[OF_SEQUENCE] > _MOST_FLOATS:
        return []  # Its cache or its tables need Python.
    for step in stage.noted:
        if not isinstance(own := step.uses, AttentionOperands):
            continue
        handler = operands[own.handler.number]
        if type(handler) is not Handler or handler.method.tolerance is not None or own.tensors:
            return []
        masks = [operands[x.number] for x in own.masks]
        if len(masks) > 1 and step.groups // own.key_heads * tokens**2 > _MOST_JOINED:
            return []
        query = _without_values((batch, step.groups, tokens, step.width), hidden.dtype)
        key = _without_values((batch, own.key_heads, tokens, step.width), hidden.dtype)
        try:
            problem, _ = describe(
                query, key, key, attn_mask=masks[0] if masks else None,
                is_causal=own.is_causal, scale=step.number, enable_gqa=True, **handler.options,
            )  # fmt: skip
            decision = decide(problem, handler.method.backend, may_train=False)
        except (TypeError, ValueError):
            return []  # The call from Python will say why.
        if decision.backend is None or decision.backend.name != "cpu":
            return []
        found.append((decision, problem))
    return found


@functools.lru_cache(maxsize=64)
def _without_values(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty((), dtype=dtype, device="cpu").expand(shape)

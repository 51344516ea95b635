"""Decides for each call whether a block runs fused."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from attn8.backends.cpu import NO_KERNELS
from attn8.blocks.errors import UnfusableError
from attn8.dispatch.decide import GRADIENTS
from attn8.hosts.fusing.arguments import Arguments
from attn8.hosts.fusing.variant import Variant, of_block
from attn8.hosts.fusing.variants import Variants
from attn8.hosts.patch import Patch, Target
from attn8.intercept.mode import Interceptor, modes, run_under
from attn8.torch_private import (
    in_differentiated_function,
    in_forward_differentiation,
    is_traced,
    mode_count,
)

UNFUSED = object()  # In place of a result.


class _Rehearsal(threading.local):
    answer: Callable[[Target, Any, dict[str, Any]], Any] | None = None  # In place of any block.


rehearsal = _Rehearsal()


def run_fused(patch: Patch, target: Target, args: Any, kwargs: dict[str, Any]) -> Any:
    """The block's result, or UNFUSED."""
    if is_only_intercepted():
        return run_under(None, run_fused, (patch, target, args, kwargs), {})
    if rehearsal.answer is not None:
        return rehearsal.answer(target, args, kwargs)
    if (handler := patch.handler) is None:
        return UNFUSED
    try:
        if reason := why_not_now(target):
            raise UnfusableError(reason)
        arguments = Arguments(args, kwargs)
        variants, variant = variant_for(patch, target, arguments)
        result = variant.run(arguments, variants.release_weights)
    except UnfusableError as error:
        handler.caller.unfused[str(error)] += 1
        return UNFUSED
    handler.caller.block_calls += 1
    handler.caller.notices.met_attention = True
    return result


def variant_for(patch: Patch, target: Target, arguments: Arguments) -> tuple[Variants, Variant]:
    variants = target.state.get("variants") or target.state.setdefault("variants", Variants())
    known, kind = patch.installation.programs, type(target.module())
    return variants, variants.find(kind, arguments, lambda: of_block(target, arguments, known))


def is_only_intercepted() -> bool:
    return mode_count() > 0 and [type(x) for x in modes()] == [Interceptor]


def why_not_now(target: Target) -> str | None:
    if NO_KERNELS:
        return NO_KERNELS
    if target.fixed is not None or not target.is_alive():
        return "it has a forward of its own, or that has outlived it"
    if mode_count() or is_traced():
        return "it runs under a tracer or another mode"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    return GRADIENTS if in_forward_differentiation() or in_differentiated_function() else None

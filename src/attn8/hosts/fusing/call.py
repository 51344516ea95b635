"""Decides for each call whether a block runs fused."""

import threading
from typing import Any

import torch

from attn8.backends.cpu import NO_KERNELS
from attn8.blocks.capture.recorder import hidden_place
from attn8.blocks.errors import RAISED, UnfusableError
from attn8.dispatch.decide import GRADIENTS
from attn8.hosts.fusing.arguments import Arguments
from attn8.hosts.fusing.variant import Programs, Variant
from attn8.hosts.patch import Patch, Target
from attn8.intercept.mode import Interceptor, modes, run_under
from attn8.torch_private import (
    in_differentiated_function,
    in_forward_differentiation,
    is_traced,
    mode_count,
)

UNFUSED = object()  # In place of a result.

# A capture takes as long as some dozens of short calls, so a block may have only so many.
_FREE_CAPTURES, _CALLS_PER_CAPTURE = 32, 32
_MOST_VARIANTS, _MOST_SIGNATURES = 16, 64

_lock = threading.RLock()


class _Variants:
    """Of one block, by its class and its arguments' signature."""

    def __init__(self) -> None:
        self._variants: dict[Any, list[Variant]] = {}
        self._calls = self._captures = 0

    def find(self, target: Target, arguments: Arguments, programs: Programs) -> Variant:
        self._calls += 1
        key = type(target.module()), arguments.signature
        if (found := self._current(key, arguments)) is not None:
            return found
        hidden_place(arguments.tensors)
        with _lock:
            return self._current(key, arguments) or self._capture(key, target, arguments, programs)

    def _current(self, key: Any, arguments: Arguments) -> Variant | None:
        for variant in self._variants.get(key, ()):
            guards = variant.guards
            if (
                variant.takes(arguments.shapes)
                and guards.hold_for(arguments.cache)
                and guards.hold()
            ):
                return variant
        return None

    def _capture(
        self, key: Any, target: Target, arguments: Arguments, programs: Programs
    ) -> Variant:
        if self._captures >= _FREE_CAPTURES + self._calls // _CALLS_PER_CAPTURE:
            # One that counts its calls, say, has had the same reason each time.
            last = next((x.reason for x in self._variants.get(key, ())), "")
            self._forget_replaced_objects(keeps_refusals=True)
            raise UnfusableError(last or "what it reads, or its arguments, change too often")
        self._forget_replaced_objects(keeps_refusals=False)
        variant = Variant(target, arguments, programs)
        self._captures += not variant.reason.startswith(RAISED)  # That may be a bad request.
        if len(self._variants) >= _MOST_SIGNATURES:
            self._variants.clear()
        own = [variant, *self._variants.get(key, ())]
        if len(own) > _MOST_VARIANTS:
            own.remove(next((x for x in own[:0:-1] if x.reason), own[-1]))
        self._variants[key] = own
        return variant

    def _forget_replaced_objects(self, keeps_refusals: bool) -> None:
        """A variant for another value of a setting stays, since that value may come back."""
        self._variants = {
            key: [
                x
                for x in own
                if (keeps_refusals and x.reason) or not x.guards.keep_a_replaced_object()
            ]
            for key, own in self._variants.items()
        }

    def release_weights(self, but: Variant) -> None:
        """The others have the codes that these weights had before."""
        for variant in (x for own in [*self._variants.values()] for x in own if x is not but):
            variant.weights = None


def run_fused(patch: Patch, target: Target, args: Any, kwargs: dict[str, Any]) -> Any:
    """The block's result, or UNFUSED."""
    if mode_count() and [type(x) for x in modes()] == [Interceptor]:
        return run_under(None, run_fused, (patch, target, args, kwargs), {})
    if (handler := patch.handler) is None:
        return UNFUSED
    try:
        if reason := _why_not_now(target):
            raise UnfusableError(reason)
        arguments = Arguments(args, kwargs)
        variants = target.state.get("variants") or target.state.setdefault("variants", _Variants())
        variant = variants.find(target, arguments, patch.installation.programs)
        before = variant.weights
        runner, operands, weights, decided = variant.prepare(arguments)
        if weights is not before and before is not None:
            variants.release_weights(but=variant)
    except UnfusableError as error:
        handler.caller.unfused[str(error)] += 1
        return UNFUSED
    result = runner.run(operands, weights, decided)
    handler.caller.block_calls += 1
    handler.caller.notices.met_attention = True
    return result


def _why_not_now(target: Target) -> str | None:
    if NO_KERNELS:
        return NO_KERNELS
    if target.fixed is not None or not target.is_alive():
        return "it has a forward of its own, or that has outlived it"
    if mode_count() or is_traced():
        return "it runs under a tracer or another mode"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    return GRADIENTS if in_forward_differentiation() or in_differentiated_function() else None

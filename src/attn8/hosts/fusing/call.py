"""Decides for each call whether a block runs fused."""

import sys
import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from attn8.backends.cpu import NO_KERNELS
from attn8.blocks import guards
from attn8.blocks.run import Runner, Running, Weights
from attn8.blocks.steps import UnfusableError
from attn8.dispatch.decide import GRADIENTS
from attn8.hosts.fusing.arguments import Arguments, transformers_host
from attn8.hosts.fusing.learn import Variant, is_short, learn
from attn8.hosts.fusing.parts import Parts
from attn8.hosts.patch import Patch, Target
from attn8.intercept.mode import Interceptor, modes, run_under
from attn8.torch_private import (
    global_forward_hooks,
    in_differentiated_function,
    in_forward_differentiation,
    is_traced,
    mode_count,
)
from attn8.weights.coded import CodedWeight
from attn8.weights.decide import why_exact

UNFUSED = object()  # In place of a result.

_MOST_TRACES, _MOST_SIGNATURES = 32, 4096  # Of one kind.
_MOST_KINDS = 256

_lock = threading.RLock()

_Runners = tuple[Runner, Runner | None]  # In stages, and as one call.


@dataclass
class _Kind:
    """What is known of the blocks that have the same classes, attributes and shapes."""

    code: guards.Watch
    traces: int = 0
    # By the arguments' rough signature, and by their own. A string says why there are none.
    variants: dict[Any, list[Variant] | str] = field(default_factory=dict)
    runners: dict[Any, _Runners | str] = field(default_factory=dict)


class _Block:
    """One block as it is now. It is thrown away when anything in it changes."""

    def __init__(self, block: nn.Module, kinds: dict[Any, _Kind]) -> None:
        modules, host = dict(block.named_modules(remove_duplicate=False)), transformers_host()
        containers = [x for module in modules.values() for x in guards.containers_of(module)]
        registries = host.registries() if host else ()
        self._watch = guards.Watch([*containers, *global_forward_hooks, *registries])
        self._kinds, self._reason = kinds, ""
        self._weights: Weights | None = None
        try:
            self._parts = Parts(modules)
            self._kind = self._find_kind(block)
        except UnfusableError as error:
            self._reason = str(error)

    def is_current(self) -> bool:
        return self._watch.holds() and (bool(self._reason) or self._kind.code.holds())

    def _find_kind(self, block: nn.Module) -> _Kind:
        key, kinds = self._parts.kind(), self._kinds
        if (kind := kinds.get(key)) is None or not kind.code.holds():
            if len(kinds) >= _MOST_KINDS:
                kinds.clear()
            kind = kinds[key] = _Kind(guards.watch_code([block, *self._parts.modules.values()]))
        return kind

    def prepare(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """A runner, and then its arguments. Nothing has run if this raises."""
        if self._reason:
            raise UnfusableError(self._reason)
        parts, weights = self._parts, self._weights
        if torch.is_grad_enabled() and any(x.requires_grad for x in parts.tensors.values()):
            raise UnfusableError(GRADIENTS)
        if parts.has_collectors and transformers_host().is_collecting():
            raise UnfusableError("outputs of its parts are wanted")
        arguments = Arguments(args, kwargs, parts.index)
        if weights is None or not weights.are_current():
            self._weights = None
            weights = parts.weights()
            self._kind, self._weights = self._find_kind(block), weights
        runners = self._kind.runners.get(arguments.signature)
        if runners is None:
            with _lock:
                runners = self._runners_for(block, weights, arguments)
        if isinstance(runners, str):
            raise UnfusableError(runners)
        staged, whole = runners
        running = Running(parts.modules, parts.handlers, parts.index, arguments.cache)
        if whole is not None and parts.is_usual and whole.is_ready(arguments.tensors, running):
            return whole, arguments.tensors, weights, running
        running.modules = parts.modules | {"": block}
        return staged, arguments.tensors, weights, running

    def _runners_for(self, block: nn.Module, weights: Weights, arguments: Arguments) -> Any:
        kind, first = self._kind, arguments.first
        hidden = None if first is None else arguments.tensors[first]
        key = arguments.rough_signature, hidden is not None and is_short(hidden)
        variants = _why_slower(hidden, weights) or kind.variants.setdefault(key, [])
        found: Any = variants
        if not isinstance(variants, str):
            found = next((x[1:] for x in variants if x.takes(arguments.tensors)), None)
        if found is None and kind.traces >= _MOST_TRACES:
            found = "its arguments vary too much"
        if found is None:
            kind.traces += 1
            try:
                variant = learn(block, self._parts, weights, arguments)
                found, kind.variants[key] = variant[1:], [*variants, variant]
            except UnfusableError as error:
                found = kind.variants[key] = str(error)
        if len(kind.runners) >= _MOST_SIGNATURES:
            kind.runners.clear()
        kind.runners[arguments.signature] = found
        return found


def _why_slower(hidden: torch.Tensor | None, weights: Weights) -> str | None:
    if hidden is None or any(type(x.weight) is CodedWeight for x in weights.layers.values()):
        return None
    return why_exact(hidden.shape[:2].numel(), sys.maxsize, hidden.dtype, weights.isa, None)


def run_fused(patch: Patch, target: Target, args: Any, kwargs: dict[str, Any]) -> Any:
    """The block's result, or UNFUSED."""
    if mode_count() and [type(x) for x in modes()] == [Interceptor]:
        return run_under(None, run_fused, (patch, target, args, kwargs), {})
    assert patch.handler is not None
    module, caller = target.module(), patch.handler.caller
    try:
        if reason := _why_not_now():
            raise UnfusableError(reason)
        block = target.state.get("block")
        if block is None or not block.is_current():
            block = target.state["block"] = _Block(module, patch.installation.kinds)
        runner, *given = block.prepare(module, args, kwargs)
    except UnfusableError as error:
        caller.unfused[str(error)] += 1
        return UNFUSED
    result = runner.run(*given, True)
    caller.block_calls += 1
    caller.notices.met_attention = True
    return result


def _why_not_now() -> str | None:
    if NO_KERNELS:
        return NO_KERNELS
    if mode_count() or is_traced():
        return "it runs under a tracer or another mode"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    return GRADIENTS if in_forward_differentiation() or in_differentiated_function() else None

"""Decides for each turn of a loop whether it and the next ones run as one program."""

import copy
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import islice
from types import MethodType
from typing import Any

from torch import nn

from attn8.blocks.errors import UnfusableError
from attn8.blocks.guards import Guards
from attn8.hosts.fusing.call import is_only_intercepted, why_not_now
from attn8.hosts.fusing.loops import Body, with_loops
from attn8.hosts.fusing.stack import LoopArguments, Stack
from attn8.hosts.fusing.variants import MOST_SIGNATURES, Variants, capturing
from attn8.hosts.patch import Forward, Target
from attn8.intercept.mode import run_under
from attn8.torch_private import REPLICATE

# Joining blocks takes as long as several calls, so a kind of call must have come this often.
CALLS_BEFORE = 2

_ALL = float("inf")
# Reading ahead in a copy of one of these has no effect.
_CONTAINERS: list[Any] = [[], (), range(0), {}, {}.values(), {}.items(), OrderedDict()]
_PLAIN = {type(iter(x)) for x in _CONTAINERS}

_copies: weakref.WeakKeyDictionary[type, tuple[Any, Guards, Any]] = weakref.WeakKeyDictionary()


class WithLoops:
    """For a target, whose forward it gives with its loops rewritten once they are worth it."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def forward(self) -> Forward:
        target = self._target
        if (calls := target.state.get("calls", 0)) < CALLS_BEFORE or target.fixed is not None:
            target.state["calls"] = calls + 1
            return target.forward()
        forward = (kind := type(module := target.module())).forward
        known = _copies.get(kind)
        if known is None or known[0] is not forward or not known[1].hold():
            with capturing():
                if _copies.get(kind) is known:  # Or else another thread has been first.
                    own = with_loops(forward, Loop, guards := Guards())
                    guards.close()
                    _copies[kind] = forward, guards, own
                known = _copies[kind]
        return MethodType(known[2] or known[0], module)


class Loop:
    """What a rewritten loop calls. All modules of its class share it."""

    variables = locals

    def __init__(self, body: Body) -> None:
        self.body = body

    def start(self, module: Any, items: Any) -> "Turns":
        return Turns(self, module, iter(items))

    @staticmethod
    def to_slice(items: Any) -> Any:
        """A slice of a ModuleList is a new module, which takes longer to make than to run."""
        return [*items] if type(items) is nn.ModuleList else items


class Turns:
    """Of one run of a loop."""

    __slots__ = ("_loop", "_module", "_next", "_offered", "items")

    def __init__(self, loop: Loop, module: Any, items: Iterator[Any]) -> None:
        self._loop, self._module, self.items = loop, module, items
        self._next = 0
        self._offered: float = 0  # The turns before this one run as the host wrote them.

    def run(self, item: Any, variables: dict[str, Any]) -> Any:
        """What this turn and maybe later ones assign, whose items it then takes. Or else None."""
        turn, self._next = self._next, self._next + 1
        if turn < self._offered:
            return None
        if is_only_intercepted():
            return run_under(None, self._joined, (turn, item, variables), {})
        return self._joined(turn, item, variables)

    def _joined(self, turn: int, item: Any, variables: dict[str, Any]) -> Any:
        module, body, self._offered = self._module, self._loop.body, _ALL
        target = getattr(module, "__dict__", {}).get(REPLICATE)
        if type(target) is not Target or why_not_now(target):
            return None
        state = target.state.get(self._loop) or target.state.setdefault(self._loop, (Counter(), {}))
        seen, by_turn = state
        try:
            arguments = LoopArguments((), {x: variables[x] for x in body.reads if x in variables})
            if turn == 0 and seen[arguments.signature] < CALLS_BEFORE:
                if len(seen) >= MOST_SIGNATURES:
                    seen.clear()
                seen[arguments.signature] += 1
                return None
            arguments.items = (item, *_copy(self.items))
            variants = by_turn.get(turn) or by_turn.setdefault(turn, Variants())
            stack: Any = variants.find(
                type(module), arguments, lambda: Stack(body, module, arguments, variants)
            )
            self._offered = turn + stack.turns
            assigned = stack.run(arguments, variants.release_weights)
        except UnfusableError:
            return None
        stack.tally.pending += 1
        self._next = turn + stack.turns
        next(islice(self.items, stack.turns - 1, stack.turns - 1), None)
        return assigned


def _copy(items: Any) -> Iterator[Any]:
    kind = type(items)
    if kind is enumerate:
        inner, count = items.__reduce__()[1]
        return enumerate(_copy(inner), count)
    if kind is zip:
        return zip(*map(_copy, items.__reduce__()[1]), strict=False)
    if kind not in _PLAIN:
        raise UnfusableError("its items cannot be read ahead")
    return copy.copy(items)  # type: ignore[no-any-return]

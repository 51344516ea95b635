"""Captures a block for one kind of call, and checks the result against its own code."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn8.blocks.capture import natives
from attn8.blocks.capture.proxies import target_of
from attn8.blocks.capture.reader import Reader
from attn8.blocks.capture.recorder import Recorder, Rule
from attn8.blocks.capture.sizes import Sizes, tester
from attn8.blocks.check import Replay, check
from attn8.blocks.compiled import Compiled, compiled
from attn8.blocks.errors import UnfusableError, failing_closed
from attn8.blocks.guards import Guards
from attn8.blocks.long_attention import decisions
from attn8.blocks.run import MISFIT
from attn8.blocks.weights import LiveWeights
from attn8.dispatch.decide import GRADIENTS
from attn8.hosts.fusing import modules
from attn8.hosts.fusing.arguments import Arguments, transformers_host
from attn8.hosts.patch import Target
from attn8.intercept.handler import Handler
from attn8.weights.coded import CodedWeight
from attn8.weights.decide import why_exact

Programs = dict[
    str, Compiled | str
]  # By the text of their graph. A string says why there are none.

# Up to here, attention is an exact step of the one native call. It is too short for 8 bits.
_MOST_SHORT_TOKENS = 15
_MOST_GRAPHS = 256


class Variant:
    """Programs for one kind of call, or the reason that there are none, while its guards hold."""

    def __init__(self, arguments: Arguments, capture: Callable[[Recorder], Compiled]) -> None:
        self.guards, self.reason = Guards(), ""
        self.weights: LiveWeights | None = None
        recorder = Recorder(Sizes(), self.guards, arguments.tensors)
        try:
            with failing_closed():
                self.programs = capture(recorder)
        except UnfusableError as error:
            self.reason = str(error)
        self.guards.close()
        if not (self.reason or self.guards.hold()):
            self.reason = "it reads something that is different each time"
        self.takes = tester(recorder.sizes.test())
        self.bound = [] if self.reason else recorder.bound
        self.hidden = recorder.hidden
        self._has_floats_only = not any(type(x) is CodedWeight for x in self.bound)
        self._tensors = [x for x in self.bound if isinstance(x, Tensor)]
        self._of_host = [x for x in self.bound if hasattr(type(x), "may_need_gradients")]
        methods = [x.method for x in self.bound if isinstance(x, Handler)]
        self._short_attention_is_exact = all(
            x.backend is None and x.precision != "fp8" for x in methods
        )

    def suits(self, arguments: Arguments) -> bool:
        guards = self.guards
        return self.takes(arguments.shapes) and guards.hold_for(arguments.cache) and guards.hold()

    def run(self, arguments: Arguments, on_new_weights: Callable[["Variant"], None]) -> Any:
        """Nothing has run if this raises UnfusableError."""
        if self.reason:
            raise UnfusableError(self.reason)
        if torch.is_grad_enabled() and self._needs_gradients(arguments.cache):
            raise UnfusableError(GRADIENTS)
        operands = [*arguments.tensors, arguments.cache, *self.bound]
        (staged, whole), weights = self.programs, self.weights
        if weights is None or not weights.are_current():
            if weights is not None:
                on_new_weights(self)
            self.weights = None
            own = [None] * (len(operands) - len(self.bound)) + self.bound
            self.weights = weights = LiveWeights(own, self.programs.stages)
        hidden, (batch, tokens, _) = operands[self.hidden], arguments.shapes[self.hidden]
        if self._has_floats_only:  # noqa: SIM102
            if reason := why_exact(batch * tokens, sys.maxsize, hidden.dtype, weights.isa, None):
                raise UnfusableError(reason)
        if whole and (registers := whole.with_cache(operands)) is not None:
            is_short = tokens <= _MOST_SHORT_TOKENS and self._short_attention_is_exact
            decided = [] if is_short else decisions(whole.program, registers, hidden)
            if is_short or decided:  # noqa: SIM102
                if (result := whole.run(registers, weights, decided)) is not MISFIT:
                    return result
        if staged is None:
            raise UnfusableError("its blocks need Python")
        return staged.run(staged.registers(operands), weights)

    def _needs_gradients(self, cache: Any) -> bool:
        return any(x.requires_grad for x in self._tensors) or any(
            x.may_need_gradients(cache) for x in self._of_host
        )


def of_block(target: Target, arguments: Arguments, known: Programs) -> Variant:
    def capture(recorder: Recorder) -> Compiled:
        _capture(recorder, target, arguments)
        return _checked_programs(recorder, target, arguments, known)

    return Variant(arguments, capture)


def _capture(recorder: Recorder, target: Target, arguments: Arguments) -> None:
    block, cache = target.module(), None

    def apply(rule: Rule, *args: Any) -> Any:
        return reader.show(rule(recorder, *target_of(args)))

    def is_shown_as_is(x: Any) -> bool:
        return natives.is_pure(x) or (x is cache and x is not None)

    reader = Reader(recorder, block, is_shown_as_is, modules.substitute)
    try:
        if arguments.cache is not None:
            cache = transformers_host().CacheProxy(arguments.cache, apply, recorder)
        args, kwargs = arguments.replaced(recorder.inputs, cache)
        kwargs = {name: reader.show(x) for name, x in kwargs.items()}
        result = modules.run_forward(reader, block, reader.show(args), kwargs)
        reader.finish()
        recorder.graph.result = recorder.exported(target_of(result))
    finally:
        reader.close()


def _checked_programs(
    recorder: Recorder, target: Target, arguments: Arguments, known: Programs
) -> Compiled:
    def run(replay: Replay) -> Any:
        cache = None
        if arguments.cache is not None:
            cache = transformers_host().CacheProxy(arguments.cache, replay.apply, replay.recorder)
        forward = modules.unpatched_copy(target.module(), replay)
        args, kwargs = arguments.replaced(replay.tensors, cache)
        with replay:
            return forward(*args, **kwargs)

    if (programs := known.get(text := str(recorder.graph))) is not None:
        if isinstance(programs, str):
            raise UnfusableError(programs)
        check(recorder, run, None)
        return programs
    if len(known) >= _MOST_GRAPHS:
        known.clear()
    try:
        programs = compiled(recorder.graph, recorder.hidden)
    except UnfusableError as error:
        known[text] = str(error)
        raise
    check(recorder, run, programs)
    known[text] = programs
    return programs

"""Captures a block for one kind of call, and checks the result against its own code."""

import sys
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
from attn8.blocks.long_attention import Decided, decided_for_the_kernel
from attn8.blocks.run import Runner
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
_MOST_SHORT_TOKENS, _MOST_SHORT_ROWS = 15, 256
_MOST_GRAPHS = 256


class Variant:
    """A block's programs, or the reason that it has none, for as long as its guards hold."""

    def __init__(self, target: Target, arguments: Arguments, known: Programs) -> None:
        self.guards, self.reason = Guards(), ""
        self.weights: LiveWeights | None = None
        recorder = Recorder(Sizes(), self.guards, arguments.tensors)
        try:
            with failing_closed():
                _capture(recorder, target, arguments)
                self._programs = _checked_programs(recorder, target, arguments, known)
        except UnfusableError as error:
            self.reason = str(error)
        self.guards.close()
        if not (self.reason or self.guards.hold()):
            self.reason = "it reads something that is different each time"
        self.takes = tester(recorder.sizes.test())
        self._bound = [] if self.reason else recorder.bound
        self._hidden = recorder.hidden
        self._has_floats_only = not any(type(x) is CodedWeight for x in self._bound)
        self._tensors = [x for x in self._bound if isinstance(x, Tensor)]
        self._of_host = [x for x in self._bound if hasattr(type(x), "may_need_gradients")]
        methods = [x.method for x in self._bound if isinstance(x, Handler)]
        self._short_attention_is_exact = all(
            x.backend is None and x.precision != "fp8" for x in methods
        )

    def prepare(self, arguments: Arguments) -> tuple[Runner, list[Any], LiveWeights, list[Decided]]:
        """A runner and its arguments. Nothing has run if this raises."""
        if self.reason:
            raise UnfusableError(self.reason)
        if torch.is_grad_enabled() and self._needs_gradients(arguments.cache):
            raise UnfusableError(GRADIENTS)
        operands = [*arguments.tensors, arguments.cache, *self._bound]
        (staged, whole), weights = self._programs, self.weights
        if weights is None or not weights.are_current():
            self.weights = None
            own = [None] * (len(operands) - len(self._bound)) + self._bound
            self.weights = weights = LiveWeights(own, staged.program.stages)
        batch, tokens, _ = arguments.shapes[self._hidden]
        if self._has_floats_only:
            dtype = operands[self._hidden].dtype
            if reason := why_exact(batch * tokens, sys.maxsize, dtype, weights.isa, None):
                raise UnfusableError(reason)
        is_short = tokens <= _MOST_SHORT_TOKENS and batch * tokens <= _MOST_SHORT_ROWS
        if whole and is_short and self._short_attention_is_exact and whole.is_ready(operands):
            return whole, operands, weights, []
        decided = whole and decided_for_the_kernel(whole.program, operands, operands[self._hidden])
        if whole and decided and whole.is_ready(operands):
            return whole, operands, weights, decided
        return staged, operands, weights, []

    def _needs_gradients(self, cache: Any) -> bool:
        return any(x.requires_grad for x in self._tensors) or any(
            x.may_need_gradients(cache) for x in self._of_host
        )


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
        host, cache = transformers_host(), None
        if arguments.cache is not None:
            cache = host.CacheProxy(arguments.cache, replay.apply, replay.recorder)
        forward = modules.unpatched_copy(target.module(), host.for_copies(replay) if host else {})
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

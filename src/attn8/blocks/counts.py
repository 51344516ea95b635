"""What `stats` and `record` learn of the layers inside a native call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from attn8.blocks.long_attention import Decided
from attn8.blocks.program import NativeCall
from attn8.blocks.steps import AttentionOperands, LinearOperands, Register
from attn8.dispatch import record
from attn8.dispatch.caller import Tally, this_thread
from attn8.dispatch.decide import TOO_FEW_QUERIES
from attn8.intercept.handler import Handler
from attn8.spec.weight_format import Form


class Size(NamedTuple):
    batch: int
    tokens: int
    keys: dict[Register, int]  # Of each layer of the cache.


class Counts:
    """Of one native call, on one set of operands."""

    def __init__(self, call: NativeCall, operands: list[Any]) -> None:
        layers = [operands[x.setting.number].caller for stage in call.stages for x in stage.layers]
        self._handlers = [operands[x.number] for stage in call.stages for x in stage.handlers]
        short = [(x.caller, _short_reason(x)) for x in self._handlers if x is not None]
        self._linear, self._short = Tally(linear=layers), Tally(short=short)
        self._notices = {x.notices for x, _ in short}

    def add(self, decided: Sequence[Decided]) -> None:
        self._linear.pending += 1
        for handler, (decision, _) in zip(self._handlers, decided, strict=False):
            handler.caller.count(decision.reason)
        if not decided:
            self._short.pending += 1
            this_thread.calls += len(self._handlers)
            for notices in self._notices:
                notices.met_attention = True


def _short_reason(handler: Handler) -> str:
    return record.BY_CHOICE if handler.method.precision == "exact" else TOO_FEW_QUERIES


def list_calls(
    call: NativeCall, registers: list[Any], isa: str, size: Size, widened: list[int],
    decided: Sequence[Decided],
) -> None:  # fmt: skip
    batch, tokens, keys = size
    counts = dict(zip((x for stage in call.stages for x in stage.layers), widened, strict=True))
    decisions = iter(decided)
    for step in (x for stage in call.stages for x in stage.noted):
        if isinstance(own := step.uses, LinearOperands):
            precision, caller = registers[own.setting.number]
            form = Form.of(registers[own.weight.number], own.transposed, False)
            shapes = (1, 1, batch * tokens, step.width), (1, 1, *form[:2]), ()
            rest = caller.name, "linear", counts[own]
            record.note(record.Call("cpu", precision, None, isa, *shapes, *rest))
        elif isinstance(own, AttentionOperands) and (handler := registers[own.handler.number]):
            if (decision := next(decisions, None)) is not None:
                record.note(record.call_of(*decision, handler.caller.name))
                continue
            key = batch, own.key_heads, keys[own.tensors[0]] if own.tensors else tokens, step.width
            operands = (batch, step.groups, tokens, step.width), key, key
            tolerance = handler.method.tolerance
            record.record_exact(_short_reason(handler), operands, handler.caller, tolerance)

"""What `stats` and `record` learn of the layers inside a native call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from attn8.blocks.long_attention import Decided
from attn8.blocks.program import NativeCall
from attn8.blocks.steps import AttentionOperands, LinearOperands, Register
from attn8.dispatch import record
from attn8.dispatch.caller import Caller
from attn8.dispatch.decide import TOO_FEW_QUERIES
from attn8.intercept.handler import Handler
from attn8.spec.weight_format import Form


class Size(NamedTuple):
    batch: int
    tokens: int
    keys: dict[Register, int]  # Of each layer of the cache.


def count(
    call: NativeCall, registers: list[Any], layers: list[Caller], decided: Sequence[Decided]
) -> None:
    for caller in layers:
        caller.linear_calls += 1
    handlers = [registers[number] for stage in call.stages for (number,) in stage.handlers]
    for handler, (decision, _) in zip(handlers, decided, strict=False):
        handler.caller.count(decision.reason)
    for handler in () if decided else filter(None, handlers):
        record.count_short(_short_reason(handler), handler.caller)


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

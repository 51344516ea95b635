"""Runs a program on one block's operands."""

import functools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from attn8.backends.cpu import machine
from attn8.backends.cpu.precisions import native_precision
from attn8.blocks.graph import BATCH, TOKENS
from attn8.blocks.guards import CONSTANTS
from attn8.blocks.long_attention import Decided
from attn8.blocks.program import Program, Stage
from attn8.blocks.steps import (
    ALL_TOKENS,
    AttentionOperands,
    LinearOperands,
    PythonCall,
    Register,
    View,
)
from attn8.blocks.weights import Weights
from attn8.dispatch import record
from attn8.dispatch.decide import TOO_FEW_QUERIES
from attn8.intercept.handler import Handler
from attn8.spec.weight_format import Form

Getter = Callable[[list[Any]], Any]


class Runner:
    """A program, with the lookups of its arguments worked out."""

    def __init__(self, program: Program, hidden: int) -> None:
        """`hidden` is the place of the hidden states among the operands."""
        self.program, self._hidden = program, hidden
        self._parts: list[tuple[Any, Any]] = [
            (x, self._getter(x.arguments) if isinstance(x, PythonCall) else None)
            for x in program.parts
        ]
        self._conditions = [(x.function, self._getter(x.arguments)) for x in program.conditions]
        self._result = self._getter(program.result)

    def _getter(self, nest: Any) -> Getter:
        if isinstance(nest, Register):
            return itemgetter(nest.number)
        if isinstance(nest, View):
            slot = nest.value.slot
            register = slot.source or self.program.stored[slot, nest.dtype]
            return functools.partial(_view, register.number, *nest.value[1:])
        if _is_constant(nest):
            return lambda _: nest
        if type(nest) is dict:
            own = {key: self._getter(x) for key, x in nest.items()}
            return lambda registers: {key: get(registers) for key, get in own.items()}
        kind, items = type(nest), [*map(self._getter, nest)]
        return lambda registers: kind([get(registers) for get in items])

    def is_ready(self, operands: list[Any]) -> bool:
        for function, arguments in self._conditions:  # noqa: SIM110  A generator takes longer.
            if not function(*arguments(operands)):
                return False
        return True

    def run(
        self, operands: list[Any], weights: Weights, decided: Sequence[Decided] = (),
        counts: bool = True,
    ) -> Any:  # fmt: skip
        """The operands are the call's tensors, its cache, and what is bound to the graph.

        Steps of attention are exact, unless each has been decided for the kernel.
        """
        precisions = [native_precision(x.precision) for x, _ in decided] if decided else ()
        registers = operands + [None] * (self.program.registers - len(operands))
        hidden = operands[self._hidden]
        batch, threads = hidden.shape[0], machine.threads()
        for part, arguments in self._parts:
            if arguments is not None:
                results = part.function(*arguments(registers))
                for register, result in zip(part.results, results, strict=False):
                    registers[register.number] = result
                continue
            tokens = registers[part.sequence.number].shape[1]
            for number, width, dtype in part.outputs:
                registers[number] = hidden.new_empty((batch, tokens, width), dtype=dtype)
            given = [to_dlpack(registers[number]) for (number,) in part.tensors]
            native, callers = weights.bound(part)
            widened = native.run(given, batch, tokens, precisions, threads)
            if counts:
                for caller in callers:
                    caller.linear_calls += 1
                for number in part.handlers:
                    if decided:
                        registers[number].caller.count(None)
                    elif (handler := registers[number]) is not None:
                        record.count_short(_short_reason(handler), handler.caller)
                if record.recorders.open:
                    _record(part, weights.isa, registers, (batch, tokens), widened, iter(decided))
        return self._result(registers)


def _is_constant(nest: Any) -> bool:
    """A list or a dict is not, since its receiver may change it."""
    return all(map(_is_constant, nest)) if type(nest) is tuple else type(nest) in CONSTANTS


def _short_reason(handler: Handler) -> str:
    return record.BY_CHOICE if handler.method.precision == "exact" else TOO_FEW_QUERIES


def _record(
    stage: Stage,
    isa: str,
    registers: list[Any],
    size: tuple[int, int],
    widened: list[int],
    decided: Iterator[Decided],
) -> None:
    batch, tokens = size
    for step in stage.noted:
        if isinstance(own := step.uses, LinearOperands):
            precision, caller = registers[own.setting.number]
            form = Form.of(registers[own.weight.number], own.transposed, False)
            shapes = (1, 1, batch * tokens, step.width), (1, 1, *form[:2]), ()
            count = widened[stage.layers.index(own)]
            record.note(
                record.Call("cpu", precision, None, isa, *shapes, caller.name, "linear", count)
            )
        elif isinstance(own, AttentionOperands) and (handler := registers[own.handler.number]):
            if (call := next(decided, None)) is not None:
                record.note(record.call_of(*call, handler.caller.name))
                continue
            keys = [registers[x.number] for x in own.tensors]
            keys = keys or [(batch, own.key_heads, tokens, step.width)] * 2
            operands = (batch, step.groups, tokens, step.width), *keys
            tolerance = handler.method.tolerance
            record.record_exact(_short_reason(handler), operands, handler.caller, tolerance)


def _view(register: int, axes: tuple[Any, ...], offset: int, registers: list[Any]) -> Tensor:
    rows: Tensor = registers[register]
    geometry = _geometry(axes, *rows.shape)
    return rows if geometry is None else rows.as_strided(geometry[0], geometry[1], offset)


@functools.lru_cache(maxsize=1024)
def _geometry(axes: tuple[Any, ...], batch: int, tokens: int, width: int) -> Any:
    """None for the whole tensor."""
    if axes == (BATCH, TOKENS, (width, 1)):
        return None
    known = {
        BATCH: (batch, tokens * width),
        TOKENS: (tokens, width),
        ALL_TOKENS: (batch * tokens, width),
    }
    return tuple(zip(*(known.get(x, x) for x in axes), strict=True))

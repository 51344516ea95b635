"""Runs a program on the operands of a block, or of a stack of them."""

import functools
import threading
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from attn8.backends.cpu import machine
from attn8.backends.cpu.precisions import native_precision
from attn8.blocks import counts
from attn8.blocks.graph import BATCH, TOKENS
from attn8.blocks.guards import CONSTANTS
from attn8.blocks.long_attention import Decided, key_counts
from attn8.blocks.program import NativeCall, Program, Stage
from attn8.blocks.steps import ALL_TOKENS, Register, View
from attn8.blocks.weights import Weights
from attn8.dispatch.record import recorders

Getter = Callable[[list[Any]], Any]

MISFIT = object()  # In place of a result. Nothing has run.


class _Padding(threading.local):
    is_unseen = False  # While it is, padded tokens may be skipped, and then give NaN.
    calls = 0  # The native ones that had this leave.


padding = _Padding()


class Runner:
    """A program, with the lookups of its arguments worked out."""

    def __init__(self, program: Program, hidden: int) -> None:
        """`hidden` is the place of the hidden states among the operands."""
        self.program, self._hidden = program, hidden
        self._parts: list[tuple[Any, Any, Any]] = []  # With its arguments, and what it allocates.
        parts: Any
        for _, parts in groupby(program.parts, lambda x: x.sequence if type(x) is Stage else x):
            if type((parts := list(parts))[0]) is Stage:
                self._parts.append(self._native_call(parts))
            else:
                self._parts.append((parts[0], self._getter(parts[0].arguments), None))
        self._caches = [(x[0].number, x[1].number, x[2], x[3].number) for x in program.caches]
        self._result = self._getter(program.result)

    def _native_call(self, stages: list[Stage]) -> tuple[NativeCall, list[int], list[Any]]:
        of_caches = [x for use in self.program.caches for x in (use.keys, use.values)]
        tensors = [*dict.fromkeys([*of_caches, *(x for stage in stages for x in stage.tensors)])]
        outputs = [*dict.fromkeys(x for stage in stages for x in stage.outputs)]
        return NativeCall(stages, tensors), [x.number for x in tensors], outputs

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

    def registers(self, operands: list[Any]) -> list[Any]:
        """The operands are the call's tensors, its cache, and what is bound to the graph."""
        return operands + [None] * (self.program.registers - len(operands))

    def with_cache(self, operands: list[Any]) -> list[Any] | None:
        """The registers, with the cache's keys and values. None if steps cannot work on those."""
        registers = self.registers(operands)
        batch = operands[self._hidden].shape[0]
        for layer, cache, appended, keys in self._caches:
            if (held := operands[layer].held(operands[cache], batch, appended)) is None:
                return None
            registers[keys : keys + 2] = held
        return registers

    def run(
        self, registers: list[Any], weights: Weights, decided: Sequence[Decided] = (),
        is_counted: bool = True,
    ) -> Any:  # fmt: skip
        """Steps of attention are exact, unless each has a decision. The result may be MISFIT."""
        precisions = [native_precision(x.precision) if x.backend else None for x, _ in decided]
        hidden, skips = registers[self._hidden], padding.is_unseen
        batch, threads = hidden.shape[0], machine.threads()
        for part, arguments, outputs in self._parts:
            if outputs is None:
                results = part.function(*arguments(registers))
                for register, result in zip(part.results, results, strict=False):
                    registers[register.number] = result
                continue
            tokens = registers[part.stages[0].sequence.number].shape[1]
            for (number,), width, dtype in outputs:
                registers[number] = hidden.new_empty((batch, tokens, width), dtype=dtype)
            given = [
                to_dlpack(x) if isinstance(x, Tensor) else x
                for number in arguments
                if (x := registers[number]) is not None
            ]
            keys = key_counts(self.program, registers, tokens) if recorders.open else None
            native, counter = weights.bound(part)
            if (widened := native.run(given, batch, tokens, precisions, skips, threads)) is None:
                if not any(stage.handlers for stage in part.stages):
                    raise ValueError("a tensor does not fit its fused block")
                return MISFIT
            if skips:
                padding.calls += 1
            if is_counted:
                counter.add(decided)
                if keys is not None:
                    size = counts.Size(batch, tokens, keys)
                    counts.list_calls(part, registers, weights.isa, size, widened, decided)
        return self._result(registers)


def _is_constant(nest: Any) -> bool:
    """A list or a dict is not, since its receiver may change it."""
    return all(map(_is_constant, nest)) if type(nest) is tuple else type(nest) in CONSTANTS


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

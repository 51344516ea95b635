"""Runs a program on one block's weights."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from attn8.backends.cpu import _native, machine
from attn8.backends.cpu.backend import capsule
from attn8.blocks.program import Program, Stage
from attn8.blocks.steps import ALL_TOKENS, BATCH, TOKENS, Call, Op, Register, UnfusableError, View
from attn8.blocks.trace import PLAIN
from attn8.dispatch import record
from attn8.dispatch.caller import Caller
from attn8.dispatch.decide import TOO_FEW_QUERIES
from attn8.intercept.handler import Handler
from attn8.spec.recipe import LINEAR_NOISE_LIMITS
from attn8.torch_private import is_unwritten, storage_address
from attn8.weights.coded import CodedWeight
from attn8.weights.decide import WRITABLE_BY_OTHERS
from attn8.weights.format import DTYPES, Form
from attn8.weights.mirror import Mirror

Getter = Callable[[list[Any]], Any]

_shape_and_type, _codes = attrgetter("shape", "dtype"), attrgetter("codes")


class Layer:
    """A linear layer of a block, by the module that holds its weight and bias."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, transposed: bool, precision: str, caller: Caller
    ) -> None:
        self.weight, self.bias, self.transposed = weight, bias, transposed
        self.precision, self.caller = precision, caller
        self.form = Form.of(weight, transposed, False)


class Weights:
    """Where the numbers of one block lie. Native stages hold only their addresses."""

    def __init__(self, layers: dict[str, Layer], others: dict[str, Tensor]) -> None:
        self.layers, self._others, self.isa = layers, others, machine.selected()
        self._coded = [x.weight for x in layers.values() if type(x.weight) is CodedWeight]
        self._mirrored = [x.weight for x in layers.values() if type(x.weight) is not CodedWeight]
        self._held = {name: _codes_of(layer) for name, layer in layers.items()}
        biases = [x.bias for x in layers.values() if x.bias is not None]
        self._plain = [*self._mirrored, *biases, *others.values()]
        self._storages = [x.untyped_storage() for x in (*self._plain, *map(_codes, self._coded))]
        if {*self._storages[: len(self._mirrored)]} & {*self._storages[len(self._mirrored) :]}:
            raise UnfusableError("its weights share memory with its biases")
        self._layout, self._changes = self._read(), Mirror.changes
        self._stages: dict[Stage, tuple[Any, list[Caller]]] = {}

    def _read(self) -> list[Any]:
        tensors = [*self._plain, *map(_codes, self._coded)]
        return [
            *map(storage_address, tensors),
            *map(Tensor.storage_offset, tensors),
            *map(Tensor.stride, tensors),
            *map(_shape_and_type, self._plain + self._coded),
        ]

    def are_current(self) -> bool:
        return (
            self._read() == self._layout
            and all(map(is_unwritten, self._mirrored))
            and (self._changes == Mirror.changes or self._have_the_same_codes())
            and self.isa == machine.selected()
        )

    def _have_the_same_codes(self) -> bool:
        """Another use of a weight may have noticed a write, and marked it again."""
        changes = Mirror.changes
        for name, layer in self.layers.items():
            if type(layer.weight) is not CodedWeight:
                entry = Mirror.entry(layer.weight, layer.form, False)
                if entry is None or entry.codes is not self._held[name][0]:
                    return False
        self._changes = changes
        return True

    def bound(self, stage: Stage) -> tuple["_native.Stage", list[Caller]]:
        """The stage on these weights, and the counts of its linear layers."""
        if stage not in self._stages:
            layers = [
                (*map(capsule, (*self._held[name], x.bias)), LINEAR_NOISE_LIMITS[x.precision])
                for name in stage.layers
                for x in [self.layers[name]]
            ]
            weights = [capsule(self._others[name].detach().view(-1)) for name in stage.weights]
            native = _native.Stage(self.isa, stage.steps, stage.sizes, layers, weights)  # type: ignore[arg-type]
            self._stages[stage] = native, [self.layers[name].caller for name in stage.layers]
        return self._stages[stage]


def _codes_of(layer: Layer) -> tuple[Tensor, Tensor | None]:
    weight, bias = layer.weight, layer.bias
    is_plain = bias is None or (type(bias) is nn.Parameter and bias.shape == layer.form[:1])
    if not (
        is_plain and weight.is_cpu and weight.dtype in DTYPES and (bias is None or bias.is_cpu)
    ):
        raise UnfusableError("a linear layer is not plain floats on the CPU")
    if type(weight) is CodedWeight:
        codes = weight.matrix_codes(layer.transposed)
        if codes is None or weight.form.centred:
            raise UnfusableError("a weight was coded for another use")
        return codes, None
    if (entry := Mirror.entry(weight, layer.form, False)) is None:
        raise UnfusableError(WRITABLE_BY_OTHERS)
    return entry.codes, entry.floats


class Running:
    """What the calls of a block see: its modules and their handlers, and this call's cache."""

    __slots__ = ("cache", "handlers", "index", "modules")

    def __init__(
        self, modules: dict[str, Any], handlers: dict[str, Handler], index: Any, cache: Any
    ) -> None:
        self.modules, self.handlers, self.index, self.cache = modules, handlers, index, cache


class Runner:
    """A program, with the lookups of its arguments worked out."""

    def __init__(self, program: Program, first: int) -> None:
        """`first` is the register whose first axis is the batch."""
        self._stored, self._first, self._size = program.stored, first, program.registers
        self._parts: list[tuple[Any, Any]] = [
            (x, [self._getter(y) for y in x.arguments] if isinstance(x, Call) else None)
            for x in program.parts
        ]
        self._conditions = [x for x in self._parts if x[1] is not None and x[0].is_ready]
        self._result = self._getter(program.result)

    def _getter(self, nest: Any) -> Getter:
        if isinstance(nest, Register):
            return lambda registers: registers[nest.number]
        if isinstance(nest, View):
            return functools.partial(
                _view, self._stored[nest.value.slot, nest.dtype], *nest.value[1:]
            )
        if _is_constant(nest):
            return lambda _: nest
        if type(nest) is dict:
            own = {key: self._getter(x) for key, x in nest.items()}
            return lambda registers: {key: get(registers) for key, get in own.items()}
        if type(nest) in (tuple, list):
            kind, items = type(nest), [*map(self._getter, nest)]
            return lambda registers: kind([get(registers) for get in items])
        return lambda registers: nest.at_run_time(registers[-1])

    def is_ready(self, tensors: list[Tensor], running: Running) -> bool:
        registers = [*tensors, running]
        for call, getters in self._conditions:
            if not call.is_ready(running, *[get(registers) for get in getters]):
                return False
        return True

    def run(self, tensors: list[Tensor], weights: Weights, running: Running, counts: bool) -> Any:
        registers: list[Any] = [*tensors, *[None] * (self._size - len(tensors)), running]
        first = tensors[self._first]
        batch, threads = first.shape[0], machine.threads()
        for part, getters in self._parts:
            if getters is not None:
                results = part.function(running, *[get(registers) for get in getters])
                for register, result in zip(part.results, results, strict=False):
                    registers[register.number] = result
                continue
            tokens = registers[part.sequence.number].shape[1]
            for number, width, dtype in part.outputs:
                registers[number] = first.new_empty((batch, tokens, width), dtype=dtype)
            given = [to_dlpack(registers[number]) for number in part.tensors]
            native, callers = weights.bound(part)
            widened = native.run(given, batch, tokens, threads)
            if counts:
                _count(part, callers, running)
                if record.recorders.open:
                    _record(part, weights, running, registers, (batch, tokens), widened)
        return self._result(registers)


def _is_constant(nest: Any) -> bool:
    """A list or a dict is not, since its receiver may change it."""
    return all(map(_is_constant, nest)) if type(nest) is tuple else type(nest) in PLAIN


def _short_reason(handler: Handler) -> str:
    return record.BY_CHOICE if handler.method.precision == "exact" else TOO_FEW_QUERIES


def _count(stage: Stage, callers: list[Caller], running: Running) -> None:
    for caller in callers:
        caller.linear_calls += 1
    for name in stage.attending:
        if (handler := running.handlers.get(name)) is not None:
            record.count_short(_short_reason(handler), handler.caller)


def _record(
    stage: Stage, weights: Weights, running: Running, registers: list[Any], size: tuple[int, int],
    widened: list[int],
) -> None:  # fmt: skip
    batch, tokens = size
    for step in stage.noted:
        if step.op is Op.LINEAR:
            layer = weights.layers[step.name]
            shapes = (1, 1, batch * tokens, step.width), (1, 1, *layer.form[:2]), ()
            how = "cpu", layer.precision, None, weights.isa
            count = widened[stage.layers.index(step.name)]
            record.note(record.Call(*how, *shapes, layer.caller.name, "linear", count))
        elif (handler := running.handlers.get(step.name.module)) is not None:
            keys = [registers[x.number] for x in step.name.tensors]
            keys = keys or [(batch, step.name.key_heads, tokens, step.width)] * 2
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

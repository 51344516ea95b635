"""Gives a program's stages the weights of one block."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from attn8.backends.cpu import _native, machine
from attn8.backends.cpu.backend import capsule
from attn8.blocks.counts import Counts
from attn8.blocks.errors import UnfusableError
from attn8.blocks.program import NativeCall, Stage
from attn8.blocks.steps import LinearOperands
from attn8.dispatch.caller import Caller
from attn8.spec.recipe import LINEAR_NOISE_LIMITS
from attn8.spec.weight_format import Form
from attn8.torch_private import is_unwritten, storage_address
from attn8.weights.coded import CodedWeight
from attn8.weights.decide import WRITABLE_BY_OTHERS
from attn8.weights.mirror import Mirror

_codes = attrgetter("codes")


class Setting(NamedTuple):
    """How a linear layer runs, and who counts its calls."""

    precision: str
    caller: Caller


class NativeLayer(NamedTuple):
    codes: Tensor
    floats: Tensor | None
    bias: Tensor | None
    noise_limit: float
    storage: UntypedStorage | None = None  # That of the floats, which they do not hold.


class Weights:
    """Native stages hold only addresses, so this keeps what they point to."""

    def __init__(self, operands: list[Any], layers: dict[LinearOperands, NativeLayer]) -> None:
        self.operands, self.isa, self._layers = operands, machine.selected(), layers
        self._calls: dict[NativeCall, tuple[_native.Program, Counts]] = {}

    def bound(self, call: NativeCall) -> tuple["_native.Program", Counts]:
        """The call on these weights, and who counts it."""
        if call not in self._calls:
            places = {register: place for place, register in enumerate(call.tensors)}
            stages = [(*self._native(x), [places[y] for y in x.tensors]) for x in call.stages]
            program = _native.Program(self.isa, stages, len(places))
            self._calls[call] = program, Counts(call, self.operands)
        return self._calls[call]

    def _native(self, stage: Stage) -> tuple[Any, ...]:
        layers = [(*map(capsule, self._layers[x][:3]), self._layers[x][3]) for x in stage.layers]
        weights = [capsule(self.operands[x.number].detach().view(-1)) for x in stage.weights]
        return stage.steps, stage.sizes, layers, weights


class LiveWeights(Weights):
    """A model's own, which another thread may write to or move at any time."""

    def __init__(self, operands: list[Any], stages: Iterable[Stage]) -> None:
        stages = list(stages)
        linear = [*dict.fromkeys(x for stage in stages for x in stage.layers)]
        matrices = [operands[x.weight.number] for x in linear]
        self._coded = [x for x in matrices if type(x) is CodedWeight]
        self._mirrored = [x for x in matrices if type(x) is not CodedWeight]
        small = {x for stage in stages for x in stage.weights} | {x.bias for x in linear}
        others = {x.number: operands[x.number] for x in small if x is not None}
        if not all(type(x) is not CodedWeight and _is_flat(x) for x in others.values()):
            raise UnfusableError("a weight outside its linear layers is coded, or is not dense")
        if {x.untyped_storage() for x in self._mirrored} & {
            x.untyped_storage() for x in others.values()
        }:
            raise UnfusableError("its weights share memory with its biases")
        self._plain = [*self._mirrored, *others.values()]
        for own in linear:
            _native_layer(operands, own)  # The first use of a mapped weight moves it.
        # What changes from here on is noticed at the next call, and until then stays alive.
        self._places, self._changes = self._read(), Mirror.changes
        held = [x.detach() if place in others else x for place, x in enumerate(operands)]
        super().__init__(held, {x: _native_layer(held, x) for x in linear})

    def _read(self) -> list[Any]:
        codes = [*map(_codes, self._coded)]  # Others may replace or move them, but no more.
        return [
            *map(id, codes),
            *map(storage_address, (*codes, *self._plain)),
            *map(Tensor.storage_offset, self._plain),
            *map(Tensor.stride, self._plain),
        ]

    def are_current(self) -> bool:
        Mirror.notice_finished_writes()
        return (
            self._read() == self._places
            and all(map(is_unwritten, self._mirrored))
            and (self._changes == Mirror.changes or self._have_the_same_codes())
            and self.isa == machine.selected()
        )

    def _have_the_same_codes(self) -> bool:
        """Another use of a weight may have noticed a write, and marked it again."""
        changes = Mirror.changes
        for own, layer in self._layers.items():
            if type(weight := self.operands[own.weight.number]) is not CodedWeight:
                entry, _ = Mirror.entry(weight, Form.of(weight, own.transposed, False), False)
                if entry is None or entry.codes is not layer.codes:
                    return False
        self._changes = changes
        return True


def _is_flat(x: Tensor) -> bool:
    return (x.ndim == 1 or x.is_contiguous()) and not x.is_neg()


def _native_layer(operands: list[Any], own: LinearOperands) -> NativeLayer:
    weight, setting = operands[own.weight.number], operands[own.setting.number]
    rest = own.bias and operands[own.bias.number], LINEAR_NOISE_LIMITS[setting.precision]
    if type(weight) is CodedWeight:
        codes = weight.matrix_codes(own.transposed)
        if codes is None or weight.form.centred:
            raise UnfusableError("a weight was coded for another use")
        return NativeLayer(codes.detach(), None, *rest)  # A write may give it other memory.
    entry, storage = Mirror.entry(weight, Form.of(weight, own.transposed, False), False)
    if entry is None:
        raise UnfusableError(WRITABLE_BY_OTHERS)
    return NativeLayer(entry.codes, entry.floats, *rest, storage)

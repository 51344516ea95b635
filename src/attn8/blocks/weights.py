"""Gives a program's stages the weights of one block."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from attn8.backends.cpu import _native, machine
from attn8.backends.cpu.backend import capsule
from attn8.blocks.errors import UnfusableError
from attn8.blocks.program import Stage
from attn8.blocks.steps import LinearOperands
from attn8.dispatch.caller import Caller
from attn8.spec.recipe import LINEAR_NOISE_LIMITS
from attn8.torch_private import is_unwritten, storage_address
from attn8.weights.coded import CodedWeight
from attn8.weights.decide import WRITABLE_BY_OTHERS
from attn8.weights.format import Form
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


class Weights:
    """Native stages hold only addresses, so this keeps what they point to."""

    def __init__(self, operands: list[Any], layers: dict[LinearOperands, NativeLayer]) -> None:
        self.operands, self.isa, self._layers = operands, machine.selected(), layers
        self._stages: dict[Stage, tuple[_native.Stage, list[Caller]]] = {}

    def bound(self, stage: Stage) -> tuple["_native.Stage", list[Caller]]:
        """The stage on these weights, and the counts of its linear layers."""
        if stage not in self._stages:
            layers = [
                (*map(capsule, self._layers[x][:3]), self._layers[x][3]) for x in stage.layers
            ]
            weights = [capsule(self.operands[x.number].detach().view(-1)) for x in stage.weights]
            native = _native.Stage(self.isa, stage.steps, stage.sizes, layers, weights)  # type: ignore[arg-type]
            callers = [self.operands[x.setting.number].caller for x in stage.layers]
            self._stages[stage] = native, callers
        return self._stages[stage]


class LiveWeights(Weights):
    """A model's own, which may be written to or moved at any time."""

    def __init__(self, operands: list[Any], stages: Iterable[Stage]) -> None:
        stages = list(stages)
        layers = {x: _native_layer(operands, x) for stage in stages for x in stage.layers}
        super().__init__(operands, layers)
        matrices = [operands[x.weight.number] for x in layers]
        self._coded = [x for x in matrices if type(x) is CodedWeight]
        self._mirrored = [x for x in matrices if type(x) is not CodedWeight]
        small = {x for stage in stages for x in stage.weights} | {x.bias for x in layers}
        others = [operands[x.number] for x in small if x is not None]
        if not all(type(x) is not CodedWeight and _is_flat(x) for x in others):
            raise UnfusableError("a weight outside its linear layers is coded, or is not dense")
        self._plain = [*self._mirrored, *others]
        self._storages = [x.untyped_storage() for x in (*self._plain, *map(_codes, self._coded))]
        if {*self._storages[: len(self._mirrored)]} & {*self._storages[len(self._mirrored) :]}:
            raise UnfusableError("its weights share memory with its biases")
        self._places, self._changes = self._read(), Mirror.changes

    def _read(self) -> list[Any]:
        tensors = [*self._plain, *map(_codes, self._coded)]
        return [
            *map(storage_address, tensors),
            *map(Tensor.storage_offset, tensors),
            *map(Tensor.stride, tensors),
        ]

    def are_current(self) -> bool:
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
                entry = Mirror.entry(weight, Form.of(weight, own.transposed, False), False)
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
        return NativeLayer(codes, None, *rest)
    if (entry := Mirror.entry(weight, Form.of(weight, own.transposed, False), False)) is None:
        raise UnfusableError(WRITABLE_BY_OTHERS)
    return NativeLayer(entry.codes, entry.floats, *rest)

"""The steps that a trace has recorded so far, and what each of its tensors stands for."""

from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from attn8.blocks.steps import (
    BATCH,
    TOKENS,
    Call,
    Op,
    Operand,
    Register,
    Slot,
    Step,
    UnfusableError,
    Value,
)
from attn8.torch_private import functions_disabled
from attn8.weights.format import DTYPES


class Scores(NamedTuple):
    """Written-out attention, before its second product."""

    query: Value
    key: Value  # As [batch, heads, channels, tokens].
    scale: float = 1.0
    biases: tuple[Tensor, ...] = ()
    is_weights: bool = False


class Recording:
    def __init__(self) -> None:
        self.items: list[Step | Call] = []
        self.registers = 0
        self._known: dict[int, tuple[Tensor, Any]] = {}
        self._sequences: dict[str, Register] = {}
        self.batch: Any = None

    def _register(self) -> Register:
        self.registers += 1
        return Register(self.registers - 1)

    def _remember(self, x: Tensor, known: Any) -> Tensor:
        self._known[id(x)] = x, known
        return x

    def _look_up(self, x: Any, must_know: bool = True) -> Any:
        known = self._known.get(id(x), (None, None))[1]
        if known is None and must_know:
            raise UnfusableError(
                "it reads a tensor that is no argument or weight, or was overwritten"
            )
        return known

    def _overwrite(self, target: Tensor) -> None:
        """Steps write to new slots, so other views of the old one are out of date."""
        known = self._look_up(target)
        if isinstance(known, Scores):
            stale = [key for key, (_, x) in self._known.items() if x is known]
        elif isinstance(known, Value) and known.slot.sequence and not known.slot.source:
            stale = [
                key for key, (_, x) in self._known.items() if getattr(x, "slot", 0) is known.slot
            ]
        else:
            raise UnfusableError("it writes to an argument or a weight")
        for key in stale:
            self._known[key] = self._known[key][0], None

    def _value(self, x: Any) -> Value:
        if type(x) in (int, float):
            slot = Slot(1, None)
            self.items.append(Step(Op.FILL, Operand(slot), number=x))
            return Value(slot, ())
        known = x if isinstance(x, Value) else self._look_up(x)
        if isinstance(known, Value):
            return known
        with functions_disabled():
            shape, dtype = x.shape, x.dtype
        if isinstance(known, str) and dtype in DTYPES and prod(shape) == max(shape, default=1):
            slot = Slot(prod(shape), None)
            self.items.append(Step(Op.LOAD_WEIGHT, Operand(slot), width=slot.width, name=known))
            return Value.dense(slot, list(shape))
        is_rows = isinstance(known, Register) and len(shape) == 3 and dtype in DTYPES
        if not (is_rows and type(shape[2]) is int and (shape[0] == self.batch or shape[0] == 1)):
            raise UnfusableError("it computes with a tensor that is no row for each token")
        slot = Slot(shape[2], self._sequences.setdefault(str(shape[1]), known), known)
        return Value.dense(slot, [BATCH, TOKENS, slot.width])

    def _each(self, op: Op, *given: Any, number: float = 0.0, out: Value | None = None) -> Value:
        """One step over the broadcast values. `out` is where it writes, if not to a new slot."""
        values = [self._value(x) for x in given]
        rank = max(len(x.axes) for x in values)
        columns = list(
            zip(*[((1, 0),) * (rank - len(x.axes)) + x.axes for x in values], strict=True)
        )
        sequences = {x.slot.sequence for x in values} - {None}
        sizes: list[Any] = []
        for column in columns:
            kinds = {x if isinstance(x, str) else x[0] for x in column} - {1}
            if len(kinds) > 1 or len(sequences) > 1:
                raise UnfusableError("it combines tensors of other tokens")
            sizes.append(next(iter(kinds), 1))
        wide = [i for i, x in enumerate(sizes) if not isinstance(x, str) and x > 1]
        if op in (Op.MEAN, Op.NORMALIZE) and rank - 1 not in wide:
            raise UnfusableError("it reduces an axis of one")
        groups, width = [1, 1, *(sizes[i] for i in wide)][-2:]
        if op is Op.MEAN:
            sizes[-1] = 1
        numbers = prod(x for x in sizes if not isinstance(x, str))
        out = out or Value.dense(Slot(numbers, next(iter(sequences), None)), sizes)

        def operand(value: Value) -> Operand:
            axes: Any = ((1, 0),) * (rank - len(value.axes)) + value.axes
            *_, group_stride, stride = 0, 1, *(axes[i][1] if axes[i][0] > 1 else 0 for i in wide)
            if stride > 1 or len(wide) > 2:
                raise UnfusableError("it computes on channels that lie apart")
            return Operand(value.slot, value.offset, group_stride if len(wide) == 2 else 0, stride)

        inputs = tuple(map(operand, values))
        self.items.append(Step(op, operand(out), inputs, groups, width, number))
        return out

    def _copy(self, value: Value) -> Value:
        return self._each(Op.COPY, value)

    def _dense(self, value: Value) -> Value:
        return value if value.is_dense else self._copy(value)

"""Learns what a block computes, by running its code on PyTorch's fake tensors of symbolic size.

Each operation becomes steps as it is met. Any that is not known here ends the trace.
"""

from collections.abc import Callable
from contextlib import ExitStack
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attn8.blocks import attention, views
from attn8.blocks.steps import (
    BATCH,
    TOKENS,
    Attending,
    Call,
    Op,
    Operand,
    Register,
    Slot,
    Step,
    UnfusableError,
    Value,
    View,
)
from attn8.intercept.operators import METADATA, meaning
from attn8.torch_private import SymbolicShapes, builtin_sdpa, functions_disabled, tree_map
from attn8.weights.format import DTYPES

_UNARY = {"sqrt": Op.SQRT, "rsqrt": Op.RSQRT, "tanh": Op.TANH, "sigmoid": Op.SIGMOID}
_UNARY |= {"silu": Op.SILU, "relu": Op.RELU}
_BINARY = {"add": Op.ADD, "sub": Op.SUB, "mul": Op.MUL, "div": Op.DIV}
_HARMLESS = ("is_floating_point", "device", "is_cpu", "is_cuda", "is_meta")
_WIDEST_HEAD = 512
FLOAT_LAYER = "one of its linear layers stays float"
PLAIN = (type(None), bool, int, float, str, torch.dtype)


class Scores(NamedTuple):
    """Written-out attention, before its second product."""

    query: Value
    key: Value  # As [batch, heads, channels, tokens].
    scale: float = 1.0
    biases: tuple[Tensor, ...] = ()
    is_weights: bool = False


class Plain(NamedTuple):
    """Attention that means no more than SDPA, so that a short call of it can be a step."""

    module: str
    masks: list[Tensor]
    is_causal: bool
    scale: float | None


def heads_of(view: View, sequence: Register | None) -> Operand | None:
    """If it is [batch, heads, tokens, channels] of these tokens, with dense channels."""
    slot, axes, offset = view.value
    if len(axes) != 4 or (axes[0], axes[2], slot.sequence) != (BATCH, TOKENS, sequence):
        return None
    return Operand(slot, offset, int(axes[1][1])) if axes[3][1] == 1 else None


class Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        self.shapes = SymbolicShapes()
        self.items: list[Step | Call] = []
        self.registers = 0
        self.module = ""  # The innermost running module that has a handler.
        self._known: dict[int, tuple[Tensor, Any]] = {}
        self._sequences: dict[str, Register] = {}
        self.batch: Any = None

    def tracing(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(self.shapes.mode)
        stack.enter_context(self)
        return stack

    def argument(self, like: Tensor) -> Tensor:
        """Hidden states and RoPE's tables have a fixed width. Masks vary along every axis."""
        fake = self.shapes.tensor(like, fixed_axes=like.ndim == 3 and like.is_floating_point())
        if self.batch is None and like.ndim == 3:
            self.batch = fake.shape[0]
        return self._remember(fake, self._register())

    def weight(self, name: str, like: Tensor) -> Tensor:
        return self._remember(self.empty(like.shape, like.dtype), name)

    def empty(self, shape: Any, dtype: torch.dtype) -> Tensor:
        with self.shapes.mode, functions_disabled():
            return torch.empty(shape, dtype=dtype, device="cpu")

    def outside(self, read: Callable[[], Any]) -> Any:
        """For reading real tensors while tracing."""
        with functions_disabled():
            return read()

    def linear(self, name: str, x: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
        value = self._value(x)
        with functions_disabled():
            shape, inputs, is_same_type = (*x.shape[:-1], outputs), x.shape[-1], x.dtype == dtype
        if value.slot.sequence is None or not is_same_type or value.width != inputs:
            raise UnfusableError("a linear layer takes other than one row for each token")
        value = self._dense(value)
        out = Value.dense(Slot(outputs, value.slot.sequence), [*_sizes(value)[:-1], outputs])
        rows = (Operand(value.slot, value.offset),)
        self.items.append(Step(Op.LINEAR, Operand(out.slot), rows, 1, value.width, name=name))
        return self._remember(self.empty(shape, dtype), out)

    def call(self, function: Callable[..., Any], arguments: Any, *results: Tensor) -> Call:
        """Has the function run at this point of the block, and give tensors like these."""
        registers = [self._register() for _ in results]
        self.items.append(call := Call(function, self.exported(tuple(arguments)), registers))
        for pair in zip(results, registers, strict=True):
            self._remember(*pair)
        return call

    def attention(
        self, function: Callable[..., Any], arguments: Any, plain: Plain | None, *others: Tensor
    ) -> Tensor:
        """Of a query, key and value, and more. The function gives [batch, tokens, width] first."""
        query, key, value = arguments[:3]
        own = self._value(query)
        if len(own.axes) != 4 or (own.axes[0], own.axes[2]) != (BATCH, TOKENS):
            raise UnfusableError("its attention is not over [batch, heads, tokens, channels]")
        with functions_disabled():
            (batch, heads, tokens, _), width, dtype = query.shape, int(value.shape[3]), query.dtype
            key_heads, is_usual = int(key.shape[1]), query.shape[3] == width <= _WIDEST_HEAD
        out = self.empty((batch, tokens, heads, width), dtype)
        call = self.call(function, arguments, out, *others)
        slot = Slot(heads * width, own.slot.sequence, call.results[0])
        if plain is not None and is_usual and heads % key_heads == 0:
            to = Operand(slot, 0, width)
            call.inline = self._attending(
                call, plain, Step(Op.ATTEND, to, (), heads, width), key_heads
            )
        return self._remember(out, Value.dense(slot, [BATCH, TOKENS, heads, width]))

    def _attending(self, call: Call, plain: Plain, step: Step, key_heads: int) -> Any:
        operands, masks = call.arguments[:3], self.exported(plain.masks)
        tensors = tuple(x for x in operands if isinstance(x, Register))
        inputs: list[Any] = [heads_of(x, step.sequence) for x in operands if isinstance(x, View)]
        are_usual = self.outside(lambda: all(x.ndim == 4 for x in plain.masks))
        if None in inputs or tensors not in ((), operands[1:]) or not are_usual:
            return None
        joining = []
        if len(masks) > 1:
            joining.append(Call(attention.joined_masks, tuple(masks), [self._register()]))
        mask = joining[0].results[0] if joining else next(iter(masks), None)
        step.inputs = tuple(inputs)
        step.number = step.width**-0.5 if plain.scale is None else plain.scale
        step.name = Attending(plain.module, key_heads, tensors, mask, plain.is_causal)
        return None if isinstance(mask, View) else [*joining, step]

    def exported(self, nest: Any) -> Any:
        """With a register or a view in place of each tensor."""
        if type(nest) in (tuple, list):
            return type(nest)(map(self.exported, nest))
        if type(nest) is dict:
            return {key: self.exported(x) for key, x in nest.items()}
        if not isinstance(nest, Tensor):
            if type(nest) in PLAIN or getattr(nest, "is_exported", False):
                return nest
            raise UnfusableError(f"it hands on a {type(nest).__name__}")
        if isinstance(known := self._look_up(nest), Register):
            return known
        value = self._value(nest)
        if value.slot.sequence is None:
            raise UnfusableError("it hands on a weight")
        with functions_disabled():
            return View(self._copy(value) if value.slot.source else value, nest.dtype)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, in_place = meaning(func)
        spelling = getattr(func, "__name__", "")
        spelling = func.__self__.__name__ if spelling == "__get__" else spelling
        if name == METADATA or spelling in _HARMLESS:
            return func(*args, **kwargs)
        if func is builtin_sdpa:
            return self._sdpa(*args, **kwargs)
        if spelling == "linear":
            raise UnfusableError(FLOAT_LAYER)
        lower = getattr(self, f"_lower_{name}", None)
        is_on_scores = bool(args) and isinstance(self._look_up(args[0], False), Scores)
        if not (lower or name in _UNARY or name in _BINARY or (is_on_scores and name)):
            raise UnfusableError(f"it calls {spelling or func}")
        tree_map(lambda x: isinstance(x, Tensor) and self._look_up(x), (args, kwargs))
        out = func(*args, **kwargs)
        in_place = in_place or kwargs.get("inplace", False)
        kwargs = {key: x for key, x in kwargs.items() if key != "inplace"}
        try:
            if is_on_scores:
                known = self._on_scores(name, out, *args, **kwargs)
            elif name in _UNARY:
                known = self._each(_UNARY[name], *args, **kwargs)
            elif name in _BINARY:
                known = self._binary(name, spelling.startswith("__r"), *args, **kwargs)
            else:
                known = lower(_Result(out, spelling), *args, **kwargs)  # type: ignore[misc]
        except (TypeError, IndexError) as error:
            raise UnfusableError(f"it calls {spelling} with other arguments") from error
        if in_place and name != "dropout":
            self._overwrite(args[0])
        for pair in zip(out, known, strict=True) if isinstance(known, list) else [(out, known)]:
            if pair[0].dtype not in DTYPES and not isinstance(pair[1], Register):
                raise UnfusableError(f"it computes in {pair[0].dtype}")
            self._remember(*pair)
        return out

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

    def _binary(self, name: str, is_reversed: bool, first: Any, second: Any) -> Value:
        return self._each(_BINARY[name], *(first, second)[:: -1 if is_reversed else 1])

    def _sdpa(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None,
        dropout_p: float = 0.0, is_causal: bool = False, scale: Any = None,
        enable_gqa: bool = False,
    ) -> Tensor:  # fmt: skip
        if dropout_p:
            raise UnfusableError("dropout is on")
        options = {"is_causal": bool(is_causal), "scale": scale, "enable_gqa": enable_gqa}
        masks = [] if attn_mask is None else [attn_mask]
        is_plain = (enable_gqa or query.shape[1] == key.shape[1]) and not (is_causal and masks)
        plain = Plain(self.module, masks, bool(is_causal), scale) if is_plain else None
        out = self.attention(
            attention.sdpa, (query, key, value, attn_mask, options, self.module), plain
        )
        return self._remember(out.transpose(1, 2), views.transposed(self._value(out), 1, 2))

    def _on_scores(self, name: str, out: Tensor, own: Tensor, *args: Any, **kwargs: Any) -> Any:
        scores: Scores = self._look_up(own)
        other: Any = args[0] if args else kwargs.get("dim")
        if name in ("cast", "dropout"):
            return getattr(self, f"_lower_{name}")(_Result(out, name), own, *args, **kwargs)
        if name == "softmax" and not scores.is_weights and other in (-1, 3):
            return scores._replace(is_weights=True)
        is_bare = not (scores.is_weights or kwargs) and len(args) == 1
        if is_bare and name in ("mul", "div") and type(other) in (int, float) and not scores.biases:
            return scores._replace(scale=scores.scale * (other if name == "mul" else 1 / other))
        if is_bare and name == "add" and isinstance(self._look_up(other), Register):
            if other.is_floating_point() and other.ndim == 4 and out.shape == own.shape:
                return scores._replace(biases=(*scores.biases, other))
        elif name == "matmul" and scores.is_weights and other.ndim == 4:
            batch, heads, tokens, keys = own.shape
            shape = batch, heads, tokens, views.feature(scores.query, 3)[0]
            query = self._remember(self.empty(shape, other.dtype), scores.query)
            like = self.empty((batch, heads, keys, shape[3]), other.dtype)
            key = self._remember(like, views.transposed(scores.key, 2, 3))
            biases = list(scores.biases)
            arguments = query, key, other, biases, scores.scale, self.module
            plain = Plain(self.module, biases, False, scores.scale)
            result = self.attention(attention.written_out, arguments, plain)
            return views.transposed(self._value(result), 1, 2)
        raise UnfusableError(f"its written-out attention uses {name}")

    def _lower_matmul(self, _: Any, first: Tensor, second: Tensor) -> Scores:
        query, key = self._value(first), self._value(second)
        if len(key.axes) != 4 or (key.axes[0], key.axes[3]) != (BATCH, TOKENS):
            raise UnfusableError("it multiplies matrices outside attention and its linear layers")
        return Scores(query, key)

    def _lower_cast(self, result: "_Result", x: Tensor, *_: Any, **__: Any) -> Any:
        """Steps compute in float32, so a cast changes only the type that a value is stored in."""
        if not result.out.is_cpu:
            raise UnfusableError("it leaves the CPU")
        known = self._look_up(x)
        return known if result.out is x or isinstance(known, Scores) else self._value(x)

    _lower_clone = _lower_cast

    def _lower_dropout(self, _: Any, x: Tensor, p: float = 0.5, training: bool = True) -> Any:
        if p and training:
            raise UnfusableError("dropout is on")
        return self._look_up(x)

    def _lower_reshape(self, result: "_Result", x: Tensor, *args: Any, **kwargs: Any) -> Value:
        value = self._value(x)
        if result.out.dtype != x.dtype:
            raise UnfusableError("it reinterprets bits")
        if result.spelling == "unsqueeze":
            return views.unsqueezed(value, *args, *kwargs.values())
        return views.reshaped(self._dense(value), x.shape, result.out.shape)

    def _lower_transpose(self, _: Any, x: Tensor, dim0: int, dim1: int) -> Value:
        return views.transposed(self._value(x), dim0, dim1)

    def _lower_permute(self, _: Any, x: Tensor, *order: Any) -> Value:
        return views.permuted(self._value(x), list(order if type(order[0]) is int else order[0]))

    def _lower_index(self, _: Any, x: Tensor, index: Any) -> Value:
        return views.indexed(self._value(x), index)

    def _lower_split(self, result: "_Result", x: Tensor, *args: Any, **kwargs: Any) -> list[Value]:
        value, given = self._value(x), args if result.spelling == "unbind" else args[1:]
        axis = (given[0] if given else kwargs.get("dim", 0)) % x.ndim
        if result.spelling == "unbind":
            return [views.selected(value, axis, i) for i in range(len(result.out))]
        sizes = [int(part.shape[axis]) for part in result.out]
        return [views.narrowed(value, axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]

    def _lower_join(self, result: "_Result", tensors: Any, dim: int = 0) -> Value:
        values = [self._value(x) for x in tensors if x.shape[dim] != 0]
        if result.spelling == "stack" or len({x.slot.sequence for x in values}) != 1:
            raise UnfusableError(f"it calls {result.spelling} on other tokens")
        sizes = _sizes(values[0])
        sizes[dim] = sum(views.feature(x, dim)[0] for x in values)
        slot = Slot(prod(x for x in sizes if not isinstance(x, str)), values[0].slot.sequence)
        out, start = Value.dense(slot, sizes), 0
        for value in values:
            size = views.feature(value, dim)[0]
            if _sizes(part := views.narrowed(out, dim, start, size)) != _sizes(value):
                raise UnfusableError("it joins other tokens")
            self._each(Op.COPY, value, out=part)
            start += size
        return out

    def _lower_neg(self, _: Any, x: Tensor) -> Value:
        return self._each(Op.MUL, x, -1.0)

    def _lower_pow(self, result: "_Result", x: Tensor, exponent: Any = 2) -> Value:
        if type(exponent) not in (int, float) or exponent not in (2, 3, 0.5, -0.5):
            raise UnfusableError("it takes an unusual power")
        if exponent < 1:
            return self._each(Op.SQRT if exponent > 0 else Op.RSQRT, x)
        square = self._each(Op.MUL, value := self._value(x), value)
        return square if exponent == 2 else self._each(Op.MUL, square, value)

    def _lower_gelu(self, _: Any, x: Tensor, approximate: str = "none") -> Value:
        return self._each(Op.GELU if approximate == "none" else Op.GELU_TANH, x)

    def _lower_mean(self, _: Any, x: Tensor, dim: Any, keepdim: bool = False) -> Value:
        if not keepdim or dim not in (-1, x.ndim - 1, (-1,), [-1]):
            raise UnfusableError("it takes a mean over other than the last axis")
        return self._each(Op.MEAN, x)

    def _lower_layer_norm(
        self, _: Any, x: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None,
        eps: float = 1e-5,
    ) -> Value:  # fmt: skip
        if len(normalized_shape) != 1:
            raise UnfusableError("it normalises several axes")
        value = self._each(Op.NORMALIZE, x, number=eps)
        value = value if weight is None else self._each(Op.MUL, value, weight)
        return value if bias is None else self._each(Op.ADD, value, bias)

    def _lower_rms_norm(
        self, _: Any, x: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> Value:
        if len(normalized_shape) != 1:
            raise UnfusableError("it normalises several axes")
        value, eps = self._value(x), torch.finfo(torch.float32).eps if eps is None else eps
        mean = self._each(Op.MEAN, self._each(Op.MUL, value, value))
        value = self._each(Op.MUL, value, self._each(Op.RSQRT, self._each(Op.ADD, mean, eps)))
        return value if weight is None else self._each(Op.MUL, value, weight)


class _Result(NamedTuple):
    out: Any
    spelling: str


def _sizes(value: Value) -> list[Any]:
    return [x if isinstance(x, str) else x[0] for x in value.axes]

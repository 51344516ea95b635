"""Learns what a block computes, by running its code on PyTorch's fake tensors of symbolic size.

Each operation becomes steps as it is met. Any that is not known here ends the trace.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attn8.blocks import attention, views
from attn8.blocks.lowering import BINARY, UNARY, Lowering, Result, sizes_of
from attn8.blocks.recording import Scores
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

_HARMLESS = ("is_floating_point", "device", "is_cpu", "is_cuda", "is_meta")
_WIDEST_HEAD = 512
FLOAT_LAYER = "one of its linear layers stays float"
PLAIN = (type(None), bool, int, float, str, torch.dtype)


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


class Tracer(Lowering, TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.shapes = SymbolicShapes()
        self.module = ""  # The innermost running module that has a handler.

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
        out = Value.dense(Slot(outputs, value.slot.sequence), [*sizes_of(value)[:-1], outputs])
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
        if not (lower or name in UNARY or name in BINARY or (is_on_scores and name)):
            raise UnfusableError(f"it calls {spelling or func}")
        tree_map(lambda x: isinstance(x, Tensor) and self._look_up(x), (args, kwargs))
        out = func(*args, **kwargs)
        in_place = in_place or kwargs.get("inplace", False)
        kwargs = {key: x for key, x in kwargs.items() if key != "inplace"}
        try:
            if is_on_scores:
                known = self._on_scores(name, out, *args, **kwargs)
            elif name in UNARY:
                known = self._each(UNARY[name], *args, **kwargs)
            elif name in BINARY:
                known = self._binary(name, spelling.startswith("__r"), *args, **kwargs)
            else:
                known = lower(Result(out, spelling), *args, **kwargs)  # type: ignore[misc]
        except (TypeError, IndexError) as error:
            raise UnfusableError(f"it calls {spelling} with other arguments") from error
        if in_place and name != "dropout":
            self._overwrite(args[0])
        for pair in zip(out, known, strict=True) if isinstance(known, list) else [(out, known)]:
            if pair[0].dtype not in DTYPES and not isinstance(pair[1], Register):
                raise UnfusableError(f"it computes in {pair[0].dtype}")
            self._remember(*pair)
        return out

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
            return getattr(self, f"_lower_{name}")(Result(out, name), own, *args, **kwargs)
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

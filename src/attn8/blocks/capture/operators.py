"""The calls of torch that a block may make, and the nodes that each becomes."""

import functools
from typing import Any

import torch
from torch import Tensor

from attn8.blocks.capture import reshaping
from attn8.blocks.capture.recorder import Recorder, Rule, Traced
from attn8.blocks.capture.sizes import MISMATCH
from attn8.blocks.errors import UnfusableError
from attn8.blocks.graph import Node, Shape
from attn8.intercept.operators import meaning
from attn8.spec.weight_format import DTYPES
from attn8.torch_private import builtin_sdpa

FLOAT_LAYER = "one of its linear layers stays float"
DROPOUT = "dropout is on"
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


def _floats(recorder: Recorder, x: Any) -> Node:
    if (node := recorder.node(x)).dtype not in DTYPES:
        raise UnfusableError(f"it computes in {node.dtype}")
    return node


def _each(op: str, recorder: Recorder, input: Any, *settings: Any) -> Traced:
    node = _floats(recorder, input)
    return recorder.new(op, node, *settings, shape=node.shape, dtype=node.dtype)


def _unary(op: str, recorder: Recorder, input: Any, inplace: bool = False) -> Traced:
    out = _each(op, recorder, input)
    return recorder.overwrite(input, out) if inplace else out


def _binary(op: str, recorder: Recorder, input: Any, other: Any) -> Traced:
    pair = recorder.operand(input), recorder.operand(other)
    nodes = [_floats(recorder, x) for x in (input, other) if isinstance(x, Traced | Tensor)]
    # A tensor without axes counts as a number does.
    dtypes: list[Any] = [x.dtype for x in nodes if x.shape] or [x.dtype for x in nodes]
    shape = recorder.sizes.broadcast(nodes[0].shape, nodes[-1].shape)
    return recorder.new(op, *pair, shape=shape, dtype=torch.promote_types(dtypes[0], dtypes[-1]))


def _reflected(op: str, recorder: Recorder, input: Any, other: Any) -> Traced:
    return _binary(op, recorder, other, input)


def _gelu(recorder: Recorder, input: Any, approximate: str = "none") -> Traced:
    return _each({"none": "gelu", "tanh": "gelu_tanh"}[approximate], recorder, input)


def _pow(recorder: Recorder, input: Any, exponent: Any = 2) -> Traced:
    if recorder.operand(exponent) not in (2, 3, 0.5, -0.5):
        raise UnfusableError("it takes an unusual power")
    return _each("pow", recorder, input, float(exponent))


def _last_axis(recorder: Recorder, input: Any, dim: Any, what: str) -> None:
    axes = list(dim) if isinstance(dim, tuple | list) else [dim]
    if axes not in ([-1], [len(recorder.node(input).shape) - 1]):
        raise UnfusableError(f"it takes a {what} over other than the last axis")


def _mean(recorder: Recorder, input: Any, dim: Any = None, keepdim: bool = False) -> Traced:
    _last_axis(recorder, input, dim if keepdim else None, "mean")
    node = _floats(recorder, input)
    return recorder.new("mean", node, shape=(*node.shape[:-1], 1), dtype=node.dtype)


def _softmax(
    recorder: Recorder, input: Any, dim: Any = None, _stacklevel: int = 3, dtype: Any = None
) -> Traced:
    _last_axis(recorder, input, dim, "softmax")
    dtype = _stacklevel if isinstance(_stacklevel, torch.dtype) else dtype  # The method's order.
    scores = input if dtype is None else _cast(recorder, input, dtype)
    return _each("softmax", recorder, scores, recorder.bind(recorder.scope.handler))


def _norm(op: str, recorder: Recorder, input: Any, shape: Any, eps: float, *weights: Any) -> Traced:
    if len(shape) != 1:
        raise UnfusableError("it normalises several axes")
    recorder.sizes.require_equal(recorder.node(input).shape[-1], shape[0])
    nodes = [None if x is None else _floats(recorder, x) for x in weights]
    if any(x is not None and x.shape != tuple(shape) for x in nodes):
        raise UnfusableError(MISMATCH)
    return _each(op, recorder, input, float(eps), *nodes)


def _layer_norm(
    recorder: Recorder, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None,
    eps: float = 1e-5,
) -> Traced:  # fmt: skip
    return _norm("layer_norm", recorder, input, normalized_shape, eps, weight, bias)


def _rms_norm(
    recorder: Recorder, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Traced:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm("rms_norm", recorder, input, normalized_shape, eps, weight)


def _cast(recorder: Recorder, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Of `to`, which takes a type, a device or another tensor, in any order."""
    dtype = before = recorder.describe(input)[1]
    for x in (*args, *(kwargs.pop(name, None) for name in ("device", "dtype", "other"))):
        if isinstance(x, Traced | Tensor | torch.dtype):
            dtype = x if isinstance(x, torch.dtype) else recorder.describe(x)[1]
        elif x is not None and x is not False and torch.device(x).type != "cpu":
            raise UnfusableError("it leaves the CPU")
    if kwargs.keys() - {"non_blocking"}:
        raise TypeError(kwargs)
    if dtype == before:
        return input
    if dtype not in DTYPES:
        raise UnfusableError(f"it computes in {dtype}")
    node = _floats(recorder, input)
    return recorder.new("cast", node, shape=node.shape, dtype=dtype)


def _type(recorder: Recorder, input: Any, dtype: torch.dtype) -> Any:
    return _cast(recorder, input, dtype=dtype)


def _alias(recorder: Recorder, input: Any) -> Traced:
    memory = recorder.traced(input).memory
    return Traced(recorder.node(input), memory, memory.writes)


def _clone(recorder: Recorder, input: Any) -> Traced:
    return _each("copy", recorder, input)


def _dropout(
    recorder: Recorder, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if p and training:
        raise UnfusableError(DROPOUT)
    return input


def _layer(recorder: Recorder, x: Any, weight: Any, bias: Any, transposed: bool) -> Traced:
    rows, matrix = _floats(recorder, x), recorder.node(weight)
    if (layer := (recorder.scope.layers or {}).get(id(weight))) is None or len(matrix.shape) != 2:
        raise UnfusableError(FLOAT_LAYER)
    outputs, inputs = matrix.shape[:: -1 if transposed else 1]
    recorder.sizes.require_equal(rows.shape[-1], inputs)
    offsets = None if bias is None else recorder.node(bias)
    if offsets is not None and (offsets.op, offsets.shape) != ("bound", (outputs,)):
        raise UnfusableError("a linear layer's bias is not a plain one")
    if {x.dtype for x in (matrix, offsets) if x is not None} != {rows.dtype}:
        raise UnfusableError("a linear layer's input has another type than its weights")
    given = rows, matrix, offsets, transposed, recorder.bind(layer)
    return recorder.new("linear", *given, shape=(*rows.shape[:-1], outputs), dtype=rows.dtype)


def _linear(recorder: Recorder, input: Any, weight: Any, bias: Any = None) -> Traced:
    return _layer(recorder, input, weight, bias, False)


def _addmm(recorder: Recorder, input: Any, mat1: Any, mat2: Any) -> Traced:
    return _layer(recorder, mat1, mat2, input, True)


def _matmul(recorder: Recorder, input: Any, other: Any) -> Traced:
    first, second = _floats(recorder, input), _floats(recorder, other)
    if (len(first.shape), len(second.shape), first.dtype) != (4, 4, second.dtype):
        raise UnfusableError("it multiplies matrices outside attention and its linear layers")
    recorder.sizes.require_equal(first.shape[3], second.shape[2])
    lead = recorder.sizes.broadcast(first.shape[:2], second.shape[:2])
    shape = *lead, first.shape[2], second.shape[3]
    return recorder.new("matmul", first, second, shape=shape, dtype=first.dtype)


def scores_of(recorder: Recorder, operands: list[Any], masks: list[Any]) -> Shape:
    """The shape of attention's scores. Raises unless its operands and masks fit together."""
    query, key, value = (_floats(recorder, x) for x in operands)
    if any(len(x.shape) != 4 or x.dtype != query.dtype for x in (query, key, value)):
        raise UnfusableError("its attention is not over [batch, heads, tokens, channels]")
    sizes, shape = recorder.sizes, (*query.shape[:3], key.shape[2])
    for first, second, axis in ((query, key, 3), (key, value, 0), (key, value, 2)):
        sizes.require_equal(first.shape[axis], second.shape[axis])
    for other in [(key.shape[0], 1, 1, 1), *(recorder.node(x).shape for x in masks)]:
        if sizes.broadcast(shape, other) != shape:
            raise UnfusableError(MISMATCH)
    return shape


def _sdpa(
    recorder: Recorder, query: Any, key: Any, value: Any, attn_mask: Any = None,
    dropout_p: float = 0.0, is_causal: bool = False, scale: Any = None, enable_gqa: bool = False,
) -> Traced:  # fmt: skip
    if dropout_p:
        raise UnfusableError(DROPOUT)
    scores = scores_of(recorder, [query, key, value], [attn_mask] * (attn_mask is not None))
    nodes = [None if x is None else recorder.node(x) for x in (query, key, value, attn_mask)]
    options = bool(is_causal), None if scale is None else recorder.operand(scale), bool(enable_gqa)
    (*_, width), dtype = recorder.describe(value)
    shape = *scores[:3], recorder.sizes.fixed(width)
    handler = recorder.bind(recorder.scope.handler)
    return recorder.new("sdpa", *nodes, *options, handler, shape=shape, dtype=dtype)


_RULES: dict[str, Rule] = {
    **{x: functools.partial(_binary, x) for x in ("add", "sub", "mul", "div")},
    **{x: functools.partial(_unary, x) for x in ("sqrt", "rsqrt", "tanh", "sigmoid", "neg")},
    **{x: functools.partial(_unary, x) for x in ("silu", "relu")},
    "gelu": _gelu,
    "pow": _pow,
    "mean": _mean,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "dropout": _dropout,
    "clone": _clone,
}
# Where the spellings of one operation take other arguments.
_BY_SPELLING: dict[str, Rule] = {
    **{name: functools.partial(_cast, dtype=dtype) for name, dtype in _CASTS.items()},
    "to": _cast,
    "type": _type,
    "type_as": _cast,
    "contiguous": _alias,
    "detach": _alias,
    "linear": _linear,
    "addmm": _addmm,
    "matmul": _matmul,
    "__matmul__": _matmul,
    **reshaping.RULES,
}
_OTHERS: dict[Any, Rule] = {
    builtin_sdpa: _sdpa,
    Tensor.__rsub__: functools.partial(_reflected, "sub"),
    Tensor.__rtruediv__: functools.partial(_reflected, "div"),
    Tensor.mT.__get__: functools.partial(reshaping.transpose, dim0=-2, dim1=-1),  # type: ignore[attr-defined]
}


def rule_for(function: Any) -> Rule | None:
    if function in _OTHERS:
        return _OTHERS[function]
    name, in_place = meaning(function)
    rule = _RULES.get(name) or (_BY_SPELLING.get(function.__name__) if name else None)
    return functools.partial(_in_place, rule) if rule and in_place else rule


def _in_place(rule: Rule, recorder: Recorder, input: Any, *args: Any, **kwargs: Any) -> Traced:
    return recorder.overwrite(input, rule(recorder, input, *args, **kwargs))


def name_of(function: Any) -> str:
    """As its caller wrote it."""
    name = getattr(function, "__name__", type(function).__name__)
    return str(function.__self__.__name__ if name == "__get__" else name)


def record(recorder: Recorder, rule: Rule, function: Any, args: Any, kwargs: Any) -> Any:
    try:
        return rule(recorder, *args, **kwargs)
    except (TypeError, LookupError, ValueError, RuntimeError) as error:
        raise UnfusableError(f"it calls {name_of(function)} with other arguments") from error

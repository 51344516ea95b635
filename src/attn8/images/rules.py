"""The operations that leave an image pending. Each rule has the signature of torch's function."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attn8.images import memory
from attn8.images.pending import RULES, Pending, Value, open_scope
from attn8.images.terms import Activation, Term, has_channels_last, write
from attn8.spec.weight_format import DTYPES

_PLAIN = (Tensor, nn.Parameter)
_WORTH_A_COPY = (functional.group_norm, functional.normalize, functional.interpolate)


def _rule(*functions: Any, **fixed: Any) -> Callable[[Any], Any]:
    def register(rule: Any) -> Any:
        RULES.update(dict.fromkeys(functions, functools.partial(rule, **fixed)))
        return rule

    return register


def _is_dense(x: Any) -> bool:
    is_plain = type(x) in _PLAIN and x.is_cpu and x.layout is torch.strided and not x.is_nested
    return bool(is_plain and x.dtype in DTYPES)


def _layout_of(x: Tensor) -> bool | None:
    """Whether its channels are last. None unless it is a dense image of either layout."""
    is_last = x.ndim in (4, 5) and has_channels_last(x)
    is_dense = x.ndim in (4, 5) and (x.movedim(1, -1) if is_last else x).is_contiguous()
    return is_last if is_dense and x.numel() else None


def _fit_channels(x: Any, *vectors: Any) -> bool:
    return type(x) is Pending and all(
        y is None
        or (_is_dense(y) and y.shape == x.shape[1:2] and y.dtype in (x.dtype, torch.float32))
        for y in vectors
    )


def _replaced(x: Pending, term: Term, in_place: bool = False) -> Pending | None:
    return x.with_value(Value((term,)), in_place)


@_rule(functional.relu, torch.relu, Tensor.relu, kind=Activation.RELU)
@_rule(torch.relu_, Tensor.relu_, kind=Activation.RELU, inplace=True)
@_rule(functional.silu, kind=Activation.SILU)
@_rule(functional.gelu, kind=Activation.GELU)
def _activate(x: Any = None, *, kind: Activation, inplace: bool = False, **more: Any) -> Any:
    if type(x) is not Pending or more not in ({}, {"approximate": "none"}):
        return None
    if len(x.value.terms) > 1 and not x.value.activation:
        return x.with_value(x.value._replace(activation=kind), inplace)
    return _replaced(x, x.term(may_activate=False)._replace(activation=kind), inplace)


@_rule(functional.group_norm)
def _group_norm(x: Any, groups: int, weight: Any, bias: Any, eps: float) -> Any:
    if not (_fit_channels(x, weight, bias) and groups > 0 and x.shape[1] % groups == 0):
        return None
    if x.numel() == len(x) * groups:  # torch may refuse that.
        return None
    return _replaced(x, x.term(may_activate=False).normalized(groups, eps, weight, bias))


@_rule(functional.batch_norm)
def _batch_norm(
    x: Any, mean: Any, variance: Any, weight: Any, bias: Any, training: bool, eps: float, **_: Any
) -> Any:
    if (
        training
        or mean is None
        or variance is None
        or not _fit_channels(x, mean, variance, weight, bias)
    ):
        return None
    scale = (variance.float() + eps).rsqrt_()
    scale = scale if weight is None else scale.mul_(weight)
    shift = -(mean * scale) if bias is None else torch.addcmul(bias, mean, scale, value=-1)
    return _replaced(x, x.term(may_activate=False).scaled(scale[None], shift[None]))


@_rule(functional.normalize)
def _normalize(x: Any, p: float, dim: Any, eps: float, out: Any) -> Any:
    if (p, dim) != (2, 1) or out is not None or not 1e-30 < eps < 1e30:
        return None
    return _replaced(x, Term(x.image(), eps))


@_rule(functional.dropout, functional.dropout2d, functional.dropout3d)
def _dropout(x: Pending, p: float, training: bool, inplace: bool) -> Any:
    return x if 0 <= p <= 1 and not (training and p) and x.ndim > 3 else None


@_rule(Tensor.to, Tensor.type_as)
@_rule(Tensor.float, dtype=torch.float32)
def _cast(x: Any, dtype: Any = None, *rest: Any, **more: Any) -> Any:
    if isinstance(dtype, Tensor) and dtype.is_cpu:
        dtype = dtype.dtype
    is_same = dtype is x.dtype or (type(dtype) is torch.device and dtype == x.device)
    return x if is_same and type(x) is Pending and not (rest or more) else None


@_rule(Tensor.contiguous)
def _contiguous(x: Pending, **more: Any) -> Any:
    if more or x.base or x.numel() == len(x) * x.shape[1]:
        return None
    return Pending.of(x.value, False, x.scope) if x.is_last else x


def _by_channel(x: Pending, y: Any) -> Tensor | None:
    """A number or a tensor that is the same for all pixels, as [item or 1, channel]."""
    if type(y) in (int, float):
        is_tame = y == 0 or 1e-15 < abs(y) < 1e15
        return (
            torch.full((1, x.shape[1]), y, dtype=torch.float32, device="cpu") if is_tame else None
        )
    if not _is_dense(y) or y.dtype != x.dtype or y.ndim > x.ndim:
        return None
    items, channels, *others = (1,) * (x.ndim - y.ndim) + y.shape
    if math.prod(others) != 1 or items not in (1, len(x)) or channels not in (1, x.shape[1]):
        return None
    return y.reshape(items, channels).to(torch.float32, copy=True).expand(-1, x.shape[1])  # type: ignore[no-any-return]


@_rule(Tensor.mul, torch.mul)
@_rule(Tensor.mul_, in_place=True)
@_rule(Tensor.div, torch.div, divides=True)
@_rule(Tensor.div_, divides=True, in_place=True)
def _multiply(*args: Any, divides: bool = False, in_place: bool = False, **more: Any) -> Any:
    if more or len(args) != 2:
        return None
    x, y = args if type(args[0]) is Pending or divides or in_place else args[::-1]
    if type(x) is not Pending or (divides and not (type(y) in (int, float) and y)):
        return None
    if type(y) in (int, float) and y == 1:
        return x.with_value(x.value, in_place)
    if (scale := _by_channel(x, 1 / y if divides else y)) is None:
        return None
    return _replaced(x, x.term(may_activate=False).scaled(scale, None), in_place)


@_rule(Tensor.add, torch.add)
@_rule(Tensor.add_, in_place=True)
def _add(*args: Any, in_place: bool = False, **more: Any) -> Any:
    if more or len(args) != 2 or (in_place and type(args[0]) is not Pending):
        return None
    x, y = args if type(args[0]) is Pending else args[::-1]
    if (shift := _by_channel(x, y)) is not None:
        return _replaced(x, x.term(may_activate=False).scaled(None, shift), in_place)
    if not (type(y) is Pending or _is_dense(y)) or (y.shape, y.dtype) != (x.shape, x.dtype):
        return None
    if type(y) is Pending:
        return x.with_value(Value((x.term(), y.term())), in_place)
    # The result has the first one's strides. The other may be written to, so the sum cannot wait.
    if (is_last := x.is_last if x is args[0] else _layout_of(y)) is None:
        return None
    total = Value((Term(write(memory.empty(x.shape, x.dtype), [x.term(), Term(y.detach())])),))
    return x.with_value(total, True) if in_place else Pending.of(total, is_last, x.scope)


@_rule(torch.cat)
def _cat(parts: Any = (), dim: int = 0, *rest: Any, **more: Any) -> Any:
    x: Any = next((y for y in parts if type(y) is Pending), None)
    if rest or more or x is None or type(dim) is not int or not 0 <= dim < x.ndim:
        return None
    shape = [*x.shape]
    for y in parts:
        if not (type(y) is Pending or _is_dense(y)) or y.ndim != x.ndim or not y.numel():
            return None
        shape[dim] = y.shape[dim]
        if (y.dtype, [*y.shape]) != (x.dtype, shape):
            return None
    widths = [y.shape[dim] for y in parts]
    shape[dim] = sum(widths)
    out = memory.empty(shape, x.dtype)
    for y, to in zip(parts, out.split(widths, dim), strict=True):
        write(to, [y.term() if type(y) is Pending else Term(y.detach())])
    is_last = all(y.is_last if type(y) is Pending else has_channels_last(y) for y in parts)
    return Pending.of(Value((Term(out),)), is_last, x.scope)


@_rule(Tensor.__getitem__)
def _slice(x: Any, index: Any) -> Any:
    """Of some pixels, as a video decoder keeps its last frames."""
    if type(x) is not Pending or type(index) is not tuple or {*map(type, index)} != {slice}:
        return None
    bounds = {type(y) for each in index for y in (each.start, each.stop, each.step)}
    if not bounds <= {int, type(None)} or index[:2] != (slice(None),) * 2:
        return None
    term = x.term()
    if not (image := term.image[index]).numel():
        return None
    part = Pending.of(Value((term._replace(image=image),)), x.is_last, x.scope)
    part.base, x.slices = (x, index), (*x.slices, weakref.ref(part))
    return part


@_rule(Tensor.clone)
def _clone(x: Pending, **more: Any) -> Any:
    if x.base and not more:  # It must not keep all of its base's memory.
        return _replaced(x, Term(write(memory.empty(x.shape, x.dtype), [x.term()])))
    return None if more else x.with_value(x.value)


@_rule(functional.pad)
def _pad(x: Pending, pad: Any, mode: str, value: Any) -> Any:
    missing = 2 * (x.ndim - 2) - len(pad)
    is_plain = missing >= 0 and missing % 2 == 0 and all(type(n) is int and n >= 0 for n in pad)
    if mode != "constant" or value or not is_plain:
        return with_channels_last(functional.pad, x, pad, mode, value)
    return x.with_value(Value((x.term(),), margins=(*pad, *[0] * missing) if any(pad) else ()))


@_rule(functional.interpolate)
def _interpolate(x: Pending, size: Any, scale_factor: Any, mode: str, **more: Any) -> Any:
    factors = scale_factor if type(scale_factor) in (list, tuple) else [scale_factor] * (x.ndim - 2)
    if size is None:
        doubles = [*factors] == [1] * (x.ndim - 4) + [2, 2]
    else:
        doubles = scale_factor is None and size == (*x.shape[2:-2], *(2 * n for n in x.shape[-2:]))
    is_nearest = mode in ("nearest", "nearest-exact") and more.get("align_corners") is None
    if doubles and is_nearest and x.ndim > 3 and not any(more.values()):
        return x.with_value(Value((x.term(),), is_doubled=True))
    return with_channels_last(functional.interpolate, x, size, scale_factor, mode, **more)


def with_channels_last(function: Any, x: Any = None, *args: Any, **kwargs: Any) -> Any:
    """For a function that gives a new image, in the layout of the one that it got."""
    others = (*args, *kwargs.values())
    if type(x) is not Pending or x.ndim != 4 or any(type(y) is Pending for y in others):
        return None
    out = function(x.image(), *args, **kwargs)
    return _replaced(x, Term(out)) if _is_dense(out) and out.numel() else None


for _each in (functional.max_pool2d, functional.avg_pool2d):
    RULES[_each] = functools.partial(with_channels_last, _each)


class Adopting(TorchFunctionMode):
    """Within a norm or an upsampler, a plain image is copied, so that the step can wait."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        scope = open_scope() if func in _WORTH_A_COPY and args and _is_dense(args[0]) else None
        if scope and (x := args[0]).ndim in (4, 5) and x.numel():
            # `normalize` keeps any order of axes. The others give one of the two layouts.
            is_last = _layout_of(x) if func is functional.normalize else has_channels_last(x)
            if is_last is not None:
                copy = write(memory.empty(x.shape, x.dtype), [Term(x.detach())])
                args = Pending.of(Value((Term(copy),)), is_last, scope), *args[1:]
        return func(*args, **(kwargs or {}))

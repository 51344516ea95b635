"""Keeps the meaning of torch.nn's encoders, whose fused and unfused paths disagree.

The fused layer ignores overridden methods and replaced parts, and reads any mask as a boolean one.
The fused encoder zeroes its padding. attn8 needs the unfused path, but must give what torch would.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from attn8.torch_private import has_hooks_other_than

Layer = nn.TransformerEncoderLayer

_PARTS: dict[str, Any] = {
    "self_attn": nn.MultiheadAttention,
    **dict.fromkeys(["linear1", "linear2"], nn.Linear),
    **dict.fromkeys(["norm1", "norm2"], nn.LayerNorm),
    **dict.fromkeys(["dropout", "dropout1", "dropout2"], nn.Dropout),
}
_METHODS = {name: getattr(Layer, name) for name in ("forward", "_sa_block", "_ff_block")}
_ARGUMENTS = ("src", "src_mask", "src_key_padding_mask", "is_causal")
_PLAIN = (Tensor, nn.Parameter)


def keep_unfused(module: nn.Module, args: Any) -> None:
    """A TransformerEncoderLayer with any hook leaves its fused path, even under tracing."""


def is_stock(layer: Any) -> bool:
    """Whether its unfused path computes what the fused one does."""
    if any(getattr(type(layer), name) is not method for name, method in _METHODS.items()):
        return False
    for name, kind in _PARTS.items():
        part: Any = getattr(layer, name, None)
        if type(part).forward is not kind.forward or _has_foreign_forward(part):
            return False
        if kind is nn.Dropout and part.training and not layer.training:
            return False
    activation, attention = layer.activation, layer.self_attn
    if type(activation) is nn.GELU:
        kind_of_activation = 2 * (activation.approximate == "none")
    else:
        is_relu = activation is functional.relu or type(activation) is nn.ReLU
        kind_of_activation = 1 if is_relu else 2 * (activation is functional.gelu)
    return (
        kind_of_activation == layer.activation_relu_or_gelu
        and "_sa_block" not in vars(layer)
        and "_ff_block" not in vars(layer)
        and attention.bias_k is None
        and not attention.add_zero_attn
    )


def _has_foreign_forward(part: Any) -> bool:
    wrapping = vars(part).get("_attn8")
    return "forward" in vars(part) if wrapping is None else wrapping.replaced is not None


def reaches_torchs_forward(forward: Any) -> bool:
    """Whether a layer's forward is torch's own, or may call that."""
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    return forward is _METHODS["forward"] or "forward" in names


def would_fuse(layer: Any, source: Any) -> bool:
    """Whether torch's own forward takes the fused path, were attn8 not there."""
    attention = layer.self_attn
    if (
        layer.training
        or type(source) not in _PLAIN
        or source.dim() != 3
        or not (attention.batch_first and torch.backends.mha.get_fastpath_enabled())
        or attention.in_proj_weight is None
        or attention.in_proj_bias is None
        or attention.num_heads % 2
        or not layer.activation_relu_or_gelu
        or layer.norm1.eps != layer.norm2.eps
        or torch.is_autocast_enabled()
        or has_hooks_other_than(layer, keep_unfused)
    ):
        return False
    tensors = [source, *layer.parameters()]
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return not needs_gradients and all(type(x) in _PLAIN for x in tensors)


def as_the_fused_layer_reads(layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments with which a stock layer's unfused path gives what torch would have."""
    given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    masks = [given.get(name) for name in _ARGUMENTS[1:3]]
    is_plain = not given.get("is_causal") and not any(map(_is_float, masks))
    if is_plain or len(given) != len(args) + len(kwargs) or not would_fuse(layer, given.get("src")):
        return args, kwargs
    for name, mask in zip(_ARGUMENTS[1:3], masks, strict=True):
        given[name] = mask != 0 if _is_float(mask) else mask
    given["is_causal"] = masks[0] is not None and given.get("is_causal", False)
    return (given.pop("src"),), given


def _is_float(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.is_floating_point()


_CLASSES = (nn.TransformerEncoder, Layer, nn.MultiheadAttention)
_lock, _blocks = threading.RLock(), [0]  # The collector may end a block within another.


@contextlib.contextmanager
def calls_going_through(handler: Callable[..., Any]) -> Iterator[None]:
    """A function mode turns torch's fused paths off, and is not told which module is running.

    So for as long as any thread is in such a block, these classes are called through the handler.
    """
    try:
        with _lock:
            _blocks[0] += 1
            for cls in _CLASSES:
                cls.__call__ = handler  # type: ignore[method-assign]
        yield
    finally:
        with _lock:
            _blocks[0] -= 1
            for cls in () if _blocks[0] else _CLASSES:
                del cls.__call__

"""Keeps the meaning of torch.nn's encoders, whose fused and unfused paths disagree.

The fused layer ignores overridden methods and replaced parts, and reads any mask as a boolean one.
The fused encoder zeroes its padding. attn8 needs the unfused path, but must give what torch would.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from attn8.backends.cpu import NO_KERNELS
from attn8.blocks.errors import UnfusableError
from attn8.dispatch.caller import this_thread
from attn8.dispatch.record import BY_CHOICE, note_short
from attn8.hosts.patch import Forward, handler_of, has_own_forward
from attn8.intercept.gate import why_not_follow, why_not_unfuse
from attn8.intercept.handler import Handler
from attn8.intercept.mode import NO_SUBCLASSES, run_with
from attn8.torch_private import children_by_name, forward_hooks
from attn8.torch_private import unfused_encoder_layer as unfused_encoder_layer
from attn8.weights.coded import CodedWeight

Layer = nn.TransformerEncoderLayer

_PARTS: dict[str, Any] = {
    "self_attn": nn.MultiheadAttention,
    **dict.fromkeys(["linear1", "linear2"], nn.Linear),
    **dict.fromkeys(["norm1", "norm2"], nn.LayerNorm),
    **dict.fromkeys(["dropout", "dropout1", "dropout2"], nn.Dropout),
}
_METHODS = {name: getattr(Layer, name) for name in ("forward", "_sa_block", "_ff_block")}
_ARGUMENTS = ("src", "src_mask", "src_key_padding_mask", "is_causal")
_NEED_WEIGHTS = 4  # Its position among the arguments of MultiheadAttention.
_PLAIN = (Tensor, nn.Parameter, CodedWeight)
_NOT_STOCK = (
    "torch's fused encoder layer ignores what this one overrides, and attn8 would not; "
    "torch.backends.mha.set_fastpath_enabled(False) makes both run it"
)

# Why attention is too short to leave the fused path for, and the shapes of its operands.
_Short = tuple[str, tuple[tuple[int, ...], ...]]


def call_multi_head(module: Any, handler: Handler, call: Forward, args: Any, kwargs: Any) -> Any:
    query, key = _first_input(args, kwargs), args[1] if len(args) > 1 else kwargs.get("key")
    has_position = len(args) > _NEED_WEIGHTS
    wants_weights = args[_NEED_WEIGHTS] if has_position else kwargs.get("need_weights", True)
    is_torchs = type(module).forward is nn.MultiheadAttention.forward and not has_own_forward(
        module
    )
    if is_torchs and (short := _why_short(module, handler, query, key, wants_weights)):
        return _run_short(short, handler, call, args, kwargs)
    if _is_nested(query):  # Only the fused path takes it.
        handler.decline(NO_SUBCLASSES, ((), (), ()))
        return run_with(None, call, args, kwargs)
    return run_with(handler, call, args, kwargs)


def call_encoder_layer(
    layer: Any, handler: Handler, ways: tuple[Forward, Forward, Forward], args: Any, kwargs: Any
) -> Any:
    """The ways to run it: as torch chooses, unfused, and as its own code says but watched."""
    call, unfused, watched = ways
    source, is_torchs = _first_input(args, kwargs), type(layer).forward is _METHODS["forward"]
    parts = children_by_name(layer) if is_torchs and not is_compiling() else {}
    attention = parts.get("self_attn")
    # The fused layer would not run its linear layers in 8 bits.
    is_float = not any(handler_of(parts.get(name)) for name in ("linear1", "linear2"))
    if isinstance(attention, nn.MultiheadAttention) and is_float:
        own = handler_of(attention) or handler
        if short := _why_short(attention, own, source, source, False):
            return _run_short(short, own, call, args, kwargs)
    if not _is_stock(layer):
        if not (_reaches_torchs_forward(layer) and would_fuse(layer, source)):
            return watched(*args, **kwargs)
        if is_torchs:
            handler.miss(_NOT_STOCK)
        return run_with(None, call, args, kwargs)
    if _is_nested(source):
        rest = {name: x for name, x in kwargs.items() if name != "src"}
        items = [
            call_encoder_layer(layer, handler, ways, (x[None], *args[1:]), rest)[0]
            for x in source.unbind()
        ]
        return torch.nested.as_nested_tensor(items)
    args, kwargs = _as_the_fused_layer_reads(layer, args, kwargs)
    return unfused(*args, **kwargs)


def is_plain_self_attention(module: Any) -> bool:
    return (
        type(module).forward is nn.MultiheadAttention.forward
        and module.in_proj_weight is not None
        and module.bias_k is None
        and not module.add_zero_attn
    )


def projections(module: Any) -> dict[str, Tensor]:
    """The weights that `self_attention` multiplies with."""
    return {"in_proj": module.in_proj_weight, "out_proj": module.out_proj.weight}


def self_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, key_padding_mask: Any = None,
    need_weights: bool = True, attn_mask: Any = None, average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, None]:  # fmt: skip
    """nn.MultiheadAttention with its projections apart, for a fused block. Masks have four axes."""
    if (
        need_weights
        or not (query is key is value and module.batch_first)
        or key_padding_mask is not None
    ):
        raise UnfusableError("its nn.MultiheadAttention is not plain self-attention, batch first")
    if (attn_mask is None and is_causal) or (attn_mask is not None and attn_mask.ndim != 4):
        raise UnfusableError("its nn.MultiheadAttention has a mask")
    parts = functional.linear(query, module.in_proj_weight, module.in_proj_bias).chunk(3, -1)
    q, k, v = (x.unflatten(-1, (module.num_heads, -1)).transpose(1, 2) for x in parts)
    dropout = module.dropout * module.training
    out = functional.scaled_dot_product_attention(q, k, v, attn_mask, dropout)
    merged, last = out.transpose(1, 2).flatten(2), module.out_proj
    return functional.linear(merged, last.weight, last.bias), None


def with_one_mask(layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Any] | None:
    """A stock encoder layer's input, and what its masks add to the scores. None if unusual."""
    given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    values: list[Any] = [given.get(name) for name in _ARGUMENTS]
    source, mask, padding, is_causal = values
    if (
        given.keys() - _ARGUMENTS
        or type(source) not in _PLAIN
        or source.is_nested
        or source.ndim != 3
    ):
        return None
    (batch, tokens, _), terms = source.shape, []
    if (is_causal and mask is None) or (mask is not None and mask.shape != (tokens, tokens)):
        return None
    if padding is not None and padding.shape != (batch, tokens):
        return None
    if is_causal and padding is None:  # torch then goes by the hint.
        mask = torch.ones_like(mask, dtype=torch.bool).triu(1)
    for x in (
        mask if mask is None else mask[None, None],
        padding if padding is None else padding[:, None, None],
    ):
        if x is not None:
            terms.append(
                x if x.is_floating_point() else source.new_zeros(x.shape).masked_fill(x, -torch.inf)
            )
    return source, (sum(terms[1:], terms[0]) if terms else None)


def _first_input(args: Any, kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("src", kwargs.get("query"))


def _is_nested(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_nested


def _why_short(
    attention: nn.MultiheadAttention, handler: Handler, query: Any, key: Any, wants_weights: bool
) -> _Short | None:
    queries = _by_heads(attention, query)
    keys = queries if key is query else _by_heads(attention, key)
    if not (queries and keys):
        return None
    # It writes attention out if it is to return the weights.
    gate = why_not_follow if wants_weights else why_not_unfuse
    reason = gate(handler.method, queries, keys[2], query.is_cpu)
    if NO_KERNELS and query.is_cpu and reason is not BY_CHOICE:
        handler.caller.warn(NO_KERNELS)
    return (reason, (queries, keys, keys)) if reason else None


def _by_heads(attention: nn.MultiheadAttention, x: Any) -> tuple[int, ...]:
    """Empty for what torch refuses, and for sizes that are being traced."""
    if type(x) not in _PLAIN or x.ndim not in (2, 3):
        return ()
    if x.is_nested:  # It would run item by item.
        batch, tokens = 1, max(map(len, x.unbind()), default=0)
    elif len(shape := x.shape) == 3:
        batch, tokens = (shape[0], shape[1]) if attention.batch_first else (shape[1], shape[0])
    else:
        batch, tokens = 1, shape[0]
    is_fixed = type(batch) is type(tokens) is int
    return (batch, attention.num_heads, tokens, attention.head_dim) if is_fixed else ()


def _run_short(short: _Short, handler: Handler, call: Forward, args: Any, kwargs: Any) -> Any:
    calls = this_thread.calls
    result = run_with(None, call, args, kwargs)
    if this_thread.calls == calls:  # Otherwise torch has left its fused path, and it is counted.
        note_short(*short, handler.caller, handler.method.tolerance)
    return result


def _is_stock(layer: Any) -> bool:
    """Whether its unfused path computes what the fused one does."""
    if any(getattr(type(layer), name) is not method for name, method in _METHODS.items()):
        return False
    for name, kind in _PARTS.items():
        part: Any = getattr(layer, name, None)
        if type(part).forward is not kind.forward or has_own_forward(part):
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


def _reaches_torchs_forward(layer: Any) -> bool:
    """Whether a layer's forward is torch's own, or may call that."""
    forward = type(layer).forward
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
        or any(map(forward_hooks, layer.modules()))
    ):
        return False
    tensors = [source, *layer.parameters()]
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return not needs_gradients and all(type(x) in _PLAIN for x in tensors)


def _as_the_fused_layer_reads(layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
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

"""transformers' caches and attention functions, as a fused block meets them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import output_capturing

from attn8.blocks import attention
from attn8.blocks.run import Running
from attn8.blocks.steps import UnfusableError
from attn8.hosts.transformers.route import route

# transformers' SDPA function means nothing by these that `attend` does not.
_KNOWN = {"dropout", "scaling", "is_causal", "position_bias", "sliding_window", "position_ids"}
_KNOWN |= {"use_cache", "output_hidden_states", "return_dict", "cache_position", "logits_to_keep"}
_MOST_APPENDED, _LEAST_ROOM = 16, 64
_ROOM = "_attn8_room"
_stock_update = Cache.update


def registries() -> list[Any]:
    return [ALL_ATTENTION_FUNCTIONS._local_mapping, ALL_ATTENTION_FUNCTIONS._global_mapping]


def is_a_collector(hook: Any) -> bool:
    """Such a hook stays for good once outputs have been asked for."""
    return getattr(hook, "__module__", None) == output_capturing.__name__


def is_collecting() -> bool:
    return bool(output_capturing._active_collector.get())


class _Constant:
    """An object that a call gets as it is."""

    is_exported = True

    def __init__(self, value: Any) -> None:
        self._value = value

    def at_run_time(self, _: Running) -> Any:
        return self._value


def trace_attention(
    tracer: Any,
    module: str,
    name: str,
    host: Any,
    is_eager: bool,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    if kwargs.get("dropout") or len(args) + ("attention_mask" in kwargs) != 4:
        raise UnfusableError("dropout is on" if kwargs.get("dropout") else "it names its operands")
    kwargs = dict(kwargs)
    operands = *args[:3], args[3] if len(args) == 4 else kwargs.pop("attention_mask")
    options = {key for key, x in kwargs.items() if x is not None and x is not False}
    is_plain = host is sdpa_attention_forward and options <= _KNOWN
    lookup = _Constant(functools.partial(route, name, host, is_eager))
    arguments = *operands, kwargs, module, lookup, is_plain
    if host is sdpa_attention_forward:
        return tracer.attention(_attend, arguments)[0], None
    weights = tracer.empty((*args[0].shape[:3], args[1].shape[2]), args[0].dtype)
    return tracer.attention(_attend, arguments, weights)


def _attend(
    block: Running, query: Tensor, key: Tensor, value: Tensor, mask: Any, kwargs: dict[str, Any],
    name: str, function: Callable[..., Any], is_plain: bool,
) -> tuple[Any, Any]:  # fmt: skip
    module, bias = block.modules[name], kwargs.get("position_bias")
    if is_plain and (bias is None or query.shape[2] == 1):
        is_causal = kwargs.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        is_causal = bool(is_causal) and mask is None and query.shape[2] > 1
        own = mask if bias is None else bias if mask is None else _joined(bias, mask)
        handler = block.handlers.get(name)
        out = attention.short(handler, query, key, value, own, is_causal, kwargs.get("scaling"))
        if out is not None:
            return out, None
    out, weights = function(module, query, key, value, mask, **kwargs)
    return out.flatten(2), weights


def _joined(bias: Tensor, mask: Tensor) -> Tensor:
    return (
        bias.where(mask, torch.finfo(bias.dtype).min) if mask.dtype == torch.bool else bias + mask
    )


def describe_cache(cache: Any, index: Any) -> Any:
    """What a block's code may ask of it, or None if this is no cache."""
    if not isinstance(cache, Cache):
        return None
    if not isinstance(cache, EncoderDecoderCache):
        return type(cache)
    layers = cache.cross_attention_cache.layers
    if not (is_updated := cache.is_updated.get(index)):
        return type(cache), is_updated, bool(layers)
    keys, values = layers[index].keys, layers[index].values
    return type(cache), True, keys.shape[1], keys.shape[3], values.shape[3], keys.dtype


class StandIn:
    """For a cache, while a block is traced or checked. It leaves the real one as it is."""

    is_exported = True

    def __init__(
        self, real: Any, index: Any, tracer: Any, keys: int | None, side: str = ""
    ) -> None:
        """`keys` is the length that a check's masks have."""
        self._real, self._index, self._tracer, self._keys, self._side = (
            real,
            index,
            tracer,
            keys,
            side,
        )
        self.layers = _Lookup(index, self._layer)
        if isinstance(real, EncoderDecoderCache):
            for name in ("self_attention_cache", "cross_attention_cache"):
                setattr(self, name, StandIn(getattr(real, name), index, tracer, keys, name))
            self.is_updated = _Updates(real.is_updated.get(index.value), index, tracer)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For isinstance.
        return type(self._real)

    def __bool__(self) -> bool:
        if self._side != "cross_attention_cache":
            raise UnfusableError("it asks its cache for its length")
        return bool(self._real)

    def __getattr__(self, name: str) -> Any:
        raise UnfusableError(f"it asks its cache for {name}")

    def at_run_time(self, block: Running) -> Any:
        return getattr(block.cache, self._side) if self._side else block.cache

    def get_seq_length(self, *_: Any) -> Any:
        """A check may use it. In a trace, any use is an error."""
        return object() if self._tracer else 0

    def update(self, key: Tensor, value: Tensor, index: Any, *args: Any, **kwargs: Any) -> Any:
        self._index.require(index)
        if self._tracer is None:
            past = max(0, (self._keys or 0) - key.shape[2]) * (
                self._side != "cross_attention_cache"
            )
            rows = torch.arange(-past, key.shape[2], device="cpu") % key.shape[2]
            return key[:, :, rows], value[:, :, rows]
        length = self._tracer.shapes.unknown_size()
        likes = [
            self._tracer.empty((*x.shape[:2], length, x.shape[3]), x.dtype) for x in (key, value)
        ]
        return self._tracer.call(_update, (self, key, value, args, kwargs), *likes)

    def _layer(self) -> Any:
        layer = self._real.layers[self._index.value]
        if self._side != "cross_attention_cache":
            raise UnfusableError("it reads its cache's layers")
        if self._tracer is None:
            return layer
        length = self._tracer.shapes.unknown_size()
        likes = [
            self._tracer.empty((self._tracer.batch, x[1], length, x[3]), layer.keys.dtype)
            for x in self._tracer.outside(lambda: (layer.keys.shape, layer.values.shape))
        ]
        return _Layer(*self._tracer.call(_read_layer, (self,), *likes))


class _Layer:
    __slots__ = ("keys", "values")

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys, values


class _Lookup:
    def __init__(self, index: Any, find: Callable[[], Any]) -> None:
        self._index, self._find = index, functools.cache(find)

    def __getitem__(self, index: Any) -> Any:
        self._index.require(index)
        return self._find()


class _Updates:
    def __init__(self, value: Any, index: Any, tracer: Any) -> None:
        self._value, self._index, self._tracer = value, index, tracer

    def get(self, index: Any) -> Any:
        self._index.require(index)
        return self._value

    def __setitem__(self, index: Any, value: bool) -> None:
        self._index.require(index)
        if self._tracer is not None and value is not self._value:
            self._tracer.call(_set_updated, (value,))
        self._value = value


def _set_updated(block: Running, value: bool) -> tuple[()]:
    block.cache.is_updated[block.index] = value
    return ()


def _read_layer(block: Running, cache: Any) -> tuple[Tensor, Tensor]:
    layer = cache.layers[block.index]
    return layer.keys, layer.values


def _update(block: Running, cache: Any, key: Tensor, value: Tensor, args: Any, kwargs: Any) -> Any:
    """A step appends in place, where the default cache would copy all its tokens."""
    index = block.index
    is_stock = (
        type(cache).__dict__.get("is_exported") is None and type(cache).update is _stock_update
    )
    if (
        is_stock
        and key.shape[2] <= _MOST_APPENDED
        and not cache.offloading
        and index < len(cache.layers)
    ):
        layer = cache.layers[index]
        slides = type(layer) is DynamicSlidingWindowLayer and not getattr(
            layer, "record_past", False
        )
        is_plain = (slides or type(layer) is DynamicLayer) and "update" not in vars(layer)
        if (
            is_plain
            and "update" not in vars(cache)
            and _fits(layer.keys, key)
            and _fits(layer.values, value)
        ):
            layer.keys, layer.values = both = (
                _appended(layer.keys, key),
                _appended(layer.values, value),
            )
            if slides:
                layer.cumulative_length += key.shape[2]
                layer.keys, layer.values = (_last(x, layer.sliding_window - 1) for x in both)
            return both
    return cache.update(key.contiguous(), value.contiguous(), index, *args, **kwargs)


def _fits(past: Any, new: Tensor) -> bool:
    if type(past) is not Tensor or past.ndim != 4 or past.dtype != new.dtype or past.requires_grad:
        return False
    shape, own = past.shape, new.shape
    return shape[0] == own[0] and shape[1] == own[1] and shape[3] == own[3] and past.is_cpu


def _appended(past: Tensor, new: Tensor) -> Tensor:
    """Only the first to continue from `past` gets its room, since copies of a cache may share it."""
    (batch, heads, length, width), count = past.shape, new.shape[2]
    room = vars(past).pop(_ROOM, 0)
    if room >= count and past.is_inference() == new.is_inference():
        longer = past.as_strided((batch, heads, length + count, width), past.stride())
    else:
        room = count + max(_LEAST_ROOM, length // 4)
        memory = past.new_empty(batch, heads, length + room, width)
        memory[:, :, :length], memory[:, :, length:] = past, 0
        longer = memory[:, :, : length + count]
    longer.narrow(2, length, count).copy_(new)
    vars(longer)[_ROOM] = room - count
    return longer


def _last(tokens: Tensor, count: int) -> Tensor:
    window = tokens[:, :, -count:]
    vars(window)[_ROOM] = vars(tokens).pop(_ROOM)
    return window

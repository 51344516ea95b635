"""transformers' caches and attention functions, as a fused block meets them."""

import functools
from collections.abc import Callable
from dataclasses import replace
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

from attn8.blocks.run import Running
from attn8.blocks.steps import Call, Op, Step, UnfusableError, View
from attn8.blocks.trace import Plain, heads_of
from attn8.hosts.transformers.route import route
from attn8.torch_private import functions_disabled, users_of, view_base

# transformers' SDPA function means nothing by these that a native step does not.
_KNOWN = {"dropout", "scaling", "is_causal", "position_bias", "sliding_window", "position_ids"}
_KNOWN |= {"use_cache", "output_hidden_states", "return_dict", "cache_position", "logits_to_keep"}
_LEAST_ROOM = 64
_ROOM = "_attn8_room"
_stock_update = Cache.update
_PLAIN_UPDATES: dict[type, Any] = {x: x.update for x in (DynamicLayer, DynamicSlidingWindowLayer)}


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
    twin: Any,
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
    arguments = *operands, kwargs, module, _Constant(functools.partial(route, name, host, is_eager))
    with functions_disabled():
        (*lead, queries, _), keys, dtype = args[0].shape, args[1].shape[2], args[0].dtype
    if host is not sdpa_attention_forward:
        weights = tracer.empty((*lead, queries, keys), dtype)
        return tracer.attention(_attend, arguments, None, weights), weights
    is_causal = (
        getattr(twin, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    )
    is_causal = bool(is_causal and operands[3] is None and queries > 1)
    masks = [x for x in (kwargs.get("position_bias"), operands[3]) if x is not None]
    is_plain = _KNOWN.issuperset(
        key for key, x in kwargs.items() if x is not None and x is not False
    )
    plain = Plain(module, masks, is_causal, kwargs.get("scaling")) if is_plain else None
    return tracer.attention(_attend, arguments, plain), None


def _attend(block: Running, *arguments: Any) -> tuple[Any, Any]:
    *operands, kwargs, name, function = arguments
    out, weights = function(block.modules[name], *operands, **kwargs)
    return out.flatten(2), weights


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
        self._real, self._index, self._tracer = real, index, tracer
        self._keys, self._side = keys, side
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
            pasts = self.past(key, value, key.shape[2])
            return tuple(torch.cat(pair, 2) for pair in zip(pasts, (key, value), strict=True))
        length = self._tracer.shapes.unknown_size()
        likes = [
            self._tracer.empty((*x.shape[:2], length, x.shape[3]), x.dtype) for x in (key, value)
        ]
        call = self._tracer.call(_update, (self, key, value, args, kwargs), *likes)
        views: list[Any] = list(call.arguments[1:3])
        rows: list[Any] = [
            isinstance(x, View) and heads_of(x, x.value.slot.sequence) for x in views
        ]
        if all(rows):
            sizes = tuple((x.value.axes[1][0], x.value.axes[3][0], x.dtype) for x in views)
            given = self, views[0].value.slot.sequence, sizes
            call.inline = [Call(_make_room, given, call.results, is_ready=_has_plain_layer)]
            for own, (heads, width, _), to in zip(rows, sizes, call.results, strict=True):
                call.inline.append(Step(Op.APPEND, None, (own,), heads, width, name=to.number))
        return tuple(likes)

    def past(self, key: Tensor, value: Tensor, count: int) -> list[Tensor]:
        """For a check: random tokens, as many as its masks expect before the new ones."""
        length = max(0, (self._keys or 0) - count) * (self._side != "cross_attention_cache")
        generator = torch.Generator().manual_seed(0)
        shapes = [(*x.shape[:2], length, x.shape[3]) for x in (key, value)]
        return [key.new_empty(shape).normal_(generator=generator) for shape in shapes]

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
        call = self._tracer.call(_read_layer, (self,), *likes)
        call.inline = [replace(call, is_ready=_holds_tensors)]
        return _Layer(*likes)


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
            call = self._tracer.call(_set_updated, (value,))
            call.inline = [replace(call)]
        self._value = value


def _set_updated(block: Running, value: bool) -> tuple[()]:
    block.cache.is_updated[block.index] = value
    return ()


def _read_layer(block: Running, cache: Any) -> tuple[Tensor, Tensor]:
    layer = cache.layers[block.index]
    return layer.keys, layer.values


def _holds_tensors(block: Running, cache: Any) -> bool:
    return all(type(x) is Tensor for x in _read_layer(block, cache))


def _update(block: Running, cache: Any, key: Tensor, value: Tensor, args: Any, kwargs: Any) -> Any:
    return cache.update(key, value, block.index, *args, **kwargs)


def _has_plain_layer(block: Running, cache: Any, tokens: Tensor, sizes: Any) -> bool:
    """Whether the cache would only join the new tokens to the old."""
    if type(cache) is StandIn:
        return True
    if type(cache).update is not _stock_update or "update" in vars(cache) or cache.offloading:
        return False
    if block.index >= len(cache.layers):
        return False
    layer = cache.layers[block.index]
    if _PLAIN_UPDATES.get(type(layer)) is not type(layer).update or "update" in vars(layer):
        return False
    if not layer.is_initialized:
        return True
    batch = tokens.shape[0]
    for past, (heads, width, dtype) in zip((layer.keys, layer.values), sizes, strict=True):
        if type(past) is not Tensor or past.dtype != dtype or past.requires_grad or not past.is_cpu:
            return False
        shape = past.shape
        if len(shape) != 4 or shape[0] != batch or shape[1] != heads or shape[3] != width:
            return False
    return not getattr(layer, "record_past", False)


def _make_room(block: Running, cache: Any, tokens: Tensor, sizes: Any) -> Any:
    """Lengthens a layer in place, where its own update would copy it. A stage fills the room."""
    batch, count, _ = tokens.shape
    is_new = type(cache) is StandIn or not (layer := cache.layers[block.index]).is_initialized
    if is_new:
        pasts = [tokens.new_empty(batch, heads, 0, width, dtype=x) for heads, width, x in sizes]
        if type(cache) is StandIn:
            return [_moved(x, count) for x in cache.past(pasts[0], pasts[1], count)]
        layer.lazy_initialization(*pasts)
        layer.keys, layer.values = pasts
    both = _lengthen(layer, "keys", count), _lengthen(layer, "values", count)
    if type(layer) is DynamicSlidingWindowLayer:
        layer.cumulative_length += count
        layer.keys, layer.values = (_last(x, layer.sliding_window - 1) for x in both)
    return both


def _lengthen(layer: Any, name: str, count: int) -> Tensor:
    """In place only if nothing else holds the old tokens, which must not see later writes."""
    x: Tensor = getattr(layer, name)
    batch, heads, length, width = x.shape
    address, room = vars(x).get(_ROOM, (0, 0))
    is_same_mode = x.is_inference() == torch.is_inference_mode_enabled()
    if room >= count and address == x.data_ptr() and is_same_mode:
        x = x.as_strided((batch, heads, length + count, width), x.stride())
        setattr(layer, name, x)
        if users_of(x)[0] == 1 + (view_base(x) is not None):
            vars(x)[_ROOM] = address, room - count
            return x
        x = x[:, :, :length]
    setattr(layer, name, x := _moved(x, count))
    return x


def _moved(past: Tensor, count: int) -> Tensor:
    """A copy that is longer by `count`, with room behind it."""
    batch, heads, length, width = past.shape
    room = max(_LEAST_ROOM, length // 4)
    memory = past.new_empty(batch, heads, length + count + room, width)
    memory[:, :, :length], memory[:, :, length:] = past, 0
    longer = memory[:, :, : length + count]
    vars(longer)[_ROOM] = longer.data_ptr(), room
    return longer


def _last(tokens: Tensor, count: int) -> Tensor:
    window = tokens[:, :, -count:]
    vars(window)[_ROOM] = window.data_ptr(), vars(tokens)[_ROOM][1]
    return window

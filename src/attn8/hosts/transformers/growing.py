"""Lets a layer of transformers' default cache grow in place, and lets its beams share their tokens.

Its keys and values then lie in a native buffer, which must not reach anyone who might save or keep
them. So meanwhile its class is a subclass that holds the buffer out of sight. Whoever looks at its
keys or values, or writes to it, gets the plain layer back, with the tensors that it would have had.
"""

import sys
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from attn8.backends.cpu import _native, machine
from attn8.backends.cpu.backend import capsule
from attn8.blocks.capture.host_calls import Heads
from attn8.spec.weight_format import DTYPES

_lock = threading.Lock()
_attributes = vars(CacheLayerMixin)["__dict__"].__get__


class Held(NamedTuple):
    buffer: "_native.KvBuffer"
    batch: int
    heads: tuple[Heads, ...]  # Of the keys, and of the values.
    is_inference: bool


def _settled(layer: Any) -> Any:
    """The layer, plain again. Several threads may be copying one cache."""
    with _lock:
        if (held := (own := _attributes(layer)).get("_held")) is not None:
            buffer, batch, heads, is_inference = held
            with torch.inference_mode(is_inference):
                keys, values = _empty(batch, heads, buffer.length)
            buffer.copy_to(capsule(keys), capsule(values), machine.threads())
            own.update(keys=keys, values=values)
            if layer.is_sliding:
                own["cumulative_length"] += buffer.appended
            object.__setattr__(layer, "__class__", _PLAIN[type(layer)])
            del own["_held"]
    return layer


def _empty(batch: int, heads: tuple[Heads, ...], tokens: int) -> list[Tensor]:
    return [torch.empty((batch, n, tokens, width), dtype=x, device="cpu") for n, width, x in heads]


def _subclass(base: Any) -> type:
    def cumulative_length(self: Any) -> int:
        with _lock:
            own = _attributes(self)
            return int(own["cumulative_length"] + ("_held" in own and own["_held"].buffer.appended))

    def get_seq_length(self: Any) -> Any:
        held = _attributes(self).get("_held")
        return base.get_seq_length(self) if held is None else held.buffer.length

    def reorder_cache(self: Any, beam_idx: Any) -> None:
        is_an_order = type(beam_idx) is Tensor and beam_idx.ndim == 1 and beam_idx.dtype in _INDICES
        is_stock = base.reorder_cache is _REORDER
        if not (is_stock and is_an_order and self._held.buffer.reorder(beam_idx.tolist())):
            _settled(self).reorder_cache(beam_idx)

    def settling(name: str) -> property:
        return property(lambda self: getattr(_settled(self), name))

    own: dict[str, Any] = {x: settling(x) for x in ("keys", "values", "__dict__", "__reduce_ex__")}
    own["__setattr__"] = lambda self, name, value: setattr(_settled(self), name, value)
    own["__delattr__"] = lambda self, name: delattr(_settled(self), name)
    own["reorder_cache"] = reorder_cache
    if base.is_sliding:
        own["cumulative_length"] = property(cumulative_length)
    else:
        own["get_seq_length"] = get_seq_length
    return type(base)(base.__name__, (base,), {"__slots__": (), **own})  # type: ignore[no-any-return]


def _stock(method: Any) -> Any:
    return method if method.__code__.co_filename == cache_utils.__file__ else None


_INDICES = torch.int32, torch.int64
_GROWING = {base: _subclass(base) for base in (DynamicLayer, DynamicSlidingWindowLayer)}
_PLAIN = {own: base for base, own in _GROWING.items()}
_UPDATES = {kind: _stock(kind.update) for kind in (*_GROWING, *_PLAIN)}  # type: ignore[attr-defined]
_REORDER = _stock(DynamicLayer.reorder_cache)


def held_by(layer: Any) -> Held | None:
    return _attributes(layer).get("_held") if type(layer) in _PLAIN else None


def is_empty(layer: Any) -> bool:
    return type(layer) in _GROWING and not layer.is_initialized


def buffer_of(layer: Any, batch: int, heads: tuple[Heads, ...]) -> "_native.KvBuffer | None":
    """None unless its update would only join new tokens like these to those that it has."""
    kind = type(layer)
    if kind not in _UPDATES or _UPDATES[kind] is not kind.update:
        return None
    held = (own := _attributes(layer)).get("_held")
    if held is not None:
        return held.buffer if held.batch == batch and held.heads == heads else None
    if own.keys() & {"update", "reorder_cache"} or own.get("record_past"):
        return None
    if (most_kept := own.get("sliding_window", sys.maxsize) - 1) < 1:
        return None
    if not layer.is_initialized:
        layer.lazy_initialization(*(both := _empty(batch, heads, 0)))
    elif not _are_like(both := [layer.keys, layer.values], batch, heads):
        return None
    keys, values = map(capsule, both)
    buffer = _native.KvBuffer(keys, values, most_kept, machine.threads())
    own.update(_held=Held(buffer, batch, heads, torch.is_inference_mode_enabled()))
    layer.__class__ = _GROWING[kind]
    own.update(keys=None, values=None)
    return buffer


def _are_like(both: list[Any], batch: int, heads: tuple[Heads, ...]) -> bool:
    count, width, dtype = heads[0]
    return dtype in DTYPES and all(
        type(x) is Tensor and x.is_cpu and x.ndim == 4 and x.dtype == dtype and x.stride(3) == 1
        and x.shape == (batch, count, both[0].shape[2], width)
        for x in both
    )  # fmt: skip


def share_between_beams(layer: Any) -> None:
    """Of a layer that has just been filled, if it looks as if its items were beams."""
    keys = layer.keys if type(layer) is DynamicLayer else None
    if type(keys) is Tensor and keys.ndim == 4 and len(keys) > 1 and keys.numel():  # noqa: SIM102
        if torch.equal(keys[0, :, -1], keys[1, :, -1]):
            buffer_of(layer, len(keys), ((keys.shape[1], keys.shape[3], keys.dtype),) * 2)

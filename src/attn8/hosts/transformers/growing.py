"""Lets a layer of transformers' default cache grow in place, where its own update would copy it.

Tensors with room behind each head are not contiguous, and must not reach anyone who might save or
keep them. So while a layer has room, its class is a subclass that holds them out of sight. Whoever
looks at its keys or values gets the plain layer back, with the tensors that it would have had.
"""

import threading
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from attn8.blocks.capture.host_calls import Heads

_LEAST_ROOM = 64

_lock = threading.Lock()
_attributes = vars(CacheLayerMixin)["__dict__"].__get__


class _Room:
    """The keys and values, of which the tokens from `start` to `end` count."""

    __slots__ = ("batch", "both", "end", "heads", "size", "start")

    def __init__(self, pasts: list[Tensor], count: int, heads: tuple[Heads, ...]) -> None:
        self.batch, _, length, _ = pasts[0].shape
        self.heads, self.start, self.end = heads, 0, length
        self.size = length + count + max(_LEAST_ROOM, length // 4)
        self.both = _longer(pasts, self.size)

    def tokens(self) -> list[Tensor]:
        start, length = self.start, self.end - self.start
        return [x.narrow(2, start, length) for x in self.both]


def _longer(pasts: list[Tensor], length: int) -> list[Tensor]:
    both = [x.new_empty((*x.shape[:2], length, x.shape[3])) for x in pasts]
    for longer, past in zip(both, pasts, strict=True):
        longer[:, :, : past.shape[2]] = past
    return both


def _settled(layer: Any) -> Any:
    """The layer, plain again. Several threads may be copying one cache."""
    with _lock:
        if (room := _attributes(layer).get("_room")) is not None:
            with torch.inference_mode(room.both[0].is_inference()):
                keys, values = (
                    x.clone(memory_format=torch.contiguous_format) for x in room.tokens()
                )
            _attributes(layer).update(keys=keys, values=values)
            layer.__class__ = _PLAIN[type(layer)]
            del _attributes(layer)["_room"]
    return layer


def _settling(name: str) -> property:
    return property(
        lambda self: getattr(_settled(self), name),
        lambda self, value: setattr(_settled(self), name, value),
        lambda self: delattr(_settled(self), name),
    )


def _subclass(base: Any) -> type:
    def get_seq_length(self: Any) -> Any:
        room = _attributes(self).get("_room")
        return base.get_seq_length(self) if base.is_sliding or room is None else room.end

    def reorder_cache(self: Any, beam_idx: Tensor) -> None:
        room = self._room
        room.both = [x.index_select(0, beam_idx.to(x.device)) for x in room.both]
        room.batch = len(beam_idx)

    own = {name: _settling(name) for name in ("keys", "values", "__dict__", "__reduce_ex__")}
    methods = {"get_seq_length": get_seq_length, "reorder_cache": reorder_cache}
    return type(base)(base.__name__, (base,), {"__slots__": (), **own, **methods})  # type: ignore[no-any-return]


_GROWING = {base: _subclass(base) for base in (DynamicLayer, DynamicSlidingWindowLayer)}
_PLAIN = {own: base for base, own in _GROWING.items()}
_UPDATES = {
    kind: kind.update  # type: ignore[attr-defined]
    for kind in (*_GROWING, *_PLAIN)
    if kind.update.__code__.co_filename == cache_utils.__file__  # type: ignore[attr-defined]
}


def is_growing(layer: Any) -> bool:
    return type(layer) in _PLAIN


def length(layer: Any, batch: int, heads: tuple[Heads, ...]) -> int | None:
    """Its tokens, or None unless its update would only join new ones like these to them."""
    kind = type(layer)
    if kind not in _UPDATES or _UPDATES[kind] is not kind.update:
        return None
    own = _attributes(layer)
    if "update" in own or own.get("record_past") or own.get("sliding_window", 2) < 2:
        return None
    if (room := own.get("_room")) is not None:
        return room.end - room.start if room.batch == batch and room.heads == heads else None
    if not layer.is_initialized:
        return 0
    keys, values = layer.keys, layer.values
    for past, (count, width, dtype) in zip((keys, values), heads, strict=True):
        if type(past) is not Tensor or past.dtype != dtype or not past.is_cpu or past.ndim != 4:
            return None
        if past.shape != (batch, count, keys.shape[2], width):
            return None
    return int(keys.shape[2])


def grow(layer: Any, rows: Tensor, heads: tuple[Heads, ...]) -> list[Tensor]:
    """All its keys and values, with places at the end for the tokens of the rows."""
    (batch, count, _), own = rows.shape, _attributes(layer)
    room: _Room | None = own.get("_room")
    if not layer.is_initialized:
        both = [rows.new_empty((batch, n, count, width), dtype=x) for n, width, x in heads]
        layer.lazy_initialization(*both)
        layer.keys, layer.values = both
        if layer.is_sliding:
            layer.cumulative_length += count
            layer.keys, layer.values = (x[:, :, 1 - layer.sliding_window :] for x in both)
        return both
    if room is None or room.end + count > room.size:
        pasts = [layer.keys, layer.values] if room is None else room.tokens()
        own["_room"] = room = _Room(pasts, count, heads)
        layer.__class__ = _GROWING.get(type(layer), type(layer))
        own["keys"] = own["values"] = None
    room.end += count
    both = room.tokens()
    if layer.is_sliding:
        layer.cumulative_length += count
        room.start = max(room.start, room.end + 1 - layer.sliding_window)
    return both

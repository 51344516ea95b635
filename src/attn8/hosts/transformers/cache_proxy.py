"""transformers' caches in a fused block: what its code may ask of one, and what then runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from torch import Tensor
from transformers.cache_utils import Cache, EncoderDecoderCache

from attn8.blocks.capture import host_calls
from attn8.blocks.capture.host_calls import Heads
from attn8.blocks.capture.recorder import Recorder
from attn8.blocks.capture.size_proxies import unknown_length
from attn8.blocks.errors import UnfusableError
from attn8.hosts.transformers import growing
from attn8.hosts.transformers.paged import PagedStep

_PARTS = ("self_attention_cache", "cross_attention_cache")
_TRANSFORMERS = str(Path(transformers.__file__).parent)
_OF_HOSTS = (_TRANSFORMERS, str(Path(__file__).parent))


def is_a_cache(x: Any) -> bool:
    return isinstance(x, Cache | PagedStep)


def is_of_transformers(function: Any, homes: tuple[str, ...] = (_TRANSFORMERS,)) -> bool:
    """By its file, since a patch tends to copy the names of what it replaces."""
    return getattr(getattr(function, "__code__", None), "co_filename", "").startswith(homes)


_stock_update = Cache.update if is_of_transformers(Cache.update) else None


class CachePlace(NamedTuple):
    """One layer's place in whichever cache a call brings."""

    part: str  # Of an encoder-decoder's cache, or else empty.
    number: int

    def of(self, cache: Any) -> Any:
        return getattr(cache, self.part) if self.part else cache

    def update(self, cache: Any, key: Tensor, value: Tensor, args: Any, kwargs: Any) -> Any:
        both = (own := self.of(cache)).update(key, value, self.number, *args, **kwargs)
        if self.part == _PARTS[1]:
            for layer in getattr(own, "layers", [])[self.number :][:1]:
                growing.share_between_beams(layer)
        return both

    def read(self, cache: Any) -> tuple[Tensor, Tensor]:
        layer = self.of(cache).layers[self.number]
        return layer.keys, layer.values

    def describe(self, cache: Any) -> tuple[Heads, ...] | None:
        try:
            if held := growing.held_by(self.of(cache).layers[self.number]):
                return held.heads
            keys, values = self.read(cache)
            first, second = keys.shape, values.shape
            return (first[1], first[3], keys.dtype), (second[1], second[3], values.dtype)
        except (AttributeError, IndexError):
            return None

    def is_marked(self, cache: Any) -> Any:
        return self.of(cache).is_updated.get(self.number)

    def mark(self, cache: Any, is_filled: bool) -> None:
        cache.is_updated[self.number] = is_filled

    def held(self, cache: Any, batch: int, appended: tuple[Heads, ...] | None) -> Any:
        own = getattr(cache, self.part) if self.part else cache
        if appended is None:
            if held := growing.held_by(own.layers[self.number]):
                return held.buffer, None
            keys, values = both = self.read(cache)
            is_plain = type(keys) is type(values) is Tensor and keys.is_cpu and values.is_cpu
            return both if is_plain else None
        if type(own).update is not _stock_update or "update" in vars(own) or own.offloading:
            return None
        if not 0 <= self.number < len(layers := own.layers):
            return None
        buffer = growing.buffer_of(layers[self.number], batch, appended)
        return buffer and (buffer, None)

    def may_need_gradients(self, cache: Any) -> bool:
        """Other code than the hosts' own might add a prefix that trains."""
        own = self.of(cache)
        layers = getattr(own, "layers", [])[self.number :][:1]
        if layers and growing.held_by(layers[0]):
            layers = []  # Only fused blocks have written to it.
        for x in (own, *layers):
            if not is_of_transformers(getattr(x, "update", None), _OF_HOSTS):
                return True
            if any(isinstance(y, Tensor) and y.requires_grad for y in vars(x).values()):
                return True
        return False


class CacheProxy:
    """For a cache, while a block is captured or checked. It leaves the real one as it is."""

    def __init__(
        self, cache: Any, apply: Callable[..., Any], recorder: Recorder, part: str = ""
    ) -> None:
        """`apply` records one of the host's calls."""
        own = {"_cache": cache, "_apply": apply, "_recorder": recorder, "_part": part}
        vars(self).update(own, _updated=set(), _marks={}, _read={})
        vars(self)["layers"] = _ByLayer(self._layer)
        if not part and isinstance(cache, EncoderDecoderCache):
            vars(self).update({x: CacheProxy(cache, apply, recorder, x) for x in _PARTS})
            vars(self)["is_updated"] = _ByLayer(self._is_marked, self._mark)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For isinstance.
        if type(self._cache) is PagedStep:
            return type(self._cache.cache)
        return self._ask(_kind, CachePlace(self._part, 0)) if self._part else type(self._cache)

    def __getattr__(self, name: str) -> Any:
        raise UnfusableError(f"it asks its cache for {name}")

    def __setattr__(self, name: str, _: Any) -> None:
        raise UnfusableError(f"it writes to its cache's {name}")

    def __bool__(self) -> bool:
        if self._updated:
            raise UnfusableError("it asks its cache for its length")
        return bool(self._ask(_has_layers, CachePlace(self._part, 0)))

    def _ask(self, question: Callable[[CachePlace, Any], Any], layer: CachePlace) -> Any:
        return self._recorder.guards.ask_of_cache(question, layer, self._cache)

    def _place(self, number: Any) -> CachePlace:
        if type(number) is not int or number in self._updated:
            raise UnfusableError("it uses a layer of its cache twice, or by other than its number")
        return CachePlace(self._part, number)

    def get_seq_length(self, *_: Any) -> Any:
        return unknown_length(self._recorder.sizes)

    def update(self, key: Any, value: Any, layer_idx: Any, *args: Any, **kwargs: Any) -> Any:
        layer = self._place(layer_idx)
        self._updated.add(layer_idx)
        # The block goes on to use these, and a capture would miss a write to them.
        if kwargs.get("kwargs") is not None:  # noqa: SIM102
            if {None, layer_idx} & {*self._ask(_foreign_updates, CachePlace(self._part, 0))}:
                raise UnfusableError("its cache may change the arguments of its attention")
        return self._apply(host_calls.update_cache, layer, key, value, args, kwargs)

    def _layer(self, number: Any) -> Any:
        if (layer := self._place(number)) not in self._read:
            if (heads := self._ask(CachePlace.describe, layer)) is None:
                raise UnfusableError("it reads a layer of its cache that is empty")
            self._read[layer] = _Tensors(*self._apply(host_calls.read_cache, layer, heads))
        return self._read[layer]

    def _is_marked(self, number: Any) -> Any:
        if number not in self._marks:
            self._marks[number] = self._ask(
                CachePlace.is_marked, CachePlace("", self._place(number).number)
            )
        return self._marks[number]

    def _mark(self, number: Any, is_filled: Any) -> None:
        if is_filled is not self._is_marked(number):
            self._marks[number] = bool(is_filled)
            self._apply(host_calls.mark_cache, CachePlace("", number), bool(is_filled))


def _kind(layer: CachePlace, cache: Any) -> type:
    return type(layer.of(cache))


def _foreign_updates(layer: CachePlace, cache: Any) -> list[int | None]:
    """The layers whose update is not the hosts' own, with None for the cache itself."""
    layers = getattr(own := layer.of(cache), "layers", ())
    kinds = [x for x in {*map(type, layers)} if hasattr(x, "update")]
    kinds = [x for x in kinds if not is_of_transformers(x.update, _OF_HOSTS)]
    numbers = [i for i, x in enumerate(layers) if type(x) in kinds] if kinds else []
    return [*numbers] if is_of_transformers(own.update, _OF_HOSTS) else [None]


def _has_layers(layer: CachePlace, cache: Any) -> bool:
    return bool(layer.of(cache))


class _Closed:
    """Code that looks for more must not conclude that the real object lacks it."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        raise UnfusableError(f"it asks a part of its cache for {name}")

    def __setattr__(self, name: str, _: Any) -> None:
        raise UnfusableError(f"it writes to {name} in its cache")


class _Tensors(_Closed):
    __slots__ = ("keys", "values")

    def __init__(self, keys: Any, values: Any) -> None:
        object.__setattr__(self, "keys", keys)
        object.__setattr__(self, "values", values)


class _ByLayer(_Closed):
    __slots__ = ("_put", "get")

    def __init__(self, get: Callable[[Any], Any], put: Callable[..., None] | None = None) -> None:
        object.__setattr__(self, "get", get)
        object.__setattr__(self, "_put", put)

    def __getitem__(self, number: Any) -> Any:
        return self.get(number)

    def __setitem__(self, number: Any, value: Any) -> None:
        (self._put or self.__getattr__("a write"))(number, value)

    def __bool__(self) -> bool:
        return bool(self.__getattr__("its length"))

    def __iter__(self) -> Any:
        return self.__getattr__("all its layers")

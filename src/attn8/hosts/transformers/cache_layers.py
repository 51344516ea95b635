"""The layers of an Attn8Cache."""

import copy
from typing import Any

import torch
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

from attn8.cache.cached_tensor import CachedTensor
from attn8.cache.kv_cache import KVCache
from attn8.cache.reading import Reading

Pair = tuple[torch.Tensor, torch.Tensor]


class PagedLayer(DynamicLayer):
    """Full attention."""

    bits = 8
    _assigned: tuple[bool, torch.Tensor] | None = None  # Keys or values that wait for the others.

    def __init__(self, bits: int = 8) -> None:
        self.bits, self.store, self.is_initialized = bits, KVCache(bits), False

    def __copy__(self) -> "PagedLayer":
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self), store=copy.copy(self.store))
        return twin

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.device, self.dtype, self.is_initialized = key_states.device, key_states.dtype, True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Pair:
        if torch.compiler.is_compiling():
            return self._update_outside_the_graph(key_states, value_states)  # type: ignore[no-any-return]
        if self._assigned is not None:
            raise ValueError("assign both the keys and the values of an Attn8Cache's layer")
        newest = CachedTensor.plain(key_states), CachedTensor.plain(value_states)
        contents = self.store._append(*newest)
        if not self.is_initialized:
            PagedLayer.lazy_initialization(self, *newest)
        reading = Reading(self.store._store, contents, newest)
        batch, heads, _, width = key_states.shape
        shape = batch, heads, contents.length
        return (
            CachedTensor(reading, True, (*shape, width), key_states),
            CachedTensor(reading, False, (*shape, contents.values.layout.width), value_states),
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update_outside_the_graph(self, key: torch.Tensor, value: torch.Tensor) -> Pair:
        keys, values = self.update(key, value)
        return CachedTensor.plain(keys), CachedTensor.plain(values)

    @property
    def keys(self) -> torch.Tensor | None:
        return self._held(True)

    @keys.setter
    def keys(self, x: torch.Tensor | None) -> None:
        self._assign(True, x)

    @property
    def values(self) -> torch.Tensor | None:
        return self._held(False)

    @values.setter
    def values(self, x: torch.Tensor | None) -> None:
        self._assign(False, x)

    def _held(self, is_key: bool) -> torch.Tensor | None:
        if torch.compiler.is_compiling():
            return self._held_outside_the_graph(is_key)  # type: ignore[no-any-return]
        if self._assigned is not None and self._assigned[0] == is_key:
            return self._assigned[1]
        store = self.store._store
        if store.contents is None:
            return None
        like = store.contents.open_keys if is_key else store.contents.open_values
        shape = (*like.shape[:2], store.contents.length, like.shape[3])
        return CachedTensor(Reading(store, store.contents), is_key, shape, like)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _held_outside_the_graph(self, is_key: bool) -> Any:
        return CachedTensor.plain(self._held(is_key))

    def _assign(self, is_key: bool, x: torch.Tensor | None) -> None:
        """Keys and values are coded once both have been assigned."""
        if x is None:
            self.store, self._assigned = KVCache(self.bits), None
        elif self._assigned is None or self._assigned[0] == is_key:
            self._assigned = is_key, x
        else:
            pair = (x, self._assigned[1]) if is_key else (self._assigned[1], x)
            store = KVCache(self.bits)
            store.append(*map(CachedTensor.plain, pair))
            self.store, self._assigned = store, None
            PagedLayer.lazy_initialization(self, *pair)

    def get_seq_length(self) -> int:
        return len(self.store)

    def reset(self) -> None:
        self.keys, self.is_initialized = None, False

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number counts tokens to drop; a positive one, as it once did, those kept."""
        held = len(self.store)
        kept = min(tokens_to_remove, held) if tokens_to_remove > 0 else held + tokens_to_remove
        self.store.crop(max(0, int(kept)))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        PagedLayer.batch_select_indices(self, beam_idx)

    def batch_select_indices(self, indices: Any) -> None:
        """Takes whatever indexes a tensor's first axis: lists, masks, slices, negative numbers."""
        if len(self.store):
            own = indices.cpu() if isinstance(indices, torch.Tensor) else indices
            self.store.reorder(self._items()[own, ...])

    def batch_repeat_interleave(self, repeats: Any) -> None:
        if len(self.store):
            own = repeats.cpu() if isinstance(repeats, torch.Tensor) else repeats
            self.store.reorder(self._items().repeat_interleave(own))

    def _items(self) -> torch.Tensor:
        return torch.arange(self.store._batch, device="cpu")


class PagedHybridLayer(PagedLayer, LinearAttentionAndFullAttentionLayer):  # type: ignore[misc]
    """Full attention beside a recurrent state, which stays transformers' own."""

    def __init__(self, bits: int, number_of_states: int) -> None:
        PagedLayer.__init__(self, bits)
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        (PagedLayer if args else LinearAttentionLayer).lazy_initialization(self, *args, **kwargs)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        PagedLayer.reset(self)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        PagedLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: Any) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        PagedLayer.reorder_cache(self, beam_idx)


class WindowLayer(DynamicSlidingWindowLayer):
    """transformers' own keeps a view of the window, and with it the whole of a long prompt."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Pair:
        visible = super().update(key_states, value_states, *args, **kwargs)
        if key_states.shape[-2] > 1 and self.keys is not None and self.values is not None:
            self.keys, self.values = self.keys.clone(), self.values.clone()
        return visible


def own_layer(layer: Any, bits: int) -> Any:
    """What stands in for an empty layer of a DynamicCache. Unknown kinds stay as they are."""
    if type(layer) is DynamicLayer:
        return PagedLayer(bits)
    if type(layer) is LinearAttentionAndFullAttentionLayer:
        return PagedHybridLayer(bits, layer.number_of_states)
    return WindowLayer(layer.sliding_window) if type(layer) is DynamicSlidingWindowLayer else layer


def bytes_of(layer: Any) -> int:
    """Of its pages, and of the tensors that it holds directly or by name."""
    held = [y for x in vars(layer).values() for y in (x.values() if isinstance(x, dict) else [x])]
    return sum(x.nbytes for x in held if isinstance(x, KVCache | torch.Tensor))

"""A transformers Cache that holds its keys and values in 8 bits."""

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer

from attn8.cache.cached_tensor import CachedTensor
from attn8.cache.kv_cache import KVCache


class _Layer(DynamicLayer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        self.store = KVCache()

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.store.append(key_states, value_states)
        self.is_initialized = True
        return CachedTensor(self.store, True, key_states), CachedTensor(
            self.store, False, value_states
        )

    def get_seq_length(self) -> int:
        return len(self.store)

    def reset(self) -> None:
        self.store = KVCache()

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number counts tokens to drop; a positive one, as it once did, those kept."""
        held = len(self.store)
        kept = min(tokens_to_remove, held) if tokens_to_remove > 0 else held + tokens_to_remove
        self.store.crop(max(0, int(kept)))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if len(self.store):
            self.store.reorder(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if len(self.store):
            batch = self.store._quantized()[0].shape[0]
            self.store.reorder(torch.arange(batch).repeat_interleave(repeats))


class Attn8Cache(Cache):
    """Pass one as ``past_key_values``."""

    def __init__(self) -> None:
        super().__init__(layer_class_to_replicate=_Layer)

    @property
    def nbytes(self) -> int:
        return sum(layer.store.nbytes for layer in self.layers if isinstance(layer, _Layer))

"""The cache of `generate_batch`, whose indices pass through each block as keyword arguments."""

import sys
from typing import Any

from torch import Tensor

from attn8.blocks.guards import WITHHELD

_HOME = "transformers.generation.continuous_batching.cache"
# They differ from step to step. The cache rewrites some, and SDPA reads none.
_INDICES = {"read_index", "write_index", "logits_indices", "logits_processor_args"}
_INDICES |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


class PagedStep:
    """A paged cache, with the indices of one step."""

    def __init__(self, cache: Any, indices: dict[str, Any]) -> None:
        self.cache, self._indices = cache, indices

    def update(self, key: Tensor, value: Tensor, number: int, kwargs: dict[str, Any]) -> Any:
        given = {name: self._indices[name] if x is WITHHELD else x for name, x in kwargs.items()}
        return self.cache.update(key, value, number, kwargs=given)


def with_indices_withheld(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A block's keyword arguments, which are then alike in all steps."""
    if "write_index" not in kwargs or kwargs.get("block_table") is not None:
        return kwargs
    kind = getattr(sys.modules.get(_HOME), "PagedAttentionCache", None)
    if type(cache := kwargs.get("cache")) is not kind or "update" in vars(cache):
        return kwargs
    indices = {name: x for name, x in kwargs.items() if name in _INDICES and x is not None}
    return kwargs | dict.fromkeys(indices, WITHHELD) | {"cache": PagedStep(cache, indices)}

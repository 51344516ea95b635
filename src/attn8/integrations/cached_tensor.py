"""Lets a KVCache pass through code that expects tensors of keys and values."""

from typing import Any

import torch
from torch.utils._pytree import tree_map

from attn8.dispatch.cache import KVCache
from attn8.numerics.token_codes import rotated


class CachedTensor(torch.Tensor):
    """Has a shape but no data. Attention reads the cache; any other op gets a float copy."""

    cache: KVCache
    is_key: bool

    def __new__(cls, cache: KVCache, is_key: bool, like: torch.Tensor) -> "CachedTensor":
        shape = (*like.shape[:2], len(cache), like.shape[3])
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        self.cache, self.is_key = cache, is_key
        return self

    def cache_shared_with(self, value: Any, dropout_p: float) -> KVCache | None:
        """The cache, if this is all of its keys and `value` its values."""
        paired = type(value) is CachedTensor and value.cache is self.cache and not value.is_key
        whole = self.is_key and self.shape[2] == len(self.cache)
        return self.cache if paired and whole and not dropout_p else None

    @staticmethod
    def plain(x: Any) -> Any:
        if type(x) is not CachedTensor:
            return x
        key, value = x.cache._quantized()
        floats = rotated(key.dequantize(), back=True) if x.is_key else value.dequantize()
        return floats[:, :, : x.shape[2]].to(x.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            from attn8.integrations.intercept import Site

            return Site().attend(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*tree_map(cls.plain, args), **tree_map(cls.plain, kwargs or {}))

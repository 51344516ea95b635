"""Lets a KVCache pass through code that expects tensors of keys and values."""

from typing import Any

import torch

from attn8.cache.kv_cache import KVCache
from attn8.dispatch.attention import shaped, solve
from attn8.dispatch.caller import Caller
from attn8.numerics.token_codes import rotated
from attn8.spec.describe import describe
from attn8.torch_private import builtin_sdpa, subclasses_disabled, tensor_without_data, tree_map

_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class CachedTensor(torch.Tensor):
    """Has a shape but no data. Attention reads the cache; any other op gets a float copy."""

    cache: KVCache
    is_key: bool

    def __new__(cls, cache: KVCache, is_key: bool, like: torch.Tensor) -> "CachedTensor":
        shape = (*like.shape[:2], len(cache), like.shape[3])
        self: CachedTensor = tensor_without_data(cls, shape, like)
        self.cache, self.is_key = cache, is_key
        return self

    def attend(
        self,
        query: torch.Tensor,
        value: Any,
        options: dict[str, Any],
        backend: str | None = None,
        caller: Caller | None = None,
    ) -> torch.Tensor:
        """With these keys. Reads the cache in place if they and the values are all of it."""
        paired = type(value) is CachedTensor and value.cache is self.cache and not value.is_key
        if paired and self.is_key and self.shape[2] == len(self.cache):
            operands = (rotated(query), *self.cache._quantized())
            problem, leading = describe(*operands, out_dtype=query.dtype, **options)
        else:
            problem, leading = describe(query, self.plain(self), self.plain(value), **options)
        return shaped(solve(problem, backend, caller), leading, False)  # type: ignore[no-any-return]

    @staticmethod
    def plain(x: Any) -> Any:
        if type(x) is not CachedTensor:
            return x
        key, value = x.cache._quantized()
        floats = rotated(key.dequantize(), back=True) if x.is_key else value.dequantize()
        return floats[:, :, : x.shape[2]].to(x.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is builtin_sdpa:
            call = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | (kwargs or {})
            if type(key := call.pop("key")) is CachedTensor:
                return key.attend(call.pop("query"), call.pop("value"), call)
        with subclasses_disabled():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*tree_map(cls.plain, args), **tree_map(cls.plain, kwargs or {}))

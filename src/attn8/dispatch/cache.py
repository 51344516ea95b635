"""Caches stored by the first release name this module."""

from attn8.cache.kv_cache import KVCache

__all__ = ["KVCache"]

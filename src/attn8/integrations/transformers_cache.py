"""Caches stored by the first release name this module."""

from attn8.hosts.transformers.cache import Attn8Cache
from attn8.hosts.transformers.cache_layers import PagedLayer as _Layer

__all__ = ["Attn8Cache", "_Layer"]

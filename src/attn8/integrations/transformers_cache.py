"""Caches stored by the first release name this module."""

from attn8.hosts.transformers.cache import Attn8Cache, _Layer

__all__ = ["Attn8Cache", "_Layer"]

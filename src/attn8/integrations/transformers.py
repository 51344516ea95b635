"""Importing this makes ``attn_implementation="attn8"`` known to transformers."""

import attn8.hosts.transformers.named  # noqa: F401
from attn8.hosts.transformers.cache import Attn8Cache

__all__ = ["Attn8Cache"]

"""Importing this makes ``attn_implementation="attn8"`` known to transformers."""

from attn8.hosts.transformers import require

require()

import attn8.hosts.transformers.named  # noqa: E402, F401
from attn8.hosts.transformers.cache import Attn8Cache  # noqa: E402

__all__ = ["Attn8Cache"]

"""Importing this teaches transformers 8-bit checkpoints and ``attn_implementation="attn8"``."""

from attn8.hosts.transformers import require

require()

import attn8.hosts.transformers.named  # noqa: E402, F401
from attn8.hosts.transformers.cache import Attn8Cache  # noqa: E402
from attn8.hosts.transformers.quantizer import Attn8Config  # noqa: E402

__all__ = ["Attn8Cache", "Attn8Config"]

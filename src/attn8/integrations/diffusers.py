"""Importing this teaches diffusers 8-bit checkpoints and ``set_attention_backend("attn8")``."""

import attn8.hosts.diffusers.backend  # noqa: F401
from attn8.hosts.diffusers.quantizer import Attn8Config

__all__ = ["Attn8Config"]

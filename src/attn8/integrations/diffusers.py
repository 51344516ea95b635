"""Importing this makes ``set_attention_backend("attn8")`` known to diffusers."""

import attn8.hosts.diffusers  # noqa: F401

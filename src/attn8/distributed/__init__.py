"""Attention over a sequence that is sharded across processes."""

from attn8.distributed.entry import attention

__all__ = ["attention"]

"""8-bit attention for PyTorch."""

from attn8.dispatch.attention import attention
from attn8.dispatch.record import record
from attn8.spec.quantized import Quantized
from attn8.spec.rope import Rope

__version__ = "0.1.0"

__all__ = ["Quantized", "Rope", "attention", "record"]

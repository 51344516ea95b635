"""8-bit attention for PyTorch."""

from attn8 import compat, distributed
from attn8.cache.kv_cache import KVCache
from attn8.dispatch.attention import attention
from attn8.dispatch.prepare import Prepared, prepare
from attn8.dispatch.record import record
from attn8.dispatch.varlen import attention_varlen
from attn8.hosts import on_import as _on_import  # noqa: F401
from attn8.hosts.apply import apply, convert, remove, stats
from attn8.hosts.calibrate import calibrate
from attn8.hosts.enabled import enabled
from attn8.lab.advice.check import check
from attn8.numerics.quantize import quantize
from attn8.plans.plan import Plan
from attn8.spec.quantized import Quantized
from attn8.spec.rope import Rope
from attn8.stored import old_pickles as _old_pickles  # noqa: F401

__version__ = "0.2.0"

__all__ = [
    "KVCache",
    "Plan",
    "Prepared",
    "Quantized",
    "Rope",
    "apply",
    "attention",
    "attention_varlen",
    "calibrate",
    "check",
    "compat",
    "convert",
    "distributed",
    "enabled",
    "prepare",
    "quantize",
    "record",
    "remove",
    "stats",
]

"""An attention backend in TabPFN's registry. It is inert outside applied modules.

It gets shared key heads before they are repeated, and an 8-bit cache before it is made float.
"""

import importlib
import sys
from typing import Any

import torch

from attn8.dispatch.decide import why_short
from attn8.intercept.handler import Handler
from attn8.intercept.mode import active_handler, hand_back, run_with
from attn8.spec.quantized import Quantized

_SHARED = "tabpfn.architectures.shared"


class _Backend:
    name = "attn8"
    consumes_quantized_kv = True

    def is_preferred(self, spec: Any) -> bool:
        handler = None if torch.compiler.is_compiling() else active_handler()
        if type(handler) is not Handler or handler.caller.name is None or not spec.seq_len_kv:
            return False
        precision, backend, _ = handler.method
        query = spec.batch_size, spec.num_heads, spec.seq_len_q, spec.head_dim
        return precision != "exact" and not why_short(query, spec.seq_len_kv, precision, backend)

    def run(self, query: Any, key: Any, value: Any, *, quantized_kv: Any = None) -> Any:
        handler = active_handler()
        assert handler is not None
        if quantized_kv is None:
            keys_and_values = key.transpose(1, 2), value.transpose(1, 2)
        else:
            keys_and_values = (
                _coded(quantized_kv.key, quantized_kv.key_scale),
                _coded(quantized_kv.value, quantized_kv.value_scale),
            )
        operands = query.transpose(1, 2), *keys_and_values
        out = run_with(None, handler.attend, operands, {"enable_gqa": True})
        if out is not None:
            return out.transpose(1, 2)
        own = sys.modules[f"{_SHARED}.scaled_dot_product_attention"].scaled_dot_product_attention
        return hand_back(own, (query, key, value), {"quantized_kv": quantized_kv})


def _coded(codes: torch.Tensor, scale: torch.Tensor) -> Quantized:
    """TabPFN has one scale in all, or one for each item of the batch."""
    batch, _, heads, _ = codes.shape
    return Quantized(codes.transpose(1, 2), scale.reshape(-1, 1).expand(batch, heads))


_BACKEND = _Backend()


def register() -> None:
    """Without the registry, which older versions lack, TabPFN's SDPA calls are caught instead."""
    if f"{_SHARED}.attention_backends" in sys.modules:
        importlib.import_module(f"{_SHARED}.scaled_dot_product_attention")  # Its own come later.
        sys.modules[f"{_SHARED}.attention_backends"].register_attention_backend(_BACKEND)

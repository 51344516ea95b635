"""Sends the plainest short calls straight to SDPA.

A decoding step takes less time than describing and dispatching it would. Whatever is in any way
unusual, errors included, is left to the full path, which gives the same result.
"""

from typing import Any

import torch

from attn8.backends.cpu import NO_KERNELS
from attn8.dispatch.decide import TOO_FEW_QUERIES, why_short
from attn8.dispatch.record import note_exact
from attn8.numerics.sdpa import nan_may_be_misplaced, sdpa
from attn8.spec.describe import are_usual
from attn8.torch_private import is_traced


def short_call(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    dropout_p: Any,
    is_causal: Any,
    scale: Any,
    enable_gqa: Any,
    precision: str,
) -> torch.Tensor | None:
    if is_traced() or type(enable_gqa) is not bool or not are_usual(query, key, value, enable_gqa):
        return None
    shape, key_shape = query.shape, key.shape
    reason = why_short(shape, key_shape[2], precision, None)
    if not (
        reason == TOO_FEW_QUERIES
        and not (NO_KERNELS and query.is_cpu)
        and 0 not in (*shape, *key_shape)
        and query.dtype != torch.float64
        and (scale is None or (type(scale) is float and 1e-30 < scale < 1e30))
        and type(dropout_p) is float
        and dropout_p == 0
        and type(is_causal) is bool
        and (mask is None or (not is_causal and _is_plain_mask(mask, query, key_shape[2])))
    ):
        return None
    out = sdpa(query, key, value, mask, 0.0, is_causal, scale)
    if nan_may_be_misplaced(query, key, out, is_causal or mask is not None):
        return None
    note_exact(reason, (shape, key_shape, key_shape), None)
    return out


def _is_plain_mask(mask: Any, query: torch.Tensor, keys: int) -> bool:
    if type(mask) is not torch.Tensor or mask.layout != torch.strided or mask.is_nested:
        return False
    batch, heads, queries, _ = query.shape
    return (
        mask.device == query.device
        and mask.dtype in (torch.bool, query.dtype)
        and mask.shape[1:] in ((1, queries, keys), (heads, queries, keys), (1, 1, keys))
        and mask.shape[0] in (1, batch)
    )

"""torch's own attention, and where it cannot be trusted."""

import math
from collections.abc import Callable

import torch
from torch.nn.functional import pad

# torch's CPU kernel turns a row of NaN scores into zeros if its keys do not fill a vector.
_WIDEST_VECTOR = 16

# The aten op, because attn8's own interception watches for the function in torch.nn.functional.
_aten_sdpa: Callable[..., torch.Tensor] = torch.ops.aten.scaled_dot_product_attention.default


def is_on_gpu(x: torch.Tensor) -> bool:
    return x.is_cuda


def sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
) -> torch.Tensor:
    """For tensors of four axes, whose key heads divide their query heads."""
    batch, heads, queries, width = query.shape
    if heads != key.shape[1] and query.dtype == torch.float32 and is_on_gpu(query):
        # The one fused kernel for float32 cannot share keys; the alternative holds all the scores.
        key, value = (x.repeat_interleave(heads // key.shape[1], 1) for x in (key, value))
    key_heads = key.shape[1]
    if heads == key_heads:
        out = _aten_sdpa(query, key, value, mask, dropout_p, causal, scale=scale)
    elif queries == 1 and query.is_cpu and not causal and (mask is None or mask.shape[1] == 1):
        # As rows of one head, a group's queries read K and V once instead of once each.
        rows = query.reshape(batch, key_heads, heads // key_heads, width)
        out = _aten_sdpa(rows, key, value, mask, dropout_p, scale=scale)
        out = out.reshape(batch, heads, 1, value.shape[3])
    else:
        out = _aten_sdpa(query, key, value, mask, dropout_p, causal, scale=scale, enable_gqa=True)
    if mask is not None and is_on_gpu(mask) and mask.numel():
        # cuDNN gives a mix of the values for a row that sees no key.
        visible = mask if mask.dtype == torch.bool else mask != -torch.inf
        out = out.where(visible.any(-1, keepdim=True), 0.0)
    return out


def for_flash(*operands: torch.Tensor) -> list[torch.Tensor]:
    """Q, K and V with dense channels, padded to one width.

    On any others torch's CPU kernel gives way to code that holds all the scores.
    """
    width = max(x.shape[3] for x in operands)
    if not operands[0].is_cpu or 0 in (x.shape[3] for x in operands):
        return list(operands)
    padded = (x if x.shape[3] == width else pad(x, (0, width - x.shape[3])) for x in operands)
    return [
        x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format) for x in padded
    ]


def nan_may_be_misplaced(
    query: torch.Tensor, key: torch.Tensor, out: torch.Tensor, hides_keys: bool
) -> bool:
    """Whether SDPA may have swallowed a visible NaN, or let a hidden one through. CPU only."""
    if not out.is_cpu:
        return False
    if hides_keys and not _sum_is_finite(out):
        return True
    return key.shape[2] < _WIDEST_VECTOR and not (_sum_is_finite(query) and _sum_is_finite(key))


def _sum_is_finite(x: torch.Tensor) -> bool:
    return math.isfinite(x.sum(dtype=torch.float32).item())

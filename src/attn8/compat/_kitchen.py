"""comfy-kitchen's calls. They run as ``auto``."""

from typing import Any

import torch

from attn8.backends.candidates import CANDIDATES, load_backend
from attn8.dispatch.attention import attention
from attn8.dispatch.prepare import Prepared, prepare

PrequantizedInt8Attention = Prepared


def int8_attention_is_available(device: torch.device | str | int | None = None) -> bool:
    """Whether a kernel runs on the device: by default the current GPU, or the CPU if none."""
    has_gpu = torch.cuda.is_available()
    if isinstance(device, int):
        device = torch.device("cuda", device)
    place = torch.device(device or ("cuda" if has_gpu else "cpu"))
    if place.type == "cuda":
        if not has_gpu or (place.index or 0) >= torch.cuda.device_count():
            return False
        if place.index is None:
            place = torch.device("cuda", torch.cuda.current_device())
    return any(not load_backend(x).unavailable(place) for x in CANDIDATES.get(place.type, ()))


def int8_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    scale: float | None = None,
    attn_mask: torch.Tensor | None = None,
) -> Any:
    return attention(q, k, v, attn_mask, scale=scale, enable_gqa=True)


def prequantize_int8_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    scale: float | None = None,
    attn_mask: torch.Tensor | None = None,
) -> Prepared:
    return prepare(q, k, v, attn_mask, scale=scale, enable_gqa=True)


def int8_attention_from_prequantized(quantized: Prepared) -> Any:
    if not isinstance(quantized, Prepared):
        raise TypeError(
            f"expected the result of prequantize_int8_attention, not {type(quantized).__name__}"
        )
    return quantized.run()

"""The calling conventions of torchao, SageAttention and comfy-kitchen, on attn8's kernels."""

from typing import Any, TypeVar

import torch

from attn8.dispatch.attention import attention
from attn8.dispatch.prepare import Prepared, prepare
from attn8.dispatch.varlen import attention_varlen
from attn8.hosts.apply import apply
from attn8.spec.checks import check_choice, check_tensor, finite_number, is_integer
from attn8.spec.quantized import Quantized

__all__ = [
    "apply_low_precision_attention",
    "int8_attention",
    "int8_attention_from_prequantized",
    "prequantize_int8_attention",
    "qscaled_dot_product",
    "sageattn",
    "sageattn_varlen",
]

Model = TypeVar("Model")


def qscaled_dot_product(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    q_scale: float = 1.0,
    q_zp: int = 0,
    k_scale: float = 1.0,
    k_zp: int = 0,
    v_scale: float = 1.0,
    v_zp: int = 0,
    a_scale: float = 1.0,
    a_zp: int = 0,
    o_scale: float = 1.0,
    o_zp: int = 0,
) -> torch.Tensor:
    """torchao's: uint8 or FP8 in, and the query's dtype out.

    The probabilities keep more precision than ``a_scale`` and ``a_zp`` would give them.
    """
    operands = (
        Quantized(query, q_scale, zero_point=q_zp),
        Quantized(key, k_scale, zero_point=k_zp),
        Quantized(value, v_scale, zero_point=v_zp),
    )
    for name, step, zero_point in (("a", a_scale, a_zp), ("o", o_scale, o_zp)):
        if finite_number(f"{name}_scale", step) <= 0:
            raise ValueError(f"{name}_scale={step} must be positive")
        Quantized(query, step, zero_point=zero_point)  # Checks that the zero point fits the dtype.
    out = attention(
        *operands, attn_mask, dropout_p, is_causal, scale, True, out_dtype=torch.float32
    )
    codes: torch.Tensor = out / o_scale
    if query.dtype.is_floating_point:
        top = torch.finfo(query.dtype).max
        return codes.clamp(-top, top).to(query.dtype)
    limits = torch.iinfo(query.dtype)
    return (codes.round() + o_zp).clamp(limits.min, limits.max).to(query.dtype)


def apply_low_precision_attention(
    model: Model, backend: Any = None, hadamard: Any = "NONE"
) -> Model:
    """torchao's. Works in place, with the KV cache on, and before or after torch.compile.

    ``backend`` is None for ``auto``, or FP8_FA3 for ``fp8``. Q and K are always rotated and V is
    scaled channel by channel, which serves every ``hadamard`` mode; none changes the exact result.
    """
    check_choice("hadamard", getattr(hadamard, "value", hadamard), ("NONE", "QKV", "V_ONLY"))
    if backend is not None:
        check_choice("backend", getattr(backend, "value", backend), ("FP8_FA3",))
    return apply(model, precision="auto" if backend is None else "fp8")


def sageattn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = True,
    smooth_k: bool = True,
) -> Any:
    """SageAttention's, with the SDPA keywords that it swallows honoured.

    K is centred whatever ``smooth_k`` says, which changes no exact result.
    """
    check_choice("tensor_layout", tensor_layout, ("HND", "NHD"))
    if scale is not None and sm_scale is not None and scale != sm_scale:
        raise ValueError(f"sm_scale={sm_scale} and scale={scale} differ; pass one of them")
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x)
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; the layouts have four axes")

    def swap(x: torch.Tensor) -> torch.Tensor:
        return x.transpose(1, 2) if tensor_layout == "NHD" else x

    result = attention(
        swap(q), swap(k), swap(v), attn_mask, dropout_p, is_causal,
        scale if sm_scale is None else sm_scale, enable_gqa, return_lse=return_lse,
    )  # fmt: skip
    return (swap(result[0]), result[1]) if return_lse else swap(result)


def sageattn_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
) -> Any:
    """SageAttention's. The offsets alone set the lengths; the maxima only size its launch."""
    for name, longest in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if not (is_integer(longest) or isinstance(longest, torch.Tensor)):
            raise TypeError(f"{name} must be an integer, not {longest!r}")
    return attention_varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, is_causal=is_causal, scale=sm_scale, enable_gqa=True
    )


def int8_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    scale: float | None = None,
    attn_mask: torch.Tensor | None = None,
) -> Any:
    """comfy-kitchen's."""
    return attention(q, k, v, attn_mask, scale=scale, enable_gqa=True)


def prequantize_int8_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    scale: float | None = None,
    attn_mask: torch.Tensor | None = None,
) -> Prepared:
    """comfy-kitchen's."""
    return prepare(q, k, v, attn_mask, scale=scale, enable_gqa=True)


def int8_attention_from_prequantized(quantized: Prepared) -> Any:
    """comfy-kitchen's."""
    if not isinstance(quantized, Prepared):
        raise TypeError(
            f"expected the result of prequantize_int8_attention, not {type(quantized).__name__}"
        )
    return quantized.run()

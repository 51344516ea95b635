"""SageAttention's calls, with the SDPA keywords that it swallows honoured.

All run as ``auto``. The arguments that tune SageAttention's own rounding change no exact result:
here K is always centred, Q and K are scaled token by token, and sums are kept in 32 bits.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from attn8.dispatch.attention import attention
from attn8.dispatch.varlen import attention_varlen
from attn8.spec.checks import check_choice, check_tensor, is_integer

_GRANULARITIES = ("per_warp", "per_thread")
_SDPA_NAMES = {"query": "q", "key": "k", "value": "v"}


def _with_sdpa_names(function: Callable[..., Any]) -> Callable[..., Any]:
    """Users assign these functions to SDPA, which diffusers then calls by keyword."""

    @functools.wraps(function)
    def renaming(*args: Any, **kwargs: Any) -> Any:
        for theirs, own in _SDPA_NAMES.items():
            if theirs in kwargs and own in kwargs:
                raise TypeError(f"{function.__name__}() got both {own} and {theirs}; pass one")
        return function(*args, **{_SDPA_NAMES.get(name, name): x for name, x in kwargs.items()})

    return renaming


@_with_sdpa_names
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


@_with_sdpa_names
def sageattn_qk_int8_pv_fp16_triton(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: torch.Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    *,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = True,
) -> Any:
    check_choice("quantization_backend", quantization_backend, ("triton", "cuda"))
    return sageattn(
        q, k, v, tensor_layout, is_causal, sm_scale, return_lse,
        attn_mask=attn_mask, dropout_p=dropout_p, scale=scale, enable_gqa=enable_gqa,
    )  # fmt: skip


@_with_sdpa_names
def sageattn_qk_int8_pv_fp16_cuda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = True,
) -> Any:
    check_choice("qk_quant_gran", qk_quant_gran, _GRANULARITIES)
    check_choice("pv_accum_dtype", pv_accum_dtype, ("fp32", "fp16", "fp16+fp32"))
    return sageattn(
        q, k, v, tensor_layout, is_causal, sm_scale, return_lse,
        attn_mask=attn_mask, dropout_p=dropout_p, scale=scale, enable_gqa=enable_gqa,
    )  # fmt: skip


@_with_sdpa_names
def sageattn_qk_int8_pv_fp8_cuda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = True,
) -> Any:
    check_choice("qk_quant_gran", qk_quant_gran, _GRANULARITIES)
    check_choice("pv_accum_dtype", pv_accum_dtype, ("fp32", "fp32+fp32", "fp32+fp16"))
    return sageattn(
        q, k, v, tensor_layout, is_causal, sm_scale, return_lse,
        attn_mask=attn_mask, dropout_p=dropout_p, scale=scale, enable_gqa=enable_gqa,
    )  # fmt: skip


@_with_sdpa_names
def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = True,
) -> Any:
    check_choice("qk_quant_gran", qk_quant_gran, _GRANULARITIES)
    check_choice("pv_accum_dtype", pv_accum_dtype, ("fp32", "fp32+fp32"))
    return sageattn(
        q, k, v, tensor_layout, is_causal, sm_scale, return_lse,
        attn_mask=attn_mask, dropout_p=dropout_p, scale=scale, enable_gqa=enable_gqa,
    )  # fmt: skip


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
    """The offsets alone set the lengths; the maxima only size SageAttention's launch."""
    for name, longest in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if not (is_integer(longest) or isinstance(longest, torch.Tensor)):
            raise TypeError(f"{name} must be an integer, not {longest!r}")
    return attention_varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, is_causal=is_causal, scale=sm_scale, enable_gqa=True
    )

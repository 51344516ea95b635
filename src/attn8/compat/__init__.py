"""The calling conventions of torchao, SageAttention and comfy-kitchen, on attn8's kernels."""

from attn8.compat._kitchen import (
    PrequantizedInt8Attention,
    int8_attention,
    int8_attention_from_prequantized,
    int8_attention_is_available,
    prequantize_int8_attention,
)
from attn8.compat._sage import (
    sageattn,
    sageattn_qk_int8_pv_fp8_cuda,
    sageattn_qk_int8_pv_fp8_cuda_sm90,
    sageattn_qk_int8_pv_fp16_cuda,
    sageattn_qk_int8_pv_fp16_triton,
    sageattn_varlen,
)
from attn8.compat._torchao import (
    AttentionBackend,
    HadamardMode,
    apply_low_precision_attention,
    fp8_fa3_rope_sdpa,
    fp8_fa3_sdpa,
    qscaled_dot_product,
)

__all__ = [
    "AttentionBackend",
    "HadamardMode",
    "PrequantizedInt8Attention",
    "apply_low_precision_attention",
    "fp8_fa3_rope_sdpa",
    "fp8_fa3_sdpa",
    "int8_attention",
    "int8_attention_from_prequantized",
    "int8_attention_is_available",
    "prequantize_int8_attention",
    "qscaled_dot_product",
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

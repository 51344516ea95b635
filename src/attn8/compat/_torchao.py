"""torchao's calls.

Q and K are always rotated and V is scaled channel by channel, which serves every ``hadamard`` mode;
none changes the exact result.
"""

from enum import Enum
from typing import Any, TypeVar

import torch

from attn8.dispatch.attention import attention
from attn8.hosts.apply import apply
from attn8.spec.checks import check_choice, check_tensor, finite_number
from attn8.spec.quantized import Quantized
from attn8.spec.rope import Rope

Model = TypeVar("Model")


class AttentionBackend(str, Enum):  # noqa: UP042  It prints as torchao's does.
    FP8_FA3 = "FP8_FA3"
    FP8_FA4 = "FP8_FA4"


class HadamardMode(str, Enum):  # noqa: UP042
    NONE = "NONE"
    QKV = "QKV"
    V_ONLY = "V_ONLY"


def _check_member(name: str, given: Any, members: type[Enum]) -> None:
    check_choice(name, getattr(given, "value", given), tuple(members.__members__))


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
    """Takes uint8 or FP8, and gives the query's dtype.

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
    """Works in place, with the KV cache on, and before or after torch.compile.

    ``backend`` is None for ``auto``, or either member for ``fp8``, which on a GPU can reach
    FlashAttention's kernel.
    """
    _check_member("hadamard", hadamard, HadamardMode)
    if backend is not None:
        _check_member("backend", backend, AttentionBackend)
    return apply(model, precision="auto" if backend is None else "fp8")


def fp8_fa3_sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    hadamard: Any = "NONE",
) -> Any:
    """Runs as ``fp8``. As in torchao, keys may be shared between heads without ``enable_gqa``."""
    _check_member("hadamard", hadamard, HadamardMode)
    return attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, True, precision="fp8"
    )


def fp8_fa3_rope_sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    rope_interleaved: bool = False,
    hadamard: Any = "NONE",
) -> Any:
    """Takes [batch, tokens, heads, channels], and gives [batch, heads, tokens, channels]."""
    _check_member("hadamard", hadamard, HadamardMode)
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, x)
        if x.ndim != 4:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; pass [batch, tokens, heads, channels]"
            )
    Rope(cos, sin, rope_interleaved)  # Checks the tables.
    if cos.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"cos has {cos.shape[-1]} channels and query {query.shape[-1]}; match them"
        )
    cos, sin = (_first_of_each_pair(x.to(query.device), rope_interleaved) for x in (cos, sin))
    return attention(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2),
        attn_mask, dropout_p, is_causal, scale, True,
        precision="fp8", rope=Rope(cos, sin, rope_interleaved),
    )  # fmt: skip


def _first_of_each_pair(table: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """torchao turns both channels of a pair by the first one's angle, and never reads the other."""
    if interleaved:
        return table[..., ::2].repeat_interleave(2, dim=-1)
    half = table[..., : table.shape[-1] // 2]
    return torch.cat([half, half], dim=-1)

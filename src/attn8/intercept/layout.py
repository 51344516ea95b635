"""Gives a replaced call's result the strides that the host's code would have, for later views."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from attn8.torch_private import FUSED_RANKS, sdpa_kernel_for

_TOKENS_FIRST = (0, 2, 1, 3)


def order_of(x: Tensor) -> tuple[int, ...]:
    """Its axes from the outermost in memory. Dynamo cannot sort by symbolic strides."""
    order: list[int] = []
    for axis in range(x.ndim):
        step = x.stride(axis)
        inner = [i for i, other in enumerate(order) if step > x.stride(other) > 0]
        order.insert(inner[0] if inner else len(order), axis)
    return tuple(order)


def laid_out(x: Tensor, order: tuple[int, ...] | None) -> Tensor:
    if order is None:
        return x.contiguous()
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


def as_sdpa_lays_it_out(out: Tensor, operands: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    query, key, value = operands
    if torch.compiler.is_compiling() or not type(query) is type(key) is type(value) is Tensor:
        is_fused = query.ndim in FUSED_RANKS and query.shape[-1] == value.shape[-1]
        is_fused = is_fused and query.stride(-1) == 1
        kernel = SDPBackend.FLASH_ATTENTION if is_fused else SDPBackend.MATH
    else:
        kernel = sdpa_kernel_for(*args, **kwargs)
    if kernel == SDPBackend.MATH:
        return out.contiguous()
    return laid_out(
        out, _TOKENS_FIRST if kernel == SDPBackend.EFFICIENT_ATTENTION else order_of(query)
    )

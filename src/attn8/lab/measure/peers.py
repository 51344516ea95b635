"""Other libraries' attention, each behind SDPA's calling convention.

Of those that need a GPU, none has run: they follow their owners' sources and documentation.
"""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attn8.backends.triton.flash_backend import PACKAGES
from attn8.backends.triton.tiles import target_of
from attn8.dispatch.attention import attention


class UnavailableError(ValueError):
    """An arm cannot run here, or cannot run this under its own name."""


@dataclass
class Inputs:
    """[batch, heads, tokens, channels]"""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None = None
    causal: bool = False
    scale: float | None = None

    @property
    def tensors(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.query, self.key, self.value

    @property
    def grouped(self) -> bool:
        return self.query.shape[-3] != self.key.shape[-3]


Attention = Callable[[Inputs], torch.Tensor]


@functools.cache
def find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, OSError) as error:
        raise UnavailableError(f"cannot import {module}.{name}: {error}") from None


def _sdpa(x: Inputs) -> torch.Tensor:
    return scaled_dot_product_attention(
        *x.tensors, x.mask, 0.0, x.causal, scale=x.scale, enable_gqa=x.grouped
    )


def _eager(x: Inputs) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return _sdpa(x)


def _only(backend: SDPBackend, x: Inputs) -> torch.Tensor:
    with sdpa_kernel(backend):
        try:
            return _sdpa(x)
        except RuntimeError as error:
            if "No available kernel" not in str(error) and "No viable backend" not in str(error):
                raise
            raise UnavailableError(f"torch's {backend.name} does not take this call") from None


@functools.cache
def _compiled_flex() -> Any:
    return torch.compile(find("torch.nn.attention.flex_attention", "flex_attention"), dynamic=False)


@functools.cache
def _causal_blocks(queries: int, keys: int, device: torch.device) -> Any:
    create = find("torch.nn.attention.flex_attention", "create_block_mask")
    return create(lambda b, h, query, key: query >= key, None, None, queries, keys, device)


def _flex(x: Inputs) -> Any:
    sizes = x.query.shape[2], x.key.shape[2]
    blocks = _causal_blocks(*sizes, x.query.device) if x.causal else None
    modify = None
    if x.mask is not None:
        mask = x.mask.expand(*x.query.shape[:2], *sizes)

        def modify(score: Any, *index: Any) -> Any:
            return (
                score.where(mask[index], -torch.inf)
                if mask.dtype == torch.bool
                else score + mask[index]
            )

    return _compiled_flex()(*x.tensors, modify, blocks, scale=x.scale, enable_gqa=x.grouped)


def _require_plain(x: Inputs) -> None:
    if x.mask is not None:
        raise UnavailableError("it takes no mask")
    if x.query.dtype == torch.float32:
        raise UnavailableError("it takes no float32")
    if x.causal and x.query.shape[2] != x.key.shape[2]:
        raise UnavailableError("it aligns causality differently when the lengths differ")


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _flash(module: str, x: Inputs) -> Any:
    _require_plain(x)
    tensors = (tensor.transpose(1, 2) for tensor in x.tensors)
    out = find(module, "flash_attn_func")(*tensors, softmax_scale=x.scale, causal=x.causal)
    return _first(out).transpose(1, 2)


def _flash_fp8(architecture: str, x: Inputs) -> Any:
    """Quantizes in the timed call, in attn8's one fused pass."""
    _require_plain(x)
    name, module, function = PACKAGES[architecture]
    if target_of(x.query.device).architecture != architecture:
        raise UnavailableError(f"{name} has FP8 only on {architecture}")
    find(module, function)
    options = {"is_causal": x.causal, "scale": x.scale, "enable_gqa": x.grouped}
    return attention(*x.tensors, **options, precision="fp8", backend="flash")  # type: ignore[arg-type]


def _sage(x: Inputs) -> Any:
    _require_plain(x)
    return find("sageattention", "sageattn")(*x.tensors, is_causal=x.causal, sm_scale=x.scale)


def _kitchen(x: Inputs) -> Any:
    if x.causal:
        raise UnavailableError("it has no causal flag")
    return find("comfy_kitchen", "int8_attention")(*x.tensors, scale=x.scale, attn_mask=x.mask)


ANYWHERE: dict[str, Attention] = {"sdpa": _sdpa, "eager": _eager, "flex": _flex}
ON_GPUS: dict[str, Attention] = {
    "sdpa_flash": functools.partial(_only, SDPBackend.FLASH_ATTENTION),
    "cudnn": functools.partial(_only, SDPBackend.CUDNN_ATTENTION),
    "fa2": functools.partial(_flash, "flash_attn"),
    "fa3": functools.partial(_flash, "flash_attn_interface"),
    "fa4": functools.partial(_flash, "flash_attn.cute"),
    "fa3_fp8": functools.partial(_flash_fp8, "sm_90"),
    "fa4_fp8": functools.partial(_flash_fp8, "sm_100"),
    "sage": _sage,
    "kitchen": _kitchen,
}

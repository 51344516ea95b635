"""The ComfyUI node."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from attn8.dispatch.attention import attention
from attn8.spec.checks import check_choice, checked_tolerance
from attn8.spec.recipe import PRECISIONS

_POSITIONAL = (
    "q",
    "k",
    "v",
    "heads",
    "mask",
    "attn_precision",
    "skip_reshape",
    "skip_output_reshape",
)
_BOOKKEEPING = ("transformer_options", "_inside_attn_wrapper")
_UNDERSTOOD = {*_POSITIONAL, *_BOOKKEEPING, "scale", "enable_gqa", "low_precision_attention"}


def attention_override(
    precision: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return _override({"precision": precision}, original, *args, **kwargs)


def _override(
    options: dict[str, Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    call = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    if (
        call.get("low_precision_attention") is False
        or call.get("attn_precision") == torch.float32
        or len(args) > len(_POSITIONAL)
        or not _UNDERSTOOD.issuperset(call)
    ):
        return original(*args, **kwargs)

    query, key, value, mask = call["q"], call["k"], call["v"], call.get("mask")
    if not call.get("skip_reshape"):
        head_size = query.shape[-1] // call["heads"]
        query, key, value = (
            x.unflatten(-1, (-1, head_size)).transpose(1, 2) for x in (query, key, value)
        )
    if mask is not None and mask.ndim == 3:
        mask = mask[:, None]  # ComfyUI's third axis from the end is the batch, not the head.
    out = attention(
        query, key, value, mask,
        scale=call.get("scale"), enable_gqa=bool(call.get("enable_gqa")), **options,
    )  # fmt: skip
    return out if call.get("skip_output_reshape") else out.transpose(1, 2).flatten(2)


class Attn8Attention:
    DESCRIPTION = "Runs the model's attention in 8 bits with attn8."
    CATEGORY = "model_patches"
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        precision = (list(PRECISIONS), {"default": "auto"})
        tooltip = "The most error in a head, as 0.03 for 3%. Faster on large images. 0 for none."
        tolerance = {"default": 0.0, "min": 0.0, "max": 0.5, "step": 0.005, "tooltip": tooltip}
        return {
            "required": {"model": ("MODEL",), "precision": precision},
            "optional": {"tolerance": ("FLOAT", tolerance)},  # Stored workflows lack it.
        }

    def patch(self, model: Any, precision: str = "auto", tolerance: float = 0.0) -> tuple[Any]:
        check_choice("precision", precision, PRECISIONS)
        within = checked_tolerance(tolerance or None, precision)
        options = {"precision": precision, "tolerance": within}
        patched = model.clone()
        patched.model_options["transformer_options"] = {
            **patched.model_options.get("transformer_options", {}),
            "optimized_attention_override": functools.partial(_override, options),
        }
        return (patched,)


NODE_CLASS_MAPPINGS = {"Attn8Attention": Attn8Attention}
NODE_DISPLAY_NAME_MAPPINGS = {"Attn8Attention": "attn8 attention"}

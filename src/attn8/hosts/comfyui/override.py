"""Takes the calls that ComfyUI offers to an attention override."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attn8.intercept.gate import leaves_to_host
from attn8.intercept.handler import Handler

Function = Callable[..., Any]

OVERRIDE = "optimized_attention_override"
ATTENTION_MODULE = "comfy.ldm.modules.attention"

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


class _Call(NamedTuple):
    operands: tuple[torch.Tensor, torch.Tensor, torch.Tensor]
    options: dict[str, Any]
    keeps_heads: bool


class Override:
    """An earlier override may change what attention means, so it runs first, with attn8 as its
    backend. One that only chooses a backend gets the calls that attn8 declines.
    """

    def __init__(self, handler: Handler, earlier: Function | None = None) -> None:
        self._handler = handler
        self._earlier: Function | None = (
            earlier._earlier if isinstance(earlier, Override) else earlier
        )
        chooser = getattr(self._earlier, "__qualname__", "")
        self._is_first = self._earlier is None or ".set_model_optimized_attention." in chooser
        if self._is_first:
            self.container_function = self._consume

    def __call__(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._earlier is None:
            return self._attend(original, *args, **kwargs)
        if self._is_first:
            return self._attend(functools.partial(self._earlier, original), *args, **kwargs)
        return self._earlier(functools.partial(self._attend, original), *args, **kwargs)

    def _attend(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        call = self._understood(args, kwargs)
        out = None if call is None else self._handler.attend(*call.operands, **call.options)
        if call is None or out is None:
            return original(*args, **kwargs)
        return _laid_out(out, call.keeps_heads)

    def _consume(self, *args: Any, **kwargs: Any) -> Any:
        """Q, K and V come in containers. Emptying those frees them before attention runs."""
        containers, original = args[:3], sys.modules[ATTENTION_MODULE].optimized_attention
        if torch.compiler.is_compiling():
            return self(original, *(x.take() for x in containers), *args[3:], **kwargs)
        call = self._understood((*(x.peek() for x in containers), *args[3:]), kwargs)
        packed = None if call is None else self._handler.prepare(*call.operands, **call.options)
        if call is None or packed is None:
            del call
            if self._earlier is not None:
                return self._earlier(original, *args, **kwargs)
            return original(*args, **kwargs)
        keeps_heads = call.keeps_heads
        del call
        for container in containers:
            container.take()
        return _laid_out(packed.run(), keeps_heads)

    def _understood(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        """None for a call that is plainly ComfyUI's, which is then noted."""
        given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        asks_for_float32 = given.get("attn_precision") == torch.float32
        if asks_for_float32 or given.get("low_precision_attention") is False:
            self._handler.miss("the model asks for full precision", warns=False)
            return None
        unknown = sorted(given.keys() - _UNDERSTOOD) + ["by position"] * (
            len(args) > len(_POSITIONAL)
        )
        if unknown:
            self._handler.miss(
                f"its attention takes an argument that attn8 does not know ({unknown[0]})"
            )
            return None
        operands, mask = (given["q"], given["k"], given["v"]), given.get("mask")
        if not given.get("skip_reshape"):
            head_size = operands[0].shape[-1] // given["heads"]
            # Without shared keys, the values may have a head size of their own.
            split = (-1, head_size) if given.get("enable_gqa") else (given["heads"], -1)
            query, key, value = (x.unflatten(-1, split).transpose(1, 2) for x in operands)
            operands = query, key, value
        if leaves_to_host(self._handler, *operands):
            return None
        if mask is not None and mask.ndim == 3:
            mask = mask[:, None]  # ComfyUI's third axis from the end is the batch, not the head.
        options = {"attn_mask": mask, "scale": given.get("scale")}
        options["enable_gqa"] = bool(given.get("enable_gqa"))
        return _Call(operands, options, bool(given.get("skip_output_reshape")))


def _laid_out(out: torch.Tensor, keeps_heads: bool) -> torch.Tensor:
    return out if keeps_heads else out.transpose(1, 2).flatten(2)

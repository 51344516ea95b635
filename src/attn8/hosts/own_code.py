"""Runs the products with a module's weights in 8 bits, while the rest of its code runs as it is."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from attn8.hosts.patch import Forward, has_own_forward
from attn8.intercept.handler import Handler
from attn8.torch_private import is_alias, only_inlined
from attn8.weights.coded import CodedWeight
from attn8.weights.convolve import Convolution
from attn8.weights.multiply import Product
from attn8.weights.products import run_product

# transformers' batched function copies an expert for each token. The grouped one means the same.
_GROUPED = ("auto", "batched_mm", "grouped_mm")
# Dynamo cannot read the names of these.
_CONVOLUTIONS = {getattr(torch, name): name for name in ("conv1d", "conv2d", "conv3d")}


class ProductFinder(TorchFunctionMode):
    def __init__(self, handler: Handler, module: nn.Module) -> None:
        self._handler, self._weights = handler, list(module.parameters(recurse=False))
        self.has_found = False

    @only_inlined
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _CONVOLUTIONS.get(func) or getattr(func, "__name__", "").partition(".")[0]
        out = run_product(self._is_a_weight, self._multiply, name, args, kwargs or {})
        return func(*args, **(kwargs or {})) if out is None else out

    def _is_a_weight(self, x: Any) -> bool:
        if type(x) is CodedWeight or is_compiling():
            return type(x) is CodedWeight or any(x is own for own in self._weights)
        return isinstance(x, Tensor) and any(is_alias(x, own) for own in self._weights)

    def _multiply(self, product: Product | Convolution) -> Tensor | None:
        self.has_found = True
        return self._handler.multiply(product)


def grouped_experts(module: Any) -> Forward | None:
    """transformers' function that multiplies each expert once, if this module would take it."""
    moe = sys.modules.get("transformers.integrations.moe")
    chosen = getattr(getattr(module, "config", None), "_experts_implementation", None)
    code = getattr(type(module).forward, "__code__", None)
    if moe is None or chosen not in _GROUPED or has_own_forward(module):
        return None
    return moe.grouped_mm_experts_forward if code and code.co_filename == moe.__file__ else None

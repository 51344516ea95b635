"""A call of a linear layer on a GPU: whether it gains, and running it."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from attn8.backends.candidates import load_backend
from attn8.backends.protocol import TOO_SMALL, KernelError
from attn8.backends.triton import race
from attn8.backends.triton.backend import running_on
from attn8.backends.triton.tiles import kernel_name, target_of
from attn8.backends.triton.verdict import is_capturing
from attn8.dispatch.record import recorders
from attn8.spec.recipe import LINEAR_NOISE_LIMITS
from attn8.weights.decide import Outcome, why_unsupported

if TYPE_CHECKING:
    from attn8.backends.triton.linear import Product

# With fewer, quantizing the weights and four launches take longer than 8 bits save.
_FEWEST_TOKENS, _FEWEST_PRODUCTS = 1024, 2**32
_MOST_RACED_TOKENS = 16384
_MOST_INPUTS = 32768  # A row is quantized in one block's registers.


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, precision: str,
    backend: str | None,
) -> Outcome:  # fmt: skip
    """Of weights [outputs, inputs]."""
    (outputs, inputs), device = weight.shape, x.device
    tokens = x.numel() // inputs
    if reason := why_unsupported(dtype) or load_backend("triton").unavailable(device):
        return Outcome(reason=reason)
    if inputs > _MOST_INPUTS:
        return Outcome(reason=f"on a GPU its linear layers take at most {_MOST_INPUTS} inputs")
    is_small = tokens < _FEWEST_TOKENS or tokens * outputs * inputs < _FEWEST_PRODUCTS
    if not tokens or (is_small and backend != "triton"):
        return Outcome(reason=TOO_SMALL)

    from attn8.backends.triton import linear

    rows = x.reshape(tokens, inputs).resolve_neg().contiguous()
    weight = weight.resolve_neg()
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.resolve_neg().contiguous()
    product = linear.Product(rows, weight, bias, dtype, LINEAR_NOISE_LIMITS[precision])
    try:
        with running_on(device):
            if backend != "triton" and (reason := _why_slower(product)):
                return Outcome(reason=reason)
            out, margins = linear.run(product, target_of(device))
    except KernelError as failure:
        return Outcome(reason=str(failure))
    # Counting them waits for the device, so only a record does.
    counts = bool(recorders.open) and not is_capturing(device)
    widened = int((margins[:tokens] < 0).sum()) if counts else 0
    return Outcome(out.view(*x.shape[:-1], outputs), None, "triton", kernel_name(device), widened)


def _why_slower(product: "Product") -> str | None:
    from attn8.backends.triton import linear

    tokens, device = min(1 << len(product.x).bit_length() - 1, _MOST_RACED_TOKENS), product.x.device
    outputs, inputs = product.weight.shape
    order = "rows" if product.weight.stride(1) == 1 else "columns"
    name = f"linear {inputs},{outputs} {product.weight.dtype} {order} {product.out_dtype} {tokens}"

    def measure() -> float:
        like = product.like(tokens)
        x, weight = like.x.to(like.out_dtype), like.weight.to(like.out_dtype)
        bias = None if like.bias is None else like.bias.to(like.out_dtype)
        return race.speedup(
            lambda: functional.linear(x, weight, bias),
            lambda: linear.run(like, target_of(device)),
            device,
        )

    return race.why_lost(name, device, measure)

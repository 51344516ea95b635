"""A call of a linear layer on a GPU: whether it gains, and running it."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from attn8.backends import tuning
from attn8.backends.protocol import LOST_THE_RACE, TOO_SMALL, KernelError, after_trials
from attn8.backends.triton import race
from attn8.backends.triton.backend import running_on, why_unavailable
from attn8.backends.triton.tiles import kernel_name, target_of
from attn8.backends.triton.verdict import is_capturing
from attn8.dispatch.record import recorders
from attn8.spec.recipe import LINEAR_NOISE_LIMITS
from attn8.spec.weight_format import Form
from attn8.weights import coding
from attn8.weights.decide import Outcome, why_unsupported

if TYPE_CHECKING:
    from attn8.backends.triton.linear import Product

# With fewer, quantizing float weights and four launches take longer than 8 bits save.
_FEWEST_TOKENS, _FEWEST_PRODUCTS = 1024, 2**32
_MOST_RACED_TOKENS = 16384
_MOST_INPUTS = 32768  # A row is quantized in one block's registers.


def takes_codes(codes: Tensor, form: Form) -> bool:
    """Whether the kernels read this matrix as it is stored."""
    if form.centred or form._replace(experts=0).bits_of(codes) != 8:
        return False
    if why_unavailable("linear", codes.device):
        return False
    from attn8.backends.triton import converted

    return converted.can_rotate(form.inputs)


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, precision: str,
    backend: str | None, form: Form | None = None,
) -> Outcome:  # fmt: skip
    """Of floats [outputs, inputs], or of the bytes of one matrix that has this form."""
    (outputs, inputs), device = (form or weight.shape)[:2], x.device
    tokens, is_forced = x.numel() // inputs, backend == "triton"
    if reason := why_unsupported(dtype) or why_unavailable("linear", device):
        return Outcome(reason=reason)
    if inputs > _MOST_INPUTS:
        return Outcome(reason=f"on a GPU its linear layers take at most {_MOST_INPUTS} inputs")
    if not tokens:
        return Outcome(reason=TOO_SMALL)
    name, must_race = class_of(tokens, weight, form, dtype), False
    if not is_forced:
        is_small = tokens < _FEWEST_TOKENS or tokens * outputs * inputs < _FEWEST_PRODUCTS
        estimate = TOO_SMALL if is_small and not form else LOST_THE_RACE
        reason = tuning.overrule_class(name, device, kernel_name(device), estimate)
        if reason and not (must_race := reason == LOST_THE_RACE):
            return Outcome(reason=reason)

    product = product_of(x, weight, bias, dtype, precision, form)
    try:
        with running_on(device):
            if must_race and (reason := race.why_lost(name, device, lambda: _race(product))):
                return Outcome(reason=reason)
            out, margins = after_trials(functools.partial(_multiply, product), is_forced)
    except KernelError as failure:
        return Outcome(reason=str(failure))
    # Counting them waits for the device, so only a record does.
    counts = bool(recorders.open) and not is_capturing(device)
    widened = int((margins[:tokens] < 0).sum()) if counts else 0
    return Outcome(out.view(*x.shape[:-1], outputs), None, "triton", kernel_name(device), widened)


def product_of(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, precision: str,
    form: Form | None,
) -> "Product":  # fmt: skip
    from attn8.backends.triton.linear import Product

    rows, weight = x.reshape(-1, x.shape[-1]).resolve_neg().contiguous(), weight.resolve_neg()
    weight = weight if form or weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.resolve_neg().contiguous()
    matrix = form and Form(*form[:2])
    return Product(rows, weight, bias, dtype, LINEAR_NOISE_LIMITS[precision], matrix)


def _multiply(product: "Product") -> tuple[Tensor, Tensor]:
    from attn8.backends.triton import converted, linear

    plan = converted.ConvertedPlan if product.form else linear.LinearPlan
    return linear.run(product, target_of(product.x.device), plan)


def _raced_tokens(tokens: int) -> int:
    return min(1 << tokens.bit_length() - 1, _MOST_RACED_TOKENS)


def class_of(tokens: int, weight: Tensor, form: Form | None, dtype: torch.dtype) -> str:
    """The calls that share a race, and a finding of attn8 tune."""
    outputs, inputs = (form or weight.shape)[:2]
    order = "codes" if form else "rows" if weight.stride(1) == 1 else "columns"
    return f"linear {inputs},{outputs} {weight.dtype} {order} {dtype} {_raced_tokens(tokens)}"


def arms(product: "Product") -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
    """What torch would run on a call of this class, and the kernels, on random tokens."""
    like = product.with_random_tokens(_raced_tokens(len(product.x)))
    form, dtype = product.form, product.out_dtype
    x, bias = like.x.to(dtype), None if like.bias is None else like.bias.to(dtype)
    floats = None if form else product.weight.to(dtype)

    def in_torch() -> Tensor:
        weight = coding.decode(product.weight, form, dtype) if form else floats
        return functional.linear(x, weight, bias)  # type: ignore[arg-type]

    return in_torch, lambda: _multiply(like)[0]


def _race(product: "Product") -> float:
    return race.speedup(*arms(product), product.x.device)

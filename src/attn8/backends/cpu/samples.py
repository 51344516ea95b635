"""Calls of the kernels on random numbers, with which they are checked and timed."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from attn8.backends.cpu import _native
from attn8.backends.cpu.precisions import native_precision
from attn8.numerics.metrics import relative_error
from attn8.spec.weight_format import Form

Sample = Callable[[], Tensor]


def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)


def attention(isa: str, precision: str, inputs: Tensor, threads: int = 1) -> Sample:
    """The inputs are queries, keys and values along the first axis."""
    out, recipe = torch.empty_like(inputs[0]), native_precision(precision)

    def run() -> Tensor:
        query, key, value = map(to_dlpack, inputs)
        call = _native.AttentionCall(isa, recipe, query, key, value, scale=0.1)
        call.run(to_dlpack(out), None, threads)
        return out

    return run


def _coded(isa: str, weight: Tensor, threads: int = 1) -> Tensor:
    form = Form.of(weight, False, False)
    parts = form.parts(codes := weight.new_zeros(form.nbytes, dtype=torch.uint8))
    parts.header.copy_(form.header())
    parts.gains.fill_(1)
    _native.encode_weights(isa, to_dlpack(weight), to_dlpack(codes), 1.0, threads)
    return codes


def linear(
    isa: str, x: Tensor, weight: Tensor, noise_limit: float = math.inf, has_floats: bool = False,
    threads: int = 1,
) -> Sample:  # fmt: skip
    codes, out = _coded(isa, weight, threads), x.new_empty(len(x), len(weight))

    def run() -> Tensor:
        given = to_dlpack(x), to_dlpack(codes), to_dlpack(weight) if has_floats else None
        _native.linear(isa, *given, None, to_dlpack(out), noise_limit, threads)
        return out

    return run


def _in_4_bits(isa: str, x: Tensor) -> Tensor:
    """The products with arbitrary codes."""
    form = Form(75, x.shape[1])
    codes, out = x.new_zeros(form.bytes_at(4), dtype=torch.uint8), x.new_empty(len(x), form.outputs)
    parts = form.parts(codes)
    parts.header.copy_(form.header(4))
    parts.gains.fill_(1), parts.steps.fill_(1)
    parts.codes.copy_(random(*parts.codes.shape).mul(1000).int())
    _native.linear(isa, to_dlpack(x), to_dlpack(codes), None, None, to_dlpack(out), math.inf, 1)
    return out


def convolution(isa: str, is_doubled: bool) -> Tensor:
    """Of 2 by 2 taps, after a SiLU. Its filters fill a panel and a part of the next."""
    x, codes = random(1, 70, 3, 5), _coded(isa, random(4 * 96, 70))
    out = x.new_empty(1, 90, 3 << is_doubled, 5 << is_doubled)
    flags, windows = (
        x.new_empty(out[0, 0].numel(), dtype=torch.uint8),
        [(2, 1, 1, 1), (1, 1, 0, 1), (2, 1, 1, 1)],
    )
    given = (to_dlpack(x), 0.0, None, None, 2), is_doubled, to_dlpack(codes), None, windows
    _native.convolution(isa, *given, to_dlpack(out), to_dlpack(flags), math.inf, 1)
    return out


@functools.cache
def self_check(isa: str) -> str | None:
    """Compares a set's kernels with the portable ones, on ragged sizes."""
    inputs, weight, x = random(3, 1, 1, 75, 70), random(75, 350), random(134, 350)

    def attend(isa: str, precision: str) -> Tensor:
        return attention(isa, precision, inputs)()

    def multiply(isa: str, *options: Any) -> Tensor:
        # One token takes another path than many.
        return torch.cat([linear(isa, rows, weight, *options)() for rows in (x[:1], x[1:])])

    def in_4_bits(isa: str) -> Tensor:
        return torch.cat([_in_4_bits(isa, rows) for rows in (x[:1], x[1:9])])

    def convolve(isa: str) -> Tensor:
        return torch.cat([convolution(isa, is_doubled).flatten() for is_doubled in (False, True)])

    attended, multiplied = attend("scalar", "int16"), multiply("scalar", 0.0, True)
    results = {
        "int8 attention": (attend(isa, "int8"), attended, 0.05),
        "int16 attention": (attend(isa, "int16"), attended, 0.001),
        "a linear layer": (multiply(isa), multiplied, 0.03),
        "a linear layer's widened tokens": (multiply(isa, 0.0), multiplied, 0.03),
        "a linear layer's floats": (multiply(isa, 0.0, True), multiplied, 0.001),
        "a linear layer in 4 bits": (in_4_bits(isa), in_4_bits("scalar"), 0.03),
        "a convolution": (convolve(isa), convolve("scalar"), 0.03),
    }
    for name, (got, want, bound) in results.items():
        if not (error := relative_error(got, want)) <= bound:
            return f"failed its self-check in {name}, by {error:.1%}"
    return None

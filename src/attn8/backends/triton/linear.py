"""The launches of one call of a linear layer, on float weights."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
from torch import Tensor

from attn8.backends.triton.compiled import Launch, Plans, Trial, constants
from attn8.backends.triton.kernels import linear as kernels
from attn8.backends.triton.kernels.arguments import disguised
from attn8.backends.triton.kernels.linear import Coded, Layer, Matrix
from attn8.backends.triton.kernels.rotation import BLOCK
from attn8.backends.triton.launcher import Launcher
from attn8.backends.triton.tile_maps import TileMap
from attn8.backends.triton.tiles import CHIPS, Target, product_tile
from attn8.backends.triton.trials import Noise
from attn8.spec.recipe import LINEAR_NOISE_LIMITS
from attn8.spec.weight_format import Form

DEPTH = 128  # Channels that are multiplied at once.
_FEWEST_QUANTIZED = 4096  # Numbers that a program holds at once.
TRIAL_TOKENS = 300
_MOST_ERROR = 0.03  # Of any token in a trial.


@dataclass(slots=True)
class Product:
    """X W^T + b, of tokens [tokens, inputs] and weights [outputs, inputs]. Both are dense."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    out_dtype: torch.dtype
    noise_limit: float
    form: Form | None = None  # Of a converted weight, which is then its bytes.

    @property
    def shape(self) -> tuple[int, int]:
        """The outputs and the inputs."""
        return (self.form or self.weight.shape)[:2]  # type: ignore[return-value]

    def like(self, tokens: int) -> "Product":
        """Random, with the same layout. Its weights are floats."""
        noise, (outputs, inputs) = Noise(self.x.device), self.shape
        weight = noise(outputs, inputs).mul_(inputs**-0.5)
        if self.form is None:
            weight = weight.new_empty_strided(
                self.shape, self.weight.stride(), dtype=self.weight.dtype
            ).copy_(weight)
        return replace(self.with_random_tokens(tokens, noise), weight=weight, form=None)

    def with_random_tokens(self, tokens: int, noise: Noise | None = None) -> "Product":
        """And a random bias. The weights are kept."""
        noise, (outputs, inputs) = noise or Noise(self.x.device), self.shape
        bias = None if self.bias is None else noise(outputs).to(self.bias.dtype)
        return replace(self, x=noise(tokens, inputs).to(self.x.dtype), bias=bias)


def matrix_of(x: Tensor) -> Matrix:
    return Matrix(x, disguised(len(x)), *x.stride())


class LinearPlan:
    def __init__(self, product: Product, target: Target) -> None:
        tokens, (outputs, inputs) = len(product.x), product.weight.shape
        tile, self._target = product_tile(target), target
        padded = triton.cdiv(inputs, DEPTH) * DEPTH
        held = triton.next_power_of_2(padded)
        at_once = min(64, max(1, (2**16 if target.interpreted else _FEWEST_QUANTIZED) // held))
        self._layer = constants(Layer(inputs, outputs, padded, DEPTH, held, at_once, *tile[:2]))

        down, across = triton.cdiv(tokens, tile.tokens), triton.cdiv(outputs, tile.outputs)
        self._first_weight = down * tile.tokens
        rows = self._first_weight + across * tile.outputs
        self._code_bytes, self._floats = (
            rows * padded,
            (rows, rows, padded, self._first_weight, BLOCK.value**2 // 2),
        )
        self._maps: list[TileMap | None] = [None, None]
        if CHIPS[target.architecture].copies_tiles:
            tiles = ([count, DEPTH] for count in tile[:2])
            self._maps = [TileMap(torch.int8, [rows, padded], each) for each in tiles]

        warps = min(16, max(4, held // 1024))
        quantizers = max(2, target.cores * 16 // warps)
        self._token_programs = disguised(max(1, quantizers * tokens // (tokens + outputs)))
        widened = triton.cdiv(outputs, kernels.WIDENED_OUTPUTS.value)
        self._grids = (
            (padded // kernels.BALANCED.value, {"num_warps": 4}),
            (quantizers, {"num_warps": warps}),
            (down * across, {"num_warps": tile.warps, "num_stages": tile.stages}),
            (triton.cdiv(tokens, kernels.WIDENED_TOKENS.value) * widened, {"num_warps": 4}),
        )
        self.launcher = Launcher(product.x.device, target.interpreted)

    def launches(self, product: Product) -> tuple[Tensor, Tensor, list[Launch]]:
        """The output, and for each token a margin that is negative if it was widened."""
        x, layer = product.x, self._layer
        out = x.new_empty((len(x), len(product.weight)), dtype=product.out_dtype)
        codes = x.new_empty(self._code_bytes, dtype=torch.int8)
        floats = x.new_empty(sum(self._floats), dtype=torch.float32).split_with_sizes(self._floats)
        steps, squares, gains, margins, hadamard = floats
        margins = margins.view(torch.int32)
        coded = Coded(codes, steps, squares, gains, margins, hadamard, self._first_weight)
        tokens, weights, to = matrix_of(x), matrix_of(product.weight), matrix_of(out)
        maps = [each and each.of(codes) for each in self._maps]
        calls = (
            (kernels.balance, (weights, coded, layer)),
            (kernels.quantize, (tokens, weights, coded, self._token_programs, layer)),
            (
                kernels.multiply,
                (coded, *maps, product.bias, to, min(product.noise_limit, 1e9), layer),
            ),
            (kernels.widen, (tokens, weights, coded, product.bias, to, layer)),
        )
        return out, margins, [
            Launch(kernel, programs, arguments, options)
            for (kernel, arguments), (programs, options) in zip(calls, self._grids, strict=True)
        ]  # fmt: skip

    def trial(self, product: Product) -> Trial:
        """One token has two loud channels that cancel, so it must widen."""
        small = replace(product.like(TRIAL_TOKENS), noise_limit=LINEAR_NOISE_LIMITS["auto"])
        small.weight[:, 1] = small.weight[:, 0]
        small.x[7, 0], small.x[7, 1] = 4096, -4096
        out, _, launches = LinearPlan(small, self._target._replace(cores=2)).launches(small)

        return Trial(launches, lambda: fault_in(out, small, small.weight), out)


def fault_in(out: Tensor, product: Product, weight: Tensor) -> str | None:
    want = product.x.double() @ weight.double().T
    want += 0 if product.bias is None else product.bias
    error = float(((out - want).norm(dim=1) / want.norm(dim=1)).max())
    return None if error <= _MOST_ERROR else f"off by {error:.1%}"


_plans = Plans[Any]()


def run(
    product: Product, target: Target, make: Callable[[Product, Target], Any] = LinearPlan
) -> tuple[Tensor, Tensor]:
    key = target, product.out_dtype, product.form, *[
        None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16)
        for x in (product.x, product.weight, product.bias)
    ]  # fmt: skip
    plan = _plans.get(key) or _plans.add(key, make(product, target))
    out, margins, launches = plan.launches(product)
    if not plan.launcher.is_loaded:
        plan.launcher.load(launches, functools.partial(plan.trial, product))
    plan.launcher(*launches)
    return out, margins

"""The launches of one call of a linear layer, on the stored codes of a converted weight."""

import functools
from dataclasses import replace

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from attn8.backends.protocol import KernelError
from attn8.backends.triton import verdict
from attn8.backends.triton.compiled import Launch, Trial, constants
from attn8.backends.triton.kernels import converted as kernels
from attn8.backends.triton.kernels.linear import WIDENED_OUTPUTS, WIDENED_TOKENS, Coded, Layer
from attn8.backends.triton.launcher import Launcher
from attn8.backends.triton.linear import DEPTH, TRIAL_TOKENS, Product, fault_in, matrix_of
from attn8.backends.triton.tile_maps import TileMap
from attn8.backends.triton.tiles import CHIPS, ProductTile, Target, product_tile
from attn8.backends.triton.trials import Noise
from attn8.numerics.rotation import mixing, rotated
from attn8.spec.recipe import LINEAR_NOISE_LIMITS
from attn8.spec.weight_format import MOST_CODE, OFFSET, SLICE, Form

_HEIGHT = 64  # Of a tile of slices, which Hopper multiplies in one instruction.
_MOST_OUTER = 128


def _factors(inputs: int) -> tuple[int, int]:
    """The slices, as an outer count and an inner power of two."""
    outer, inner = triton.cdiv(inputs, SLICE), 1
    while outer > _HEIGHT and outer % 2 == 0:
        outer, inner = outer // 2, inner * 2
    return outer, inner


def can_rotate(inputs: int) -> bool:
    return _factors(inputs)[0] <= _MOST_OUTER


def _tile_for(tokens: int, target: Target) -> ProductTile:
    tile = product_tile(target)
    is_tall = target.architecture == "sm_90" and tokens > tile.tokens
    return tile._replace(tokens=256) if is_tall else tile  # Or moving weights outlasts the product.


def _coding_warps(architecture: str, held: int) -> int:
    # With fewer, sm_100 would rotate in tensor memory, which crashes Triton 3.6; gfx1100 spills.
    if architecture in ("sm_100", "gfx1100"):
        return 16
    return 8 if held > _HEIGHT else 4  # More would each hold a copy of the tile.


@functools.cache
def _tables(outer: int, held: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Hadamard's signs, in the order of the stored codes, and the mixing of a tile's rows."""
    if verdict.is_capturing(device):
        raise KernelError(verdict.BEFORE_CAPTURE, is_lasting=False)
    cpu = torch.device("cpu")
    within = mixing(SLICE, cpu).sign().view(SLICE, 4, -1).mT.flatten(1)
    own = pad(mixing(outer, cpu), (0, held - outer) * 2)
    across = torch.block_diag(*[own] * max(1, _HEIGHT // held))
    return within.to(device), across.contiguous().to(device)


class ConvertedPlan:
    def __init__(self, product: Product, target: Target, tile: ProductTile | None = None) -> None:
        assert product.form
        tokens, (outputs, inputs) = len(product.x), product.shape
        self._tile = tile = tile or _tile_for(tokens, target)
        outer, inner = _factors(inputs)
        self._target, padded = target, outer * inner * SLICE
        held, depth = triton.next_power_of_2(outer), SLICE if padded % DEPTH else DEPTH
        at_once = max(1, _HEIGHT // held)
        parts = product.form.parts(
            torch.empty(len(product.weight), dtype=torch.uint8, device="meta")
        )
        named = (getattr(parts, x) for x in kernels.Stored._fields[:4])
        starts = [x.storage_offset() * x.itemsize // 4 for x in named]
        self._constants = (
            constants(Layer(inputs, outputs, padded, depth, held, at_once, *tile[:2])),
            constants(kernels.Stored._make([*starts, outer, inner])),
        )
        self._tables = _tables(outer, held, product.x.device)
        down = triton.cdiv(tokens, tile.tokens)
        self._rows, self._padded, self._map = down * tile.tokens, padded, None
        if CHIPS[target.architecture].copies_tiles:
            self._map = TileMap(torch.int8, [self._rows, padded], [tile.tokens, depth])
        warps = _coding_warps(target.architecture, held)
        coding = triton.cdiv(tokens, at_once), {"num_warps": warps, "num_stages": 1}
        widened = triton.cdiv(tokens, WIDENED_TOKENS.value) * triton.cdiv(
            outputs, WIDENED_OUTPUTS.value
        )
        self._grids = (
            coding,
            (
                down * triton.cdiv(outputs, tile.outputs),
                {
                    "num_warps": 16 if target.architecture == "sm_100" else 8,
                    "num_stages": tile.stages,
                },
            ),
            coding,
            (widened, {"num_warps": 4}),
        )
        self.launcher = Launcher(product.x.device, target.interpreted)

    def launches(self, product: Product) -> tuple[Tensor, Tensor, list[Launch]]:
        """The output, and for each token a margin that is negative if it was widened."""
        x, weight, rows, (within, across) = product.x, product.weight, self._rows, self._tables
        out = x.new_empty((len(x), product.shape[0]), dtype=product.out_dtype)
        codes = x.new_empty(2 * rows * self._padded, dtype=torch.int8)
        floats = x.new_empty(4 * rows, dtype=torch.float32)
        steps, squares, margins = floats.split_with_sizes((2 * rows, rows, rows))
        margins = margins.view(torch.int32)
        coded = Coded(codes, steps, squares, None, margins, within, rows)
        coding, to = (matrix_of(x), weight, coded, across), (product.bias, matrix_of(out))
        token_map, limit = self._map and self._map.of(codes), min(product.noise_limit, 1e9)
        calls = (
            (kernels.code_tokens, coding),
            (kernels.multiply_codes, (weight, coded, token_map, *to, limit)),
            (kernels.code_remainders, coding),
            (kernels.widen_codes, (weight, coded, *to)),
        )
        return out, margins, [
            Launch(kernel, programs, (*arguments, *self._constants), options)
            for (kernel, arguments), (programs, options) in zip(calls, self._grids, strict=True)
        ]  # fmt: skip

    def trial(self, product: Product) -> Trial:
        """One token is loud where the weights' codes are all zero, so it must widen."""
        assert product.form
        small = replace(product.like(TRIAL_TOKENS), noise_limit=LINEAR_NOISE_LIMITS["auto"])
        codes, weight, unseen = _random_weight(product.form, small.x.device)
        small.x[7] += 16 * unseen * small.x[7].float().norm() / unseen.norm()
        small = replace(small, weight=codes, form=product.form)
        out, _, launches = ConvertedPlan(small, self._target, self._tile).launches(small)
        return Trial(launches, lambda: fault_in(out, small, weight), out)


def _random_weight(form: Form, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Its bytes, its values, and a token that it maps to nearly zero."""
    noise, stored = Noise(device), torch.zeros(form.nbytes, dtype=torch.uint8, device=device)
    parts = form.parts(stored)
    values = noise(*parts.codes.shape).mul_(30).round_().clamp_(-MOST_CODE, MOST_CODE)
    values[:, 0, 0, :, 0] = 0
    parts.codes.copy_(values + OFFSET)
    parts.gains.copy_(noise(len(parts.gains)).mul_(0.2).exp_())
    parts.steps.copy_(noise(len(parts.steps)).mul_(0.2).exp_() / 30 / form.inputs**0.5)
    rows = values.permute(0, 3, 1, 4, 2).reshape(len(parts.steps), -1) * parts.steps[:, None]
    parts.inverse_sizes.copy_(1 / rows.norm(dim=1))
    weight = (rotated(rows) * parts.gains)[: form.outputs, : form.inputs]
    unseen = rotated(torch.eye(1, len(parts.gains), device=device))[0] / parts.gains
    return stored, weight, unseen[: form.inputs]

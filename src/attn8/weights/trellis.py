"""Codes of 4 bits, as weight_format.inc defines them, and the search for the best path.

Each code has 16 of 32 levels to choose from, and the codes before it decide which. That leaves 0.7
of the squared error of 16 fixed levels.
"""

import functools
from itertools import pairwise

import torch
from torch import Tensor

from attn8.spec.weight_format import LEVELS

_MOST_STEPS_AT_ONCE = 80  # A longer search gains under 1%.
_CELLS = 256  # Of half a level's unit each, around zero.


def _levels(device: torch.device) -> Tensor:
    """[is inverted, index]"""
    levels = torch.tensor(LEVELS, dtype=torch.float32, device=device)
    return torch.stack([levels, -1 - levels])


def values_of(pairs: Tensor) -> Tensor:
    """Of bytes whose second axis runs along the paths. That axis doubles."""
    before = pairs.roll(1, 1)
    before[:, 0] = 0
    indices = pairs ^ before
    halves = indices & 15 | before >> 3 & 16, indices >> 4 | pairs << 1 & 16
    return _levels(pairs.device).flatten()[torch.stack(halves, 2).flatten(1, 2).int()]


def pairs_of(values: Tensor) -> Tensor:
    """The bytes of paths that run along the first axis."""
    table = values.new_zeros(_CELLS, dtype=torch.uint8)
    table[_levels(values.device).long()] = torch.arange(16, dtype=torch.uint8, device=table.device)
    indices = table[values.int()]
    pairs = indices[::2] | indices[1::2] << 4
    for before, own in pairwise(pairs):
        own ^= before
    return pairs


@functools.cache
def _nearest(device: torch.device) -> Tensor:
    """[top bit of this half, of the last, of the one before, cell]: the level to take."""
    levels, bit = _levels(device).view(2, 2, 8), torch.arange(2, device=device)
    middles = (torch.arange(_CELLS, device=device) - _CELLS // 2 + 0.5) / 2
    nearest = levels.gather(2, (levels[:, :, None] - middles[:, None]).abs().argmin(3))
    return nearest[bit[:, None], bit[:, None, None] ^ bit]


def search(weights: Tensor, factor: Tensor, length: int) -> Tensor:
    """The values of paths of this length, end to end along the first axis.

    They keep `factor @ (weights - values)` small, which is lower triangular: each input's weights
    make up for the errors of those before them (GPTQ).
    """
    errors, sizes = torch.zeros_like(weights), factor.diagonal()
    at_once = -(-length // -(-length // _MOST_STEPS_AT_ONCE))
    for start in range(0, len(weights), length):
        states = weights.new_zeros(weights.shape[1], dtype=torch.int64)
        for first in range(start, start + length, at_once):
            block = slice(first, min(first + at_once, start + length))
            shares = factor[block] / sizes[block, None]
            targets = weights[block].addmm(shares[:, :first], errors[:first])
            errors[block], states = _viterbi(
                weights[block], targets, shares[:, block], sizes[block].square().tolist(), states
            )
    return (weights - errors).round_()


def _viterbi(
    weights: Tensor, targets: Tensor, shares: Tensor, costs: list[float], states: Tensor
) -> tuple[Tensor, Tensor]:
    """The best path's errors and last state. Each state feeds its own path's errors back."""
    nearest, rows = _nearest(weights.device), torch.arange(len(states), device=states.device)
    totals = weights.new_full((4, len(rows)), torch.inf).scatter_(0, states[None], 0).view(2, 2, -1)
    errors, later = weights.new_zeros(2, 2, 2, *weights.shape)
    for i, cost in enumerate(costs):
        wanted = (shares[i : i + 1, :i] @ errors[:, :, :i]).squeeze(2).add_(targets[i])
        cells = (2 * wanted).add_(_CELLS // 2).clamp_(0, _CELLS - 1).long()
        levels = nearest.gather(3, cells.expand(2, -1, -1, -1))
        misses = wanted - levels
        first, second = totals.addcmul(misses, misses, value=cost).unbind(2)
        totals, choices = first.minimum(second), (second < first).to(first.dtype)
        # With weights of 0 and 1 it chooses, several times as fast as `where`.
        torch.lerp(errors[:, 0, :i], errors[:, 1, :i], choices[:, :, None], out=later[:, :, :i])
        torch.sub(weights[i], levels[:, :, 0].lerp(levels[:, :, 1], choices), out=later[:, :, i])
        errors, later = later, errors
    states = totals.view(4, -1).argmin(0)
    return errors.flatten(0, 1)[states, :, rows].T, states

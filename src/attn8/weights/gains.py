"""Chooses a matrix's gains and centre, from its weights alone."""

import functools
import random

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn8.spec.weight_format import BAND, SLICE, Form, Parts

NUMBERS_AT_ONCE = 1 << 20

_SAMPLED_ROWS, _SAMPLED_VOCABULARY = 256, 4096
_QUIETEST_COLUMN = 1 / 16  # Of the mean: the sample may have missed its peaks.
# Below the first, all rows are read, so that gains lift no row's slice above the second times its
# size.
_QUIET_SLICE, _MOST_GROWTH, _QUIETEST_SLICE = 1 / 2, 1.5, 1 / 256


def chunks(matrix: Tensor) -> tuple[Tensor, ...]:
    """Whole bands, few enough to copy as floats."""
    return torch.split(matrix, BAND * max(1, NUMBERS_AT_ONCE // (BAND * matrix.shape[1])))


def condition(matrix: Tensor, form: Form, parts: Parts) -> None:
    """A loud input tends to meet quiet weights. The two share that difference, which needs no data.

    A vocabulary's rows have much in common, and its inputs a few very loud channels.
    """
    parts.header.copy_(form.header())
    parts.centre.zero_()
    count = min(form.outputs, _SAMPLED_VOCABULARY if form.centred else _SAMPLED_ROWS)
    sample = _bounded(matrix[torch.arange(count, device=matrix.device) * form.outputs // count])
    centre = parts.centre[: form.inputs]
    if form.centred:
        sample -= centre.copy_(sample.mean(0))
    sizes = sample.square_().sum(0).sqrt_()
    relative = (sizes / (sizes.mean() + 1e-30)).clamp_min(_QUIETEST_COLUMN)
    gains = relative if form.centred else relative.sqrt()

    # Slices share a step. Once their weights are of one size, the noise that a slice of a token
    # causes is in proportion to what it adds to the outputs, however loud it is.
    shares = _slice_shares(sample, gains).mean(0)
    of_slices = ((shares + 1e-30) / (shares.mean() + 1e-30)).sqrt_()
    if of_slices.min() < _QUIET_SLICE:
        for rows in chunks(matrix):
            most = _slice_shares((_bounded(rows) - centre).square_(), gains).amax(0)
            of_slices = of_slices.maximum(most.sqrt_() / _MOST_GROWTH)
    parts.gains.copy_(signs(len(parts.gains)))
    parts.gains[: form.inputs] *= gains
    parts.gains.view(-1, SLICE).mul_(of_slices.clamp_min(_QUIETEST_SLICE)[:, None])


def _bounded(rows: Tensor) -> Tensor:
    return rows.float().nan_to_num(0, 0, 0).clamp_(-1e15, 1e15)


def _slice_shares(squares: Tensor, gains: Tensor) -> Tensor:
    """For each row, the mean square of each slice after the gains, over that of the row."""
    missing = -len(gains) % SLICE
    sums = pad(squares / gains.square(), (0, missing)).view(len(squares), -1, SLICE).sum(2)
    sums[:, -1] *= SLICE / (SLICE - missing)
    return sums / (sums.mean(1, keepdim=True) + 1e-37)


@functools.lru_cache(maxsize=32)
def signs(count: int) -> Tensor:
    """Irregular ones, so that the rotation spreads an offset that all channels share."""
    signs = random.Random(0).choices((-1.0, 1.0), k=count)
    return torch.tensor(signs, dtype=torch.float32, device="cpu")

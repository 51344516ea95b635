"""Rounds one matrix to 4 bits, so that its outputs move least on inputs like its earlier ones."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn8.numerics.rotation import rotated
from attn8.spec.weight_format import BAND, SLICE, Form
from attn8.weights import trellis
from attn8.weights.gains import signs

_LEVELS_PER_DEVIATION = 18
_QUIETEST_INPUT, _QUIETEST_COLUMN = 1 / 32, 1 / 16  # Of the usual one.
# Other inputs will differ from those seen. This share of their energy is taken to go anywhere.
_DAMPING = 0.07
# Feedback makes up for much of a loud input, so the gains take only this root of its size.
_ROOT = 0.3
_ROWS_AT_ONCE = 256


class Rounded(NamedTuple):
    codes: Tensor
    # The squares of the outputs' errors, and of the outputs, summed over the inputs.
    error: float
    size: float


def rounded(matrix: Tensor, form: Form, moments: Tensor | None) -> Rounded:
    """`moments`, the sum of the inputs' outer products, is overwritten. None weighs all alike."""
    codes = matrix.new_zeros(form._replace(experts=0).bytes_at(4), dtype=torch.uint8)
    parts = form.parts(codes)
    parts.header.copy_(form.header(4))
    missing = len(parts.gains) - form.inputs
    parts.gains.copy_(signs(len(parts.gains)))
    parts.gains[: form.inputs] *= _gains(matrix, moments)
    # An input's weights lie in a row here, since they are rounded together, path after path.
    order = torch.arange(len(parts.gains), device=matrix.device).view(-1, 4, SLICE // 4)
    order = order.transpose(0, 1).flatten()
    weights = rotated(pad(matrix, (0, missing)) / parts.gains).T[order]
    steps = weights.square().mean(0).sqrt_() / _LEVELS_PER_DEVIATION
    weights = weights.div_(steps).nan_to_num_(0, 0, 0).contiguous()
    if moments is None:
        factor = torch.eye(len(order), dtype=torch.float32, device=matrix.device)
    else:
        moments = _rotated_moments(
            pad(moments, (0, missing) * 2) if missing else moments, parts.gains, order
        )
        factor = _factor(moments)
    values = trellis.search(weights, factor, len(order) // 4)
    del factor
    weighted = values if moments is None else moments @ values
    # The step that fits these codes best.
    products, squares = (weighted * weights).sum(0), (weighted * values).sum(0)
    factors = (products / squares).nan_to_num_(1).clamp_(0.5, 2)
    sizes = ((weights if moments is None else moments @ weights) * weights).sum(0)
    errors = sizes - 2 * factors * products + factors.square() * squares

    parts.steps[: form.outputs] = steps * factors
    inverse_sizes = (values.norm(dim=0) * steps * factors).reciprocal_()
    parts.inverse_sizes[: form.outputs] = inverse_sizes.nan_to_num_(posinf=0)
    live = parts.inverse_sizes.count_nonzero()
    parts.field("live_outputs").copy_(live)
    parts.field("noise").copy_(
        (parts.steps * parts.inverse_sizes).square().sum() / live.clamp_min(1)
    )
    pairs = trellis.pairs_of(values.view(4, -1, form.outputs).permute(1, 2, 0))
    words = pad(pairs, (0, 0, 0, -form.outputs % BAND)).unflatten(1, (-1, BAND))
    parts.codes.copy_(words.transpose(0, 1).unflatten(1, (-1, SLICE // 8)))
    return Rounded(codes, *(float(x @ steps.square()) for x in (errors, sizes)))


def _gains(matrix: Tensor, moments: Tensor | None) -> Tensor:
    """They share the differences in size between a channel's inputs and its weights."""
    columns = matrix.norm(dim=0)
    gains = (columns / (columns.mean() + 1e-30)).clamp_min_(_QUIETEST_COLUMN).sqrt_()
    if moments is not None:
        inputs = moments.diagonal().sqrt()
        usual = inputs.median().maximum(inputs.mean() * _QUIETEST_INPUT)
        gains /= (inputs / usual).clamp_min_(_QUIETEST_INPUT).pow_(_ROOT)
    return gains  # type: ignore[no-any-return]


def _rotated_moments(moments: Tensor, gains: Tensor, order: Tensor) -> Tensor:
    """In place: a wide layer's moments are several times its weights."""
    for side in (moments, moments.T):
        for rows in side.split(_ROWS_AT_ONCE):
            rows.copy_(rotated(rows * gains)[:, order])
    return moments


def _factor(moments: Tensor) -> Tensor:
    """The lower triangle F for which F^T F is the damped moments."""
    damped = moments.flip(0, 1).div_(moments.diagonal().mean())
    damped.diagonal().add_(_DAMPING)
    torch.linalg.cholesky(damped.T, out=damped.T)
    # Both axes are turned back, a few rows at a time. Their count is even.
    half = len(damped) // 2
    for first in range(0, half, _ROWS_AT_ONCE):
        last = min(half, first + _ROWS_AT_ONCE)
        upper, lower = damped[first:last], damped[len(damped) - last : len(damped) - first]
        upper[:], lower[:] = lower.flip(0, 1), upper.flip(0, 1)
    return damped

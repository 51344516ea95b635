"""The steps of an online softmax in natural units, with the options that change it."""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import INFINITY, LOG2E, Extent


@triton.jit
def capped(scores: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    x = scores * (1 / softcap)
    square = x * x
    series = x + x * square * (-1.0 / 3 + square * (2.0 / 15 - square * (17.0 / 315)))
    # The quotient for tanh cancels near zero, and is 1 to the last bit from 10 on.
    growth = tl.exp2(tl.where(x > 10.0, 10.0, x) * (2 * LOG2E))
    return softcap * tl.where(square < 0.04, series, (growth - 1) / (growth + 1))


@triton.jit
def within_band(scores: tl.tensor, extent: Extent, ahead: tl.tensor) -> tl.tensor:
    """`ahead` is how far each row's first key lies after the one that lines up with its query."""
    columns = tl.arange(0, scores.shape[1])[None, :]
    first, last = (-extent.left - ahead)[:, None], (extent.right - ahead)[:, None]
    return tl.where((columns >= first) & (columns <= last), scores, -INFINITY)


@triton.jit
def weigh(scores: tl.tensor, top: tl.tensor, mass: tl.tensor) -> tl.tuple:
    """The weights, the new top and mass, and what earlier sums shrink by."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    # The difference comes first, since the lowest finite bias would overflow in units of log2.
    weights = tl.exp2((scores - new_top[:, None]) * LOG2E)
    shrink = tl.exp2((top - new_top) * LOG2E)
    return weights, new_top, mass * shrink + tl.sum(weights, 1), shrink


@triton.jit
def with_sinks(top: tl.tensor, mass: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tl.tuple:
    """The log of the denominator, and the keys' share of that."""
    blind = mass == 0
    log_sum = tl.where(blind, -INFINITY, top + tl.log(mass))
    share = tl.where(blind, 0.0, 1.0)
    if sinks is not None:
        sink = tl.load(sinks + head)
        total = tl.maximum(log_sum, sink) + tl.log(1 + tl.exp(-tl.abs(log_sum - sink)))
        share = tl.where(blind, 0.0, tl.exp(log_sum - total))
        log_sum = tl.where(blind, sink, total)
    return log_sum, share

"""When written-out attention is too short to be worth following, or a module worth watching."""

import functools
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from attn8.dispatch.decide import why_short

# Following the operations takes about a millisecond, so the least that pays is this many times
# that of an SDPA call. The GPU's figure is a guess from its peak rate.
_HANDICAP_ON_CPU, _HANDICAP_ON_GPU = 16, 1024
# What a query saves on this many keys is spent on quantizing it.
_UNPAID_KEYS = 96
# Leaving torch's fused attention takes half as long as following, but copies each token more often.
_UNPAID_KEYS_UNFUSED = 128
_NARROW_HEAD = 32
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def why_short_to_follow(
    query: Sequence[int], keys: int, is_cpu: bool, precision: str, backend: str | None
) -> str | None:
    handicap = _HANDICAP_ON_CPU if is_cpu else _HANDICAP_ON_GPU
    return why_short(query, max(keys - _UNPAID_KEYS, 0), precision, backend, handicap)


def why_short_to_unfuse(
    query: Sequence[int], keys: int, is_cpu: bool, precision: str, backend: str | None
) -> str | None:
    handicap = (_HANDICAP_ON_CPU if is_cpu else _HANDICAP_ON_GPU) // 2
    return why_short(query, max(keys - _UNPAID_KEYS_UNFUSED, 0), precision, backend, handicap)


def input_widths(module: nn.Module) -> tuple[int, ...]:
    """The numbers of channels that its projections take, the least first."""
    widths = {x.in_features for x in module.children() if isinstance(x, nn.Linear)}
    widths |= {x.in_channels for x in module.children() if isinstance(x, _CONVOLUTIONS)}
    return tuple(sorted(width for width in widths if width > 0))


def why_short_inputs(
    inputs: Iterable[Any], widths: tuple[int, ...], precision: str, backend: str | None
) -> str | None:
    """Any tensor that a projection could take may hold the queries, and any other their keys."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if not tensors or not tensors[0].is_floating_point():
        return None
    try:
        query, keys = _largest_call(widths, *[x.shape for x in tensors])
    except (RuntimeError, TypeError):  # A nested tensor has no shape, and a symbolic one no hash.
        return None
    return why_short_to_follow(query, keys, tensors[0].is_cpu, precision, backend)


@functools.lru_cache(maxsize=1024)
def _largest_call(widths: tuple[int, ...], *shapes: torch.Size) -> tuple[tuple[int, ...], int]:
    """The query's shape, and the number of keys."""
    projected = [(shape, width) for shape in shapes for width in widths if width in shape]
    rows = keys = 0
    for shape, width in projected or [(x, x[-1]) for x in shapes if x and x[-1]]:
        axes = [*shape]
        axes.remove(width)
        rows = max(rows, prod(axes))
        # An image's tokens span several axes. The batch is first, unless the tokens are.
        keys = max(keys, *axes[:1], prod(axes[1:]))
    others = [x for x in shapes if not any(width in x for width in widths)]
    keys = max([keys, *(size for shape in others for size in shape)])
    heads = -(-widths[-1] // _NARROW_HEAD) if projected else 1
    return (heads, rows, _NARROW_HEAD), keys

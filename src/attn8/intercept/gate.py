"""When attention is too short to repay catching it, going by shapes alone.

Short calls ask with cold caches, where each Python function costs microseconds, so the verdicts
on a module's inputs are cached.
"""

import functools
import re
from collections.abc import Sequence
from math import prod

import torch
from torch import nn

from attn8.dispatch.decide import why_short

# Following the operations takes about a millisecond, so the least that pays is this many times
# that of an SDPA call. The GPU's figure is a guess from its peak rate.
_HANDICAP_ON_CPU, _HANDICAP_ON_GPU = 16, 1024
# What a query saves on this many keys is spent on quantizing it.
_UNPAID_KEYS = 96
# Leaving torch's fused attention takes half as long as following, but copies each token more often.
_UNPAID_KEYS_UNFUSED = 128
_NARROW_HEAD = 32
_WIDEST_PICTURE = 8  # Two axes of a greater ratio are heads and tokens.
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_HEAD_COUNT = re.compile(r"(n_?|nb_|num_)?(attention_|attn_|query_|q_)?heads?")


def why_short_to_follow(
    query: Sequence[int], keys: int, is_cpu: bool, precision: str, backend: str | None
) -> str | None:
    handicap = _HANDICAP_ON_CPU if is_cpu else _HANDICAP_ON_GPU
    return why_short(query, max(keys - _UNPAID_KEYS, 0), precision, backend, handicap)


@functools.lru_cache(maxsize=1024)
def why_short_to_unfuse(
    query: tuple[int, ...], keys: int, wants_weights: bool, is_cpu: bool, precision: str,
    backend: str | None,
) -> str | None:  # fmt: skip
    """Of an nn.MultiheadAttention, which writes attention out if it is to return the weights."""
    if wants_weights:
        return why_short_to_follow(query, keys, is_cpu, precision, backend)
    handicap = (_HANDICAP_ON_CPU if is_cpu else _HANDICAP_ON_GPU) // 2
    return why_short(query, max(keys - _UNPAID_KEYS_UNFUSED, 0), precision, backend, handicap)


def input_widths(module: nn.Module) -> tuple[int, ...]:
    """The numbers of channels that its projections take, the least first."""
    widths = {x.in_features for x in module.children() if isinstance(x, nn.Linear)}
    widths |= {x.in_channels for x in module.children() if isinstance(x, _CONVOLUTIONS)}
    return tuple(sorted(width for width in widths if width > 0))


def stated_heads(module: nn.Module) -> int:
    """Zero if no attribute gives their number."""
    numbers = [(name, x) for name, x in vars(module).items() if type(x) is int]
    return max((x for name, x in numbers if _HEAD_COUNT.fullmatch(name)), default=0)


@functools.lru_cache(maxsize=1024)
def why_short_inputs(
    widths: tuple[int, ...], heads: int, is_cpu: bool, precision: str, backend: str | None,
    *shapes: torch.Size,
) -> str | None:  # fmt: skip
    """Any tensor that a projection could take may hold the queries, and any other their keys."""
    projected = [(shape, width) for shape in shapes for width in widths if width in shape]
    if projected:
        heads = heads or -(-widths[-1] // _NARROW_HEAD)
        calls = [_rows_and_keys(shape, width) for shape, width in projected]
    else:
        heads, calls = 1, [_unprojected(shape) for shape in shapes if shape and shape[-1]]
    others = [size for x in shapes if not any(width in x for width in widths) for size in x]
    rows = max((rows for rows, _ in calls), default=0)
    keys = max([0, *others, *(keys for _, keys in calls)])
    return why_short_to_follow((heads, rows, _NARROW_HEAD), keys, is_cpu, precision, backend)


def _rows_and_keys(shape: torch.Size, width: int) -> tuple[int, int]:
    axes = [*shape]
    axes.remove(width)
    # An image's tokens span several axes. The batch is first, unless the tokens are.
    return prod(axes), max([*axes[:1], prod(axes[1:])])


def _unprojected(shape: torch.Size) -> tuple[int, int]:
    rows, keys = _rows_and_keys(shape, shape[-1])
    if len(shape) == 4 and max(shape[1:3]) >= _WIDEST_PICTURE * min(shape[1:3]):
        keys = max(shape)
    if len(shape) == 3 and shape[2] > shape[1]:  # The channels may come before the tokens.
        rows = max(rows, prod(shape) // _NARROW_HEAD)
    return rows, keys

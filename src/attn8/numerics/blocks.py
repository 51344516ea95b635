"""Cuts attention into blocks of queries, so that neither scores nor masks are ever held whole."""

from collections.abc import Callable

import torch
from torch.utils.checkpoint import checkpoint

from attn8.numerics.sdpa import is_on_gpu
from attn8.spec.problem import Problem
from attn8.torch_private import in_forward_differentiation, is_jit_tracing, is_traced

SCORES_PER_CPU_BLOCK = 2**22
_SCORES_PER_GPU_BLOCK = 2**26
_FEWEST_ROWS = 32
# A block under a window computes its height in hidden keys for each query.
_ROWS_UNDER_A_WINDOW = 256


def scores_per_block(problem: Problem, through_sdpa: bool = False) -> int:
    """Enough to fill the device. On a GPU, SDPA holds only the mask, which heads may share."""
    query, mask = problem.query.data, problem.mask
    if not is_on_gpu(query):
        return SCORES_PER_CPU_BLOCK
    if not through_sdpa or query.dtype == torch.float64:
        return _SCORES_PER_GPU_BLOCK
    masks = 1 if mask is None else max(1, mask.shape[0] * mask.shape[1])
    return _SCORES_PER_GPU_BLOCK * query.shape[0] * query.shape[1] // masks


def blocks(problem: Problem, most_scores: int = SCORES_PER_CPU_BLOCK) -> list[tuple[slice, slice]]:
    """Ranges of queries, each with the keys that its band touches."""
    batch, heads, queries, _ = problem.query.data.shape
    if torch.compiler.is_compiling() or is_jit_tracing():
        return [(slice(0, queries), slice(0, problem.keys))]
    left, right, span, most_rows = problem.left, problem.right, problem.keys, queries
    if left is not None and right is not None:
        span, most_rows = min(span, left + right + _ROWS_UNDER_A_WINDOW), _ROWS_UNDER_A_WINDOW
    height = max(_FEWEST_ROWS, min(most_rows, most_scores // max(1, batch * heads * span)))

    def keys_of(first: int, end: int) -> slice:
        # One key at least: SDPA gives zeros for a row whose keys are hidden.
        start = (
            0 if left is None else max(0, min(first + problem.diagonal - left, problem.keys - 1))
        )
        stop = problem.keys if right is None else max(start + 1, end + problem.diagonal + right)
        return slice(start, min(stop, problem.keys))

    ranges = ((first, min(queries, first + height)) for first in range(0, max(1, queries), height))
    return [(slice(first, end), keys_of(first, end)) for first, end in ranges]


def by_block(
    problem: Problem, attend: Callable[[slice, slice], tuple[torch.Tensor, ...]], most_scores: int
) -> tuple[torch.Tensor, ...]:
    """Joins the results of the blocks along the queries."""
    parts = blocks(problem, most_scores)
    if len(parts) == 1:
        return attend(*parts[0])
    if problem.needs_gradients and not (is_traced() or in_forward_differentiation()):
        # Autograd would keep the scores of every block.
        results = [checkpoint(attend, *part, use_reentrant=False) for part in parts]
    else:
        results = [attend(*part) for part in parts]
    return tuple(torch.cat(pieces, 2) for pieces in zip(*results, strict=True))


def mask_of(problem: Problem, rows: slice, keys: slice) -> torch.Tensor | None:
    """The caller's mask for one block, with causality and window folded in."""
    mask = problem.mask
    if mask is not None and mask.shape[2] != 1:
        mask = mask[:, :, rows]
    if mask is not None and mask.shape[3] != 1:
        mask = mask[..., keys]
    if problem.left is None and problem.right is None:
        return mask
    own_key = torch.arange(rows.start, rows.stop, device=problem.device)[:, None] + problem.diagonal
    positions = torch.arange(keys.start, keys.stop, device=problem.device)
    band = torch.ones((), dtype=torch.bool, device=problem.device)
    if problem.left is not None:
        band = band & (positions >= own_key - problem.left)
    if problem.right is not None:
        band = band & (positions <= own_key + problem.right)
    if mask is None:
        return band[None, None]
    return mask & band if mask.dtype == torch.bool else mask.where(band, -torch.inf)

"""Float attention with every option honoured, through torch's SDPA where that can be trusted."""

from collections.abc import Callable

import torch

from attn8.numerics.inputs import float_inputs, sequences
from attn8.numerics.sdpa import nan_may_be_misplaced, sdpa
from attn8.spec.problem import Problem

Result = tuple[torch.Tensor, torch.Tensor | None]

_SCORES_PER_CHUNK = 2**22


def exact(problem: Problem, *, may_read_values: bool = False) -> Result:
    """Differentiable and traceable, unless it may read values to get NaN right on the CPU."""
    if problem.query_offsets is not None:
        return by_sequence(problem, lambda part: exact(part, may_read_values=may_read_values))
    if problem.device.type != "meta" and torch.is_autocast_enabled(problem.device.type):
        with torch.autocast(problem.device.type, enabled=False):
            return exact(problem, may_read_values=may_read_values)

    dtype = _working_dtype(problem)
    if sdpa_can_run(problem):
        query, key, value = float_inputs(problem, dtype)
        out = _through_sdpa(problem, query, key, value)
        if not (may_read_values and nan_may_be_misplaced(query, key, out, hides_keys(problem))):
            return out, None
    query, key, value = float_inputs(problem, torch.promote_types(dtype, torch.float32))
    if not hides_keys(problem):
        return written_out(problem, query * problem.scale, key, lambda weights: weights @ value)
    # A weight of zero would not hide a value that is not finite, so its key carries the NaN.
    finite = value.isfinite().all(-1, keepdim=True)
    key, value = key.where(finite, torch.nan), value.where(finite, 0.0)
    return written_out(problem, query * problem.scale, key, lambda weights: weights @ value)


def by_sequence(problem: Problem, run: Callable[[Problem], Result]) -> Result:
    results = [run(part) for part in sequences(problem)]
    if not results:
        return problem.outputs.allocate()
    lses = [lse for _, lse in results if lse is not None]
    return torch.cat([out for out, _ in results], 2), torch.cat(
        lses, 2
    ) if problem.return_lse else None


def sdpa_can_run(problem: Problem) -> bool:
    return problem.softcap is None and problem.sinks is None and not problem.return_lse


def hides_keys(problem: Problem) -> bool:
    return not (problem.mask is None and problem.left is None and problem.right is None)


def _working_dtype(problem: Problem) -> torch.dtype:
    dtype = problem.out_dtype
    for operand in problem.operands:
        own = operand.data.dtype if operand.descale is None else torch.float32
        dtype = dtype if own == dtype else torch.promote_types(dtype, own)
    return dtype


def _through_sdpa(
    problem: Problem, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    scale = problem.given_scale
    if scale is not None and scale < 1e-30:
        # SDPA scales after it hides future keys, and so gives NaN for these.
        query, scale = (-query, -scale) if scale < -1e-30 else (query * scale, 1.0)

    def attend(rows: torch.Tensor, mask: torch.Tensor | None, causal: bool = False) -> torch.Tensor:
        if mask is not None and mask.dtype not in (torch.bool, rows.dtype):
            mask = mask.to(torch.promote_types(rows.dtype, torch.float32))
        return sdpa(rows, key, value, mask, problem.dropout_p, causal, scale)

    if problem.left is None:
        if problem.right is None or problem.diagonal + problem.right >= problem.keys - 1:
            return attend(query, problem.mask)
        if problem.mask is None and problem.diagonal + problem.right == 0:
            return attend(query, None, causal=True)
    parts = [attend(query[:, :, rows], mask_of(problem, rows)) for rows in query_chunks(problem)]
    return torch.cat(parts, 2) if len(parts) > 1 else parts[0]


def query_chunks(problem: Problem) -> list[slice]:
    """Ranges of queries whose scores are small enough to hold."""
    if torch.compiler.is_compiling():
        return [slice(0, problem.queries)]
    batch, heads, queries, _ = problem.query.data.shape
    rows = max(32, _SCORES_PER_CHUNK // max(1, batch * heads * problem.keys))
    return [slice(first, min(queries, first + rows)) for first in range(0, max(1, queries), rows)]


def mask_of(problem: Problem, rows: slice) -> torch.Tensor | None:
    """The caller's mask for some queries, with causality and window folded in."""
    mask = problem.mask
    if mask is not None and mask.shape[2] != 1:
        mask = mask[:, :, rows]
    if problem.left is None and problem.right is None:
        return mask
    own_key = torch.arange(rows.start, rows.stop, device=problem.device)[:, None] + problem.diagonal
    keys = torch.arange(problem.keys, device=problem.device)
    band = torch.ones((), dtype=torch.bool, device=problem.device)
    if problem.left is not None:
        band = band & (keys >= own_key - problem.left)
    if problem.right is not None:
        band = band & (keys <= own_key + problem.right)
    if mask is None:
        return band[None, None]
    return mask & band if mask.dtype == torch.bool else mask.where(band, -torch.inf)


def written_out(
    problem: Problem,
    scaled_query: torch.Tensor,
    key: torch.Tensor,
    weigh_values: Callable[[torch.Tensor], torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention step by step. `weigh_values` gets weights [batch, key heads, rows, keys]."""
    batch, heads, _, width = scaled_query.shape
    key_heads, keys = key.shape[1:3]
    outs, lses = [], []
    for rows in query_chunks(problem):
        count = rows.stop - rows.start
        grouped = (batch, key_heads, problem.group * count)
        scores = scaled_query[:, :, rows].reshape(*grouped, width) @ key.mT
        weights, lse = _softmax(problem, scores.view(batch, heads, count, keys), rows)
        if problem.dropout_p > 0:
            weights = torch.nn.functional.dropout(weights, problem.dropout_p)
        out = weigh_values(weights.reshape(*grouped, keys))
        outs.append(out.reshape(batch, heads, count, out.shape[-1]))
        lses.append(lse)
    return torch.cat(outs, 2), torch.cat(lses, 2)


def _softmax(
    problem: Problem, scores: torch.Tensor, rows: slice
) -> tuple[torch.Tensor, torch.Tensor]:
    if problem.softcap is not None:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    mask = mask_of(problem, rows)
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.where(mask, -torch.inf)
    elif mask is not None:
        scores = (scores + mask).where(mask != -torch.inf, -torch.inf).to(scores.dtype)
    sinks = scores.new_full((1,), -torch.inf) if problem.sinks is None else problem.sinks
    scores = torch.cat(
        [scores, sinks.to(scores.dtype).view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1
    )

    top = scores.detach().amax(-1, keepdim=True)
    blind = top == -torch.inf
    weights = (scores - top.masked_fill(blind, 0)).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(blind, 1)
    return weights[..., :-1] / total, (top + total.log()).squeeze(-1)

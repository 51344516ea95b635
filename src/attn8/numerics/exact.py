"""Float attention with every option honoured, through torch's SDPA where that can be trusted."""

from collections.abc import Callable

import torch

from attn8.numerics.blocks import SCORES_PER_CPU_BLOCK, by_block, mask_of, scores_per_block
from attn8.numerics.inputs import float_inputs, sequences
from attn8.numerics.sdpa import for_flash, is_on_gpu, nan_may_be_misplaced, sdpa
from attn8.spec.options import why_not_honoured
from attn8.spec.problem import Problem, compact

Result = tuple[torch.Tensor, torch.Tensor | None]

_HONOURED = frozenset(
    {"mask", "left", "right", "bottom_right", "softcap", "sinks", "return_lse", "dropout_p"}
    | {"cos", "sin", "interleaved", "query_offsets", "key_offsets", "tolerance"}
)

# Under its usual names, attn8 would take its own scores for a model's written-out attention.
unwatched_matmul = torch.ops.aten.matmul.default


def exact(problem: Problem, *, may_read_values: bool = False) -> Result:
    """Differentiable and traceable, unless it may read values to get NaN right on the CPU."""
    if reason := why_not_honoured(problem.options, _HONOURED):
        raise NotImplementedError(f"attn8's exact attention cannot run this call: {reason}")
    if problem.query_offsets is not None:
        return by_sequence(problem, lambda part: exact(part, may_read_values=may_read_values))
    if problem.device.type != "meta" and torch.is_autocast_enabled(problem.device.type):
        with torch.autocast(problem.device.type, enabled=False):
            return exact(problem, may_read_values=may_read_values)

    dtype = _working_dtype(problem)
    if problem.fits_sdpa and problem.query.data.shape[1]:  # torch 2.10 crashes on no heads.
        query, key, value = float_inputs(problem, dtype)
        out = _through_sdpa(problem, *for_flash(query, key, value))
        if out.shape[3] != value.shape[3]:
            out = out[..., : value.shape[3]]
        if not (may_read_values and nan_may_be_misplaced(query, key, out, problem.hides_keys)):
            return out, None
    return _written_out_in_floats(problem, scores_per_block(problem))


def unfused(problem: Problem) -> Result:
    """A reference for fused kernels, torch's included. It holds few scores at a time."""
    if problem.query_offsets is not None:
        return by_sequence(problem, unfused)
    return _written_out_in_floats(problem, SCORES_PER_CPU_BLOCK)


def _written_out_in_floats(problem: Problem, most_scores: int) -> Result:
    dtype = torch.promote_types(_working_dtype(problem), torch.float32)
    query, key, value = float_inputs(problem, dtype)
    if problem.hides_keys:
        # A weight of zero would not hide a value that is not finite, so its key carries the NaN.
        finite = value.isfinite().all(-1, keepdim=True)
        key, value = key.where(finite, torch.nan), value.where(finite, 0.0)
    return written_out(
        problem,
        query * problem.scale,
        key,
        lambda weights, keys: weights @ value[:, :, keys],
        most_scores,
    )


def by_sequence(problem: Problem, run: Callable[[Problem], Result]) -> Result:
    results = [run(part) for part in sequences(problem)]
    if not results:
        return problem.outputs.allocate()
    lses = [lse for _, lse in results if lse is not None]
    return torch.cat([out for out, _ in results], 2), torch.cat(
        lses, 2
    ) if problem.return_lse else None


def _working_dtype(problem: Problem) -> torch.dtype:
    dtype = problem.out_dtype
    for operand in problem.operands:
        own = operand.data.dtype if operand.descale is None else torch.float32
        dtype = dtype if own == dtype else torch.promote_types(dtype, own)
    if problem.mask is not None and problem.mask.is_floating_point() and is_on_gpu(problem.mask):
        # Its fused kernels take a mask only in the query's dtype; cuDNN misreads any other.
        dtype = torch.promote_types(dtype, problem.mask.dtype)
    return dtype


def _through_sdpa(
    problem: Problem, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    scale = problem.given_scale if query.shape[3] == problem.head_sizes[0] else problem.scale
    if scale is not None and scale < 1e-30:
        # SDPA scales after it hides future keys, and so gives NaN for these.
        query, scale = (-query, -scale) if scale < -1e-30 else (query * scale, 1.0)

    def attend(rows: slice, keys: slice, mask: torch.Tensor | None, causal: bool) -> torch.Tensor:
        if mask is not None and mask.dtype not in (torch.bool, query.dtype):
            wide = torch.promote_types(query.dtype, torch.float32)
            mask = mask.to(query.dtype if is_on_gpu(mask) else wide)
        operands = query[:, :, rows], key[:, :, keys], value[:, :, keys]
        return sdpa(*operands, mask, problem.dropout_p, causal, scale)

    whole, mask = slice(None), problem.mask
    if problem.left is None:
        if problem.right is None or problem.diagonal + problem.right >= problem.keys - 1:
            if mask is not None and not mask.requires_grad:
                mask = compact(mask)  # SDPA converts a boolean one, at its full size.
            return attend(whole, whole, mask, False)
        if mask is None and problem.diagonal + problem.right == 0:
            return attend(whole, whole, None, True)

    def attend_block(rows: slice, keys: slice) -> tuple[torch.Tensor]:
        return (attend(rows, keys, mask_of(problem, rows, keys), False),)

    return by_block(problem, attend_block, scores_per_block(problem, through_sdpa=True))[0]


def written_out(
    problem: Problem,
    scaled_query: torch.Tensor,
    key: torch.Tensor,
    weigh_values: Callable[[torch.Tensor, slice], torch.Tensor],
    most_scores: int = SCORES_PER_CPU_BLOCK,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention step by step. `weigh_values` gets weights [batch, key heads, rows, these keys]."""
    batch, heads, _, width = scaled_query.shape

    def attend(rows: slice, keys: slice) -> tuple[torch.Tensor, torch.Tensor]:
        count, span = rows.stop - rows.start, keys.stop - keys.start
        grouped = (batch, key.shape[1], problem.group * count)
        scores = unwatched_matmul(
            scaled_query[:, :, rows].reshape(*grouped, width), key[:, :, keys].mT
        )
        mask = mask_of(problem, rows, keys)
        weights, lse = _softmax(problem, scores.view(batch, heads, count, span), mask)
        if problem.dropout_p > 0:
            weights = torch.nn.functional.dropout(weights, problem.dropout_p)
        out = weigh_values(weights.reshape(*grouped, span), keys)
        return out.reshape(batch, heads, count, out.shape[-1]), lse

    out, lse = by_block(problem, attend, most_scores)
    return out, lse


def _softmax(
    problem: Problem, scores: torch.Tensor, mask: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if problem.softcap is not None:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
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

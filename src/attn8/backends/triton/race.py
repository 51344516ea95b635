"""Races the kernels against torch, once for each kind of call on each model of GPU."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from attn8 import timing
from attn8.backends.protocol import LOST_THE_RACE, KernelError, Tensors
from attn8.backends.triton import verdict
from attn8.numerics.exact import exact
from attn8.numerics.metrics import relative_error
from attn8.spec.problem import Operand, Problem, compact

# Tokens and heads. Each has the fewest products that the kernels are ever given unasked.
SIZES = ((2048, 64), (4096, 16), (16384, 4))
_LONGEST_WITH_A_FULL_MASK = 4096
_ROUNDS, _CALLS_PER_TURN = 5, 8
_SMALLEST_GAIN = 1.05
_MOST_ERROR = 0.05

Run = Callable[[Problem], Tensors]


def kind_of(problem: Problem) -> str:
    """What the outcome depends on, apart from the length."""
    dtype, (width, value_width) = problem.query.data.dtype, problem.head_sizes
    words = [f"{width},{value_width}", str(dtype), problem.precision]
    if problem.left is not None or problem.right is not None:
        words.append("causal" if problem.left is None else "window")
    if problem.mask is not None:
        words += [str(problem.mask.dtype), "mask" if _has_full_mask(problem) else "padding"]
    return " ".join(words).replace("torch.", "")


def _has_full_mask(problem: Problem) -> bool:
    return problem.mask is not None and compact(problem.mask).shape[2] > 1


def why_slower(problem: Problem, run: Run, rival: tuple[str, Run] | None = None) -> str | None:
    """Than SDPA, or else than the rival, beside which the verdict gets this name."""
    reached = min(problem.queries, problem.keys)
    if _has_full_mask(problem):
        reached = min(reached, _LONGEST_WITH_A_FULL_MASK)
    tokens, heads = next((size for size in reversed(SIZES) if size[0] <= reached), SIZES[0])
    name = f"{kind_of(problem)} {tokens}"
    if rival is None:
        return why_lost(name, problem.device, lambda: race(_like(problem, tokens, heads), run))

    def measure() -> float:
        like = _like(problem, tokens, heads)
        arms = functools.partial(rival[1], like), functools.partial(run, like)
        return speedup(*arms, problem.device)

    return why_lost(f"{rival[0]} {name}", problem.device, measure)


def why_lost(name: str, device: torch.device, measure: Callable[[], float]) -> str | None:
    """The first call of each name waits for its speed-up to be measured."""
    speedups = verdict.load(device).speedups
    if name not in speedups:
        if verdict.is_capturing(device):
            return verdict.BEFORE_CAPTURE
        try:
            speedups[name] = measure()
        except torch.OutOfMemoryError:
            return "there was no memory to race the kernel against torch"
        verdict.save(device)
    return None if speedups[name] >= _SMALLEST_GAIN else LOST_THE_RACE


def _like(problem: Problem, tokens: int, heads: int) -> Problem:
    """An unfavourable call of that kind: an eighth of its queries widen, and its mask is mixed."""
    generator, dtype = torch.Generator(problem.device).manual_seed(0), problem.query.data.dtype

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=problem.device)

    width, value_width = problem.head_sizes
    query, key, value = (noise(1, heads, tokens, n) for n in (width, width, value_width))
    query[:, :, : tokens // 8] *= 8
    like = Problem(Operand(query), Operand(key), Operand(value), dtype, problem.precision)
    if problem.left is not None or problem.right is not None:
        like = replace(like, left=None if problem.left is None else tokens // 8, right=0)
    if problem.mask is not None:
        if _has_full_mask(problem):
            bias = noise(1, 1, tokens, tokens)
        else:
            bias = noise(1, 1, 1, tokens).zero_()
            bias[..., -3:] = -torch.inf
        like.mask = bias > -1 if problem.mask.dtype == torch.bool else bias.to(problem.mask.dtype)
    return like


def race(problem: Problem, run: Run) -> float:
    """The speed-up over SDPA. Raises if the two disagree."""
    arms = functools.partial(exact, problem), functools.partial(run, problem)
    got, want = (arm()[0] for arm in arms[::-1])  # The first may still be on trial.
    if not (error := relative_error(got, want)) <= _MOST_ERROR:
        raise KernelError(f"the GPU kernel was off by {error:.1%} on a test of this kind of call")
    del want, got
    return speedup(*arms, problem.device)


def speedup(
    baseline: Callable[[], object], own: Callable[[], object], device: torch.device
) -> float:
    """With the host's time."""
    own(), baseline()  # The first calls may compile.
    measure = functools.partial(timing.time_call, device=device, repeats=_CALLS_PER_TURN)
    return timing.speedup(*timing.alternate({0: baseline, 1: own}, _ROUNDS, measure).values())

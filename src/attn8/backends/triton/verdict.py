"""Races the kernels against SDPA, once for each kind of call on each model of GPU.

The results are stored beside the tuning. Nothing about their file can break a call.
"""

import contextlib
import functools
import json
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from statistics import median

import torch

from attn8.backends import tuning
from attn8.backends.protocol import LOST_THE_RACE, KernelError, Tensors
from attn8.numerics.exact import exact
from attn8.numerics.metrics import relative_error
from attn8.spec.files import read_versioned_json, write_atomically
from attn8.spec.problem import Operand, Problem, compact

_FORMAT, _VERSION = "attn8-gpu-verdict", 1
# Tokens and heads. Each has the fewest products that the kernels are ever given unasked.
SIZES = ((2048, 64), (4096, 16), (16384, 4))
_LONGEST_WITH_A_FULL_MASK = 4096
_ROUNDS, _CALLS_PER_TURN = 5, 4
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


def why_slower(problem: Problem, kernel: str, run: Run) -> str | None:
    """The first call of a kind and length waits for the race."""
    reached = min(problem.queries, problem.keys)
    if _has_full_mask(problem):
        reached = min(reached, _LONGEST_WITH_A_FULL_MASK)
    tokens, heads = next((size for size in reversed(SIZES) if size[0] <= reached), SIZES[0])
    name, speedups = f"{kind_of(problem)} {tokens}", load(problem.device, kernel)
    if name not in speedups:
        if problem.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "the first call of its kind must come before a CUDA graph is captured"
        try:
            speedups[name] = race(_like(problem, tokens, heads), run)
        except torch.OutOfMemoryError:
            return "there was no memory to race the kernel against SDPA"
        _save(problem.device, kernel, name, speedups[name])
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
    """The speed-up over SDPA, with the host's time. Raises if the two disagree."""
    arms = functools.partial(exact, problem), functools.partial(run, problem)
    want, got = (arm()[0] for arm in arms)
    if not (error := relative_error(got, want)) <= _MOST_ERROR:
        raise KernelError(f"the GPU kernel was off by {error:.1%} on a test of this kind of call")
    del want, got
    ratios = []
    for turn in range(_ROUNDS):
        seconds = {arm: _seconds(arm, problem.device) for arm in arms[:: -1 if turn % 2 else 1]}
        ratios.append(seconds[arms[0]] / seconds[arms[1]])
    return median(ratios)


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    for _ in range(_CALLS_PER_TURN):
        call()
    wait(device)
    return time.perf_counter() - start


def path_for(device: torch.device, kernel: str) -> Path:
    tuned = tuning.path_for(device, kernel)
    return tuned.with_name(tuned.name.replace("tuning", "verdict", 1))


def _software() -> str:
    """An upgrade of either side outdates the verdicts."""
    import triton

    try:
        own = metadata.version("attn8")
    except metadata.PackageNotFoundError:
        own = "from source"
    return f"attn8 {own}, torch {torch.__version__}, triton {triton.__version__}"


def _read(device: torch.device, kernel: str) -> dict[str, dict[str, float]]:
    """Speed-ups by software, so that two environments do not undo each other's."""
    try:
        document = read_versioned_json(path_for(device, kernel), _FORMAT, _VERSION)
        return {
            software: {name: x for name, x in speedups.items() if type(x) is float}
            for software, speedups in document["speedups"].items()
        }
    except (OSError, ValueError, KeyError, AttributeError, RuntimeError, ImportError):
        return {}


@functools.cache
def load(device: torch.device, kernel: str) -> dict[str, float]:
    return _read(device, kernel).get(_software(), {})


def _save(device: torch.device, kernel: str, name: str, speedup: float) -> None:
    stored = _read(device, kernel)
    stored.setdefault(_software(), {})[name] = speedup
    document = {"format": _FORMAT, "version": _VERSION, "speedups": stored}
    with contextlib.suppress(OSError, ImportError):  # Then each process races for itself.
        write_atomically(path_for(device, kernel), json.dumps(document, indent=1) + "\n")

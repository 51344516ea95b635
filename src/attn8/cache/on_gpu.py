"""Reads a cache's pages in place on a GPU."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from attn8.backends.protocol import Tensors, warn_once
from attn8.backends.triton import trials
from attn8.backends.triton.backend import running_on
from attn8.cache.pages import Shelf
from attn8.cache.store import Contents
from attn8.numerics.page_codes import KEY_BITS, PAGE, Layout
from attn8.spec.problem import Operand, Problem

if TYPE_CHECKING:
    from attn8.backends.triton.compiled import Trial

_MOST_ERROR = 0.005
_OPEN_TOKENS = 20


def read(problem: Problem, contents: Contents) -> tuple[Tensors, Callable[[], float]]:
    """The result, and a function that waits for the most noise that a page put on the scores."""
    from attn8.backends.triton import pages

    with running_on(problem.device):
        tables, opened = _places(contents)
        own_trial = functools.partial(trial, problem, opened)
        result, noises = pages.attend(problem, tables, opened, own_trial)
        copy, arrived = noises.to("cpu", non_blocking=True), None
        if noises.is_cuda:
            arrived = torch.cuda.current_stream().record_event()

    def noise() -> float:
        if arrived is not None:
            arrived.synchronize()
        return float(copy.max())

    return result, noise


def _places(contents: Contents) -> tuple[Tensors, Tensors]:
    keys, values, open_keys, open_values, _ = contents
    return (keys.addresses, values.addresses), (open_keys, open_values)


def trial(problem: Problem, like: Tensors) -> "Trial":
    """A page of each width and some open tokens, in two splits."""
    from attn8.backends.triton import pages
    from attn8.backends.triton.compiled import Trial

    closed, noise = len(KEY_BITS) * PAGE, trials.Noise(problem.device)
    small = trials.small_call(problem, problem.queries, closed + _OPEN_TOKENS, "int16")
    batch, heads = small.key.data.shape[:2]
    bits = torch.tensor(KEY_BITS, device=problem.device).repeat_interleave(heads).repeat(batch)
    keys, values = (
        Shelf(Layout(width, is_key), heads, ((),) * batch).extended(
            noise(batch, heads, closed, width), lambda *_: bits
        )
        for width, is_key in zip(problem.head_sizes, (True, False), strict=True)
    )
    opened = (noise.like(x, (batch, heads, _OPEN_TOKENS, x.shape[3])) for x in like)
    own = Contents(keys, values, next(opened), next(opened), small.keys)
    result, _, launches = pages.launches(small, *_places(own))

    def fault() -> str | None:
        key, value = (Operand(own.floats(is_key, torch.float32)) for is_key in (True, False))
        return trials.fault_in(replace(small, key=key, value=value), result, _MOST_ERROR)

    return Trial(launches, fault, result[0])


def warn_of_float_copies(reason: str) -> None:
    warn_once(
        f"attn8's cache cannot be read in place on this GPU, so each step decodes it: {reason}"
    )

"""Hands a few queries and a cache's pages to the GPU."""

from collections.abc import Callable
from typing import Any

import torch
import triton

from attn8.backends.protocol import Tensors
from attn8.backends.triton import inputs
from attn8.backends.triton.compiled import Launch, Trial, constants, signature
from attn8.backends.triton.kernels.arguments import Source, Strided, disguised
from attn8.backends.triton.kernels.decode import (
    MOST_SPLITS,
    ROWS,
    Partial,
    Step,
    attend_pages,
    join_splits,
)
from attn8.backends.triton.kernels.pages import Channels
from attn8.backends.triton.launcher import Launcher
from attn8.backends.triton.tiles import is_interpreted
from attn8.numerics.page_codes import PAGE, Layout
from attn8.spec.problem import Problem

_FEWEST_PAGES_PER_SPLIT = 4

_launchers: dict[tuple[Any, ...], Launcher] = {}


def _channels(width: int, is_key: bool) -> Channels:
    padded = Layout(width, is_key).padded
    return Channels(width, padded, triton.next_power_of_2(padded), is_key)


def launches(
    problem: Problem, tables: Tensors, opened: Tensors
) -> tuple[Tensors, torch.Tensor, list[Launch]]:
    """Of the problem's keys and values only the shapes are read.

    A table is int64 [batch, page, head, 3]: where a block's header and body are, and its bits.
    """
    query, (batch, closed, key_heads, _) = problem.query.data, tables[0].shape
    keys, values = _channels(problem.head_sizes[0], True), _channels(problem.head_sizes[1], False)
    # The splits depend on the length alone, so that a result is the same in any batch.
    pages = triton.cdiv(problem.keys, PAGE)
    per_split = max(_FEWEST_PAGES_PER_SPLIT, triton.cdiv(pages, MOST_SPLITS.value))
    splits = triton.cdiv(pages, per_split)
    counts = map(disguised, (problem.queries, problem.keys, closed, per_split, splits))
    step = Step(*counts, key_heads, problem.group, *inputs.band(problem), problem.scale)  # type: ignore[call-arg]

    def floats(count: int) -> torch.Tensor:
        return query.new_empty(count, dtype=torch.float32)

    rows = batch * query.shape[1] * problem.queries
    partial = Partial(*(floats(rows * splits * each) for each in (1, 1, values.held)))
    programs = batch * key_heads * triton.cdiv(problem.queries * problem.group, ROWS.value) * splits
    noises, (out, lse) = floats(programs), problem.outputs.allocate()
    reading = (
        step, inputs.strided(query), *tables, *map(inputs.strided, opened),
        None if problem.mask is None else inputs.strided(problem.mask), problem.softcap,
        partial, noises, constants(keys), constants(values),
    )  # fmt: skip
    joining = (
        step, partial, inputs.sinks(problem), Source(*Strided(out, *out.stride()), values.width),
        lse if problem.return_lse else None, constants(values),
    )  # fmt: skip
    options = {"num_warps": 4 if max(keys.held, values.held) <= 128 else 8, "num_stages": 1}
    return (out, lse), noises, [
        Launch(attend_pages, programs, reading, options),
        Launch(join_splits, rows, joining, options),
    ]  # fmt: skip


def attend(
    problem: Problem, tables: Tensors, opened: Tensors, trial: Callable[[], Trial]
) -> tuple[Tensors, torch.Tensor]:
    """The result, and the noise that pages put on the scores: the most that each program met."""
    result, noises, both = launches(problem, tables, opened)
    key = problem.device, signature(both)
    launcher = _launchers.get(key)
    if launcher is None:
        launcher = Launcher(problem.device, is_interpreted())
        launcher.load(both, trial)
        _launchers[key] = launcher
    launcher(*both)
    return result, noises

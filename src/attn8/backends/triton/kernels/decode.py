"""A few queries on a cache's pages. Programs split the keys, and a second kernel joins them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import INFINITY, LOG2E, LOWEST, Source, Strided
from attn8.backends.triton.kernels.formats import load_floats, store_floats
from attn8.backends.triton.kernels.pages import (
    PAGE,
    Rows,
    block_at,
    fine_scores,
    fine_sums,
    lows_and_steps,
    narrow_scores,
    narrow_sums,
    read_query,
)
from attn8.backends.triton.kernels.places import pointers, revealed, start_of
from attn8.backends.triton.kernels.softmax import capped, weigh, with_sinks, within_band

ROWS = tl.constexpr(16)  # Of one program: a key head's queries, over all the heads of its group.
MOST_SPLITS = tl.constexpr(64)


class Step(NamedTuple):
    """The counts that change from step to step are disguised."""

    queries: int
    keys: int
    closed_pages: int
    pages_per_split: int
    splits: int
    key_heads: int
    group: int
    left: int
    right: int
    bottom_right: int
    scale: float


class Partial(NamedTuple):
    """The softmax of each split: [batch, head, query, split], and the sums' channels."""

    tops: Any
    masses: Any
    sums: Any


class _Own(NamedTuple):
    batch: Any
    heads: Any  # Of each row, as are the others.
    queries: Any
    wanted: Any


@triton.jit
def _biases(step: Step, mask: Strided, own: _Own, page: tl.tensor) -> tl.tensor:
    """Minus infinity wherever a row does not see a key."""
    keys = page * PAGE + tl.arange(0, PAGE)
    inside = own.wanted[:, None] & (keys < revealed(step.keys))[None, :]
    biases = tl.zeros([ROWS, PAGE], tl.float32)
    if mask is not None:
        starts = start_of(mask, own.batch, own.heads) + own.queries.to(tl.int64) * mask.row
        biases = load_floats(starts[:, None] + keys.to(tl.int64)[None, :] * mask.column, inside)
        if mask.data.dtype.element_ty == tl.uint8:
            biases = tl.where(biases != 0, 0.0, -INFINITY)
    diagonal = (revealed(step.keys) - revealed(step.queries)) * step.bottom_right
    ahead = page * PAGE - (own.queries + diagonal)
    return within_band(tl.where(inside, biases, -INFINITY), step, ahead)


@triton.jit
def _biased(products: tl.tensor, biases: tl.tensor, step: Step, softcap: tl.tensor) -> tl.tensor:
    scores = products * step.scale
    if softcap is not None:
        scores = capped(scores, softcap)
    return tl.where(biases == -INFINITY, biases, scores + biases)


@triton.jit
def _open_tokens(
    x: Strided, step: Step, batch: tl.tensor, head: tl.tensor, page: tl.tensor
) -> Rows:
    closed = revealed(step.closed_pages) * PAGE
    first = page * PAGE - closed
    return Rows(start_of(x, batch, head), first, revealed(step.keys) - closed, x.row, x.column)


@triton.jit
def attend_pages(
    step: Step, query: Strided, key_table: tl.tensor, value_table: tl.tensor, open_keys: Strided,
    open_values: Strided, mask: Strided, softcap: tl.tensor, partial: Partial, noises: tl.tensor,
    K: tl.constexpr, V: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each batch item, key head, block of rows and split."""
    queries, splits, closed = (
        revealed(step.queries),
        revealed(step.splits),
        revealed(step.closed_pages),
    )
    blocks = (queries * step.group + ROWS - 1) // ROWS
    split, rest = tl.program_id(0) % splits, tl.program_id(0) // splits
    batch, head = rest // blocks // step.key_heads, rest // blocks % step.key_heads
    rows = rest % blocks * ROWS + tl.arange(0, ROWS)
    count = queries * step.group
    own = _Own(batch, head * step.group + rows // queries, rows % queries, rows < count)
    starts = start_of(query, batch, own.heads) + own.queries.to(tl.int64) * query.row
    query_rows = Rows(starts, rows, count, 0, query.column + batch * 0)
    floats = read_query(query_rows, tl.arange(0, K.held), K)
    scaled = tl.where(tl.abs(floats) < INFINITY, floats * step.scale, 0.0)
    squares = tl.sum(scaled * scaled, 0) / tl.sum(own.wanted.to(tl.float32), 0)

    top, mass = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    sums, variance = tl.zeros([ROWS, V.held], tl.float32), 0.0
    begin = split * revealed(step.pages_per_split)
    end = tl.minimum(begin + revealed(step.pages_per_split), tl.cdiv(revealed(step.keys), PAGE))
    for page in range(begin, tl.minimum(end, closed)):
        index = (batch.to(tl.int64) * closed + page) * step.key_heads + head
        keys, values = block_at(key_table, index), block_at(value_table, index)
        steps = lows_and_steps(keys, tl.arange(0, K.held), K)[1]
        variance = tl.maximum(variance, tl.sum(steps * steps * squares, 0) / 12)
        biases = _biases(step, mask, own, page)
        if tl.max((biases != -INFINITY).to(tl.int32)) > 0:
            if keys.bits <= 8:
                products = narrow_scores(floats, keys, K)
            else:
                products = fine_scores(query_rows, keys, None, K)
            weights, top, mass, shrink = weigh(_biased(products, biases, step, softcap), top, mass)
            if values.bits <= 8:
                weighed = narrow_sums(weights, values, V)
            else:
                weighed = fine_sums(weights, biases != -INFINITY, values, None, V)
            sums = sums * shrink[:, None] + weighed
    for page in range(tl.maximum(begin, closed), end):
        biases = _biases(step, mask, own, page)
        products = fine_scores(
            query_rows, None, _open_tokens(open_keys, step, batch, head, page), K
        )
        weights, top, mass, shrink = weigh(_biased(products, biases, step, softcap), top, mass)
        opened = _open_tokens(open_values, step, batch, head, page)
        sums = sums * shrink[:, None] + fine_sums(weights, biases != -INFINITY, None, opened, V)

    at = ((batch * step.key_heads + head).to(tl.int64) * count + rows) * splits + split
    tl.store(partial.tops + at, top, own.wanted)
    tl.store(partial.masses + at, mass, own.wanted)
    channels = tl.arange(0, V.held)
    tl.store(partial.sums + at[:, None] * V.held + channels[None, :], sums, own.wanted[:, None])
    tl.store(noises + tl.program_id(0), tl.sqrt(variance))


@triton.jit
def join_splits(
    step: Step, partial: Partial, sinks: tl.tensor, out: Source, lse: tl.tensor, V: tl.constexpr
) -> None:
    """One program for each batch item, head and query."""
    queries, splits = revealed(step.queries), revealed(step.splits)
    heads, row = step.key_heads * step.group, tl.program_id(0)
    batch, head = row // queries // heads, row // queries % heads
    each, channels = tl.arange(0, MOST_SPLITS), tl.arange(0, V.held)
    at, inside = row.to(tl.int64) * splits + each, each < splits
    tops = tl.load(partial.tops + at, inside, other=LOWEST)
    top = tl.max(tops[None, :], 1)
    shrink = tl.exp2((tops - top) * LOG2E)
    mass = tl.sum((tl.load(partial.masses + at, inside, other=0.0) * shrink)[None, :], 1)
    sums = tl.load(partial.sums + at[:, None] * V.held + channels[None, :], inside[:, None], 0.0)
    log_sum, share = with_sinks(top, mass, sinks, head)
    average = tl.sum(sums * shrink[:, None], 0) * tl.where(mass == 0, 0.0, share / mass)

    query = row % queries + tl.arange(0, 1)
    to = pointers(out, batch, head, query, channels)
    store_floats(to, average[None, :], (channels < out.width)[None, :])
    if lse is not None:
        tl.store(lse + row + tl.arange(0, 1), log_sum)

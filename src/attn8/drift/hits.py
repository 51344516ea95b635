"""Pairs the hits of two rankings, or of two lists of detections, by what they are."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch

from attn8.drift.outputs import is_measure

Hit = dict[Any, Any]
_Places = dict[int, list[float]]  # The numbers of some hits, by their index.

_MOST_HITS = 10_000
_OF_BOXES = ("box", "corner", "point", "polygon", "coord")
_CORNERS = {*("xmin", "ymin", "xmax", "ymax", "x_min", "y_min", "x_max", "y_max")}
_CORNERS |= {*("x", "y", "x0", "y0", "x1", "y1", "x2", "y2", "left", "top", "right", "bottom")}


class Pairs(NamedTuple):
    got: list[int]
    want: list[int]
    labels: list[Any]  # The fields that say what a hit is.
    lost: int


def is_a_position(key: Any) -> bool:
    """Whether integers under this name are pixels."""
    name = str(key).lower()
    return name in _CORNERS or any(word in name for word in _OF_BOXES)


def as_hits(columns: dict[Any, Any]) -> list[Hit] | None:
    """Of arrays that have a row for each hit, such as scores and indices."""
    if not all(isinstance(x, torch.Tensor | list) for x in columns.values()):
        return None
    lengths = {len(x) for x in columns.values()}
    if len(lengths) > 1 or lengths.pop() > _MOST_HITS:
        return None
    rows = (x.tolist() if getattr(x, "ndim", 0) == 1 else x for x in columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*rows, strict=True)]


def pair_up(got: list[Any], want: list[Any]) -> Pairs | None:
    """None unless these are hits with scores, and their order or number has changed."""
    hits = [*got, *want]
    if not hits or not all(isinstance(x, dict) and x.keys() == hits[0].keys() for x in hits):
        return None
    scores = [key for key in hits[0] if all(isinstance(x[key], float) for x in hits)]
    is_ranked = any(_is_sorted(got, key) and _is_sorted(want, key) for key in scores)
    if not scores or not (is_ranked or len(got) != len(want)):
        return None
    named = (key for key in hits[0] if all(isinstance(x[key], int | str | bytes) for x in hits))
    labels = [key for key in named if not (is_a_position(key) or _is_a_rank(key, got, want))]
    alike: dict[Any, tuple[_Places, _Places]] = defaultdict(lambda: ({}, {}))
    for side, ranking in enumerate((got, want)):
        for index, hit in enumerate(ranking):
            alike[tuple(hit[key] for key in labels)][side][index] = list(_numbers(hit))
    pairs = [pair for sides in alike.values() for pair in _nearest_first(*sides)]
    lost = max(len(got), len(want)) - len(pairs)
    if len(got) == len(want) and all(i == j for i, j in pairs):
        return None  # Each is best compared with the one in its place.
    return Pairs([x for x, _ in pairs], [x for _, x in pairs], labels, lost)


def _is_sorted(hits: list[Hit], key: Any) -> bool:
    steps = [b[key] - a[key] for a, b in pairwise(hits)]
    return all(x <= 0 for x in steps) or all(x >= 0 for x in steps)


def _is_a_rank(key: Any, *rankings: list[Hit]) -> bool:
    counts = all(x[key] in (i, i + 1) for hits in rankings for i, x in enumerate(hits))
    return counts and any(word in str(key).lower() for word in ("rank", "position"))


def _numbers(x: Any) -> Iterator[float]:
    if isinstance(x, torch.Tensor):
        yield from x.flatten()[:16].tolist()
    elif isinstance(x, dict | list):
        for item in x.values() if isinstance(x, dict) else x:
            yield from _numbers(item)
    elif is_measure(x) or isinstance(x, int):
        yield x


def _nearest_first(got: _Places, want: _Places) -> Iterator[tuple[int, int]]:
    def distance(pair: tuple[int, int]) -> float:
        return sum(abs(a - b) for a, b in zip(got[pair[0]], want[pair[1]], strict=False))

    if len(got) * len(want) > _MOST_HITS:
        yield from zip(got, want, strict=False)
        return
    for i, j in sorted(product(got, want), key=distance):
        if i in got and j in want:
            del got[i], want[j]
            yield i, j

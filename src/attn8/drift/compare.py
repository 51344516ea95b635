"""How far each output of a user's job is from what it was."""

import math
from collections import defaultdict
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import torch

from attn8.drift.hits import Pairs, as_hits, is_a_position, pair_up
from attn8.drift.outputs import is_measure

_AT_ONCE = 1 << 22
_FEWEST_NUMBERS = 16  # Fewer may all lie near zero, so they join the like items of their list.
_SHORTEST_RANKING = 5
_SMALLEST_BOX = 8  # In pixels. Four small integers are more likely classes.


def drifts(got: Any, want: Any) -> dict[str, float]:
    """Of two snapshots, by each output's path. Infinite where structure or finiteness differ."""
    comparison = _Comparison()
    comparison.add(got, want, _Place())
    return {path.lstrip(".") or "output": x.drift for path, x in comparison.tallies.items()}


@dataclass
class _Tally:
    miss: float = 0.0
    size: float = 0.0
    changed: float = 0.0
    labels: int = 0

    @property
    def drift(self) -> float:
        """The relative L2 error of its numbers, or the share of its labels that changed."""
        if not math.isfinite(self.miss) or (self.miss and not self.size):
            return math.inf
        error = math.sqrt(self.miss / self.size) if self.miss else 0.0
        return max(error, self.changed / max(1, self.labels))


class _Place(NamedTuple):
    path: str = ""
    pooled: str = ""  # In which the like items of a list are one.
    is_pixels: bool = False

    def field(self, key: Any) -> "_Place":
        if self.is_pixels:  # A box is one output.
            return self
        step = f".{key}" if isinstance(key, str) else f"[{key!r}]"
        return _Place(self.path + step, self.pooled + step, is_a_position(key))

    def item(self, index: int, is_pooled: bool) -> "_Place":
        step = f"[{index}]"
        return self._replace(
            path=self.path + step, pooled=self.pooled + ("[*]" if is_pooled else step)
        )


class _Comparison:
    def __init__(self) -> None:
        self.tallies = defaultdict[str, _Tally](_Tally)

    def add(self, got: Any, want: Any, at: _Place) -> None:
        if isinstance(got, dict) and isinstance(want, dict) and got.keys() == want.keys():
            self._add_fields(got, want, at)
        elif isinstance(got, list) and isinstance(want, list):
            self._add_items(got, want, at)
        elif isinstance(got, str | bytes) and type(got) is type(want):
            self._count(at, *_changed(got.split(), want.split()))
        elif all(isinstance(x, torch.Tensor | float | int) for x in (got, want)):
            self._add_numbers(got, want, at)
        elif any(isinstance(x, list) and not x for x in (got, want)):
            count = max(len(x) if isinstance(x, torch.Tensor) else 1 for x in (got, want))
            self._count(at, count, count)
        elif got is not want:
            self.tallies[at.path].miss = math.inf

    def _count(self, at: _Place, changed: float, labels: int) -> None:
        self.tallies[at.pooled].changed += changed
        self.tallies[at.pooled].labels += labels

    def _add_fields(self, got: dict[Any, Any], want: dict[Any, Any], at: _Place) -> None:
        found, due = (as_hits(x) if _has_labels_and_scores(x) else None for x in (got, want))
        if found is not None and due is not None:
            if pairs := pair_up(found, due):
                return self._add_hits(found, due, pairs, at)
            if len(found) == len(due) and _are_rankings(got) and _are_rankings(want):
                for pair in zip(found, due, strict=True):  # One for each query.
                    self._add_fields(*pair, at)
                return None
        for key in want:
            self.add(got[key], want[key], at.field(key))
        return None

    def _add_items(self, got: list[Any], want: list[Any], at: _Place) -> None:
        if pairs := pair_up(got, want):
            self._add_hits(got, want, pairs, at.item(0, True))
        elif len(got) == len(want) and not _are_names(want):
            is_pooled = len({_kind(x) for x in want}) == 1
            for index, pair in enumerate(zip(got, want, strict=True)):
                self.add(*pair, at.item(index, is_pooled))
        elif all(isinstance(x, str | bytes) for x in (*got, *want)):
            self._count(at.item(0, True), *_moved(got, want))
        else:
            self.tallies[at.path].miss = math.inf

    def _add_hits(self, got: list[Any], want: list[Any], pairs: Pairs, at: _Place) -> None:
        """Their order adds nothing: hits that swap either were tied, or their scores have moved."""
        at = at._replace(path=at.pooled)
        for place in [at.field(key) for key in pairs.labels] or [at]:
            self._count(place, pairs.lost, len(pairs.want) + pairs.lost)
        for i, j in zip(pairs.got, pairs.want, strict=True):
            for key, due in want[j].items():
                if is_a_position(key) or not isinstance(due, int | str | bytes):
                    self.add(got[i][key], due, at.field(key))

    def _add_numbers(self, got: Any, want: Any, at: _Place) -> None:
        found, due = (
            torch.tensor(x, dtype=torch.float64) if isinstance(x, float) else torch.as_tensor(x)
            for x in (got, want)
        )
        is_pixels = not is_measure(due) and (at.is_pixels or _are_boxes(found, due))
        if not (is_measure(found) or is_measure(due) or is_pixels):
            if found.shape == due.shape and (found == due).all():
                return self._count(at, 0, due.numel())
            by_rows = found.shape == due.shape and due.ndim > 1 and due.numel()
            rows = (x.flatten(0, -2) if by_rows else x.reshape(1, -1) for x in (found, due))
            for pair in zip(*(x.tolist() for x in rows), strict=True):
                self._count(at, *_moved(*pair))
            return
        tally = self.tallies[at.pooled if is_pixels or due.numel() < _FEWEST_NUMBERS else at.path]
        if found.shape != due.shape:
            tally.miss = math.inf
            return
        slack = 1 if is_pixels else 0  # A corner may round the other way.
        for a, b in zip(*(x.flatten().split(_AT_ONCE) for x in (found, due)), strict=True):
            a, b = a.double(), b.double()
            # Masks put infinities, or the lowest float, where both outputs must agree.
            counts = ~(((a == b) & (b.abs() > 1e30)) | (a.isnan() & b.isnan()))
            misses = ((a - b).abs() - slack).clamp(min=0)
            tally.miss += float(misses[counts].square().sum())
            tally.size += float(b[counts].square().sum())


def _kind(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return is_measure(x), x.ndim
    return tuple(x) if isinstance(x, dict) else type(x)


def _has_labels_and_scores(columns: dict[Any, Any]) -> bool:
    return {is_measure(x) for x in columns.values()} == {False, True}


def _are_rankings(columns: dict[Any, Any]) -> bool:
    """Whether each row of its scores is in order."""
    if not all(isinstance(x, torch.Tensor) and x.ndim > 1 for x in columns.values()):
        return False
    steps = [x.diff() for x in columns.values() if x.is_floating_point() and x.shape[-1] > 1]
    is_alike = len({x.shape for x in columns.values()}) == 1
    return is_alike and any((x <= 0).all() or (x >= 0).all() for x in steps)


def _are_boxes(got: torch.Tensor, want: torch.Tensor) -> bool:
    """For corners that have no name."""
    if got.shape != want.shape or want.shape[-1:] != (4,) or want.dtype == torch.bool:
        return False
    sides = want[..., 2:] - want[..., :2]
    return bool((sides >= _SMALLEST_BOX).all() and ((got - want).abs() <= 1).all())


def _are_names(items: list[Any]) -> bool:
    return all(isinstance(x, str) and len(x.split()) == 1 for x in items)


def _moved(got: list[Any], want: list[Any]) -> tuple[float, int]:
    """In a ranking without scores, a hit counts by how far it has moved."""
    if got == want or not _SHORTEST_RANKING <= len(got) == len({*got}) == len(want) == len({*want}):
        return _changed(got, want)
    places = {x: index for index, x in enumerate(got)}
    moves = (abs(places[x] - i) / len(want) if x in places else 1 for i, x in enumerate(want))
    return sum(moves), len(want)


def _changed(got: list[Any], want: list[Any]) -> tuple[float, int]:
    """How many labels, and of how many."""
    most = max(len(got), len(want))
    if len(got) == len(want):
        return sum(a != b for a, b in zip(got, want, strict=True)), most
    kept = SequenceMatcher(None, got, want).get_matching_blocks()
    return most - sum(block.size for block in kept), most

"""Timing on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping


def alternate(
    arms: Mapping[str, Callable[[], object]], rounds: int, after_each: Callable[[], object] = tuple
) -> dict[str, list[float]]:
    """Seconds for each arm in each round. The order reverses from round to round."""
    seconds: dict[str, list[float]] = {name: [] for name in arms}
    for turn in range(rounds):
        for name in list(arms)[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            arms[name]()
            seconds[name].append(time.perf_counter() - start)
            after_each()
    return seconds


def speedup(baseline: list[float], test: list[float]) -> float:
    """The median ratio within a round, in which drift cancels."""
    return statistics.median(b / t for b, t in zip(baseline, test, strict=True))

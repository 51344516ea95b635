"""Timing on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

Name = TypeVar("Name")

_CPU = torch.device("cpu")


def time_call(call: Callable[[], object], device: torch.device = _CPU, repeats: int = 1) -> float:
    """The seconds of one call. On a GPU, from when it is idle until it is idle again."""
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait(device)
    return (time.perf_counter() - start) / repeats


def alternate(
    arms: Mapping[Name, Any],
    rounds: int | Callable[[dict[Name, list[Any]]], bool],
    measure: Callable[[Any], Any] = time_call,
) -> dict[Name, list[Any]]:
    """Each arm's measurement in each round. The order reverses from round to round.

    `rounds` is a number, or says from the measurements so far whether another is wanted.
    """
    found: dict[Name, list[Any]] = {name: [] for name in arms}
    turn = 0
    while rounds(found) if callable(rounds) else turn < rounds:
        for name in list(arms)[:: -1 if turn % 2 else 1]:
            found[name].append(measure(arms[name]))
        turn += 1
    return found


def ratios(baseline: list[float], test: list[float]) -> list[float]:
    """Within each round, in which drift cancels."""
    return [b / t for b, t in zip(baseline, test, strict=True)]


def speedup(baseline: list[float], test: list[float]) -> float:
    return statistics.median(ratios(baseline, test))

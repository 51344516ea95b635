"""Timing on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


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


def time_call(call: Callable[[], object], device: torch.device) -> float:
    if device.type == "cpu":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    begin, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    begin.record(torch.accelerator.current_stream(device))
    call()
    end.record(torch.accelerator.current_stream(device))
    end.synchronize()
    return begin.elapsed_time(end) / 1000

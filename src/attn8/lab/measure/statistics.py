"""Ratios with a confidence interval."""

import math
from collections.abc import Iterable
from itertools import accumulate
from statistics import fmean, median, stdev
from typing import NamedTuple

CONFIDENCE = 0.99
MEDIAN_CONFIDENCE, FEWEST_FOR_A_MEDIAN = 0.95, 6


class Ratio(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "no clear difference"

    def __str__(self) -> str:
        interval = f" ({self.low:.2f} to {self.high:.2f})" if math.isfinite(self.high) else ""
        return f"{self.value:.2f}x{interval}"


def _ratio(log_ratio: float, log_bounds: Iterable[float]) -> Ratio:
    return Ratio(*(math.exp(min(700.0, x)) for x in (log_ratio, *log_bounds)))


def paired(speedups: list[float]) -> Ratio:
    """From one speed-up for each pair of processes: a process's samples are not independent."""
    logs = [math.log(x) for x in speedups]
    if len(logs) < 2:
        return Ratio(speedups[0], 0, math.inf)
    if not stdev(logs):
        return Ratio(*speedups[:1] * 3)
    from scipy.stats import ttest_1samp

    return _ratio(fmean(logs), ttest_1samp(logs, 0).confidence_interval(CONFIDENCE))


def median_ratio(speedups: list[float]) -> Ratio:
    """The sign test's interval, which outliers do not move and which needs no SciPy."""
    ordered, count = sorted(speedups), len(speedups)
    allowed = (1 - MEDIAN_CONFIDENCE) / 2 * 2**count
    tails = accumulate(math.comb(count, below) for below in range(count))
    rank = sum(tail <= allowed for tail in tails)
    low, high = (ordered[rank - 1], ordered[-rank]) if rank else (0, math.inf)
    return Ratio(median(ordered), low, high)


def unpaired(old_seconds: list[float], new_seconds: list[float]) -> Ratio:
    """Welch's interval for old over new, from one time for each process."""
    sides = [[math.log(x) for x in side] for side in (old_seconds, new_seconds)]
    log_ratio = fmean(sides[0]) - fmean(sides[1])
    if min(map(len, sides)) < 2:
        return Ratio(math.exp(log_ratio), 0, math.inf)
    if not any(map(stdev, sides)):
        return Ratio(*[math.exp(log_ratio)] * 3)
    from scipy.stats import ttest_ind

    bounds = ttest_ind(*sides, equal_var=False).confidence_interval(CONFIDENCE)
    return _ratio(log_ratio, bounds)

"""An evaluation's metrics over all items, and thresholds on them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from attn8.lab.measure.arms import check_name
from attn8.lab.measure.results import Result
from attn8.lab.quality.runner import IN_BFLOAT16

_HIGHER_IS_BETTER = {
    *("psnr", "ssim", "sqnr_db", "cosine", "least_cosine"),
    *("top1_agreement", "neighbour_agreement"),
}


def badness(metric: str, x: float | None) -> float:
    """Orders values from best to worst. One that is not finite is the worst."""
    if x is None or not math.isfinite(x):
        return math.inf
    return -x if metric in _HIGHER_IS_BETTER else x


def comparisons(
    result: Result,
) -> Iterator[tuple[dict[str, Any], str, dict[str, Any], dict[str, Any]]]:
    """Each entry with each test arm's name and figures, and the baseline's figures."""
    baseline = result["config"]["baseline"]
    for entry in result["entries"]:
        for arm, figures in entry.get("arms", {}).items():
            if arm != baseline:
                yield entry, arm, figures, entry["arms"][baseline]


def aggregate(result: Result) -> dict[tuple[str, str], dict[str, float]]:
    """For each arm and metric: the mean, the standard deviation and the worst."""
    values = defaultdict(list)
    for _, arm, figures, _ in comparisons(result):
        for metric, x in figures["metrics"].items():
            values[arm, metric].append(math.nan if x is None else x)
    summary = {}
    for (arm, metric), found in values.items():
        mean = fmean(found)
        spread = math.sqrt(fmean((x - mean) ** 2 for x in found))
        worst = max(found, key=lambda x, metric=metric: badness(metric, x))  # type: ignore[misc]
        summary[arm, metric] = {"mean": mean, "spread": spread, "worst": worst}
    return summary


@dataclass
class Threshold:
    """As in "psnr<30", on the mean, or "worst_psnr<25"."""

    text: str

    def __post_init__(self) -> None:
        parts = re.fullmatch(r"\s*(worst_)?(\w+)\s*([<>])\s*(-?[\d.]+(?:[eE]-?\d+)?)\s*", self.text)
        if parts is None:
            raise ValueError(
                f"cannot read --fail-if {self.text!r}; write it like 'psnr<30' or 'worst_kl>0.01'"
            )
        self.statistic, self.metric = "worst" if parts[1] else "mean", parts[2]
        self.sign, self.limit = 1 if parts[3] == ">" else -1, float(parts[4])

    def check_metric(self, metrics: list[str]) -> None:
        check_name("or missing metric", self.metric, metrics)

    def failures(self, result: Result) -> list[str]:
        found = {
            arm: figures[self.statistic]
            for (arm, metric), figures in aggregate(result).items()
            if metric == self.metric and arm != IN_BFLOAT16
        }
        return [
            f"{arm} fails {self.text}: the {self.statistic} is {x:.6g}"
            for arm, x in found.items()
            if not self.sign * x <= self.sign * self.limit
        ]

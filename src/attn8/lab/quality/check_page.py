"""The page that attn8 check writes."""

import math
from typing import Any

from attn8.lab.advice.findings import MOST_DRIFT, Check
from attn8.lab.measure.report import Report, Table, plot


def page_of(name: str, found: Check) -> Report:
    def draw(axes: Any) -> None:
        axes.plot(0, 1, "s", color="grey", label="without attn8")
        for trial in (x for x in found._trials if math.isfinite(x.drift)):
            ratio = trial.ratio
            margins = [[ratio.value - ratio.low], [ratio.high - ratio.value]]
            axes.errorbar(
                100 * trial.drift, ratio.value, margins, fmt="o", capsize=3, label=str(trial.line)
            )
        axes.axhline(1, color="grey", linewidth=1)
        axes.axvline(100 * MOST_DRIFT, color="grey", linewidth=1, linestyle=":")
        axes.set(xlabel="drift of the output, %", ylabel="speed-up", ylim=(0, None))
        axes.legend(loc="lower right")

    return Report(
        f"attn8 check: {name}",
        [found._verdict(), *found._remarks()],
        Table("Lines to paste", list(found._rows())),
        pictures=lambda: [plot("Speed against drift; the dotted line is the limit", draw)],
    )

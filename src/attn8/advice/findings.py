"""What a check found, and what that means."""

import html
import math
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from attn8.advice.shares import Shares
from attn8.dispatch.caller import Stats
from attn8.measure.statistics import Ratio, median_ratio

SMALLEST_GAIN = 1.05
MOST_DRIFT = 0.1


@dataclass
class Trial:
    """One way to call `apply`. Its seconds pair with the baseline's, round by round."""

    options: dict[str, Any]
    calls: Stats  # Of one run.
    idle_because: list[str]
    drift: float
    baseline: list[float]
    seconds: list[float] = field(default_factory=list)

    @property
    def line(self) -> str:
        words = [
            f"{name}={x!r}" if isinstance(x, str | int | float | list | tuple | None) else
            f"{name}={name}"
            for name, x in self.options.items()
        ]  # fmt: skip
        return f"attn8.apply({', '.join(['model', *words])})"

    @property
    def ratio(self) -> Ratio:
        return median_ratio([b / t for b, t in zip(self.baseline, self.seconds, strict=True)])

    @property
    def is_active(self) -> bool:
        return bool(self.calls.low_precision or self.calls.linear)

    @property
    def is_open(self) -> bool:
        """Whether more rounds could change the verdict."""
        return self.is_active and self.ratio.low <= 1 and self.ratio.high >= SMALLEST_GAIN

    @property
    def objection(self) -> str | None:
        if not self.is_active:
            reasons = [*self.calls.reasons, *self.idle_because, "it met no attention"]
            return f"attn8 replaces no call in this job: {reasons[0]}"
        if not math.isfinite(self.drift):
            return "the output changes its shape, or is no longer finite"
        if self.drift > MOST_DRIFT:
            return f"the output drifts by {_percent(self.drift)}, more than {MOST_DRIFT:.0%}"
        if self.ratio.low <= 1 or self.ratio.value < SMALLEST_GAIN:
            return f"at {self.ratio.value:.2f}x, the job is not clearly faster"
        return None

    @property
    def gain(self) -> str:
        return f"{self.ratio.value:.2f}x as fast, with a drift of {_percent(self.drift)}"


class Check:
    """From ``attn8.check``. The attributes describe ``apply`` with the options that were given."""

    def __init__(self, trials: list[Trial], shares: Shares, notes: list[str]) -> None:
        asked, self._trials, self._notes = trials[0], trials, notes
        self._shares = shares = shares.of_a_run_that_takes(median(asked.baseline))
        self.worthwhile = asked.objection is None
        self.speedup, self.interval = asked.ratio.value, (asked.ratio.low, asked.ratio.high)
        self.drift, self.attention_share = asked.drift, shares.attention

    def __repr__(self) -> str:
        rows = self._rows()
        cells = [list(rows[0]), *(list(row.values()) for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([self._verdict(), "", *table, "", *self._remarks()])

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: Any) -> str:
            start = f'<{tag} style="text-align: left">'
            return "".join(f"{start}{html.escape(text)}</{tag}>" for text in texts)

        rows = self._rows()
        lines = [tagged("th", rows[0]), *(tagged("td", row.values()) for row in rows)]
        table = "".join(f"<tr>{line}</tr>" for line in lines)
        verdict, remarks = tagged("strong", [self._verdict()]), tagged("li", self._remarks())
        return f"<p>{verdict}</p><table>{table}</table><ul>{remarks}</ul>"

    def _verdict(self) -> str:
        asked = self._trials[0]
        answer = f"No, {asked.objection}" if asked.objection else f"Yes, the job is {asked.gain}"
        fit = [trial for trial in self._trials if trial.objection is None]
        best = max(fit, key=lambda trial: trial.ratio.value, default=asked)
        is_better = asked.objection or best.ratio.value >= SMALLEST_GAIN * asked.ratio.value
        if best is not asked and is_better:
            answer += f"; with {best.line} it is {best.gain}"
        return f"{answer}."

    def _rows(self) -> list[dict[str, str]]:
        """A time is the baseline's over the speed-up, which cancels the machine's own drift."""
        usual = median(self._trials[0].baseline)
        rows = [("without attn8", _duration(usual), "", "", "", "")]
        for trial in self._trials:
            calls = trial.calls
            replaced = f"{calls.low_precision} of {calls.low_precision + calls.exact} attention"
            replaced += f", {calls.linear} linear" if calls.linear else ""
            rows.append((
                trial.line, _duration(usual / trial.ratio.value), str(trial.ratio),
                _percent(trial.drift), replaced, "no" if trial.objection else "yes",
            ))  # fmt: skip
        names = ("line", "time", "speed-up", "drift", "calls replaced", "worthwhile")
        return [dict(zip(names, row, strict=True)) for row in rows]

    def _remarks(self) -> list[str]:
        asked, (attention, linear, *_) = self._trials[0], self._shares
        remarks = [
            f"Attention takes {attention:.0%} of the time, so the most that it can give is "
            f"{_ceiling(attention)}; with the {linear:.0%} of linear layers, "
            f"{_ceiling(attention + linear)}."
        ]
        remarks += [f"{count} left exact: {why}." for why, count in asked.calls.reasons.items()]
        remarks += [f"Idle: {why}." for why in asked.idle_because if why not in asked.calls.reasons]
        return [*remarks, *self._notes]


def _ceiling(share: float) -> str:
    return f"{1 / max(0.01, 1 - share):.2f}x"


def _percent(x: float) -> str:
    if not math.isfinite(x):
        return "not comparable"
    return f"{100 * x:.2g}%" if x < 0.1 else f"{x:.0%}"


def _duration(seconds: float) -> str:
    return f"{seconds:.4g} s" if seconds >= 1 else f"{1e3 * seconds:.4g} ms"

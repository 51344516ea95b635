"""What a check found, and what that means."""

import html
import math
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from attn8.dispatch.caller import Stats
from attn8.lab.advice.shares import Shares
from attn8.lab.measure.statistics import Ratio, median_ratio
from attn8.timing import ratios

SMALLEST_GAIN = 1.05
MOST_DRIFT = 0.1


class Line(NamedTuple):
    """One way to call attn8."""

    options: dict[str, Any]
    converts: bool = False

    def __str__(self) -> str:
        words = [
            f"{name}={x!r}" if isinstance(x, str | int | float | list | tuple | None) else
            f"{name}={name}"
            for name, x in self.options.items()
            if not (self.converts and name == "linear")
        ]  # fmt: skip
        return f"attn8.{'convert' if self.converts else 'apply'}({', '.join(['model', *words])})"


@dataclass(frozen=True)
class Best:
    """The line to use. Its options suit ``apply``, and ``convert`` too if it converts."""

    line: str
    options: dict[str, Any]
    converts: bool
    speedup: float
    interval: tuple[float, float]
    drift: float


@dataclass
class Trial:
    """What a line did. Its seconds pair with the baseline's, round by round."""

    line: Line
    calls: Stats  # Of one run.
    idle_because: list[str]
    drifts: dict[str, float]
    weight_bytes: int
    baseline: list[float]
    seconds: list[float] = field(default_factory=list)

    @property
    def drift(self) -> float:
        return max(self.drifts.values(), default=math.inf)

    @property
    def worst_output(self) -> str:
        worst = max(self.drifts, key=self.drifts.__getitem__, default="")
        return f"the output {worst}" if len(self.drifts) > 1 else "the output"

    @property
    def ratio(self) -> Ratio:
        return median_ratio(ratios(self.baseline, self.seconds))

    @property
    def is_active(self) -> bool:
        return bool(self.calls.low_precision or self.calls.linear or self.calls.convolutions)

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
            return f"{self.worst_output} changes its shape, or is no longer finite"
        if self.drift > MOST_DRIFT:
            return (
                f"{self.worst_output} drifts by {_percent(self.drift)}, more than {MOST_DRIFT:.0%}"
            )
        if self.ratio.low <= 1 or self.ratio.value < SMALLEST_GAIN:
            return f"at {self.ratio.value:.2f}x, the job is not clearly faster"
        return None


class Check:
    """From ``attn8.check``. Apart from ``best``, the attributes describe the options given."""

    def __init__(
        self, trials: list[Trial], shares: Shares, weight_bytes: int, notes: list[str]
    ) -> None:
        asked, self._trials, self._weight_bytes, self._notes = (
            trials[0],
            trials,
            weight_bytes,
            notes,
        )
        self._shares = shares = shares.of_a_run_that_takes(median(asked.baseline))
        self.worthwhile = asked.objection is None
        self.speedup, self.interval = asked.ratio.value, (asked.ratio.low, asked.ratio.high)
        self.drift, self.drifts, self.attention_share = asked.drift, asked.drifts, shares.attention
        # Converting cannot be undone, so it must win by more than noise.
        self._best = best = max(
            (trial for trial in trials if trial.objection is None),
            key=lambda trial: trial.ratio.value / SMALLEST_GAIN**trial.line.converts,
            default=None,
        )
        self.best = best and Best(
            str(best.line), *best.line, best.ratio.value, best.ratio[1:], best.drift
        )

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
        if (best := self._best) is not None:
            where = f" in {best.worst_output}" if len(best.drifts) > 1 and best.drift else ""
            return (
                f"Yes, {best.line} makes the job {best.ratio.value:.2f}x as fast, "
                f"with a drift of {_percent(best.drift)}{where}."
            )
        active = [trial for trial in self._trials if trial.is_active]
        fastest = max(active, key=lambda trial: trial.ratio.value, default=self._trials[0])
        which = f"with {fastest.line}, " if len(self._trials) > 1 and active else ""
        return f"No, {which}{fastest.objection}."

    def _rows(self) -> list[dict[str, str]]:
        """A time is the baseline's over the speed-up, which cancels the machine's own drift."""
        usual = median(self._trials[0].baseline)
        rows = [("without attn8", _duration(usual), "", _size(self._weight_bytes), "", "", "")]
        for trial in self._trials:
            calls = trial.calls
            replaced = f"{calls.low_precision} of {calls.low_precision + calls.exact} attention"
            replaced += f", {calls.linear} linear" if calls.linear else ""
            replaced += f", {calls.convolutions} convolutions" if calls.convolutions else ""
            rows.append((
                str(trial.line), _duration(usual / trial.ratio.value), str(trial.ratio),
                _size(trial.weight_bytes), _percent(trial.drift), replaced,
                "no" if trial.objection else "yes",
            ))  # fmt: skip
        names = ("line", "time", "speed-up", "weights", "drift", "calls replaced", "worthwhile")
        return [dict(zip(names, row, strict=True)) for row in rows]

    def _remarks(self) -> list[str]:
        shown, (attention, linear, *_) = self._best or self._trials[0], self._shares
        remarks = [f"Attention takes {attention:.0%} of the time, and linear layers {linear:.0%}."]
        if self._shares.convolutions:
            remarks.append(f"Convolutions take {self._shares.convolutions:.0%}.")
        remarks += [f"{count} left exact: {why}." for why, count in shown.calls.reasons.items()]
        remarks += [f"Idle: {why}." for why in shown.idle_because if why not in shown.calls.reasons]
        return [*remarks, *self._notes]


def _size(count: int) -> str:
    return f"{count / 1e9:.3g} GB" if count >= 999e6 else f"{count / 1e6:.3g} MB"


def _percent(x: float) -> str:
    if not math.isfinite(x):
        return "not comparable"
    return f"{100 * x:.2g}%" if x < 0.1 else f"{x:.0%}"


def _duration(seconds: float) -> str:
    return f"{seconds:.4g} s" if seconds >= 1 else f"{1e3 * seconds:.4g} ms"

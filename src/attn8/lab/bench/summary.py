"""What a benchmark result says."""

from collections import defaultdict
from functools import partial
from statistics import median
from typing import Any

from attn8.lab.measure import statistics
from attn8.lab.measure.report import Picture, Report, Table, plot
from attn8.lab.measure.results import Result, describe_run

Cell = dict[str, Any]
Point = tuple[dict[str, Any], Cell, statistics.Ratio]


def _turn_times(process: list[list[dict[str, float]]]) -> list[float]:
    return [median(sample["seconds"] for sample in turn) for turn in process]


def process_times(cell: Cell) -> list[float]:
    return [median(_turn_times(process)) for process in cell["processes"]]


def speedup(baseline: Cell, test: Cell) -> statistics.Ratio | None:
    if baseline["status"] != "ok" or test["status"] != "ok":
        return None
    return statistics.paired(
        [
            median(b / t for b, t in zip(_turn_times(first), _turn_times(second), strict=True))
            for first, second in zip(baseline["processes"], test["processes"], strict=True)
        ]
    )


def _samples(cell: Cell, figure: str) -> list[float]:
    return [
        s[figure] for process in cell["processes"] for turn in process for s in turn if figure in s
    ]


def _scaled(x: float | None, factor: float) -> float | None:
    return None if x is None else x * factor


def _row(entry: dict[str, Any], cell: Cell) -> dict[str, Any]:
    row = {"case": entry["label"], "arm": cell["arm"]}
    if cell["status"] != "ok":
        return row | {"note": f"{cell['status']}: {cell['reason']}"}
    facts, baseline, seconds = cell["facts"], entry["cells"][0], median(process_times(cell))
    ratio = None if cell is baseline else speedup(baseline, cell)
    if ratio is not None:  # Its own median would hold the machine's drift, and so disagree.
        seconds = median(process_times(baseline)) / ratio.value
    coverage = facts.get("coverage")

    def typical(figure: str, factor: float) -> float | None:
        return median(found) * factor if (found := _samples(cell, figure)) else None

    return row | {
        "ms": seconds * 1e3,
        "speed-up": ratio and str(ratio),
        "verdict": ratio and ratio.verdict,
        "error %": "not finite"
        if facts.get("error", 0) is None
        else _scaled(facts.get("error"), 100),
        "cosine": facts.get("cosine") and f"{facts['cosine']:.5f}",
        "KL": facts.get("KL") and f"{facts['KL']:.5f}",
        "computed %": _scaled((coverage or facts).get("density"), 100),
        "TOPS": _scaled(facts.get("operations"), 1e-12 / seconds),
        "first token ms": typical("first_token", 1e3),
        "between tokens ms": typical("between_tokens", 1e3),
        "tokens/s": typical("tokens_per_second", 1),
        "attention %": _scaled(facts.get("attention_share"), 100),
        "low-precision calls": coverage and f"{coverage['low_precision']} of {coverage['calls']}",
        "utilisation %": facts.get("utilisation"),
        "weights MB": _scaled(facts.get("weight_bytes"), 1e-6),
        "peak MB": _scaled(facts.get("peak_bytes"), 1e-6),
        "output": facts["hash"],
    }


def report(result: Result) -> Report:
    rows = [_row(entry, cell) for entry in result["entries"] for cell in entry["cells"]]
    table = Table("Results", rows)
    builds = {
        f"{cell['arm']} imported {cell['worker']['package']} "
        f"and {cell['worker']['environment']['extension']}"
        for entry in result["entries"]
        for cell in entry["cells"]
        if "@" in cell["arm"] and cell["status"] == "ok"
    }
    method = (
        f"Intervals are {statistics.CONFIDENCE:.0%}, over {result['config']['processes']} "
        "processes an arm. An arm's time is the baseline's over its speed-up. "
        "Arms with the same output hash agree byte for byte."
    )
    notes = [*describe_run(result), method, *sorted(builds)]
    return Report("attn8 benchmark", notes, table, pictures=partial(_pictures, result))


def _pictures(result: Result) -> list[Picture]:
    by_arm: dict[str, list[Point]] = defaultdict(list)
    spreads = {}
    for entry in result["entries"]:
        for cell in entry["cells"]:
            if cell["status"] == "ok":
                seconds = _samples(cell, "seconds")
                spreads[f"{entry['label']}  {cell['arm']}"] = [x / median(seconds) for x in seconds]
            ratio = speedup(entry["cells"][0], cell)
            if ratio and entry["kind"] == "kernel" and cell is not entry["cells"][0]:
                by_arm[cell["arm"]].append((entry, cell, ratio))

    def over_length(axes: Any) -> None:
        for arm, points in by_arm.items():
            keys = [int(entry["case"]["shape"].split(",")[3]) for entry, _, _ in points]
            ratios = [ratio for _, _, ratio in points]
            margins = [
                [r.value - r.low for r in ratios],
                [min(r.high - r.value, r.value) for r in ratios],
            ]
            axes.errorbar(keys, [r.value for r in ratios], margins, fmt="o", capsize=3, label=arm)
        axes.axhline(1, color="grey", linewidth=1)
        axes.set(
            xlabel="keys", ylabel=f"speed-up over {result['config']['baseline']}", ylim=(0, None)
        )
        axes.legend()

    def error_against_speed(axes: Any) -> None:
        for arm, points in by_arm.items():
            errors = [_scaled(cell["facts"]["error"], 100) for _, cell, _ in points]
            axes.scatter([ratio.value for _, _, ratio in points], errors, label=arm)
        axes.set(xlabel="speed-up", ylabel="error against float64, %")
        axes.legend()

    def spread(axes: Any) -> None:
        axes.boxplot(list(spreads.values()), tick_labels=list(spreads), orientation="horizontal")
        axes.invert_yaxis()
        axes.set(xlabel="time over its median")

    pictures = []
    if by_arm:
        pictures += [
            plot("Speed-up over length", over_length),
            plot("Error against speed", error_against_speed),
        ]
    if spreads:
        pictures.append(plot("Spread of the samples", spread, min(200, 1 + 0.28 * len(spreads))))
    return pictures

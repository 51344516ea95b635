"""What an evaluation result says."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image, ImageChops

from attn8.lab.measure.arms import LINEAR
from attn8.lab.measure.media import as_png, open_image
from attn8.lab.measure.report import Picture, Report, Table, plot
from attn8.lab.measure.results import Result, describe_run
from attn8.lab.quality.summary import aggregate, badness, comparisons

BLOCKS = 64  # A side of the picture of what one head computed.

_MOST_PICTURES = 50
_AMPLIFICATION = 8
_PANEL_SIDES = (256, 512)


def report_of(result: Result, folder: Path) -> Report:
    summary = [
        {"arm": arm, "metric": metric, **figures}
        for (arm, metric), figures in aggregate(result).items()
    ]
    items = [
        {"item": entry["item"], "arm": arm}
        | {name: "not finite" if x is None else x for name, x in figures["metrics"].items()}
        | {"seconds": figures["seconds"], "baseline seconds": baseline["seconds"]}
        | {"computed %": figures.get("density") and 100 * figures["density"]}
        | {"fault": figures.get("fault"), "transcript": figures.get("transcript")}
        | {"baseline transcript": baseline.get("transcript")}
        for entry, arm, figures, baseline in _worst_first(result)
    ]
    drawers: dict[str, Callable[[], list[Picture]]] = {
        "eval images": partial(_side_by_side, result, folder),
        "eval layers": lambda: _heat_map(result) + _computed_blocks(result),
    }
    return Report(
        f"attn8 {result['kind']}: {result['config']['model']}",
        [*_speed_notes(result), *_warnings(result), *describe_run(result)],
        Table(f"Against {result['config']['baseline']}", summary),
        [Table("Each item, worst first", items)],
        drawers.get(result["kind"], list),
    )


def _worst_first(result: Result) -> list[tuple[Any, ...]]:
    def key(comparison: tuple[Any, ...]) -> tuple[bool, float]:
        figures = comparison[2]
        metric = next(
            (name for name in ("lpips", "kl") if name in figures["metrics"]),
            next(iter(figures["metrics"])),
        )
        return bool(figures.get("fault")), badness(metric, figures["metrics"][metric])

    return sorted(comparisons(result), key=key, reverse=True)


def _speed_notes(result: Result) -> list[str]:
    groups = defaultdict(list)
    for _, arm, figures, baseline in comparisons(result):
        groups[", ".join(filter(None, [arm, figures.get("group")]))].append((figures, baseline))
    notes = []
    for name, pairs in groups.items():
        own, others = (
            [figures["seconds"] for figures in side] for side in zip(*pairs, strict=True)
        )
        note = f"{name}: {fmean(own):.4g} s an item against {fmean(others):.4g} s"
        note += f", {fmean(others) / fmean(own):.2f}x"
        if counts := [figures["coverage"] for figures, _ in pairs if figures.get("coverage")]:
            low, calls = (sum(count[key] for count in counts) for key in ("low_precision", "calls"))
            kinds = "attention and linear" if name.startswith(LINEAR) else "attention"
            note += f"; {low} of {calls} {kinds} calls in low precision"
            if densities := [count["density"] for count in counts if "density" in count]:
                note += f", {fmean(densities):.0%} of their scores computed"
            reasons = sum((Counter(count["fallbacks"]) for count in counts), Counter[str]())
            note += "".join(f" ({number}: {reason})" for reason, number in reasons.items())
        notes.append(note)
    return notes


def _warnings(result: Result) -> list[str]:
    notes = list(result.get("notes", []))
    for arm in result.get("forced", {}):
        notes.append(
            f"{arm} was forced onto the kernel: at these sizes attn8 would run every call exactly"
        )
    for entry in result["entries"]:
        if "skipped" in entry:
            notes.append(f"Skipped: {entry['skipped']}")
        for arm, figures in entry.get("arms", {}).items():
            if figures.get("fault"):
                notes.append(f"WARNING: {arm} gave a {figures['fault']} for {entry['item']}")
    return notes


def _side_by_side(result: Result, folder: Path) -> list[Picture]:
    pictures = []
    for entry, arm, figures, baseline in _worst_first(result)[:_MOST_PICTURES]:
        want, got = (
            open_image(folder / "images" / Path(x["image"]).name) for x in (baseline, figures)
        )
        difference = ImageChops.difference(want, got).point(
            lambda level: min(255, level * _AMPLIFICATION)
        )
        width = min(max(want.width, _PANEL_SIDES[0]), _PANEL_SIDES[1])
        height = want.height * width // want.width
        resampling = Image.Resampling.NEAREST if width > want.width else Image.Resampling.LANCZOS
        sheet = Image.new("RGB", (3 * width + 16, height), "white")
        for column, panel in enumerate((want, got, difference)):
            sheet.paste(panel.resize((width, height), resampling), (column * (width + 8), 0))
        caption = (
            f"{entry['item']}: {result['config']['baseline']}, {arm}, difference x{_AMPLIFICATION}"
        )
        pictures.append(Picture(caption, as_png(sheet)))
    return pictures


def _heat_map(result: Result) -> list[Picture]:
    precisions = result["config"]["tests"]
    errors = {
        entry["item"]: [
            badness("error", entry["arms"][p]["metrics"]["error_percent"]) for p in precisions
        ]
        for entry in result["entries"]
    }
    names = sorted(errors, key=errors.__getitem__, reverse=True)
    grid = np.array([errors[name] for name in names])

    def draw(axes: Any) -> None:
        axes.imshow(grid.clip(0, 10), cmap="OrRd", vmin=0, vmax=10, aspect="auto")
        axes.set_xticks(range(len(precisions)), precisions)
        axes.set_yticks(range(len(names)), names)
        axes.xaxis.tick_top()
        for (row, column), error in np.ndenumerate(grid):
            axes.text(
                column,
                row,
                f"{error:.2f}",
                ha="center",
                va="center",
                color="white" if error > 6 else "black",
            )

    return [
        plot(
            "Relative L2 error in percent, worst layers first",
            draw,
            min(200, 0.6 + 0.26 * len(names)),
        )
    ]


def _computed_blocks(result: Result) -> list[Picture]:
    pictures = []
    for entry, arm, figures, _ in comparisons(result):
        if heads := figures.get("blocks"):
            sheet = Image.new("L", (len(heads) * (BLOCKS + 2), BLOCKS), "white")
            for index, bits in enumerate(heads):
                computed = Image.frombytes("1", (BLOCKS, BLOCKS), bytes.fromhex(bits)).convert("L")
                sheet.paste(computed.point(lambda x: 40 if x else 225), (index * (BLOCKS + 2), 0))
            caption = (
                f"{entry['item']}, {arm}: {figures['density']:.0%} computed (dark). Each square is "
                "a head, with sorted queries down and sorted keys across"
            )
            larger = sheet.resize((2 * sheet.width, 2 * BLOCKS), Image.Resampling.NEAREST)
            pictures.append(Picture(caption, as_png(larger)))
    return pictures[:_MOST_PICTURES]

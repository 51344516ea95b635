"""Two benchmark results, cell by cell."""

import json
from typing import Any

from attn8.lab.bench.summary import Cell, process_times
from attn8.lab.measure.report import Report, Table
from attn8.lab.measure.results import Result, machine_differences
from attn8.lab.measure.statistics import unpaired


def _cells(result: Result) -> dict[tuple[str, str], tuple[str, Cell]]:
    if result["kind"] != "bench":
        raise ValueError(f"compare takes benchmark results, not those of attn8 {result['kind']}")
    return {
        (json.dumps(entry["case"], sort_keys=True), cell["arm"]): (entry["label"], cell)
        for entry in result["entries"]
        for cell in entry["cells"]
    }


def compare(old: Result, new: Result, tolerance: float) -> tuple[Report, int]:
    """The report, and the regressions: clearly slower beyond the tolerance, or not running."""
    before, after = _cells(old), _cells(new)
    if not before.keys() & after.keys():
        raise ValueError("the two results have no case and arm in common")
    rows: list[dict[str, Any]] = []
    regressions = 0
    for key, (label, cell) in (before | after).items():
        was, now = (side[key][1]["status"] if key in side else "absent" for side in (before, after))
        row = {"case": label, "arm": cell["arm"]}
        if was != "ok" or now != "ok":
            regressions += was == "ok"
            rows.append(row | {"verdict": f"was {was}, is {now}"})
            continue
        ratio = unpaired(process_times(before[key][1]), process_times(cell))
        regressions += ratio.high < 1 and 1 / ratio.value > 1 + tolerance
        same = before[key][1]["facts"]["hash"] == cell["facts"]["hash"]
        rows.append(
            row
            | {
                "new over old": str(ratio),
                "verdict": ratio.verdict,
                "output": "same" if same else "differs",
            }
        )
    differences = machine_differences(old["environment"], new["environment"])
    notes = [f"warning: the machines differ in {difference}" for difference in differences]
    return Report(
        "attn8 comparison", [*notes, f"Regressions: {regressions}"], Table("Cells", rows)
    ), regressions

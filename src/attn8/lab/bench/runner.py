"""Runs a config, keeping runs from affecting each other.

Each case has several rounds. A round starts one fresh process for each arm, and they take short
turns in ABBA order, one at a time, so that a machine whose speed drifts slows all of them alike.
"""

import contextlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attn8.lab.bench.config import Case, Config, KernelCase
from attn8.lab.measure.identity import checkpoints
from attn8.lab.measure.isolation import Message, Worker, WorkerError
from attn8.lab.measure.results import Result, open_result, save_result
from attn8.timing import alternate

# ARM@PYTHON may name a build from before the package `lab`.
_WORKER = """import importlib.util, runpy
lab = "attn8.lab" if importlib.util.find_spec("attn8.lab") else "attn8"
runpy.run_module(f"{lab}.bench.worker", run_name="__main__")"""
_KERNEL_TURNS = 16
_SETTLE = 0.01  # Idle OpenMP threads spin for a few milliseconds.

Cell = dict[str, Any]


def run(config: Config, out: Path | None, fresh: bool, advance: Callable[[str], None]) -> Result:
    """Saves after each case, and resumes an unfinished result. `advance` is called each round."""
    result = open_result("bench", config.model_dump(), out, fresh, _sources(config))
    for index, case in enumerate(config.cases()):
        if index < len(result["entries"]):
            for _ in range(config.processes):
                advance(case.label)
            continue
        reason = case.why_invalid()
        status = "skipped" if reason else "ok"
        cells: list[Cell] = [
            {"arm": arm, "status": status, "reason": reason, "processes": []} for arm in config.arms
        ]
        for number in range(config.processes):
            order = cells[:: -1 if number % 2 else 1]
            for group in [order] if config.interleave else [[cell] for cell in order]:
                _run_round(config, case, [cell for cell in group if cell["status"] == "ok"])
            advance(case.label)
        kind = "kernel" if isinstance(case, KernelCase) else "model"
        result["entries"].append(
            {"kind": kind, "label": case.label, "case": case.model_dump(), "cells": cells}
        )
        result["sources"] = _sources(config) | result["sources"]  # Some were only now downloaded.
        save_result(result, out)
    result["complete"] = True
    save_result(result, out)
    return result


def _sources(config: Config) -> dict[str, str]:
    names = {x.activations if isinstance(x, KernelCase) else x.name for x in config.cases()}
    return checkpoints(name for name in names if name)


class _Turns:
    """One cell's worker for one round. After a failure it does nothing, and the cell says why."""

    def __init__(self, cell: Cell, timeout: float) -> None:
        self.cell = cell
        self.arm, _, python = cell["arm"].partition("@")
        self._worker = None
        try:
            self._worker = Worker(
                str(Path(python or sys.executable).expanduser()), _WORKER, timeout
            )
        except WorkerError as error:
            cell.update(status="failed", reason=str(error))

    def ask(self, **request: Any) -> Message:
        if self._worker is None or self.cell["status"] != "ok":
            return {}
        try:
            reply = self._worker.ask(request)
        except WorkerError as error:
            reply = {"status": "failed", "reason": str(error)}
        if "status" in reply:
            self.cell.update(reply)
            self.close()
        return reply

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()


def _run_round(config: Config, case: Case, cells: list[Cell]) -> None:
    if isinstance(case, KernelCase):
        kind, count, seconds = "kernel", _KERNEL_TURNS, config.seconds / _KERNEL_TURNS
    else:
        kind, count, seconds = "model", case.iterations, 0.0
    with contextlib.ExitStack() as stack:
        arms = [
            stack.enter_context(contextlib.closing(_Turns(cell, config.timeout))) for cell in cells
        ]
        for arm in arms:  # All have finished importing before any is measured.
            arm.cell["worker"] = arm.ask(do="identify")
        for arm in arms:
            arm.cell["facts"] = arm.ask(
                do="load", kind=kind, case=case.model_dump(), arm=arm.arm
            ).get("facts")

        def take_turn(arm: _Turns) -> Any:
            time.sleep(_SETTLE)
            return arm.ask(do="burst", seconds=seconds).get("samples", [])

        turns = alternate({arm: arm for arm in arms}, count, take_turn)
    for arm in arms:
        if arm.cell["status"] == "ok":
            arm.cell["processes"].append(turns[arm])

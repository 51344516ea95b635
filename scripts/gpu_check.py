"""Times and then tests the GPU backend. It needs only torch, Triton and pytest, and no build.

Every result and failure is in the folder as soon as it is known, and a run on the same folder goes
on from there. With TRITON_INTERPRET=1 it rehearses on tiny shapes, and its times mean nothing.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

import gpu_timings  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
import triton  # noqa: E402

from attn8.backends.triton import launcher, verdict  # noqa: E402
from attn8.spec.files import write_atomically  # noqa: E402

# Of the time that is left, the most that each stage may take.
TIME_SHARES = {
    "portable": 0.2,
    "hopper": 0.2,
    "linears": 0.2,
    "flux": 0.4,
    "trial": 0.2,
    "shares": 0.1,
    "defaults": 0.15,
    "tiles": 0.2,
    "tests": 1,
}
TESTS = ["tests/gpu", "tests/numerics/test_exact_on_gpus.py", "tests/conformance"]
MOST_TEST_PROCESSES = 12  # Most of their time goes on compiling.
RESTART = 75  # The exit status of a process that asks for a new one.
PROCESSES = multiprocessing.get_context("spawn")


class Results:
    """A line of JSON for the machine, and then one for each measurement or test."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.file = folder, folder / "results.jsonl"

    def lines(self) -> list[dict[str, Any]]:
        found = []
        for line in self.file.read_text().splitlines():
            with contextlib.suppress(ValueError):  # Its writer was killed.
                found.append(json.loads(line))
        return found

    def of(self, stage: str) -> dict[str, dict[str, Any]]:
        return {x["name"]: x["arms"] for x in self.lines() if x.get("stage") == stage}

    def has_failed(self, stage: str) -> bool:
        return any("failed" in x for arms in self.of(stage).values() for x in arms.values())

    def add(self, stage: str, name: str, arms: dict[str, dict[str, Any]]) -> None:
        with self.file.open("a") as file:
            file.write("\n" + json.dumps({"stage": stage, "name": name, "arms": arms}))
        for arm, figures in arms.items():
            if "failed" in figures:
                with (self.folder / "failures.txt").open("a") as file:
                    print(f"{stage}, {name}, {arm}: {figures['failed']}", file=file)
            if stage != "tests" or "failed" in figures:
                shown = (f"{x} {y:.3g}" if isinstance(y, float) else x for x, y in figures.items())
                print(f"{stage}, {name}, {arm}: {', '.join(shown)}", flush=True)


class Share:
    """One process's part of a stage. Its parent sees what it is at, and since when."""

    def __init__(self, results: Results, stage: str, own: slice, selection: str) -> None:
        self.results, self.stage, self.own, self.selection = results, stage, own, selection
        self.name = PROCESSES.Array("c", 4096, lock=False)
        self.began = PROCESSES.Value("d", 0, lock=False)

    def begin(self, name: str) -> None:
        self.began.value, self.name.value = time.time(), name.encode()

    def end(self, arms: dict[str, dict[str, Any]]) -> None:
        self.results.add(self.stage, self.name.value.decode(), arms)
        self.name.value = b""
        if any("failed" in x for x in arms.values()) and not gpu_timings.IS_REHEARSAL:
            try:
                torch.cuda.synchronize()
            except RuntimeError:  # All later calls of this process would fail too.
                os._exit(RESTART)

    def run(self) -> None:
        launcher.tries_in_this_process = True
        if self.stage == "tests":
            return self._run_tests()
        done = self.results.of(self.stage)
        for name, measure in gpu_timings.STAGES[self.stage]():
            if name not in done:
                self.begin(name)
                torch.manual_seed(0)
                try:
                    arms = measure()
                except Exception:  # The other measurements are still wanted.
                    arms = {"all": {"failed": traceback.format_exc()}}
                self.end(arms)

    def _run_tests(self) -> None:
        os.environ["ATTN8_TEST_TRITON"] = gpu_timings.DEVICE.type
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        torch.set_num_threads(1)
        os.chdir(ROOT)
        options = ["-p", "no:cacheprovider", "-p", "no:faulthandler", "-qq", "--no-summary"]
        status = pytest.main([*options, "--tb=short", "-k", self.selection, *TESTS], [self])
        sys.exit(status not in (0, status.TESTS_FAILED, status.NO_TESTS_COLLECTED))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        done = self.results.of(self.stage)
        items[:] = [x for x in items[self.own] if x.nodeid not in done]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.begin(report.nodeid)
            self.end({"test": {report.outcome: report.longreprtext}})

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.begin(nodeid)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.results.add(self.stage, report.nodeid, {"all": {"failed": report.longreprtext}})


def finish(shares: list[Share], deadline: float, patience: float) -> bool:
    """A crash or a hang loses one measurement, and a new process takes the rest."""

    def started(share: Share) -> Any:
        share.name.value = b""
        (process := PROCESSES.Process(target=share.run)).start()
        return process

    running = {share: started(share) for share in shares if time.monotonic() < deadline}
    is_in_time = bool(running)
    while running and (is_in_time := time.monotonic() < deadline):
        time.sleep(0.1)
        for share, process in list(running.items()):
            status, name = process.exitcode, share.name.value.decode()
            if status is None and not (name and time.time() > share.began.value + patience):
                continue
            running.pop(share).kill()
            if status not in (0, RESTART):
                fault = (
                    f"it hung for {patience:g} s" if status is None else f"it crashed ({status})"
                )
                share.results.add(share.stage, name or "its process", {"all": {"failed": fault}})
            if name or status == RESTART:
                running[share] = started(share)
    for process in running.values():
        process.kill()
    return is_in_time


def table(results: Results) -> str:
    arms = ["sdpa", "cudnn", "fa3", "fa3_fp8", "sage", "kitchen", "portable auto", "hopper auto"]
    rows = [["Attention, TOPS", *arms]]
    portable, hopper = results.of("portable"), results.of("hopper")
    for name in portable | hopper:
        found = portable.get(name, {}) | hopper.get(name, {})
        rows.append([name, *(_cell(found, arm, "tops", ".0f") for arm in arms)])
    arms = ["bfloat16", "attention", "linear=True", "converted"]
    rows += [[""], ["A step of FLUX, speed-up", *arms]]
    for name, found in results.of("flux").items():
        rows.append([name, *(_cell(found, arm, "speedup", ".2f") for arm in arms)])
    return "".join(x[0].ljust(26) + "".join(y.rjust(14) for y in x[1:]) + "\n" for x in rows)


def _cell(arms: dict[str, Any], arm: str, figure: str, style: str) -> str:
    figures = arms.get(arm, arms.get("all", {}))
    if figure in figures:
        return format(figures[figure], style)
    return "failed" if "failed" in figures else "-"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="new, or that of a run to go on with")
    parser.add_argument("--seconds", type=float, default=560, help="for everything")
    parser.add_argument("--patience", type=float, default=100, help="seconds that count as a hang")
    parser.add_argument("--only", nargs="+", choices=TIME_SHARES)
    parser.add_argument("-k", default="", help="selects tests, as in pytest")
    arguments = parser.parse_args()
    folder, deadline = arguments.folder.resolve(), time.monotonic() + arguments.seconds
    if not (gpu_timings.IS_REHEARSAL or torch.cuda.is_available()):
        parser.error("there is no GPU; make gpu-proof checks the kernels without one")
    gpu = "interpreter" if gpu_timings.IS_REHEARSAL else torch.cuda.get_device_name()
    machine = {"format": "attn8-gpu-check", "version": 3, "gpu": gpu}
    machine |= {"driver": verdict.driver_version(), "torch": torch.__version__}
    machine |= {"triton": triton.__version__}
    results = Results(folder)
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        write_atomically(results.file, json.dumps(machine))
    elif not results.file.is_file() or results.lines()[:1] != [machine]:
        parser.error(f"{folder} holds something else than a run on this GPU and software")
    os.environ["ATTN8_CACHE_DIR"] = str(folder)  # Earlier verdicts must not hide a kernel.

    unfinished, stages = [], arguments.only or [*TIME_SHARES]
    for stage in stages:
        if stage != "hopper" and results.has_failed("hopper"):
            os.environ["ATTN8_GPU_OFF"] = f"{os.environ.get('ATTN8_GPU_OFF', '')},hopper"
        count = min(MOST_TEST_PROCESSES, os.cpu_count() or 1) if stage == "tests" else 1
        shares = [Share(results, stage, slice(i, None, count), arguments.k) for i in range(count)]
        left = (deadline - time.monotonic()) * (1 if arguments.only else TIME_SHARES[stage])
        if not finish(shares, time.monotonic() + left, arguments.patience):
            unfinished.append(stage)
        write_atomically(folder / "table.txt", table(results))
    failed = [x for x in TIME_SHARES if results.has_failed(x)]
    print(f"\n{table(results)}\nFailed: {', '.join(failed) or 'none'}. See {folder}")
    if unfinished:
        print(f"Out of time: {', '.join(unfinished)}. The same command goes on with them.")
    return int(bool(failed or unfinished))


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    os._exit(status)  # A process that is stuck in the driver may never end.

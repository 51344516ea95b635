"""Times and then tests the GPU backend. It needs only torch, Triton and pytest, and no build.

Every result and failure is in the folder as soon as it is known. With TRITON_INTERPRET=1 it
rehearses on tiny shapes, and its times mean nothing.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

import gpu_timings  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
import triton  # noqa: E402

from attn8.spec.files import write_atomically  # noqa: E402

# Of the time that is left, the most that each stage may take. The tests get the rest.
TIME_SHARES = {
    "speed": 0.25,
    "blocks": 0.35,
    "linears": 0.15,
    "shares": 0.1,
    "defaults": 0.15,
    "tiles": 0.2,
}
TESTS = ["tests/gpu", "tests/numerics/test_exact_on_gpus.py", "tests/conformance"]
MOST_TEST_PROCESSES = 12  # Most of their time goes on compiling.


def save(path: Path, **content: Any) -> None:
    machine = "interpreter" if gpu_timings.IS_REHEARSAL else torch.cuda.get_device_name()
    packages = {"torch": torch.__version__, "triton": triton.__version__}
    head = {"format": "attn8-gpu-check", "version": 2, "gpu": machine, "packages": packages}
    write_atomically(path, json.dumps(head | content, indent=1) + "\n")


def append(path: Path, text: str) -> None:
    with path.open("a") as file:
        file.write(text + "\n")


def run_stage(stage: str, folder: Path) -> None:
    results: dict[str, Any] = {}
    for name, measure in gpu_timings.STAGES[stage]():
        torch.manual_seed(0)
        try:
            results[name] = measure()
        except Exception:  # The other measurements are still wanted.
            results[name] = {"all": {"failed": traceback.format_exc()}}
        for arm, figures in results[name].items():
            if "failed" in figures:
                append(folder / "failures.txt", f"{stage}, {name}, {arm}: {figures['failed']}")
            shown = (f"{x} {y:.3g}" if isinstance(y, float) else x for x, y in figures.items())
            print(f"{stage}, {name}, {arm}: {', '.join(shown)}", flush=True)
        save(folder / f"{stage}.json", results=results)


class Shard:
    """A pytest plugin that runs a share of the tests, and reports on each at once."""

    def __init__(self, index: int, count: int, folder: Path) -> None:
        self.own, self.folder = slice(index, None, count), folder

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = items[self.own]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            append(self.folder / "tests.txt", f"{report.outcome} {report.nodeid}")
        self.pytest_collectreport(report)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            append(self.folder / "failures.txt", f"{report.nodeid}\n{report.longreprtext}")


def run_tests(shard: Shard, selection: str) -> None:
    os.environ["ATTN8_TEST_TRITON"] = gpu_timings.DEVICE.type
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    torch.set_num_threads(1)
    os.chdir(ROOT)
    options = ["-p", "no:cacheprovider", "-qq", "--tb=short", "--no-summary", "-k", selection]
    sys.exit(pytest.main([*options, *TESTS], [shard]))


def finish_within(
    seconds: float, name: str, job: Callable[..., None], each: list[tuple[Any, ...]], folder: Path
) -> bool:
    """In processes of their own, since a fault on the device ruins all later calls of one."""
    deadline, context = time.monotonic() + seconds, multiprocessing.get_context("spawn")
    processes = [context.Process(target=job, args=arguments) for arguments in each]
    for process in processes:
        process.start()
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        if process.exitcode:
            append(folder / "failures.txt", f"{name}: a process ended with {process.exitcode}")
    late = [process for process in processes if process.is_alive()]
    for process in late:
        process.kill()
        process.join()
    return not late


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="new or empty")
    parser.add_argument("--seconds", type=float, default=560, help="for everything")
    parser.add_argument("--only", nargs="+", choices=[*TIME_SHARES, "tests"])
    parser.add_argument("-k", default="", help="selects tests, as in pytest")
    arguments = parser.parse_args()
    folder, deadline = arguments.folder.resolve(), time.monotonic() + arguments.seconds
    if not (gpu_timings.IS_REHEARSAL or torch.cuda.is_available()):
        parser.error("there is no GPU; make gpu-proof checks the kernels without one")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        parser.error(f"{folder} is not an empty folder; its results would mix with these")
    folder.mkdir(parents=True, exist_ok=True)

    count, unfinished = min(MOST_TEST_PROCESSES, os.cpu_count() or 1), []
    for stage in arguments.only or [*TIME_SHARES, "tests"]:
        job, each = run_stage, [(stage, folder)]
        if stage == "tests":
            job, each = run_tests, [(Shard(i, count, folder), arguments.k) for i in range(count)]
        share = 1 if arguments.only else TIME_SHARES.get(stage, 1)
        if not finish_within(share * (deadline - time.monotonic()), stage, job, each, folder):
            unfinished.append(stage)
        has_failed = (folder / "failures.txt").exists()
        save(folder / "summary.json", reached=stage, out_of_time=unfinished, failed=has_failed)
    print(f"\nOut of time: {', '.join(unfinished) or 'none'}. Failed: {has_failed}. See {folder}")
    return int(has_failed or bool(unfinished))


if __name__ == "__main__":
    sys.exit(main())

"""A GPU is rare, so the script that checks on one is rehearsed without."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from engines import TRITON_DEVICE

pytestmark = pytest.mark.skipif(TRITON_DEVICE != "cpu", reason="the script would run itself")
SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_check.py"
ABSENT = """attn8.backends.cpu._native hypothesis platformdirs psutil pydantic rich scipy
transformers typer xdist"""
COUNTS = {
    "linears": 1,
    "portable": 2,
    "hopper": 2,
    "flux": 2,
    "trial": 1,
    "shares": 1,
    "defaults": 2,
    "tiles": 1,
    "tests": 3,
}
OTHERS = [*COUNTS][1:]


def rehearse(tmp_path, *arguments, first=""):
    """On a machine with only torch, Triton and pytest. `first` runs in every process."""
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({ABSENT.split()}))\n{first}"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    environment.pop("PYTEST_ADDOPTS", None)
    command = [sys.executable, SCRIPT, tmp_path / "out", "--seconds", "1e5", *arguments]
    return subprocess.run(command, env=environment).returncode, tmp_path / "out"


def results_in(out):
    found = defaultdict(dict)
    for line in map(json.loads, (out / "results.jsonl").read_text().splitlines()[1:]):
        assert line["name"] not in found[line["stage"]]
        found[line["stage"]][line["name"]] = line["arms"]
    return found


def test_every_stage_runs_on_a_bare_machine_and_goes_on_where_it_was(tmp_path):
    assert rehearse(tmp_path, "--only", "linears")[0] == 0
    status, out = rehearse(tmp_path, "-k", "every_fp8_code or version_1_steers")
    results = results_in(out)
    assert (status, [*results], len([*out.iterdir()]) <= 8) == (0, ["linears", *OTHERS], True)
    assert 0.005 < results["portable"]["rehearsal, spread"]["portable auto"]["error"] < 0.03
    assert not any("auto" in x for x in results["hopper"]["rehearsal, spread"])  # It did not run.
    assert results["shares"]["rehearsal"]["attend"]["share"] > 0
    assert results["linears"]["16 tokens, 64 to 64"]["codes"]["error"] < 0.02
    for arms in results["flux"].values():
        assert [arm["calls in 8 bits"] for arm in arms.values()] == [0, 2, 22, 22]
    assert len(results["tiles"]["rehearsal"]) == 11
    assert results["defaults"]["decoding on 70 keys"]["8 bits"]["error"] < 0.02
    assert [[*x["test"]] for x in results["tests"].values()] == [["passed"]] * 4
    assert re.search(r"compiled +1\.00( +\d\.\d\d){3}", (out / "table.txt").read_text())


def test_it_does_not_write_among_other_files(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.jsonl").write_text('{"gpu": "another"}')
    assert rehearse(tmp_path)[0] == 2


def test_a_failure_is_written_with_its_message(tmp_path):
    fault = "import torch.testing\ntorch.testing.assert_close = lambda *_, **__: 1 / 0"
    status, out = rehearse(tmp_path, "--only", "tests", "-k", "every_fp8_code", first=fault)
    assert status == 1
    assert "ZeroDivisionError" in (out / "failures.txt").read_text()


@pytest.mark.parametrize("stage", ["linears", *OTHERS])
@pytest.mark.parametrize(
    ("fault", "word"),
    [("os.abort()", "crashed"), ("time.sleep(1e4)", "hung")],
    ids=["crash", "hang"],
)
def test_a_crash_or_a_hang_loses_one_measurement(tmp_path, stage, fault, word):
    """Each measurement and test seeds torch first."""
    first = f"""import os, time, torch
seed = torch.manual_seed
def once(number):
    try:
        os.mkdir({str(tmp_path / "planted")!r})
    except FileExistsError:
        return seed(number)
    {fault}
torch.manual_seed = once"""
    patience = "0.5" if word == "hung" else "1e4"
    options = "--only", stage, "--patience", patience, "-k", "every_fp8_code"
    status, out = rehearse(tmp_path, *options, first=first)
    found = results_in(out)[stage].values()
    faults = [x["failed"] for arms in found for x in arms.values() if "failed" in x]
    assert (status, len(found), word in faults[0]) == (1, COUNTS[stage], True)
    assert len(faults) == 1 or word == "hung"  # So little patience may end others too.

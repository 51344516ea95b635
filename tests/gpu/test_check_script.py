"""A GPU is rare, so the script that checks on one is rehearsed without."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from engines import TRITON_DEVICE

pytestmark = pytest.mark.skipif(TRITON_DEVICE != "cpu", reason="the script would run itself")
SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_check.py"
ABSENT = """attn8.backends.cpu._native hypothesis platformdirs psutil pydantic rich scipy
transformers typer xdist"""


def rehearse(tmp_path, *arguments, first=""):
    """On a machine with only torch, Triton and pytest. `first` runs in every process."""
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({ABSENT.split()}))\n{first}"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    environment.pop("PYTEST_ADDOPTS", None)
    command = [sys.executable, SCRIPT, tmp_path / "out", "--seconds", "1e5", *arguments]
    return subprocess.run(command, env=environment).returncode, tmp_path / "out"


def test_every_stage_runs_on_a_bare_machine(tmp_path):
    status, out = rehearse(tmp_path, "-k", "every_fp8_code or version_1_steers")
    assert status == 0
    results = {x.stem: json.loads(x.read_text()).get("results") for x in out.glob("*.json")}
    assert 0.005 < results["speed"]["rehearsal, spread"]["auto"]["error"] < 0.03
    assert results["shares"]["rehearsal"]["attend"]["share"] > 0
    assert results["linears"]["16 tokens, 64 to 64"]["int8"]["error"] < 0.02
    for arms in results["blocks"].values():
        assert [arm["calls in 8 bits"] for arm in arms.values()] == [0, 2, 22]
    assert len(results["tiles"]["rehearsal"]) == 11
    assert results["defaults"]["decoding on 70 keys"]["8 bits"]["error"] < 0.02
    assert (out / "tests.txt").read_text().count("passed") == 4
    assert rehearse(tmp_path)[0] == 2  # It does not write over them.


def test_a_failure_is_written_with_its_message(tmp_path):
    fault = "import torch.testing\ntorch.testing.assert_close = lambda *_, **__: 1 / 0"
    status, out = rehearse(tmp_path, "--only", "tests", "-k", "every_fp8_code", first=fault)
    assert status == 1
    assert "ZeroDivisionError" in (out / "failures.txt").read_text()

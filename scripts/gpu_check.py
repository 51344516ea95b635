"""Checks and times the GPU backend, without a network or a build. Usage: gpu_check.py OUT.json"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

import torch  # noqa: E402

import attn8  # noqa: E402
from attn8.measure.peers import ON_GPUS, Inputs, UnavailableError  # noqa: E402
from attn8.measure.timing import speedup, time_call  # noqa: E402
from attn8.numerics.metrics import relative_error  # noqa: E402
from attn8.spec.files import write_atomically  # noqa: E402

TEST_SECONDS, ROUNDS = 330, 9
# [batch, heads, tokens, head size], and whether causal.
SHAPES = {
    "flux 1024 px": ((1, 24, 4608, 128), False),
    "flux 2048 px": ((1, 24, 16896, 128), False),
    "wan": ((1, 12, 32760, 128), False),
    "video vae": ((4, 32, 1797, 64), False),
    "causal prefill": ((1, 32, 8192, 128), True),
}


def run_tests() -> dict[str, object]:
    """Most of the time goes on compiling, which parallel workers share."""
    workers = ["-n", str(min(12, os.cpu_count() or 1))] if find_spec("xdist") else []
    environment = {
        "ATTN8_TEST_TRITON": "cuda",
        "PYTHONPATH": str(ROOT / "src"),
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "tests.xml")
        tests = ["tests/backends/test_triton.py", "tests/conformance"]
        # An interrupt, unlike a kill, lets pytest write its report.
        command = [
            "timeout",
            "-k",
            "20",
            "-s",
            "INT",
            str(TEST_SECONDS),
            sys.executable,
            "-m",
            "pytest",
        ]
        status = subprocess.run(
            [*command, "-q", f"--junitxml={report}", *workers, *tests],
            cwd=ROOT,
            env=os.environ | environment,
        ).returncode
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    outcomes = {case.get("name"): next((child.tag for child in case), "passed") for case in cases}
    return {
        "all_passed": status == 0,
        "ran_out_of_time": status in (124, 137),
        "outcomes": outcomes,
    }


def measure(shape: tuple[int, ...], causal: bool, device: torch.device) -> dict[str, object]:
    inputs = Inputs(*torch.randn(3, *shape, dtype=torch.bfloat16, device=device), causal=causal)
    calls = {name: functools.partial(ON_GPUS[name], inputs) for name in ("sdpa_flash", "cudnn")}
    own = functools.partial(attn8.attention, *inputs.tensors, is_causal=causal, backend="triton")
    calls |= {name: functools.partial(own, precision=name) for name in ("auto", "int8", "fp8")}
    want = attn8.attention(
        *(x[:1, :1].float() for x in inputs.tensors), is_causal=causal, precision="exact"
    )
    figures = {}
    for name in list(calls):
        try:
            figures[name] = {"error": relative_error(calls[name]()[:1, :1], want)}
        except UnavailableError as error:
            figures[name] = {"unavailable": str(error)}
            del calls[name]
    seconds = {name: [] for name in calls}
    for turn in range(ROUNDS):
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            seconds[name].append(time_call(calls[name], device))
    for name, samples in seconds.items():
        peers = {
            f"over_{peer}": speedup(seconds[peer], samples) for peer in ON_GPUS if peer in seconds
        }
        figures[name] |= {"ms": 1e3 * median(samples), "seconds": samples, **peers}
    return figures


def main(out: Path) -> int:
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU; make gpu-proof checks the kernels without one")
    import triton

    result = {
        "format": "attn8-gpu-check",
        "version": 1,
        "gpu": torch.cuda.get_device_name(),
        "packages": {"torch": torch.__version__, "triton": triton.__version__},
        "tests": run_tests(),
        "speed": {},
    }
    try:
        for name, (shape, causal) in SHAPES.items():
            figures = result["speed"][name] = measure(shape, causal, torch.device("cuda"))
            print(
                name,
                {arm: round(found["ms"], 3) for arm, found in figures.items() if "ms" in found},
            )
    finally:
        write_atomically(out, json.dumps(result, indent=1))
    return 0 if result["tests"]["all_passed"] else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

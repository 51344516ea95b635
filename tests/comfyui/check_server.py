"""The node inside a real ComfyUI server. `make comfyui-check` runs this, with ComfyUI's Python."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
CHECKOUT, PYTHON = Path(os.environ["COMFYUI"]).resolve(), os.environ["COMFYUI_PYTHON"]
ATTN8 = ("Attn8Attention", {"precision": "auto"})
LARGE, SMALL = 96, 2


def ask(address, graph=None):
    body = graph and json.dumps({"prompt": graph}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(address, body, timeout=60) as reply:
        return json.load(reply)


def wait_for(answer, process, log):
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline and process.poll() is None:
        try:
            if result := answer():
                return result
        except urllib.error.URLError:
            pass
        time.sleep(0.2)
    pytest.fail(f"ComfyUI gave no answer:\n{log.read_text()[-4000:]}")


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """What install.py installs, kept apart from ComfyUI's environment."""
    target = tmp_path_factory.mktemp("packages")
    environment = os.environ | {"PIP_TARGET": str(target)}
    subprocess.run([PYTHON, REPOSITORY / "install.py"], env=environment, check=True)
    return target


@pytest.fixture(scope="module", params=["", "--use-pytorch-cross-attention"])
def run(request, packages, tmp_path_factory):
    """Takes the nodes of a model's chain and of its reference's, and gives the report."""
    base = tmp_path_factory.mktemp("comfyui")
    for folder in ("custom_nodes/attn8", "front", "user"):
        (base / folder).mkdir(parents=True)
    shutil.copy(REPOSITORY / "__init__.py", base / "custom_nodes/attn8")
    shutil.copy(Path(__file__).with_name("probe_nodes.py"), base / "custom_nodes")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, log = f"http://127.0.0.1:{port}", base / "log"
    command = [PYTHON, "main.py", "--cpu", "--listen", "127.0.0.1", "--port", str(port)]
    command += ["--disable-api-nodes", "--base-directory", base, "--front-end-root", base / "front"]
    command += ["--database-url", "sqlite:///:memory:", "--cache-none", *request.param.split()]
    environment = os.environ | {"PYTHONPATH": str(packages), "PYTHONDONTWRITEBYTECODE": "1"}
    with log.open("w") as out:
        process = subprocess.Popen(command, cwd=CHECKOUT, env=environment, stdout=out, stderr=out)

    def report(kind, chain, reference=(), height=LARGE):
        graph = {"0": {"class_type": "TinyModel", "inputs": {"kind": kind}}}
        ends = {}
        for role, nodes in (("model", chain), ("reference", reference)):
            ends[role] = ["0", 0]
            for name, inputs in nodes:
                number = str(len(graph))
                graph[number] = {"class_type": name, "inputs": inputs | {"model": ends[role]}}
                ends[role] = [number, 0]
        graph["out"] = {"class_type": "Compare", "inputs": ends | {"height": height}}
        job = ask(f"{address}/prompt", graph)["prompt_id"]
        result = wait_for(lambda: ask(f"{address}/history/{job}"), process, log)[job]
        assert result["status"]["status_str"] == "success", log.read_text()[-4000:]
        return result["outputs"]["out"]["report"][0]

    try:
        assert "Attn8Attention" in wait_for(lambda: ask(f"{address}/object_info"), process, log), (
            log.read_text()[-4000:]
        )
        yield report
    finally:
        process.kill()
        process.wait()


def rival(kind):
    return "Rival", {"kind": kind}


def test_installing_brings_no_torch(packages):
    assert (packages / "attn8").is_dir()
    assert not (packages / "torch").exists()


@pytest.mark.parametrize("kind", ["flux", "pixart"])
def test_every_layer_of_every_step_reaches_the_kernel(run, kind):
    report = run(kind, [ATTN8])
    assert report["kernel_calls"] >= 4
    assert 0 < report["error"] < 0.01
    assert not report["warnings"]
    assert not report["leaves_a_trace"]


@pytest.mark.parametrize("kind", ["flux", "pixart"])
def test_declined_calls_give_comfyuis_own_bits(run, kind):
    report = run(kind, [ATTN8], height=SMALL)
    assert (report["kernel_calls"], report["error"], report["warnings"]) == (0, 0, [])
    assert report["containers"]["error"] < 1e-5


def test_tensors_that_are_handed_over_are_freed_before_attention(run):
    containers = run("flux", [ATTN8])["containers"]
    assert containers["alive"] == [False] * 3
    assert containers["error"] < 0.03


def test_an_earlier_override_keeps_its_effect(run):
    chained = run("flux", [rival("doubles"), ATTN8], [rival("doubles")])
    assert chained["kernel_calls"] == 4
    assert chained["error"] < run("flux", [rival("doubles")])["error"] / 10


def test_a_chosen_backend_gets_the_declined_calls_alone(run):
    chain = [rival("chooses"), ATTN8]
    assert run("flux", chain)["kernel_calls"] == 4
    assert run("flux", chain, chain[:1], SMALL)["error"] == 0


@pytest.mark.parametrize(
    ("chain", "cause"),
    [([rival("ignores"), ATTN8], "an earlier node"), ([ATTN8, rival("ignores")], "a later node")],
)
def test_an_override_that_shuts_attn8_out_is_warned_of(run, chain, cause):
    (warning,) = run("flux", chain)["warnings"]
    assert cause in warning

import contextlib
import importlib.util
import json
import sys
from importlib.util import find_spec
from pathlib import Path

import gguf
import psutil
import pytest
import torch
import transformers

from attn8.lab.bench import runner, summary
from attn8.lab.bench.config import KernelCase, ModelCase, checked_config, load_config
from attn8.lab.bench.kernel import KernelBench
from attn8.lab.bench.model import ModelBench, installed_peers
from attn8.lab.measure import llama_cpp
from attn8.lab.measure.peers import UnavailableError
from attn8.numerics.metrics import relative_error
from commands import attn8_command
from models import tiny_causal_lm

CPU = torch.device("cpu")
STORED = Path(__file__).parents[2] / "data" / "bench-result-v1.json"
QUICK = {"processes": 1, "seconds": 0.01}
SMALL = {"shape": "1,4,64,80,16", "backend": "cpu"}


@pytest.mark.pretrained
def test_a_tolerance_on_a_models_own_activations(tmp_path, capsys):
    command = ["bench", "kernel", "--activations", "facebook/dinov2-small", "--length", 560]
    command += ["--layer", 1, "--test", "auto", "--tolerance", 0.03, "--processes", 1]
    assert attn8_command(*command, "--seconds", 0.01, "--out", tmp_path / "out.json") == 0
    (entry,) = json.loads((tmp_path / "out.json").read_text())["entries"]
    facts = entry["cells"][-1]["facts"]
    assert entry["case"]["shape"] == "1,6,1601,1601,64"
    assert (facts["density"] < 0.8, facts["error"] < 0.04) == (True, True)
    assert "computed %" in capsys.readouterr().out


@pytest.mark.pretrained
@torch.no_grad()
def test_a_model_gets_real_input_for_a_tolerance():
    case = ModelCase(name="facebook/dinov2-small", length=504, real_input=True, warmup=0)
    assert ModelBench(case, "tolerance=0.03", CPU).facts()["coverage"]["density"] < 0.7


def interpreter(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return f"auto@{folder / name}"


def test_each_fault_costs_one_cell_and_no_process_is_left(tmp_path):
    before = set(psutil.Process().children(recursive=True))
    arms = {
        f"auto@{sys.executable}": None,
        interpreter(tmp_path, "crash", "kill -SEGV $$"): "Segmentation fault",
        interpreter(tmp_path, "memory", "kill -KILL $$"): "memory",
        interpreter(tmp_path, "old", "echo no attn8 here >&2; exit 3"): "no attn8 here",
        f"auto@{tmp_path}/absent": "cannot start",
        "fa3": "needs a GPU",
    }
    config = checked_config({"baseline": "auto", "tests": list(arms), "kernel": SMALL, **QUICK})
    baseline, twin, *others = runner.run(config, None, False, print)["entries"][0]["cells"]
    assert twin["facts"]["hash"] == baseline["facts"]["hash"]
    assert "_native" in twin["worker"]["environment"]["extension"]
    assert all(arms[cell["arm"]] in cell["reason"] for cell in others)
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_worker_that_hangs_is_ended(tmp_path):
    arm = interpreter(tmp_path, "hang", "sleep 1000")
    config = checked_config({"baseline": arm, "tests": arm, "kernel": SMALL, "timeout": 0.2})
    assert (
        "no answer in 0.2 s"
        in runner.run(config, None, False, print)["entries"][0]["cells"][0]["reason"]
    )


def test_an_interrupted_sweep_keeps_what_finished_and_resumes(tmp_path, monkeypatch):
    ran = []

    def run_round(config, case, cells):
        ran.append(case.kv_heads)
        if ran == [1, 2]:
            raise KeyboardInterrupt

    monkeypatch.setattr(runner, "_run_round", run_round)
    config, out = (
        checked_config({"kernel": SMALL | {"kv_heads": [1, 2]}, **QUICK}),
        tmp_path / "r.json",
    )
    with pytest.raises(KeyboardInterrupt):
        runner.run(config, out, False, print)
    with pytest.raises(ValueError, match="unfinished run of another config"):
        runner.run(checked_config({"kernel": SMALL}), out, False, print)
    assert runner.run(config, out, False, print)["complete"]
    assert ran == [1, 2, 2]
    assert load_config(out) == config


def test_another_file_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "notes.json").write_text("{}")
    assert attn8_command("bench", "kernel", "--out", tmp_path / "notes.json") == 2
    assert (tmp_path / "notes.json").read_text() == "{}"
    assert "--fresh" in capsys.readouterr().err


@pytest.mark.parametrize("arm", ["auto", "sdpa", "eager", "onnxruntime", "openvino"])
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True, "kv_heads": 2}, {"mask": "dense"}, {"mask": "additive"}],
    ids=str,
)
def test_arms_compute_the_same_attention(arm, options):
    if arm in ("onnxruntime", "openvino") and not importlib.util.find_spec(arm):
        pytest.skip("an optional install")
    facts = KernelBench(KernelCase(**SMALL, **options), arm, CPU).facts()
    assert facts["error"] < (0.05 if arm == "auto" else 1e-5)


def test_an_arm_that_fell_back_is_not_timed():
    with pytest.raises(UnavailableError, match="fell back"):
        KernelBench(KernelCase(shape="1,2,1,64,8"), "auto", CPU).facts()


@pytest.mark.parametrize("arm", ["int16", "eager"])
@torch.no_grad()
def test_a_model_from_a_folder(tmp_path, arm):
    tiny_causal_lm("llama").save_pretrained(tmp_path)
    bench = ModelBench(
        ModelCase(name=str(tmp_path), length=20, generate=3, batch=2, backend="cpu"), arm, CPU
    )
    facts = bench.facts()
    assert 0 < facts["attention_share"] < 1
    assert facts["coverage"] == (
        {"calls": 6, "low_precision": 6, "fallbacks": {}} if arm == "int16" else None
    )
    assert set(bench.sample()) == {"seconds", "first_token", "between_tokens", "tokens_per_second"}


def test_version_1_reports_in_every_format_and_repeats(tmp_path, capsys):
    paths = [tmp_path / f"r.{suffix}" for suffix in ("md", "csv", "html")]
    assert (
        attn8_command("report", STORED, *(word for path in paths for word in ("--out", path))) == 0
    )
    assert "speed-up" in capsys.readouterr().out
    assert all("1,2,600,600,32" in path.read_text() for path in paths)
    assert paths[2].read_text().count("data:image/png") == 3
    assert load_config(STORED).processes == 3


def test_compare_warns_of_another_machine_and_fails_on_a_regression(tmp_path, capsys):
    slower = json.loads(STORED.read_text())
    slower["environment"]["cpu"]["name"] = "another"
    for turns in slower["entries"][0]["cells"][1]["processes"]:
        for sample in (sample for turn in turns for sample in turn):
            sample["seconds"] *= 100
    (tmp_path / "new.json").write_text(json.dumps(slower))
    assert attn8_command("compare", STORED, STORED, "--fail-on-regression") == 0
    assert attn8_command("compare", STORED, tmp_path / "new.json", "--fail-on-regression") == 1
    assert "the machines differ in CPU name" in capsys.readouterr().out


@pytest.mark.parametrize("arm", ["linear", "convert", "onnxruntime_int8", "openvino_int8"])
@torch.no_grad()
def test_the_arms_with_8_bit_linear_layers(tmp_path, arm):
    tiny_causal_lm("llama", use_cache=False).save_pretrained(tmp_path)
    case = ModelCase(name=str(tmp_path), length=20, backend="cpu")
    bench, plain = ModelBench(case, arm, CPU), ModelBench(case, "sdpa", CPU)
    assert 1e-3 < relative_error(bench._run(None), plain._run(None)) < 0.25
    facts = bench.facts()
    coverage = facts["coverage"]
    assert 0.97 < facts["cosine"] < 0.999999
    assert coverage is None or coverage["low_precision"] == 12
    with pytest.raises(UnavailableError, match="models only"):
        KernelBench(KernelCase(**SMALL), arm, CPU)


def test_llama_cpp_gets_the_weights_in_q8_0_with_its_own_order_of_rotary_channels(tmp_path):
    model = tiny_causal_lm("llama")
    llama_cpp.write_q8(model, tmp_path / "model.gguf")
    stored = {
        x.name: torch.tensor(gguf.quants.dequantize(x.data, x.tensor_type))
        for x in gguf.GGUFReader(tmp_path / "model.gguf").tensors
    }
    layer = model.model.layers[1].requires_grad_(False)
    assert 1e-3 < relative_error(stored["blk.1.ffn_up.weight"], layer.mlp.up_proj.weight) < 0.01
    second_half = layer.self_attn.k_proj.weight[layer.self_attn.head_dim // 2]
    assert relative_error(stored["blk.1.attn_k.weight"][1], second_half) < 0.01


@pytest.mark.parametrize(
    ("kernels", "build", "lacking"),
    [
        (["avx2"], "CPU : LLAMAFILE = 1 | ", "AVX2"),
        (["avx2", "avx512", "avx512_vnni"], "CPU : AVX2 = 1 | AVX512 = 1 | ", "AVX512_VNNI"),
        (["neon_dotprod"], "CPU : NEON = 1 | ", "DOTPROD"),
        (["avx2", "avx_vnni"], "CPU : AVX_VNNI = 1 | AVX2 = 1 | ", None),
    ],
)
def test_a_llama_cpp_without_the_cpus_instructions_is_refused(kernels, build, lacking, monkeypatch):
    monkeypatch.setattr(llama_cpp.machine, "runnable", lambda: kernels)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    refusal = pytest.raises(UnavailableError, match=f"without the CPU's {lacking};")
    with refusal if lacking else contextlib.nullcontext():
        llama_cpp.require_vector_instructions(build)


@pytest.mark.skipif(not find_spec("llama_cpp"), reason="building it takes ten minutes")
@pytest.mark.parametrize("generate", [0, 5])
@torch.no_grad()
def test_llama_cpp_computes_the_same_model(tmp_path, generate):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}
    tiny_causal_lm("llama", rope_parameters=rope).save_pretrained(tmp_path)
    case = ModelCase(name=str(tmp_path), length=20, generate=generate)
    assert "llama_cpp_q8" in installed_peers(case)
    facts = (bench := ModelBench(case, "llama_cpp_q8", CPU)).facts()
    assert 0 < (facts["KL"] if generate else 1 - facts["cosine"]) < 0.005
    assert ("between_tokens" in bench.sample()) == bool(generate)


@pytest.mark.pretrained
@torch.no_grad()
def test_ctranslate2_computes_the_same_model():
    case = ModelCase(name="openai/whisper-tiny", generate=4, batch=2, warmup=0)
    assert installed_peers(case) == ["ctranslate2_int8"]
    facts = ModelBench(case, "ctranslate2_int8", CPU).facts()
    assert 0 < facts["KL"] < 0.1
    assert facts["weight_bytes"] < 50e6


def test_a_checkpoint_that_lacks_weights_is_not_timed(tmp_path):
    model = tiny_causal_lm("llama")
    del model.model.layers[1]
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="would be random"):
        ModelBench(ModelCase(name=str(tmp_path)), "sdpa", CPU)


def test_a_printed_speed_up_is_the_ratio_of_the_printed_times():
    result = json.loads(STORED.read_text())
    cells = result["entries"][0]["cells"][:2]
    for cell, seconds in zip(cells, [(1, 2, 9), (1, 2, 1)], strict=True):
        cell["processes"] = [[[{"seconds": x}]] for x in seconds]
    baseline, test = summary.report(result).summary.rows[:2]
    assert test["speed-up"].startswith(f"{baseline['ms'] / test['ms']:.2f}x")


def test_a_sweep_does_not_resume_on_another_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_run_round", lambda *_: None)
    tiny_causal_lm("llama").save_pretrained(tmp_path)
    config, out = checked_config({"model": {"name": str(tmp_path)}}), tmp_path / "out.json"
    out.write_text(json.dumps(runner.run(config, out, False, print) | {"complete": False}))
    tiny_causal_lm("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="another version of the model"):
        runner.run(config, out, False, print)


def test_hub_kernels_are_chosen_on_the_models_device(tmp_path, monkeypatch):
    chosen_on = []

    def choose(model, wanted, *_):
        chosen_on.extend([model.device.type] * wanted)

    tiny_causal_lm("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", choose)
    ModelBench(ModelCase(name=str(tmp_path), hub_kernels=True), "sdpa", torch.device("meta"))
    assert chosen_on == ["meta"]

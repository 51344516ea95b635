import copy
import json
import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

import attn8
from attn8.lab.quality import embeddings, image_metrics, images, layers, runner, text
from attn8.lab.quality.reports import report_of
from attn8.lab.quality.summary import Threshold
from commands import attn8_command
from models import tiny_flux

STORED = Path(__file__).parents[2] / "data" / "eval-result-v1.json"


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    torch.manual_seed(0)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "cat": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="?", model_max_length=16
    )
    clip = transformers.CLIPTextConfig(
        vocab_size=4, hidden_size=32, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2, bos_token_id=0, eos_token_id=2,
    )  # fmt: skip
    t5 = transformers.T5Config(vocab_size=4, d_model=32, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), latent_channels=1, shift_factor=0.0)
    folder = tmp_path_factory.mktemp("flux")
    diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), vae, transformers.CLIPTextModel(clip),
        tokenizer, transformers.T5EncoderModel(t5), tokenizer, tiny_flux(),
    ).save_pretrained(folder)  # fmt: skip
    return folder


@pytest.fixture
def without_learned_metrics(monkeypatch):
    def absent():
        raise OSError("no network")

    monkeypatch.setattr(image_metrics, "load_lpips", absent)
    monkeypatch.setattr(image_metrics, "_load_dinov2", absent)


def results(folder):
    return json.loads((folder / "results.json").read_text())


def test_images_from_prompts(flux, tmp_path, capsys, without_learned_metrics):
    (tmp_path / "p.txt").write_text("a cat\n=<b>a</b>\nunused\n")
    command = [
        "eval",
        "images",
        "--model",
        flux,
        "--prompts",
        tmp_path / "p.txt",
        "--num_prompts",
        2,
    ]
    command += ["--num_inference_steps", 2, "--height", 16, "--width", 16, "--out", tmp_path]
    assert (
        attn8_command(*command, "--test", "int16", "--test", "eager", "--fail-if", "worst_psnr<40")
        == 0
    )
    printed = capsys.readouterr().out
    assert printed.startswith("lpips is missing")
    assert "8 of 8 attention calls in low precision" in printed
    page = (tmp_path / "report.html").read_text()
    assert (page.count("data:image/png"), "<b>a" in page) == (4, False)
    assert "'=<b>a</b>" in (tmp_path / "items.csv").read_text()
    assert attn8_command(*command, "--fresh", "--fail-if", "psnr<101") == 1
    assert attn8_command(*command, "--fail-if", "lpips>0.1") == 2


@pytest.mark.parametrize("fuse_rope", [False, True])
@torch._dynamo.config.patch(recompile_limit=1)
def test_each_arm_is_compiled_once_and_outside_the_timing(
    flux, tmp_path, monkeypatch, without_learned_metrics, fuse_rope
):
    torch.compiler.reset()
    graphs, runs, compiled_by_item = [], [], []

    def inductor(graph, _, **options):
        graphs.append(graph)
        return lambda *inputs: runs.append(graph) or graph(*inputs)

    def compile_with(model, backend, compile=torch.nn.Module.compile):
        compile(model, backend=inductor if backend == "inductor" else backend)

    def run_item(*arguments, run=runner._run_item):
        compiled_by_item.append(len(graphs))
        runs.clear()
        return run(*arguments)

    monkeypatch.setattr(torch.nn.Module, "compile", compile_with)
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", inductor)
    monkeypatch.setattr(runner, "_run_item", run_item)
    (tmp_path / "p.txt").write_text("a\ncat\na cat\n")
    settings = runner.Settings(str(flux), tests=["auto", "int16"], warmup=0)
    generation = images.Generation(
        str(tmp_path / "p.txt"), steps=1, height=16, width=16, compile=True, fuse_rope=fuse_rope
    )
    task = images.images_task(settings, generation, tmp_path)
    last = runner.evaluate(task, settings, None, False, lambda: None)["entries"][-1]["arms"]
    assert [*compiled_by_item, len(graphs), len(set(runs))] == [3] * 5
    assert last["auto"]["coverage"]["low_precision"] == 2
    assert last["auto"]["metrics"]["psnr"] < last["int16"]["metrics"]["psnr"]


def test_black_and_nan_images_are_called_out(flux, tmp_path, without_learned_metrics):
    settings = runner.Settings(str(flux), warmup=0)
    task = images.images_task(settings, images.Generation(debug_prompt="a cat"), tmp_path)
    pixels = iter([None, np.zeros((16, 16, 3)), np.full((16, 16, 3), np.nan)])
    task.run = lambda _: next(pixels)
    result = runner.evaluate(task, settings, None, False, lambda: None)
    notes = report_of(result, tmp_path).notes
    assert {
        "WARNING: sdpa gave a black image for a cat",
        "WARNING: auto gave a NaN image for a cat",
    } <= set(notes)
    assert Threshold("psnr<10").failures(result)


def test_an_interrupted_evaluation_resumes(tmp_path):
    loaded = []

    def load(index):
        loaded.append(index)
        if loaded == [0, 1]:
            raise KeyboardInterrupt
        return index

    task = runner.Task(
        "text", {}, torch.nn.ReLU(), ["a", "b"], load, abs, lambda *_: {"kl": 0.0}, ["kl"]
    )
    arguments = task, runner.Settings("model"), tmp_path / "results.json", False, lambda: None
    with pytest.raises(KeyboardInterrupt):
        runner.evaluate(*arguments)
    assert [entry["item"] for entry in runner.evaluate(*arguments)["entries"]] == ["a", "b"]
    assert loaded == [0, 1, 1]


def test_version_1_opens(capsys):
    assert attn8_command("report", STORED) == 0
    assert "word_error_rate" in capsys.readouterr().out


@pytest.mark.pretrained
def test_text(tmp_path):
    command = ["eval", "text", "--model", "openai-community/gpt2", "--length", 96, "--windows", 1]
    assert (
        attn8_command(*command, "--out", tmp_path, "--fail-if", "perplexity_change_percent>0.5")
        == 0
    )
    figures = results(tmp_path)["entries"][0]["arms"]["auto"]
    assert figures["coverage"]["low_precision"] == 12
    assert 0 < figures["metrics"]["kl"] < 0.01
    assert attn8_command(*command, "--out", tmp_path / "linear", "--test", "linear") == 0
    linear = results(tmp_path / "linear")["entries"][0]["arms"]["linear"]
    assert linear["coverage"]["low_precision"] >= 48
    assert figures["metrics"]["kl"] < linear["metrics"]["kl"] < 0.02


@pytest.mark.pretrained
def test_text_through_the_cache(tmp_path):
    command = ["eval", "text", "--model", "EleutherAI/pythia-70m", "--length", 300, "--windows", 1]
    arms = ["--test", "cache8", "--test", "cache4", "--warmup-iters", 0]
    assert attn8_command(*command, *arms, "--out", tmp_path, "--fail-if", "kl>0.005") == 0
    figures = results(tmp_path)["entries"][0]["arms"]
    fine, coarse = (figures[arm]["metrics"] for arm in ("cache8", "cache4"))
    assert 0 < fine["kl"] < coarse["kl"]
    assert coarse["cache_size_percent"] < fine["cache_size_percent"] < 55
    assert figures["cache8"]["coverage"]["low_precision"] >= 6 * 127


@pytest.mark.pretrained
def test_vision_names_and_skips_an_unreadable_file(tmp_path, capsys):
    Image.effect_mandelbrot((90, 60), (-2, -1, 1, 1), 50).save(tmp_path / "grey.png")
    (tmp_path / "broken.jpg").write_text("no image")
    command = ["eval", "vision", tmp_path, "--model", "google/vit-base-patch16-224", "--size", 112]
    assert attn8_command(*command, "--out", tmp_path / "out", "--fail-if", "top1_agreement<1") == 0
    assert f"Skipped: cannot read {tmp_path / 'broken.jpg'}" in capsys.readouterr().out


@pytest.mark.pretrained
@pytest.mark.parametrize("model", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_speech(tmp_path, model):
    assert (
        attn8_command(
            "eval",
            "speech",
            f"--model={model}",
            "--warmup-iters",
            0,
            "--out",
            tmp_path,
            "--fail-if",
            "word_error_rate>0.1",
        )
        == 0
    )
    assert "ticket" in results(tmp_path)["entries"][0]["arms"]["auto"]["transcript"].lower()


@pytest.mark.pretrained
def test_layers_saves_a_plan_that_fits(tmp_path):
    assert (
        attn8_command("eval", "layers", "--out", tmp_path, "--save-plan", tmp_path / "plan.json")
        == 0
    )
    assert len(results(tmp_path)["entries"]) == 12
    attn8.apply(
        transformers.AutoModel.from_pretrained("facebook/dinov2-small"), plan=tmp_path / "plan.json"
    )


@pytest.mark.pretrained
def test_layers_takes_sound_and_says_when_a_plan_is_idle(tmp_path, capsys):
    command = ["eval", "layers", "--model", "openai/whisper-tiny", "--test", "AUTO", "--budget", 0]
    assert attn8_command(*command, "--out", tmp_path, "--save-plan", tmp_path / "plan.json") == 0
    assert "These times are of a forced kernel" in capsys.readouterr().out
    plan = attn8.Plan({"a": "exact"}, 0.0)
    assert "speeds nothing up" in layers._what_was_planned(plan, tmp_path)


@pytest.mark.pretrained
def test_embeddings(tmp_path):
    sentences = [f"The {x} is {y}." for x in ("cat", "tax", "sky") for y in ("old", "red", "late")]
    (tmp_path / "t.csv").write_text("\n".join(["id,text", "0,", *(f"1,{x}" for x in sentences)]))
    command = ["eval", "embeddings", tmp_path / "t.csv", "--test", "Linear", "--out", tmp_path]
    assert attn8_command(*command, "--fail-if", "neighbour_agreement<0.8") == 0
    assert 0.99 < results(tmp_path)["entries"][0]["arms"]["linear"]["metrics"]["least_cosine"] < 1


def test_neighbours_agree_only_if_they_are_the_same():
    want = torch.tensor([[1, 0], [1, 0.1], [0, 1], [0.1, 1]])
    assert embeddings._score(want.flip(1), want)["neighbour_agreement"] == 1
    assert embeddings._score(want[[0, 2, 1, 3]], want)["neighbour_agreement"] == 0


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(transformers.BertModel, "random"), (transformers.BertForMaskedLM, "no causal")],
)
def test_text_refuses_an_encoder(tmp_path, capsys, kind, cause):
    config = transformers.BertConfig(
        vocab_size=99, hidden_size=32, num_hidden_layers=1, num_attention_heads=1
    )
    kind(config).save_pretrained(tmp_path)
    assert attn8_command("eval", "text", "--model", tmp_path, "--out", tmp_path / "out") == 2
    assert re.search(f"{cause}.*eval embeddings", capsys.readouterr().err)


def test_check_takes_a_pipeline(flux, tmp_path, capsys):
    options = "--length", 16, "--steps", 1, "--precision", "int8", "--out", tmp_path / "a.md"
    assert attn8_command("check", flux, "a cat", "--batch", 2, *options) == 0
    assert "paints 2 images in 1 steps" in capsys.readouterr().out
    assert attn8_command("eval", "vision", "--model", flux) == 2
    assert "eval images" in capsys.readouterr().err


def test_images_of_classes(tmp_path, capsys, without_learned_metrics):
    dit = diffusers.DiTTransformer2DModel(2, 16, 4, 8, 1, sample_size=8, num_embeds_ada_norm=1000)
    parts = dit, diffusers.AutoencoderKL(), diffusers.DDIMScheduler()
    pipeline = diffusers.DiTPipeline(*parts)
    pipeline.register_to_config(id2label={0: "cat, kitten", 7: "dog"})
    pipeline.save_pretrained(tmp_path / "dit")
    command = (
        "eval",
        "images",
        "--model",
        tmp_path / "dit",
        "--steps",
        1,
        "--out",
        tmp_path,
        "--fresh",
    )
    assert attn8_command(*command, "--num-prompts", 2) == 0
    assert [x["item"] for x in results(tmp_path)["entries"]] == ["class 0", "class 7"]
    seen = []
    for name in ("Kitten", "0", "dog"):
        assert attn8_command(*command, "--debug-prompt", name) == 0
        seen.append((tmp_path / "images/0000-sdpa.png").read_bytes())
    assert seen[0] == seen[1] != seen[2]
    assert attn8_command(*command, "--debug-prompt", "a horse") == 2
    assert "takes classes" in capsys.readouterr().err


def test_an_empty_cell_of_a_data_set_is_skipped(monkeypatch):
    rows = [{"text": "a"}, {"text": None}, {"text": "b"}]
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: {"test": rows})
    assert text._dataset_text("any", 99).split() == ["a", "b"]


def test_a_printed_speed_up_is_the_ratio_of_the_printed_times(tmp_path):
    result = json.loads(STORED.read_text())
    result["entries"] = [copy.deepcopy(result["entries"][0]) for _ in range(3)]
    for entry, seconds in zip(result["entries"], [(1, 1), (1, 1), (10, 1)], strict=True):
        entry["arms"]["sdpa"]["seconds"], entry["arms"]["auto"]["seconds"] = seconds
    assert "1 s an item against 4 s, 4.00x" in report_of(result, tmp_path).notes[0]


@pytest.mark.pretrained
def test_layers_draws_what_a_tolerance_computed(tmp_path):
    command = ["eval", "layers", "--length", 560, "--test", "auto", "--tolerance", 0.05]
    assert attn8_command(*command, "--out", tmp_path, "--fail-if", "worst_error_percent>5") == 0
    for entry in results(tmp_path)["entries"]:
        figures = entry["arms"]["tolerance=0.05"]
        drawn = np.unpackbits(np.frombuffer(bytes.fromhex("".join(figures["blocks"])), np.uint8))
        assert drawn.mean() == pytest.approx(figures["density"], abs=0.04)
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 13


@pytest.mark.pretrained
def test_vision_takes_a_tolerance(tmp_path, capsys):
    Image.effect_mandelbrot((500, 500), (-2, -1, 1, 1), 50).save(tmp_path / "set.png")
    command = ["eval", "vision", tmp_path / "set.png", "--size", 504, "--warmup-iters", 0]
    assert attn8_command(*command, "--tolerance", 0.03, "--out", tmp_path / "out") == 0
    assert (
        results(tmp_path / "out")["entries"][0]["arms"]["tolerance=0.03"]["coverage"]["density"]
        < 0.8
    )
    assert "of their scores computed" in capsys.readouterr().out
    assert attn8_command(*command, "--test", "tolerance=3%", "--out", tmp_path / "out") == 2


@pytest.mark.parametrize(
    "command", [["eval", "text", "--model"], ["eval", "images", "--model"], ["bench", "model"]]
)
def test_a_wrong_model_gets_one_line(tmp_path, capsys, command):
    assert (
        attn8_command(*command, tmp_path / "no" / "such" / "model", "--out", tmp_path / "out") == 2
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: cannot load")

"""Converted models in transformers and diffusers, and the command that writes them."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from typer.testing import CliRunner

import attn8
import attn8.integrations.diffusers
from architectures import blocks, tiny
from attn8.cli import app
from attn8.integrations.transformers import Attn8Config
from attn8.numerics.metrics import relative_error
from attn8.weights.coded import CodedWeight

IDS = torch.randint(3, 200, (2, 9), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 200, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
KINDS = {
    "llama": {"intermediate_size": 128, "tie_word_embeddings": True},
    "qwen2": {"intermediate_size": 128, "num_key_value_heads": 2},
    "gpt2": {},
    "mixtral": {"intermediate_size": 64, "num_local_experts": 2, "num_key_value_heads": 2},
    "bert": {"intermediate_size": 128, "is_decoder": True},
}
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def saved(folder, kind="llama"):
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def coded(model):
    return [name for name, x in model.named_parameters() if type(x) is CodedWeight]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("while_loading", [False, True])
def test_convert_save_and_load(kind, while_loading, tmp_path):
    want = saved(tmp_path / "float", kind)(IDS).logits
    options = {"quantization_config": Attn8Config()} if while_loading else {}
    model = load(tmp_path / "float", **options)
    got = (model if while_loading else attn8.convert(model))(IDS).logits
    assert 0 < relative_error(got, want) < 0.04
    model.save_pretrained(tmp_path / "coded", max_shard_size="40KB")
    again = load(tmp_path / "coded")
    assert torch.equal(again(IDS).logits, got)
    assert coded(again) == coded(model)
    assert type(again.get_output_embeddings().weight) is CodedWeight
    assert attn8.stats(again).linear == attn8.stats(model).linear > 4
    assert again.to(torch.bfloat16).float().dtype == torch.float32
    attn8.remove(again).save_pretrained(tmp_path / "decoded")
    assert "attn8" not in (tmp_path / "decoded" / "config.json").read_text()
    assert relative_error(load(tmp_path / "decoded")(IDS).logits, want) < 0.04


def test_options_are_stored_and_hold_under_another_class(tmp_path):
    saved(tmp_path / "float")
    settings = Attn8Config(skip="model.layers.0.mlp", precision="exact")
    load(tmp_path / "float", quantization_config=settings).save_pretrained(tmp_path / "coded")
    model = transformers.AutoModel.from_pretrained(tmp_path / "coded", dtype=torch.bfloat16)
    with attn8.record() as calls:
        assert model(IDS)[0].dtype == torch.bfloat16
    assert not any("mlp" in name for name in [*coded(model), *(x.module for x in calls)])
    assert attn8.stats(model).reasons == {"exact by choice": 1}
    with pytest.raises(ValueError, match="matches no module"):
        load(tmp_path / "float", quantization_config=Attn8Config(skip="nothing"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 192}, "has shape"),
        ({"quantization_config": {"quant_method": "attn8", "version": 99}}, "upgrade attn8"),
    ],
)
def test_a_checkpoint_that_does_not_fit_gets_a_clear_error(change, message, tmp_path):
    attn8.convert(saved(tmp_path)).save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_without_attn8_a_checkpoint_raises(tmp_path):
    attn8.convert(saved(tmp_path / "text")).save_pretrained(tmp_path / "text")
    attn8.convert(flux()).save_pretrained(tmp_path / "flux")
    program = """
import diffusers, pytest, transformers
pytest.raises(RuntimeError, transformers.AutoModel.from_pretrained, "text")
pytest.raises(ValueError, diffusers.FluxTransformer2DModel.from_pretrained, "flux")
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(
    "order",
    [
        "attn8, diffusers, transformers",
        "transformers.modeling_utils, diffusers.models.modeling_utils, diffusers, attn8",
    ],
)
def test_importing_attn8_is_enough(order, tmp_path):
    attn8.convert(saved(tmp_path / "text")).save_pretrained(tmp_path / "text")
    attn8.convert(flux()).save_pretrained(tmp_path / "flux")
    program = f"""
import {order}
attn8.stats(transformers.AutoModel.from_pretrained("text"))
attn8.stats(diffusers.FluxTransformer2DModel.from_pretrained("flux"))
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0


PARTS = {
    "the body": lambda x: attn8.convert(x.model),
    "a block": lambda x: attn8.convert(x.model.layers[0], skip="mlp.up_proj"),
    "a layer": lambda x: attn8.convert(x.model.layers[0].mlp.down_proj),
    "all but a removed part": lambda x: attn8.remove(attn8.convert(x).model.layers[0].mlp),
}


@pytest.mark.filterwarnings("ignore:attn8 is idle")
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_a_model_of_which_a_part_was_converted_loads_as_it_was(part, kind, tmp_path):
    PARTS[part](model := saved(tmp_path / "float", kind))
    model.save_pretrained(tmp_path / "coded")
    again = load(tmp_path / "coded")
    assert relative_error(again(IDS).logits, model(IDS).logits) < 0.003
    assert attn8.stats(again).linear == attn8.stats(model).linear
    again.save_pretrained(tmp_path / "twice")
    assert coded(again) == coded(load(tmp_path / "twice")) == coded(model) != []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["tipsv2_text_model", "vit", "llava"])
def test_keys_that_transformers_would_rename_load(kind, tmp_path):
    if kind not in tiny.kinds():
        pytest.skip("this transformers lacks it")
    name, changes, inputs = tiny.find(kind)
    attn8.convert(model := tiny.build(kind, name, changes)).save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path)
    assert coded(again) == coded(model) != []
    assert torch.equal(again(**inputs)[0], model(**inputs)[0])


@pytest.mark.parametrize("is_stored", [False, True])
def test_device_map_counts_the_codes_and_refuses_the_disk(is_stored, tmp_path):
    model, options = saved(tmp_path, "qwen2"), {"quantization_config": Attn8Config()}
    floats = model.get_memory_footprint()
    size = attn8.convert(model).get_memory_footprint()
    assert (
        size == sum(x.nbytes for x in (*model.state_dict().values(), *model.buffers())) < floats / 3
    )
    if is_stored:
        model.save_pretrained(tmp_path)
    options = {"offload_folder": tmp_path / "spill"} | ({} if is_stored else options)
    again = load(tmp_path, device_map="auto", max_memory={"cpu": 2 * size}, **options)
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    for more in (
        {"max_memory": {"cpu": size // 2}},
        {"device_map": {"model": "cpu", "lm_head": "disk"}},
    ):
        with pytest.raises(ValueError, match="attn8 cannot offload"):
            load(tmp_path, **{"device_map": "auto"} | options | more)


def flux():
    return diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, attention_head_dim=64, num_attention_heads=2,
        joint_attention_dim=64, pooled_projection_dim=64, axes_dims_rope=(16, 24, 24),
    ).eval()  # fmt: skip


def step(model):
    image, text = torch.randn(2, 1, 8, 64, generator=torch.Generator().manual_seed(0))
    ids = torch.zeros(8, 3)
    return model(image, text, text[:, 0], torch.ones(1), ids, ids).sample


@pytest.mark.parametrize("while_loading", [False, True])
def test_diffusers_converts_saves_and_loads(while_loading, tmp_path):
    (model := flux()).save_pretrained(tmp_path / "float")
    want, settings = step(model), attn8.integrations.diffusers.Attn8Config(skip="x_embedder")
    if while_loading:
        model = type(model).from_pretrained(tmp_path / "float", quantization_config=settings)
    else:
        attn8.convert(model, skip="x_embedder")
    assert 0 < relative_error(step(model), want) < 0.03
    model.save_pretrained(tmp_path / "coded", max_shard_size="200KB")
    again = type(model).from_pretrained(tmp_path / "coded")
    assert torch.equal(step(again), step(model))
    assert coded(again) == coded(model)
    assert "x_embedder.weight" not in coded(again)
    assert again.to(torch.bfloat16).dtype == torch.bfloat16
    assert "quantization_config" not in attn8.remove(again).config


@pytest.mark.parametrize("kind", ["block_level", "leaf_level"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_diffusers_offloads_groups(kind, on_disk, tmp_path):
    # Hooks on the leaves keep blocks from fusing, which rounds differently.
    with blocks.unfused() if kind == "leaf_level" else contextlib.nullcontext():
        want = step(model := attn8.convert(flux()))
    options = {"offload_to_disk_path": str(tmp_path)} if on_disk else {}
    model.enable_group_offload("cpu", offload_type=kind, num_blocks_per_group=1, **options)
    assert torch.equal(step(model), want)
    assert torch.equal(step(model), want)


@pytest.mark.parametrize("is_stored", [False, True])
def test_from_single_file_honours_the_config(is_stored, tmp_path):
    (model := flux()).save_pretrained(tmp_path / "float")
    attn8.convert(model).save_pretrained(tmp_path / "coded")
    file = tmp_path / ("coded" if is_stored else "float") / "diffusion_pytorch_model.safetensors"
    options = {"config": str(tmp_path / "float")}
    settings = attn8.integrations.diffusers.Attn8Config()
    again = type(model).from_single_file(str(file), quantization_config=settings, **options)
    assert coded(again) == coded(model)
    assert torch.equal(step(again), step(model))


def test_diffusers_counts_the_codes_and_refuses_the_disk(tmp_path):
    floats = (model := flux()).get_memory_footprint()
    attn8.convert(model).save_pretrained(tmp_path)
    size = model.get_memory_footprint()
    assert size == sum(x.nbytes for x in model.state_dict().values())
    options = {"device_map": "sequential", "offload_folder": tmp_path / "spill"}
    again = type(model).from_pretrained(tmp_path, max_memory={"cpu": 2 * size}, **options)
    assert (torch.equal(step(again), step(model)), size < floats / 3) == (True, True)
    with pytest.raises(ValueError, match="attn8 cannot offload"):
        type(model).from_pretrained(tmp_path, max_memory={"cpu": size // 2}, **options)


def test_joined_projections_stay_in_8_bits():
    want = step(plain := flux())
    attn8.convert(plain).fuse_qkv_projections()
    joined = [name for name, _ in plain.named_parameters() if name.endswith("qkv.weight")]
    assert {plain.state_dict()[name].dtype for name in joined} == {torch.uint8}
    with attn8.record() as calls:
        assert relative_error(step(plain), want) < 0.03
    assert sum(x.module.endswith("qkv") and x.backend == "cpu" for x in calls) == len(joined) == 3


def test_a_part_of_a_diffusers_model_loads(tmp_path):
    attn8.convert((model := flux()).transformer_blocks[0])
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path)
    assert relative_error(step(again), step(model)) < 0.003
    assert (coded(again), attn8.stats(again).linear) == (coded(model), attn8.stats(model).linear)


def convert(*arguments):
    return CliRunner().invoke(app, ["convert", *map(str, arguments)], catch_exceptions=False)


def test_the_command_keeps_the_other_files_and_gives_the_sizes(tmp_path):
    want = attn8.convert(saved(tmp_path / "float"))(IDS).logits
    (tmp_path / "float" / "1_Pooling").mkdir()
    (tmp_path / "float" / "1_Pooling" / "config.json").write_text("{}")
    assert "before" in convert(tmp_path / "float", tmp_path / "out").output
    assert torch.equal(load(tmp_path / "out")(IDS).logits, want)
    assert (tmp_path / "out" / "1_Pooling" / "config.json").is_file()
    with pytest.raises(ValueError, match="already quantized"):
        convert(tmp_path / "out", tmp_path / "twice")


def test_the_command_rewrites_a_checkpoint_of_format_1(tmp_path):
    old = Path(__file__).parents[1] / "data" / "checkpoint-v1"
    with pytest.raises(ValueError, match="leave out --precision"):
        convert(old, tmp_path / "new", "--precision", "auto")
    convert(old, tmp_path / "new")
    settings = [
        json.loads((x / "config.json").read_text())["quantization_config"]
        for x in (old, tmp_path / "new")
    ]
    assert settings[0] | {"version": 2, "bits": 8} == settings[1]
    before, after = (load(x).state_dict() for x in (old, tmp_path / "new"))
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert len({(x / "model.safetensors").stat().st_size for x in (old, tmp_path / "new")}) == 2


def test_the_command_converts_a_pipelines_denoiser(tmp_path):
    (model := flux()).save_pretrained(tmp_path / "float" / "transformer")
    (tmp_path / "float" / "model_index.json").write_text("{}")
    convert(tmp_path / "float", tmp_path / "out")
    again = type(model).from_pretrained(tmp_path / "out", subfolder="transformer")
    assert torch.equal(step(again), step(attn8.convert(model)))


@pytest.mark.parametrize("out", ["float", "float/inner", "link", "out/../float", "interrupted"])
def test_the_command_loses_nothing_and_leaves_nothing(out, tmp_path, monkeypatch):
    saved(tmp_path / "float")
    (tmp_path / "link").symlink_to(tmp_path / "float")
    before = {x: x.is_file() and x.read_bytes() for x in tmp_path.rglob("*")}

    def fill_the_disk(self, folder, **_):
        (folder / "model.safetensors").write_text("half")
        raise OSError("no space left")

    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", fill_the_disk)
    with pytest.raises(OSError if out == "interrupted" else ValueError):
        convert(tmp_path / "float", tmp_path / out)
    assert {x: x.is_file() and x.read_bytes() for x in tmp_path.rglob("*")} == before

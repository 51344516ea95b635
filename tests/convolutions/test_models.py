"""convolutions=True on models and pipelines: what it covers, stores and gives back."""

import copy
import pickle

import diffusers
import peft
import pytest
import torch
import transformers
from torch import nn

import attn8
import attn8.integrations.diffusers
import attn8.integrations.transformers
from attn8.numerics.metrics import relative_error
from attn8.weights.coded import CodedWeight
from commands import attn8_command
from models import needs_jit_trace, needs_tuned_kernel

pytestmark = needs_tuned_kernel

X = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


class Causal(nn.Conv2d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (2, 0, 2, 0)))


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 64, 3), nn.GroupNorm(4, 64), nn.SiLU(), nn.Conv2d(64, 70, 3, padding=1),
        nn.BatchNorm2d(70), nn.ReLU(True), Causal(70, 64, 3), nn.Conv2d(64, 64, 3, groups=64),
        nn.ConvTranspose2d(64, 8, 2), nn.Flatten(2), nn.Conv1d(8, 64, 1), nn.Conv1d(64, 64, 3, 2),
    ).eval()  # fmt: skip


def coded(model):
    return [name for name, x in model.named_parameters() if type(x) is CodedWeight]


def converted():
    return attn8.convert(network(), convolutions=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", [attn8.apply, attn8.convert])
def test_it_covers_subclasses_and_says_what_stays_float(change):
    model = change(network(), convolutions=True)
    assert 0.001 < relative_error(model(X), network()(X)) < 0.02
    counts = attn8.stats(model)
    assert (counts.convolutions, "3 convolutions in 8 bits" in str(counts)) == (3, True)
    reasons = {"too narrow", "a depthwise or grouped convolution", "a transposed convolution"}
    assert counts.float_weights.keys() == reasons
    assert relative_error(attn8.remove(model)(X), network()(X)) < 0.02
    assert not coded(model)
    assert not any("forward" in vars(x) for x in model.modules())


def test_it_is_off_by_default_and_can_be_skipped():
    assert coded(attn8.convert(network())) == []
    assert coded(attn8.convert(network(), convolutions=True, skip="6")) == ["3.weight", "11.weight"]
    with pytest.raises(TypeError, match="convolutions"):
        attn8.apply(network(), convolutions="yes")


def test_a_write_to_float_weights_is_seen():
    model, plain = attn8.apply(network(), convolutions=True), network()
    model(X)
    for own in (model, plain):
        own[3].weight.data.mul_(-2)
    assert relative_error(model(X), plain(X)) < 0.02


def test_it_is_copied_stored_and_exported():
    model, other = converted(), converted()
    want = model(X)
    other[3].weight.mul_(2)
    other.load_state_dict(model.state_dict())
    assert len(model.state_dict()["3.weight"]) < 0.4 * 4 * model[3].weight.numel()
    for own in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert (torch.equal(own(X), want), coded(own)) == (True, coded(model))
    program = torch.export.export(model, (X,))
    assert str(program.graph).count("attn8.convolution") == 3
    assert relative_error(program.module()(X), want) < 2e-3


@pytest.mark.parametrize("change", [attn8.apply, attn8.convert])
def test_it_compiles_whole(change):
    torch.compiler.reset()
    model = change(network(), convolutions=True)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for x in (X, torch.randn(3, 3, 20, 18)):
        with attn8.record() as calls:
            got = compiled(x)
        assert (relative_error(got, model(x)) < 2e-3, [x.backend for x in calls]) == (
            True,
            ["cpu"] * 3,
        )


@needs_jit_trace
def test_a_trace_that_would_lose_the_weights_raises():
    with pytest.raises(RuntimeError, match="cannot hold a weight"):
        torch.jit.trace(converted(), X)


@pytest.mark.parametrize("change", [attn8.apply, attn8.convert])
def test_a_model_moves_to_another_type_and_layout(change):
    model = change(nn.Sequential(*network()[:8]), convolutions=True, backend="cpu")
    want = model(X)
    model.to(torch.bfloat16, memory_format=torch.channels_last)
    assert relative_error(model(X.bfloat16()), want) < 0.03
    assert attn8.stats(model).convolutions == 4


def test_autocast():
    with torch.autocast("cpu"):
        got, want = converted()(X), network()(X)
    assert (got.dtype, relative_error(got, want) < 0.03) == (want.dtype, True)


def test_a_signals_weight_is_not_taken_for_experts():
    state, name = converted().state_dict(), "11.weight"
    assert (converted()[11].weight.form.experts, converted()[11].weight.shape) == (0, (64, 64, 3))
    with pytest.raises(ValueError, match="has shape"):
        converted().load_state_dict(state | {name: state["3.weight"]})
    state[name][-200:] = 255
    with pytest.raises(ValueError, match="damaged"):
        converted().load_state_dict(state)


@pytest.mark.filterwarnings("ignore:attn8 is idle")
def test_a_lora_trains_merges_and_unmerges():
    model = converted()
    before = copy.deepcopy(model.state_dict())
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["3", "11"]))
    want = model(X)
    with torch.enable_grad():
        model(X).sum().backward()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            assert weight.grad.any()
            weight.normal_(std=0.1)
    adapted = model(X)
    model.merge_adapter()
    assert relative_error(model(X) - want, adapted - want) < 0.2
    assert len(coded(model)) == 3
    model.unmerge_adapter()
    after = model.unload().state_dict()
    assert all(torch.equal(after[name], x) for name, x in before.items())


def vae():
    torch.manual_seed(0)
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    return diffusers.AutoencoderKL(block_out_channels=(64, 64), sample_size=32, **blocks).eval()


def pipeline():
    blocks = {
        "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
        "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
    }
    autoencoder = diffusers.VQModel(block_out_channels=[64])
    unet = diffusers.UNet2DModel(16, block_out_channels=(64, 64), layers_per_block=1, **blocks)
    made = diffusers.LDMPipeline(autoencoder.eval(), unet.eval(), diffusers.DDIMScheduler())
    made.set_progress_bar_config(disable=True)
    return made


def paint(pipe):
    generator = torch.Generator().manual_seed(0)
    return torch.tensor(pipe(generator=generator, num_inference_steps=1, output_type="np").images)


@pytest.mark.parametrize("change", [attn8.apply, attn8.convert])
def test_a_pipeline_includes_its_vae_only_with_this_option(change):
    pipe = pipeline()
    change(pipe)
    assert "_attn8" not in vars(pipe.vqvae)
    change(pipe, convolutions=True)
    with attn8.record() as calls:
        paint(pipe)
    assert {x.module.partition(".")[0] for x in calls if x.kind == "convolution"} == {
        "unet",
        "vqvae",
    }
    assert attn8.stats(pipe).convolutions > attn8.stats(pipe.unet).convolutions > 0
    attn8.remove(pipe)
    assert (coded(pipe.vqvae), "_attn8" in vars(pipe.vqvae)) == ([], False)


def test_tiled_decoding_is_as_accurate_at_the_seams():
    plain, latent = vae(), torch.randn(1, 4, 28, 28)
    plain.enable_tiling()
    model = attn8.convert(copy.deepcopy(plain), convolutions=True)
    errors = (model.decode(latent)[0] - plain.decode(latent)[0]).square().mean((0, 1, 2)).sqrt()
    assert errors.max() < 1.8 * errors.median() < 0.02


def test_an_image_that_attention_has_made_plain_is_doubled_as_it_is_read(monkeypatch):
    unet = attn8.convert(pipeline().unet, convolutions=True, backend="cpu")
    monkeypatch.delattr(torch._C._nn, "upsample_nearest2d")
    assert unet(X, 5).sample.isfinite().all()


def test_a_video_decoder():
    plain = diffusers.AutoencoderKLWan(
        32, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[True]
    ).eval()
    model, latent = (
        attn8.convert(copy.deepcopy(plain), convolutions=True),
        torch.randn(1, 16, 3, 6, 6),
    )
    assert 0.002 < relative_error(model.decode(latent)[0], plain.decode(latent)[0]) < 0.04


def resnet():
    config = transformers.ResNetConfig(hidden_sizes=[128, 256], depths=[1, 1])
    return transformers.ResNetModel(config).eval()


@pytest.mark.parametrize(("build", "host"), [(vae, "diffusers"), (resnet, "transformers")])
def test_a_checkpoint_is_the_same_by_every_way(tmp_path, build, host):
    (plain := build()).save_pretrained(source := tmp_path / "float")
    load, settings = type(plain).from_pretrained, getattr(attn8.integrations, host).Attn8Config
    want = attn8.convert(load(source), convolutions=True)
    want.save_pretrained(tmp_path / "saved")
    assert attn8_command("convert", source, tmp_path / "converted", "--convolutions") == 0
    models = [load(tmp_path / "saved"), load(tmp_path / "converted")]
    for model in (*models, load(source, quantization_config=settings(convolutions=True))):
        assert coded(model) == coded(want) != []
        assert torch.equal(model(X)[0], want(X)[0])


def test_the_command_converts_a_pipelines_vae(tmp_path):
    pipeline().save_pretrained(tmp_path / "float")
    assert attn8_command("convert", tmp_path / "float", tmp_path / "coded", "--convolutions") == 0
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "coded")
    paint(pipe)
    assert attn8.stats(pipe.vqvae).convolutions > 0


def test_check_tries_it_and_leaves_the_pipeline_as_it_was():
    pipe = pipeline()
    weights = [*pipe.vqvae.parameters()]
    found = str(attn8.check(pipe, paint))
    assert "attn8.convert(model, convolutions=True)" in found
    assert all(a is b for a, b in zip(pipe.vqvae.parameters(), weights, strict=True))
    assert "_attn8" not in vars(pipe.vqvae)


def test_eval_images_compares_it(tmp_path):
    pipeline().save_pretrained(tmp_path / "float")
    options = (
        "--test",
        "convolutions",
        "--steps",
        "1",
        "--num-prompts",
        "1",
        "--out",
        tmp_path / "out",
    )
    assert attn8_command("eval", "images", "--model", tmp_path / "float", *options) == 0
    assert (tmp_path / "out" / "images" / "0000-convolutions.png").exists()

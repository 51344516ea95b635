import copy

import diffusers
import pytest
import torch

import attn8
import attn8.integrations.diffusers
from attn8.numerics.metrics import relative_error
from models import check_apply, flux_inputs, tiny_flux


def test_flux():
    model, inputs = tiny_flux(), flux_inputs()
    assert len(check_apply(model, lambda: model(**inputs).sample)) == 2


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_the_backend_named_attn8_runs_alone_or_as_apply_says(compiled, monkeypatch):
    # diffusers 0.40 also makes it the default of the process.
    registry = diffusers.models.attention_dispatch._AttentionBackendRegistry
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)
    model, inputs = tiny_flux(), flux_inputs()
    want = model(**inputs).sample
    model.set_attention_backend("attn8")

    def precisions(model):
        torch.compiler.reset()
        run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        with attn8.record() as calls:
            assert relative_error(run(**inputs).sample, want) < 0.01
        return [call.precision for call in calls]

    assert len(precisions(copy.deepcopy(model))) == 2
    attn8.apply(model, precision="int16", backend="cpu", skip="single_transformer_blocks.*")
    assert [x for x in precisions(model) if x != "exact"] == ["int16"]


def test_wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, in_channels=4, out_channels=4, text_dim=16,
        freq_dim=32, ffn_dim=32, num_layers=1, rope_max_seq_len=32,
    ).eval()  # fmt: skip
    inputs = torch.randn(1, 4, 2, 16, 16), torch.tensor([3]), torch.randn(1, 12, 16)
    assert len(check_apply(model, lambda: model(*inputs).sample)) == 2


def test_unet_with_a_text_mask():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32), layers_per_block=1, cross_attention_dim=16,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    ).eval()  # fmt: skip
    inputs, mask = (torch.randn(1, 4, 16, 16), 5, torch.randn(1, 9, 16)), torch.arange(9)[None] < 4
    check_apply(model, lambda: model(*inputs, encoder_attention_mask=mask).sample)


@torch.no_grad()
def test_a_pipelines_vae_stays_exact_unless_it_is_applied_itself():
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), latent_channels=1).eval()
    pipeline = diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), vae, None, None, None, None, tiny_flux()
    )
    pixels = torch.randn(1, 3, 16, 16)
    with attn8.record() as calls:
        attn8.apply(pipeline).vae.encode(pixels)
        pipeline.transformer(**flux_inputs())
    assert [call.module for call in calls] == [
        "transformer.transformer_blocks.0.attn",
        "transformer.single_transformer_blocks.0.attn",
    ]
    check_apply(vae, lambda: vae.encode(pixels).latent_dist.mean)


@pytest.mark.pretrained
def test_ddpm():
    pipeline = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")

    def image():
        generator = torch.Generator().manual_seed(0)
        return torch.tensor(
            pipeline(generator=generator, num_inference_steps=2, output_type="np").images
        )

    check_apply(pipeline, image)

"""Nodes that the check puts into a ComfyUI server: tiny models, a rival override, and a sampler."""

import warnings
import weakref

import comfy.model_patcher
import comfy.sample
import comfy.supported_models
import torch
from comfy.ldm.modules import attention

import attn8

CPU = torch.device("cpu")
WIDTH = 96  # PixArt divides by zero on a latent that is small both ways.
CONFIGS = {
    "flux": (
        comfy.supported_models.FluxSchnell,
        {"image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2}
        | {"vec_in_dim": 32, "context_in_dim": 32, "hidden_size": 256, "mlp_ratio": 2.0}
        | {"num_heads": 4, "depth": 1, "depth_single_blocks": 1, "axes_dim": [16, 24, 24]}
        | {"theta": 10000, "qkv_bias": True, "guidance_embed": False, "txt_ids_dims": []},
    ),
    "pixart": (
        comfy.supported_models.PixArtSigma,
        {"image_model": "pixart_sigma", "in_channels": 4, "patch_size": 2, "hidden_size": 256}
        | {"num_heads": 4, "depth": 2, "caption_channels": 32, "micro_condition": False},
    ),
}


class TinyModel:
    RETURN_TYPES, FUNCTION = ("MODEL",), "build"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"kind": (list(CONFIGS),)}}

    def build(self, kind):
        family, settings = CONFIGS[kind]
        config = family(dict(settings))
        config.set_inference_dtype(torch.float32, None)
        model = config.get_model({}, device=CPU)
        generator = torch.Generator().manual_seed(0)
        for name, x in model.diffusion_model.state_dict().items():
            noise = torch.randn(x.shape, generator=generator)
            x.copy_(noise / x[0].numel() ** 0.5 if x.ndim > 1 else noise / 50 + ("norm" in name))
        return (comfy.model_patcher.ModelPatcher(model, CPU, CPU),)


class Rival:
    """Overrides of the kinds that other nodes set."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "kind": (["doubles", "ignores", "chooses"],)}}

    def patch(self, model, kind):
        model = model.clone()
        options = model.model_options["transformer_options"]
        if kind == "chooses":
            model.set_model_optimized_attention(attention.attention_basic)
        elif kind == "doubles":
            options["optimized_attention_override"] = lambda own, *a, **k: 2 * own(*a, **k)
        else:
            options["optimized_attention_override"] = lambda _, *a, **k: attention.attention_basic(
                *a, **k
            )
        return (model,)


def sample(model, height):
    generator = torch.Generator().manual_seed(1)
    channels = model.model.latent_format.latent_channels
    noise = torch.randn(1, channels, height, WIDTH, generator=generator)
    text = torch.randn(1, 24, 32, generator=generator)
    prompt = [[text, {"pooled_output": text[:, 0]}]]
    return comfy.sample.sample(
        model, noise, 2, 1.0, "euler", "simple", prompt, prompt, 0 * noise, disable_pbar=True
    )


def consume(model, tokens):
    """Calls attention as the models do that hand their tensors over."""
    tensors = [torch.randn(1, 4, tokens, 64) for _ in range(3)]
    want, alive = attention.attention_basic(*tensors, 4, skip_reshape=True), []
    references = [weakref.ref(x) for x in tensors]
    containers = [attention.AttentionTensorContainer(tensors.pop(0)) for _ in range(3)]
    run = attn8.Prepared.run

    def watched(prepared):
        alive.extend(reference() is not None for reference in references)
        return run(prepared)

    try:
        attn8.Prepared.run = watched
        options = model.model_options["transformer_options"]
        got = attention.optimized_attention(
            *containers, 4, skip_reshape=True, transformer_options=options
        )
    finally:
        attn8.Prepared.run = run
    return {"error": float((got - want).norm() / want.norm()), "alive": alive}


class Compare:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "compare", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "reference": ("MODEL",), "height": ("INT", {})}}

    def compare(self, model, reference, height):
        own = attention.optimized_attention
        with attn8.record() as calls, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            got = sample(model, height)
        with attn8.record() as strays:
            want = sample(reference, height)
        report = {
            "error": float((got - want).norm() / want.norm()),
            "kernel_calls": sum(call.backend == "cpu" for call in calls),
            "warnings": [str(x.message) for x in warned if "attn8" in str(x.message)],
            "leaves_a_trace": bool(strays) or attention.optimized_attention is not own,
            "containers": consume(model, height * WIDTH // 4),
        }
        return {"ui": {"report": [report]}}


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (TinyModel, Rival, Compare)}

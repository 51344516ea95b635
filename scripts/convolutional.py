"""Measures the table of docs/convolutions.md. Usage: convolutional.py [WORD...]

It runs the jobs whose names hold any of the words. `pip install '.[peers]'` gives OpenVINO.
"""

import copy
import logging
import operator
import sys
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from headline import ROUNDS, timed

import attn8
from attn8.lab.measure.models import load_model
from attn8.lab.measure.peers import UnavailableError
from attn8.lab.measure.runtimes import OpenVinoInt8
from attn8.lab.measure.samples import load_photograph, sample_inputs
from attn8.numerics.metrics import relative_error
from attn8.timing import alternate, speedup


class Job(NamedTuple):
    model: Any
    inputs: dict[str, Any]
    has_peer: bool = False


def photograph(size: int) -> torch.Tensor:
    pixels = torch.frombuffer(bytearray(load_photograph(None, size).tobytes()), dtype=torch.uint8)
    return (pixels.view(1, size, size, 3).permute(0, 3, 1, 2) / 127.5 - 1).contiguous()


def decoding(vae: Any, latent: torch.Tensor, has_peer: bool = False) -> Job:
    kind = type("Decoding", (type(vae),), {"forward": lambda self, z: self.decode(z)[:1]})
    vae.__class__ = kind
    return Job(vae, {"z": latent}, has_peer)


def vae() -> Job:
    model = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    return decoding(model, model.encode(photograph(256)).latent_dist.mean, True)


def ddpm() -> Job:
    noisy = 0.7 * photograph(32) + 0.7 * torch.randn(8, 3, 32, 32)
    model = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    return Job(model, {"sample": noisy, "timestep": 250})


def unet() -> Job:
    model = diffusers.UNet2DConditionModel(
        cross_attention_dim=768, layers_per_block=1, block_out_channels=(320, 640, 1280),
        down_block_types=["CrossAttnDownBlock2D"] * 3, up_block_types=["CrossAttnUpBlock2D"] * 3,
    )  # fmt: skip
    inputs = {"sample": torch.randn(1, 4, 48, 48), "encoder_hidden_states": torch.randn(1, 77, 768)}
    return Job(model, inputs | {"timestep": 500})


def resnet() -> Job:
    model = load_model(transformers.AutoModel, "microsoft/resnet-50")
    return Job(model, {"pixel_values": photograph(224).repeat(4, 1, 1, 1)}, True)


def detr() -> Job:
    """Random weights, since the pretrained backbone needs timm and torchvision."""
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig())
    return Job(transformers.DetrModel(config), {"pixel_values": photograph(640)})


def speech(name: str = "facebook/wav2vec2-base-960h") -> Job:
    model = load_model(transformers.AutoModelForCTC, name)
    return Job(model, sample_inputs(model, name, None, None))


JOBS = {
    "Stable Diffusion's VAE": vae,
    "A UNet of its widths": unet,
    "DDPM": ddpm,
    "Wan's VAE": lambda: decoding(diffusers.AutoencoderKLWan(), torch.randn(1, 16, 2, 12, 12)),
    "ResNet-50": resnet,
    "DETR": detr,
    "wav2vec2": speech,
}


def measure(title: str, job: Job) -> None:
    plain, inputs = job.model.eval(), job.inputs
    models = {
        "float32": plain,
        "convert": attn8.convert(copy.deepcopy(plain)),
        "convolutions": attn8.convert(copy.deepcopy(plain), convolutions=True),
    }
    try:
        models |= {"OpenVINO": OpenVinoInt8(plain, inputs, False)} if job.has_peer else {}
    except UnavailableError as error:
        print(f"{title}: no OpenVINO, since {error}")
    for weight in (x for x in plain.parameters() if x.ndim == 4):  # PyTorch's faster layout.
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    calls = {name: partial(x, **inputs) for name, x in models.items()}
    halves = {
        k: x.bfloat16() for k, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()
    }
    calls["bfloat16"] = partial(copy.deepcopy(plain).bfloat16(), **inputs | halves)
    want = calls["float32"]()[0]
    seconds = alternate({name: timed(x) for name, x in calls.items()}, ROUNDS, operator.call)
    print(f"{title}: {1e3 * median(seconds['float32']):.4g} ms")
    for name in [*calls][1:]:
        ratio, error = (
            speedup(seconds["float32"], seconds[name]),
            relative_error(calls[name]()[0], want),
        )
        print(f"  {name}: {ratio:.2f}x, error {error:.2%}", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with torch.no_grad():
        for title in (x for x in JOBS if any(word in x for word in sys.argv[1:] or [""])):
            torch.manual_seed(0)
            measure(title, JOBS[title]())

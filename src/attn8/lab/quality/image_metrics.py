"""Distances between two images, each [height, width, 3] from 0 to 1."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from skimage.metrics import structural_similarity

from attn8.lab.measure.media import as_pixels
from attn8.lab.quality.demo import load_dinov2

Metric = Callable[[Any, Any], float]
_IDENTICAL_DB = 100.0


def as_image(pixels: Any) -> Image.Image:
    return Image.fromarray((255 * np.nan_to_num(pixels).clip(0, 1)).round().astype(np.uint8))


def _psnr(got: Any, want: Any) -> float:
    return -10 * math.log10(max(float(np.mean((got - want) ** 2)), 10 ** (-_IDENTICAL_DB / 10)))


def _ssim(got: Any, want: Any) -> float:
    return float(structural_similarity(got, want, data_range=1, channel_axis=-1))


def load_lpips() -> Metric:
    from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

    distance = LearnedPerceptualImagePatchSimilarity(net_type="vgg", normalize=True)

    def at_512(pixels: Any) -> torch.Tensor:
        resized = as_image(pixels).resize((512, 512), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(resized)).permute(2, 0, 1)[None] / 255

    return lambda got, want: float(distance(at_512(got), at_512(want)))


def _load_dinov2() -> Metric:
    model = load_dinov2()

    def embed(pixels: Any) -> Any:
        return model(
            as_pixels(as_image(pixels).resize((224, 224), Image.Resampling.BICUBIC))
        ).pooler_output

    return lambda got, want: max(
        0.0, 1 - float(torch.cosine_similarity(embed(got).double(), embed(want).double()))
    )


def load_metrics() -> tuple[dict[str, Metric], list[str]]:
    """Those that load, and a line for each that does not."""
    metrics: dict[str, Metric] = {"psnr": _psnr, "ssim": _ssim}
    missing = []
    for name, load in (("lpips", load_lpips), ("dinov2_distance", _load_dinov2)):
        try:
            metrics[name] = load()
        except (
            Exception
        ) as error:  # A missing package, a broken one, or no network for the weights.
            hint = " (it needs the lpips extra and VGG's weights)" if name == "lpips" else ""
            missing.append(f"{name} is missing{hint}: {str(error).strip().splitlines()[0]}")
    return metrics, missing

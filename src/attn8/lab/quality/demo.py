"""DINOv2 on one photograph, with and without attn8."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageDraw
from torch.overrides import TorchFunctionMode

from attn8.dispatch.record import Calls, record
from attn8.hosts.enabled import enabled
from attn8.lab.measure.media import as_pixels, as_png
from attn8.lab.measure.models import load_model
from attn8.spec.files import write_atomically
from attn8.timing import alternate, time_call

MODEL = "facebook/dinov2-small"
PATCH = 14
_PANEL = 448


@dataclass
class Comparison:
    """Each dictionary has the keys "pytorch" and "attn8"."""

    model_seconds: dict[str, list[float]]
    attention_seconds: dict[str, list[float]]
    features: dict[str, torch.Tensor]  # [1 + patches, channels]
    calls: Calls


class _AttentionClock(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seconds = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.seconds += time.perf_counter() - start
        return result


def load_dinov2() -> Any:
    return load_model(transformers.AutoModel, MODEL, attn_implementation="sdpa")


@torch.inference_mode()
def compare(
    model: Any, image: Image.Image, rounds: int, advance: Callable[[], object]
) -> Comparison:
    pixels = as_pixels(image)
    features: dict[str, torch.Tensor] = {}
    attention_seconds: dict[str, list[float]] = {"pytorch": [], "attn8": []}

    def run(name: str) -> None:
        with _AttentionClock() as clock:
            features[name] = model(pixels).last_hidden_state[0]
        attention_seconds[name].append(clock.seconds)

    def run_with_attn8() -> None:
        with enabled():
            run("attn8")

    def measure(arm: Callable[[], None]) -> float:
        seconds = time_call(arm)
        advance()
        return seconds

    model(pixels[..., : 16 * PATCH, : 16 * PATCH])  # Pages the weights in.
    with record() as calls:
        seconds = alternate(
            {"pytorch": lambda: run("pytorch"), "attn8": run_with_attn8}, rounds, measure
        )
    return Comparison(seconds, attention_seconds, features, calls)


def save_feature_maps(image: Image.Image, features: dict[str, torch.Tensor], path: Path) -> None:
    """Colours each patch by the three main components of PyTorch's features, in both panels."""
    reference = features["pytorch"][1:]
    mean = reference.mean(0)
    components = torch.linalg.svd(reference - mean, full_matrices=False).Vh[:3].T
    low, high = ((reference - mean) @ components).quantile(torch.tensor([0.01, 0.99]), dim=0)
    side = image.width // PATCH

    panels = {"input": image.resize((_PANEL, _PANEL))}
    for name, rows in features.items():
        colours = (((rows[1:] - mean) @ components - low) / (high - low)).nan_to_num().clamp(0, 1)
        grid = Image.frombytes(
            "RGB", (side, side), bytes((255 * colours).byte().flatten().tolist())
        )
        panels[name] = grid.resize((_PANEL, _PANEL), Image.Resampling.NEAREST)
    sheet = Image.new("RGB", (len(panels) * (_PANEL + 8) + 8, _PANEL + 44), "white")
    for index, (name, panel) in enumerate(panels.items()):
        left = 8 + index * (_PANEL + 8)
        sheet.paste(panel, (left, 36))
        ImageDraw.Draw(sheet).text((left, 8), name, fill="black", font_size=20)
    write_atomically(path, as_png(sheet))

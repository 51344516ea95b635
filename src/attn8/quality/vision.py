"""attn8 eval vision: a classifier's labels, or an encoder's embeddings."""

from pathlib import Path
from typing import Any

import skimage.data
import torch
import transformers
from PIL import Image

from attn8.measure.hub import load_pretrained
from attn8.measure.media import list_files, open_image
from attn8.measure.samples import image_inputs, load_processor
from attn8.numerics.metrics import cosine
from attn8.quality.runner import Settings, Task
from attn8.quality.text import load_model

_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")  # Public domain or CC0.


def vision_task(settings: Settings, paths: list[Path], size: int | None) -> Task:
    files = list_files(paths) if paths else []
    config = load_pretrained(transformers.AutoConfig.from_pretrained, settings.model)
    classifies = any("Classification" in name for name in config.architectures or [])
    model = load_model(
        transformers.AutoModelForImageClassification if classifies else transformers.AutoModel,
        settings,
    )
    if model.main_input_name != "pixel_values":
        raise ValueError(f"{settings.model} is no image model: it takes {model.main_input_name}")
    processor = load_processor(settings.model)

    def load(index: int) -> dict[str, Any]:
        image = (
            open_image(files[index])
            if files
            else Image.fromarray(getattr(skimage.data, _PHOTOGRAPHS[index])())
        )
        return image_inputs(model, processor, image, size)

    def run(inputs: dict[str, Any]) -> Any:
        out = model(**inputs)
        return (
            out.logits
            if classifies
            else out.last_hidden_state[:, 0]
            if out.get("pooler_output") is None
            else out.pooler_output
        )

    def score(got: torch.Tensor, want: torch.Tensor) -> dict[str, float]:
        agreement = {"top1_agreement": float(got.argmax() == want.argmax())} if classifies else {}
        return agreement | {"cosine": cosine(got, want)}

    items = [str(file) for file in files] or list(_PHOTOGRAPHS)
    metrics = ["top1_agreement"] * classifies + ["cosine"]
    return Task("vision", {"size": size}, model, items, load, run, score, metrics)

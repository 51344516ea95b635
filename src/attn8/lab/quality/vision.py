"""attn8 eval vision: a classifier's labels, or an encoder's embeddings."""

from pathlib import Path
from typing import Any

import skimage.data
import torch
import transformers
from PIL import Image

from attn8.lab.measure.media import list_files, open_image
from attn8.lab.measure.models import load_config, load_model
from attn8.lab.measure.samples import image_inputs, load_processor
from attn8.lab.quality.runner import Settings, Task
from attn8.numerics.metrics import cosine

_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")  # Public domain or CC0.


def vision_task(settings: Settings, paths: list[Path], size: int | None) -> Task:
    files = list_files(paths) if paths else []
    config = load_config(settings.model)
    classifies = any("Classification" in name for name in config.architectures or [])
    kind = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    model = load_model(kind, settings.model, settings.dtype, settings.device)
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
            if out.get("pooler_output") is None or model.has_random_pooler
            else out.pooler_output
        )

    def score(got: torch.Tensor, want: torch.Tensor) -> dict[str, float]:
        agreement = {"top1_agreement": float(got.argmax() == want.argmax())} if classifies else {}
        return agreement | {"cosine": cosine(got, want)}

    items = [str(file) for file in files] or list(_PHOTOGRAPHS)
    metrics = ["top1_agreement"] * classifies + ["cosine"]
    return Task("vision", {"size": size}, model, items, load, run, score, metrics, files=files)

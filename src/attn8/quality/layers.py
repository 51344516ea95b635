"""attn8 eval layers: each attention layer's error under each precision."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers

from attn8.hosts.calibrate import calibrate, measure_layers
from attn8.measure.hub import load_pretrained
from attn8.measure.results import Result, open_result, save_result
from attn8.quality.demo import load_photograph
from attn8.quality.media import open_image
from attn8.quality.runner import Settings
from attn8.quality.text import default_text, load_model
from attn8.quality.vision import image_inputs, load_processor
from attn8.spec.files import read_text


def _inputs(model: Any, name: str, file: Path | None, length: int | None) -> dict[str, Any]:
    if model.main_input_name == "pixel_values":
        image = open_image(file) if file else load_photograph(None, 512)
        return image_inputs(model, load_processor(name), image, length)
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"{name} takes {model.main_input_name}; call attn8.calibrate with your own input"
        )
    tokenizer = load_pretrained(transformers.AutoTokenizer.from_pretrained, name)
    text = read_text(file) if file else default_text()
    tokens = tokenizer(
        text, truncation=True, max_length=length or 512, return_tensors="pt"
    ).input_ids.to(model.device)
    if not 0 < tokens.numel() <= getattr(model.config, "max_position_embeddings", math.inf):
        raise ValueError(f"{name} cannot take {tokens.numel()} tokens; change the text or --length")
    return {"input_ids": tokens} | (
        {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    )


def evaluate_layers(
    settings: Settings, file: Path | None, length: int | None, path: Path | None, fresh: bool,
    plan_path: Path | None, budget: float,
) -> Result:  # fmt: skip
    """One pass, so there is nothing to resume. The kernel runs, profitable or not."""
    model = load_model(transformers.AutoModel, settings)
    inputs = _inputs(model, settings.model, file, length)
    config = asdict(settings) | {"input": file and str(file), "length": length}
    result = open_result("eval layers", config, path, fresh)
    backend = "cpu" if torch.device(settings.device).type == "cpu" else "triton"
    for name, layer in measure_layers(
        model, lambda: model(**inputs), settings.tests, backend
    ).items():
        arms = {settings.baseline: {"seconds": layer.pop("exact")["seconds"], "metrics": {}}}
        for precision, figures in layer.items():
            metrics = {
                "error_percent": 100 * figures["error"],
                "cosine": figures["cosine"],
                "sqnr_db": -20 * math.log10(max(figures["error"], 1e-10)),
            }
            arms[precision] = {"seconds": figures["seconds"], "metrics": metrics}
        result["entries"].append({"item": name, "arms": arms})
    result["complete"] = True
    save_result(result, path)
    if plan_path is not None:
        calibrate(model, lambda: model(**inputs), budget=budget).save(plan_path)
    return result

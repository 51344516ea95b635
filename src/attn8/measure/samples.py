"""Real inputs for a transformers model, for when the user gives none."""

import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import transformers
from PIL import Image, ImageOps

from attn8.measure.hub import load_pretrained
from attn8.measure.media import open_image
from attn8.spec.files import read_text


def default_text() -> str:
    """Python's own documentation, which every installation has."""
    names = ("execmodel", "exceptions", "import", "objects", "types", "specialnames")
    return " ".join(word for name in names for word in topics[name].split())


def load_photograph(path: Path | None, size: int) -> Image.Image:
    if path is None:
        from skimage.data import astronaut

        image = Image.fromarray(astronaut())
    else:
        image = open_image(path)
    return ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)


def image_inputs(
    model: Any, processor: Any, image: Image.Image, size: int | None
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if size is not None:
        image = ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)
        options = {"do_resize": False, "do_center_crop": False}
    pixels = processor(image, return_tensors="pt", **options).pixel_values.to(
        model.device, model.dtype
    )
    resized = size not in (None, getattr(model.config, "image_size", size))
    interpolate = resized and model.config.model_type != "dinov2"  # DINOv2 always does.
    return {"pixel_values": pixels} | ({"interpolate_pos_encoding": True} if interpolate else {})


def load_processor(name: str) -> Any:
    return load_pretrained(transformers.AutoImageProcessor.from_pretrained, name)


def sample_inputs(model: Any, name: str, file: Path | None, length: int | None) -> dict[str, Any]:
    """From the file, or else from a photograph or prose. The length is tokens, or pixels."""
    if model.main_input_name == "pixel_values":
        image = open_image(file) if file else load_photograph(None, max(512, length or 0))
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

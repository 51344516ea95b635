"""Real inputs for a transformers model, for when the user gives none."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from attn8.checkpoints.hub import load_pretrained
from attn8.lab.measure.media import open_image, open_sound
from attn8.lab.measure.models import most_tokens
from attn8.spec.files import read_text

SPEECH = Path(__file__).with_name("synthetic-speech.ogg")  # Spoken by espeak-ng.
_WINDOW_SECONDS = 30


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


def sound_inputs(model: Any, extractor: Any, file: Path) -> list[dict[str, Any]]:
    """For each window of the sound."""
    rate = extractor.sampling_rate
    sound, window = open_sound(file, rate), getattr(extractor, "n_samples", _WINDOW_SECONDS * rate)
    parts = [sound[start : start + window] for start in range(0, len(sound), window)]
    # A convolution needs more than a few samples.
    parts = [np.pad(part, (0, max(0, rate // 10 - len(part)))) for part in parts]
    name = model.main_input_name
    found = (extractor(part, sampling_rate=rate, return_tensors="pt")[name] for part in parts)
    return [{name: x.to(model.device, model.dtype)} for x in found]


def text_inputs(model: Any, tokenizer: Any, text: str, length: int) -> dict[str, Any]:
    text = text.encode(errors="replace").decode()  # Tokenizers refuse a lone surrogate.
    encoded = tokenizer(text, truncation=True, max_length=length, return_tensors="pt")
    tokens, limit = encoded.input_ids.to(model.device), most_tokens(model, tokenizer)
    if not 0 < tokens.numel() <= limit:
        raise ValueError(
            f"the model takes 1 to {limit} tokens, not {tokens.numel()}; "
            "change the text or --length"
        )
    return {"input_ids": tokens} | (
        {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    )


def sample_inputs(model: Any, name: str, file: Path | None, length: int | None) -> dict[str, Any]:
    """From the file, or else a photograph, prose or speech. The length is tokens, or pixels."""
    takes = model.main_input_name
    if takes == "pixel_values":
        image = open_image(file) if file else load_photograph(None, max(512, length or 0))
        return image_inputs(model, load_processor(name), image, length)
    if takes == "input_ids":
        tokenizer = load_pretrained(transformers.AutoTokenizer.from_pretrained, name)
        text = read_text(file) if file else default_text()
        return text_inputs(
            model, tokenizer, text, length or min(512, most_tokens(model, tokenizer))
        )
    if takes not in ("input_features", "input_values"):
        raise ValueError(f"{name} takes {takes}; call attn8 from Python with your own input")
    if length is not None:
        raise ValueError("a sound has its own length; leave out --length")
    extractor = load_pretrained(transformers.AutoFeatureExtractor.from_pretrained, name)
    inputs = sound_inputs(model, extractor, file or SPEECH)[0]
    if model.config.is_encoder_decoder:
        start = [[model.config.decoder_start_token_id]]
        inputs["decoder_input_ids"] = torch.tensor(start, device=model.device)
    return inputs

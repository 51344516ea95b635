"""Finding and reading the user's images and sounds."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from attn8.spec.files import UnreadableError

_MEAN, _DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def list_files(paths: list[Path]) -> list[Path]:
    """The files named, and all but the hidden ones in the folders named."""
    files = []
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        found = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
        files += [file for file in found if file.is_file()]
    if not files:
        raise ValueError(f"there is no file in {', '.join(map(str, paths))}")
    return files


def open_image(path: Path) -> Image.Image:
    """Upright and in 8-bit RGB, however it was saved."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):
                image = image.convert("I").point(lambda level: level * (1 / 257))
            return image.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UnreadableError(f"cannot read {path} as an image: {error}") from None


def as_pixels(image: Image.Image) -> torch.Tensor:
    """A batch of one, normalised as DINOv2 expects."""
    return ((torch.from_numpy(np.array(image)) / 255 - _MEAN) / _DEVIATION).permute(2, 0, 1)[None]


def as_png(image: Image.Image) -> bytes:
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return encoded.getvalue()


def open_sound(path: Path, rate: int) -> Any:
    """Mono samples at this rate."""
    import soundfile
    from scipy.signal import resample_poly

    try:
        with path.open("rb") as file:  # Its own opening fails on some names.
            samples, stored_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, OSError, TypeError) as error:
        raise UnreadableError(f"cannot read {path} as sound: {error}") from None
    if not len(samples):
        raise UnreadableError(f"{path} holds no sound")
    common = math.gcd(rate, stored_rate)
    return resample_poly(samples.mean(1), rate // common, stored_rate // common)

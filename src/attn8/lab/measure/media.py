"""Finding and reading the user's images and sounds."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from attn8.lab.measure.own_files import is_a_report
from attn8.spec.files import UnreadableError

_OF_THE_SYSTEM = ("__pycache__", "__macosx", "thumbs.db", "desktop.ini")
_MEAN, _DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def list_files(paths: list[Path]) -> list[Path]:
    """The files named, and those in the folders named that are neither hidden nor attn8's own."""
    files = []
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        files += _files_in(path) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"there is no file in {', '.join(map(str, paths))}")
    return files


def _files_in(folder: Path) -> list[Path]:
    """With broken links and closed folders, so that whoever reads them names them."""
    try:
        found = sorted(folder.iterdir())
    except OSError:
        return [folder]
    files = []
    for x in found:
        is_hidden = x.name.startswith(".") or x.name.lower() in _OF_THE_SYSTEM
        if not is_hidden and (x.is_file() or not x.exists()):
            files += [x] * (not is_a_report(x))
        elif not is_hidden and x.is_dir() and not (x.is_symlink() or is_a_report(x)):
            files += _files_in(x)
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

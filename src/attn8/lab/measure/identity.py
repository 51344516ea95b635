"""Tells whether a checkpoint or an input is still the one that a result was made from."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_BLOCK, _MOST_BLOCKS = 1 << 14, 256
_CHECKPOINT = ("*config.json", "*.safetensors", "*.bin", "tokenizer*")


def digest_of_files(files: Iterable[Path]) -> str:
    """Of their sizes and contents. A large one is sampled throughout."""
    digest = hashlib.sha256()
    for path in files:
        try:
            size = path.stat().st_size
            digest.update(f"{size}:".encode())
            with path.open("rb") as file:
                for start in range(0, size, max(_BLOCK, size // _MOST_BLOCKS)):
                    file.seek(start)
                    digest.update(file.read(_BLOCK))
        except OSError:
            digest.update(b"unreadable")
    return digest.hexdigest()[:16]


def checkpoints(names: Iterable[str]) -> dict[str, str]:
    """Of folders and hub models. One that is not on this machine yet is left out."""
    folders = {name: _folder_of(name) for name in names}
    return {
        f"the model {name}": folder.name if not Path(name).is_dir() else _digest_of_folder(folder)
        for name, folder in folders.items()
        if folder is not None
    }


def _digest_of_folder(folder: Path) -> str:
    patterns = [depth + pattern for depth in ("", "*/") for pattern in _CHECKPOINT]
    return digest_of_files(sorted({file for x in patterns for file in folder.glob(x)}))


def _folder_of(name: str) -> Path | None:
    """The hub's cache names a folder for its commit."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import try_to_load_from_cache

    for index in ("config.json", "model_index.json"):
        try:
            found = try_to_load_from_cache(name, index)
        except ValueError:  # It is no name of the hub's.
            return None
        if isinstance(found, str):
            return Path(found).parent
    return None

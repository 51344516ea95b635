"""Writes the 8-bit copy of a checkpoint: a model, a SentenceTransformer or a diffusers pipeline."""

import importlib
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from attn8.checkpoints.hub import IncompleteError, load_pretrained, load_whole
from attn8.hosts.convert import METHOD
from attn8.hosts.modules import is_a_denoiser, is_an_autoencoder
from attn8.spec.files import parse_json, read_text
from attn8.stored.formats import VERSIONS

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf")
_OTHER_RUNTIMES = ("*.h5", "*.msgpack", "*.ot", "*.tflite", "*.onnx*", "onnx", "openvino", "coreml")
_DOWNLOADED = ["*.json", "*.txt", "*.model", "*.jinja", "*.md", "*.safetensors"]
_SHARD = "2GB"
_OLDER = [(METHOD, x) for x in range(1, VERSIONS["checkpoint"])]


def convert_checkpoint(name: str, out: Path, options: dict[str, Any]) -> tuple[int, int]:
    """The bytes of the weights before and after. The folder appears whole, or not at all."""
    out = Path(os.path.realpath(out))
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise ValueError(f"{out} exists; name a new or empty folder")
    source = Path(name).resolve() if Path(name).is_dir() else _download(name)
    if out.is_relative_to(source):
        raise ValueError(f"{out} lies in the input ({name}); name a folder elsewhere")
    parts = _parts(source, options.get("convolutions", False))
    draft = out.with_name(f".{out.name[:100]}.{uuid.uuid4().hex}.tmp")

    def left_out(folder: str, names: list[str]) -> set[str]:
        is_replaced = Path(folder) in (source, *parts)
        own = {x for x in names if is_replaced and x.removesuffix(".index.json").endswith(_WEIGHTS)}
        return own | set(shutil.ignore_patterns(".*", *_OTHER_RUNTIMES)(folder, names))

    try:
        shutil.copytree(source, draft, ignore=left_out, copy_function=shutil.copyfile)
        before = after = 0
        for part in parts:
            folder = draft / part.relative_to(source)
            folder.chmod(0o755)  # The input may be read-only.
            model = _load(part, options)
            model.save_pretrained(folder, max_shard_size=_SHARD)
            before, after = before + _weight_bytes(part), after + _weight_bytes(folder)
        if out.exists():
            out.rmdir()
        draft.rename(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return before, after


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    ignored = ["*.fp16*.safetensors", "onnx/*", "openvino/*", "coreml/*"]
    options = {"allow_patterns": _DOWNLOADED, "ignore_patterns": ignored}
    return Path(load_pretrained(snapshot_download, name, **options))


def _parts(source: Path, with_autoencoders: bool) -> list[Path]:
    """The folders of the models to convert."""
    if (source / "model_index.json").is_file():
        parts = [
            x.parent
            for x in sorted(source.glob("*/config.json"))
            if is_a_denoiser(x.parent.name)
            or (with_autoencoders and is_an_autoencoder(x.parent.name))
        ]
    else:
        parts = [source] * (source / "config.json").is_file()
    if not parts:
        raise ValueError(f"{source} has no config.json of a model, nor a pipeline's denoiser")
    return parts


def _load(folder: Path, options: dict[str, Any]) -> Any:
    config = parse_json(read_text(folder / "config.json"))
    stored = config.get("quantization_config")
    if stored and (stored.get("quant_method"), stored.get("version")) not in _OLDER:
        raise ValueError(f"{folder} is already quantized; convert the float model")
    if stored and options:
        raise ValueError(
            f"{folder} is already in 8 bits, and keeps its settings when it is rewritten; "
            f"leave out --{next(iter(options))}, or convert the float model"
        )
    library = "diffusers" if "_class_name" in config else "transformers"
    host = importlib.import_module(library)
    settings = importlib.import_module(f"attn8.integrations.{library}").Attn8Config(**options)
    given = {} if stored else {"quantization_config": settings}
    names = [config.get("_class_name"), *(config.get("architectures") or ()), "AutoModel"]
    # A config may name a class with a head that its checkpoint lacks.
    for kind in (getattr(host, x) for x in names if x and hasattr(host, x)):
        try:
            return load_whole(kind, str(folder), **given)
        except IncompleteError as error:
            lacking = error
    raise lacking


def _weight_bytes(folder: Path) -> int:
    sizes = (sum(x.stat().st_size for x in folder.glob(f"*{suffix}")) for suffix in _WEIGHTS)
    return next(filter(None, sizes), 0)

"""A transformers model in llama.cpp's Q8_0, timed by its own llama-bench."""

import json
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from attn8.lab.measure.peers import UnavailableError, find

_PROGRAM = "llama-bench"
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_BLOCK = 32  # Weights that share a scale in Q8_0.


def why_unavailable(config: Any) -> str | None:
    if not (shutil.which(_PROGRAM) and find_spec("gguf")):
        return f"it needs {_PROGRAM} on the PATH, and the package gguf"
    if config.model_type not in _ARCHITECTURES:
        return f"attn8 writes its file only for {', '.join(_ARCHITECTURES)}"
    return None


class LlamaCpp:
    """The file is for timing alone: it has no tokenizer, and RoPE's channels are not reordered."""

    def __init__(self, model: Any) -> None:
        if reason := why_unavailable(model.config):
            raise UnavailableError(reason)
        self._folder = tempfile.TemporaryDirectory()
        self._file = Path(self._folder.name, "model.gguf")
        _write(model, self._file)
        self.weight_bytes = self._file.stat().st_size

    def seconds(self, prompt: int, generated: int) -> float:
        """To read a prompt of random tokens and then decode some, without choosing them."""
        command = [_PROGRAM, "-m", str(self._file), "-t", str(torch.get_num_threads())]
        command += ["-p", "0", "-n", "0", "-pg", f"{prompt},{generated}", "-r", "1", "-o", "json"]
        done = subprocess.run([*command, "-ngl", "0", "-fa", "1"], capture_output=True, check=False)
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
            raise UnavailableError(": ".join([f"{_PROGRAM} failed", *last]))
        return float(json.loads(done.stdout)[0]["avg_ns"]) / 1e9


def _write(model: Any, path: Path) -> None:
    config, architecture = model.config, _ARCHITECTURES[model.config.model_type]
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    file = find("gguf", "GGUFWriter")(path, architecture)
    for name, setting in {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "key_length": head,
        "value_length": head,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "vocab_size": config.vocab_size,
        "tokenizer_model": "none",
    }.items():
        getattr(file, f"add_{name}")(setting)
    kind = find("gguf", "MODEL_ARCH")[architecture.upper()]
    names = find("gguf", "get_tensor_name_map")(kind, config.num_hidden_layers)
    q8 = find("gguf", "GGMLQuantizationType").Q8_0
    for name, weight in model.named_parameters():
        own, floats = names.get_name(name, (".weight", ".bias")), weight.detach().float().numpy()
        if floats.ndim == 2 and floats.shape[1] % _BLOCK == 0:
            file.add_tensor(own, find("gguf.quants", "quantize")(floats, q8), raw_dtype=q8)
        else:
            file.add_tensor(own, floats)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()

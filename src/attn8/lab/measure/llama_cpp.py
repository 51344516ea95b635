"""A transformers model in llama.cpp's Q8_0, through llama-cpp-python."""

import functools
import importlib
import os
import tempfile
import weakref
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from attn8.backends.cpu import NO_KERNELS, machine
from attn8.lab.measure.peers import UnavailableError, find
from attn8.timing import time_call

_INSTALL = "pip install --force-reinstall --no-binary llama-cpp-python llama-cpp-python gguf"
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_BLOCK = 32  # Weights that share a scale in Q8_0.
# What llama.cpp calls the instructions of each of attn8's kernels.
_INSTRUCTIONS = {
    "avx2": "AVX2",
    "avx512": "AVX512",
    "avx_vnni": "AVX_VNNI",
    "avx512_vnni": "AVX512_VNNI",
    "amx": "AMX_INT8",
    "neon_dotprod": "DOTPROD",
    "neon_i8mm": "MATMUL_INT8",
}


def why_unavailable(config: Any) -> str | None:
    if not (find_spec("llama_cpp") and find_spec("gguf")):
        return f"it needs a build for this CPU: {_INSTALL}"
    if config.model_type not in _ARCHITECTURES:
        return f"attn8 writes its file only for {', '.join(_ARCHITECTURES)}"
    return None


def require_vector_instructions(build: str) -> None:
    """Ready-made builds may have none, and are then several times slower than a user's."""
    kernels = {*(() if NO_KERNELS else machine.runnable())}
    kernels |= {torch.backends.cpu.get_cpu_capability().lower()}
    kernels -= {"avx_vnni"} if "avx512_vnni" in kernels else set()
    wanted = [name for kernel, name in _INSTRUCTIONS.items() if kernel in kernels]
    if lacking := [name for name in wanted if f" {name} = 1" not in f" {build}"]:
        raise UnavailableError(
            f"this llama.cpp was built without the CPU's {', '.join(lacking)}; run {_INSTALL}"
        )


@functools.cache
def _library() -> tuple[Any, Any]:
    """With its callback for logging, which must stay alive."""
    library = importlib.import_module("llama_cpp")
    library.llama_log_set(quiet := library.llama_log_callback(lambda *_: None), None)
    library.llama_backend_init()
    require_vector_instructions(library.llama_print_system_info().decode())
    return library, quiet


class LlamaCpp:
    """For one sequence like this, with the faster of its two attention kernels."""

    def __init__(self, model: Any, inputs: dict[str, Any], count: int) -> None:
        if reason := why_unavailable(model.config):
            raise UnavailableError(reason)
        self._library = library = _library()[0]
        self._sizes = model.config.vocab_size, model.config.hidden_size
        folder = tempfile.TemporaryDirectory()
        write_q8(model, path := Path(folder.name, "model.gguf"))
        self.weight_bytes = path.stat().st_size
        defaults = library.llama_model_default_params()
        defaults.n_gpu_layers = 0
        if not (loaded := library.llama_model_load_from_file(os.fsencode(path), defaults)):
            raise UnavailableError("llama.cpp cannot load the model")
        options = library.llama_context_default_params()
        options.n_ctx = options.n_batch = inputs["input_ids"].shape[1] + count
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        seconds = {}
        for options.flash_attn_type in (0, 1):
            self._context = library.llama_init_from_model(loaded, options)
            job = functools.partial(self.generate, **inputs, max_new_tokens=max(count, 1))
            seconds[self._context] = min(time_call(job) for _ in range(2))
        self._context = min(seconds, key=seconds.__getitem__)
        weakref.finalize(self, _free, library, [*seconds], loaded, folder)

    def _decode(self, tokens: list[int], is_first: bool) -> Any:
        library = self._library
        if is_first:
            library.llama_memory_clear(library.llama_get_memory(self._context), True)
        given = (library.llama_token * len(tokens))(*tokens)
        if library.llama_decode(self._context, library.llama_batch_get_one(given, len(tokens))):
            raise UnavailableError("llama.cpp failed to decode")
        logits = library.llama_get_logits_ith(self._context, -1)
        return numpy.ctypeslib.as_array(logits, self._sizes[:1])

    def __call__(self, input_ids: Tensor, **_: Any) -> list[Tensor]:
        """The last token's logits alone, which is how it reads a prompt."""
        return [torch.tensor(self._decode(input_ids[0].tolist(), True))]

    def generate(
        self, input_ids: Tensor, max_new_tokens: int, streamer: Any = None, **_: Any
    ) -> Tensor:
        new, generated = input_ids[0].tolist(), list[int]()
        for step in range(max_new_tokens + 1):
            if step:
                generated += (new := [int(self._decode(new, step == 1).argmax())])
            if streamer is not None:
                streamer.put(new)
        return torch.tensor([generated])

    def scores(self, prompt: Tensor, tokens: Tensor, **_: Any) -> Tensor:
        steps = [prompt[0].tolist(), *tokens[:-1].tolist()]
        return torch.stack([torch.tensor(self._decode(x, not i)) for i, x in enumerate(steps)])

    def hidden_states(self, input_ids: Tensor, **_: Any) -> Tensor:
        self._library.llama_set_embeddings(self._context, True)
        try:
            self._decode(input_ids[0].tolist(), True)
            found = self._library.llama_get_embeddings(self._context)
            return torch.tensor(numpy.ctypeslib.as_array(found, (*input_ids.shape, self._sizes[1])))
        finally:
            self._library.llama_set_embeddings(self._context, False)


def _free(library: Any, contexts: list[Any], model: Any, folder: Any) -> None:
    for context in contexts:
        library.llama_free(context)
    library.llama_model_free(model)
    folder.cleanup()


def write_q8(model: Any, path: Path) -> None:
    """The weights and sizes of a causal language model. The file has no tokenizer."""
    config, architecture = model.config, _ARCHITECTURES[model.config.model_type]
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    file, theta = (
        find("gguf", "GGUFWriter")(path, architecture),
        config.rope_parameters["rope_theta"],
    )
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
        "rope_freq_base": theta,
        "vocab_size": config.vocab_size,
        "tokenizer_model": "none",
    }.items():
        getattr(file, f"add_{name}")(setting)
    if architecture == "llama" and config.rope_parameters["rope_type"] != "default":
        plain = theta ** -(torch.arange(0, head, 2) / head)
        file.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    kind = find("gguf", "MODEL_ARCH")[architecture.upper()]
    names = find("gguf", "get_tensor_name_map")(kind, config.num_hidden_layers)
    q8 = find("gguf", "GGMLQuantizationType").Q8_0
    for name, weight in model.named_parameters():
        own, floats = names.get_name(name, (".weight", ".bias")), weight.detach().float()
        if architecture == "llama" and own.split(".")[-2] in ("attn_q", "attn_k"):
            # It rotates neighbouring channels, where transformers pairs the halves of a head.
            floats = floats.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)
        if floats.ndim == 2 and floats.shape[1] % _BLOCK == 0:
            file.add_tensor(own, find("gguf.quants", "quantize")(floats.numpy(), q8), raw_dtype=q8)
        else:
            file.add_tensor(own, floats.numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()

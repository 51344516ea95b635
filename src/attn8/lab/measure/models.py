"""Loads a model whole, or says why it cannot be."""

from typing import Any

import transformers
from transformers.utils.hub import cached_file

from attn8.checkpoints.hub import load_pretrained, load_whole, quieten_transformers
from attn8.lab.measure.arms import DTYPES
from attn8.spec.files import parse_json, read_text


def stored_settings(name: str, file: str) -> dict[str, Any]:
    """Empty if the checkpoint has no such file."""
    try:
        path = cached_file(name, file)
    except (OSError, ValueError):
        return {}
    return parse_json(read_text(path)) if path else {}


def is_a_pipeline(name: str) -> bool:
    return not stored_settings(name, "config.json") and bool(
        stored_settings(name, "model_index.json")
    )


def load_config(name: str) -> Any:
    quieten_transformers()
    if is_a_pipeline(name):
        raise ValueError(f"{name} is a diffusers pipeline; it is for attn8 check and eval images")
    return load_pretrained(transformers.AutoConfig.from_pretrained, name)


def load_model(
    kind: Any, name: str, dtype: str = "float32", device: Any = "cpu", **options: Any
) -> Any:
    quieten_transformers()
    return load_whole(kind, name, dtype=DTYPES[dtype], **options).to(device).eval()


def load_pipeline(name: str, dtype: str, device: str) -> Any:
    import diffusers

    quieten_transformers()
    diffusers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.disable_progress_bar()
    loader = diffusers.DiffusionPipeline.from_pretrained
    pipeline = load_pretrained(loader, name, dtype=DTYPES[dtype]).to(device)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def load_tokenizer(name: str) -> Any:
    tokenizer = load_pretrained(transformers.AutoTokenizer.from_pretrained, name)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def most_tokens(model: Any, tokenizer: Any) -> int:
    """Some encoders have more positions than they take tokens."""
    config = model.config.get_text_config()
    limit: int = getattr(config, "max_position_embeddings", None) or 2**24
    own = tokenizer.model_max_length
    return own if limit - 2 <= own < limit else limit


def own_length(name: str) -> int | None:
    """Where sentence-transformers cuts this model's texts. None for any other model."""
    if length := stored_settings(name, "sentence_bert_config.json").get("max_seq_length"):
        return int(length)
    if stored_settings(name, "modules.json"):  # Its later versions keep it in the tokenizer.
        return stored_settings(name, "tokenizer_config.json").get("model_max_length")
    return None

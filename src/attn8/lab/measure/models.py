"""Loads a model whole, or says why it cannot be."""

from typing import Any

import transformers
from transformers.utils.hub import cached_file

from attn8.lab.measure.arms import DTYPES
from attn8.lab.measure.hub import load_pretrained, quieten_transformers
from attn8.spec.files import parse_json, read_text

# Weights that no forward pass of ours depends on.
_UNUSED = ("pooler.", "masked_spec_embed", "mask_token")


class IncompleteError(ValueError):
    """A checkpoint lacks weights of the class that it was to be loaded as."""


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


def load_whole(kind: Any, name: str, **options: Any) -> Any:
    """The library would fill in what a checkpoint lacks at random. Its random pooler is noted."""
    import attn8.integrations.transformers  # noqa: F401  The checkpoint may be in 8 bits.

    model, loading = load_pretrained(
        kind.from_pretrained, name, output_loading_info=True, **options
    )
    missing = sorted(loading["missing_keys"])
    if needed := [key for key in missing if not any(part in key for part in _UNUSED)]:
        raise IncompleteError(
            f"{name} is no {type(model).__name__}: it lacks {len(needed)} weights, such as "
            f"{needed[0]}, which would be random"
        )
    model.has_random_pooler = any("pooler." in key for key in missing)
    return model


def load_model(
    kind: Any, name: str, dtype: str = "float32", device: Any = "cpu", **options: Any
) -> Any:
    quieten_transformers()
    return load_whole(kind, name, dtype=DTYPES[dtype], **options).to(device).eval()


def load_pipeline(name: str, dtype: str, device: str) -> Any:
    import diffusers

    import attn8.integrations.diffusers  # noqa: F401  The checkpoint may be in 8 bits.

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

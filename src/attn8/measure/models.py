"""Loads a transformers model whole, or says why it cannot be."""

from typing import Any

import transformers

from attn8.measure.arms import DTYPES
from attn8.measure.hub import ModelUnavailableError, load_pretrained, quieten_transformers

# Weights that no forward pass of ours depends on.
_UNUSED = ("pooler.", "masked_spec_embed", "mask_token")


class IncompleteError(ValueError):
    """A checkpoint lacks weights of the class that it was to be loaded as."""


def load_config(name: str) -> Any:
    quieten_transformers()
    try:
        return load_pretrained(transformers.AutoConfig.from_pretrained, name)
    except ModelUnavailableError as error:
        if "`model_type`" not in str(error):
            raise
    raise ValueError(f"{name} is no transformers model; a diffusers pipeline is for eval images")


def load_model(kind: Any, name: str, dtype: str, device: str) -> Any:
    """transformers would fill in what a checkpoint lacks at random. Its random pooler is noted."""
    quieten_transformers()
    options = {"dtype": DTYPES[dtype], "output_loading_info": True}
    model, loading = load_pretrained(kind.from_pretrained, name, **options)
    missing = sorted(loading["missing_keys"])
    if needed := [key for key in missing if not any(part in key for part in _UNUSED)]:
        raise IncompleteError(
            f"{name} is no {type(model).__name__}: it lacks {len(needed)} weights, such as "
            f"{needed[0]}, which would be random"
        )
    model.has_random_pooler = any("pooler." in key for key in missing)
    return model.to(device).eval()


def most_tokens(model: Any, tokenizer: Any) -> int:
    """Some encoders have more positions than they take tokens."""
    config = model.config.get_text_config()
    limit: int = getattr(config, "max_position_embeddings", None) or 2**24
    own = tokenizer.model_max_length
    return own if limit - 2 <= own < limit else limit

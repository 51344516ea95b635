"""Loading pretrained models, with one clear line when that fails."""

import os
from collections.abc import Callable
from typing import Any

# Weights that no forward pass of ours depends on.
_UNUSED = ("pooler.", "masked_spec_embed", "mask_token")


class IncompleteError(ValueError):
    """A checkpoint lacks weights of the class that it was to be loaded as."""


class ModelUnavailableError(ValueError):
    """No network, or no such model."""


def load_pretrained(loader: Callable[..., Any], name: str, /, **options: Any) -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        return loader(name, **options)
    except Exception as error:  # The hub's HTTP client has exception classes of its own.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise ModelUnavailableError(
            f"cannot load {name!r} (no network, or no such model or folder): {reason}"
        ) from error


def load_whole(kind: Any, name: str, **options: Any) -> Any:
    """The library would fill in what a checkpoint lacks at random. Its random pooler is noted."""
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


def quieten_transformers() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

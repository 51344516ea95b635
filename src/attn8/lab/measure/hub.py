"""Loading pretrained models, with one clear line when that fails."""

import os
from collections.abc import Callable
from typing import Any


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


def quieten_transformers() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

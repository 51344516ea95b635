"""Models stored by the first release name this module."""

import sys
from typing import Any

from attn8.intercept import wrap


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if "transformers.modeling_utils" in sys.modules:
        import attn8.hosts.transformers.route  # noqa: F401  Their configs may name its functions.
    return getattr(wrap, name)

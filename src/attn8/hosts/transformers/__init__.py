"""attn8 inside transformers, which importing these modules loads."""

import sys
from collections.abc import Iterable

from torch import nn

_NEEDED = "attn8 needs transformers 5.17 or later, and this is {}; upgrade transformers"


def is_supported() -> bool:
    """Whether the transformers that is loaded has the lookup of attention that attn8 hooks."""
    interface = getattr(sys.modules["transformers.modeling_utils"], "AttentionInterface", None)
    return hasattr(interface, "get_interface")


def connect() -> None:
    if "transformers.modeling_utils" in sys.modules and is_supported():
        import attn8.hosts.transformers.processors
        import attn8.hosts.transformers.route  # noqa: F401


def whole_models(modules: dict[str, nn.Module], blocks: list[str]) -> list[str]:
    """The outermost models of transformers around these blocks."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    found = set()
    for parts in (x.split(".") for x in blocks):
        holders = (".".join(parts[:depth]) for depth in range(len(parts)))
        found.add(next((x for x in holders if isinstance(modules.get(x), base)), None))
    return [x for x in found if x is not None and x not in blocks]


def require() -> None:
    import transformers.modeling_utils

    if not is_supported():
        raise ImportError(_NEEDED.format(transformers.__version__))


def refuse_if_too_old(modules: Iterable[nn.Module]) -> None:
    """Only where these include a model of transformers."""
    loaded = sys.modules.get("transformers.modeling_utils")
    if (
        loaded
        and not is_supported()
        and any(isinstance(x, loaded.PreTrainedModel) for x in modules)
    ):
        require()

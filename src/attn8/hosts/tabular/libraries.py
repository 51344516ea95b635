"""Where an estimator of TabPFN or TabICL keeps its networks."""

from typing import Any, NamedTuple

from torch import nn


class Library(NamedTuple):
    networks: str  # The attribute that holds one, or a list.
    loader: str  # The method that sets it.


TABPFN = Library("models_", "_initialize_model_variables")
_LIBRARIES = {"tabpfn": TABPFN, "tabicl": Library("model_", "_load_model")}


def library_of(kind: type) -> Library | None:
    homes = (_LIBRARIES.get(base.__module__.partition(".")[0]) for base in kind.__mro__)
    return next((x for x in homes if x and hasattr(kind, x.loader)), None)


def networks(estimator: Any) -> dict[str, nn.Module] | None:
    """By name; none before the first fit. None if this is no such estimator."""
    library = library_of(type(estimator))
    if library is None:
        return None
    held = getattr(estimator, library.networks, [])
    held = held if isinstance(held, list) else [held]
    return {str(index) if len(held) > 1 else "": x for index, x in enumerate(held)}

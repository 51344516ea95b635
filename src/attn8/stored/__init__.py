"""Stored state is plain data with a kind and a version. Pickles name `load`, and no inner class."""

from collections.abc import Callable
from typing import Any

from attn8.stored.formats import State, stamped, upgraded

BUILDERS: dict[str, Callable[..., Any]] = {}  # By kind.


def load(state: State, *objects: Any) -> Any:
    """The objects are the user's own, such as the module that the state belongs to."""
    state = upgraded(state["kind"], state)
    return BUILDERS[state["kind"]](state, *objects)


def reduced(kind: str, state: State, *objects: Any) -> tuple[Any, ...]:
    """What pickle and deepcopy take in place of an object."""
    return load, (stamped(kind, state), *objects)

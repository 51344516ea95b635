"""Notices that a model's modules or their code have changed since they were read."""

from itertools import chain, repeat
from operator import attrgetter
from typing import Any

from torch import nn

from attn8.torch_private import children_of


class Outline:
    """Every forward pass asks, so the comparison runs no Python code for each module."""

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self._families = [children for children in map(children_of, modules) if children]
        # Less the root's, which hold this object.
        self._attributes = [vars(module) for module in modules[1:]]
        self._classes = list({type(module) for module in modules})
        self._parts = self._read()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model takes its own.

    def has_changed(self) -> bool:
        return self._read() != self._parts

    def _read(self) -> list[Any]:
        return [
            *chain.from_iterable(map(dict.values, self._families)),
            *map(dict.get, self._attributes, repeat("forward")),
            *map(attrgetter("forward"), self._classes),
        ]

"""Switches a model between covers without making any of them again.

A new cover has new wrappers, for which a compiled model would be compiled anew.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from attn8.hosts.cover import named_modules, uncover
from attn8.hosts.estimators import cancel, order, standing_of
from attn8.intercept.wrap import lift


class Wardrobe:
    """Within the block the model is plain. Afterwards it has the very cover that it had."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._covers: dict[str, list[Callable[[], None]]] = {}

    def __enter__(self) -> "Wardrobe":
        self._own = self._lift()
        return self

    def __exit__(self, *_: object) -> None:
        for cover in self._covers.values():
            _put_on(cover)
            uncover(self._model)  # This also frees its packed weights.
            self._lift()
        _put_on(self._own)

    @contextmanager
    def wearing(self, name: str, make: Callable[[], object]) -> Iterator[None]:
        """`make` covers the model, the first time that this name is worn."""
        try:
            if name in self._covers:
                _put_on(self._covers[name])
            else:
                make()
            yield
        finally:
            self._covers[name] = self._lift()

    def _lift(self) -> list[Callable[[], None]]:
        cover = [put_back for _, x in list(named_modules(self._model)) if (put_back := lift(x))]
        if standing := standing_of(self._model):  # By then it may have loaded other networks.
            cancel(self._model)
            return [lambda: order(self._model, standing)]
        return cover


def _put_on(cover: list[Callable[[], None]]) -> None:
    for put_back in cover:
        put_back()

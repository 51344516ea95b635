"""Keeps the captures of one block, or of one place in a loop over blocks."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from attn8.blocks.capture.recorder import hidden_place
from attn8.blocks.errors import RAISED, UnfusableError
from attn8.hosts.fusing.arguments import Arguments
from attn8.hosts.fusing.variant import Variant

# A capture takes as long as some dozens of short calls, so a block may have only so many.
_FREE_CAPTURES, _CALLS_PER_CAPTURE = 32, 32
_MOST_VARIANTS, MOST_SIGNATURES = 16, 64

_lock = threading.RLock()


@contextmanager
def capturing() -> Iterator[None]:
    """For one thread at a time, and with no garbage collection.

    A capture's many small objects would set off a full one, which takes ten times as long. And if
    one switches threads within Python 3.11's parser, that raises SystemError.
    """
    with _lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


class Variants:
    """By the module's class and its arguments' signature."""

    def __init__(self) -> None:
        self._variants: dict[Any, list[Variant]] = {}
        self._calls = self._captures = 0
        # Those with the same weights: of a block, the stacks that it is in, and the reverse.
        self.relatives: weakref.WeakSet[Variants] = weakref.WeakSet()

    def find(self, kind: type, arguments: Arguments, capture: Callable[[], Variant]) -> Variant:
        self._calls += 1
        key = kind, arguments.signature
        if (found := self._current(key, arguments)) is not None:
            return found
        hidden_place(arguments.tensors)
        with capturing():
            return self._current(key, arguments) or self._capture(key, capture)

    def _current(self, key: Any, arguments: Arguments) -> Variant | None:
        for variant in self._variants.get(key, ()):
            if variant.suits(arguments):
                return variant
        return None

    def _capture(self, key: Any, capture: Callable[[], Variant]) -> Variant:
        if self._captures >= _FREE_CAPTURES + self._calls // _CALLS_PER_CAPTURE:
            # One that counts its calls, say, has had the same reason each time.
            last = next((x.reason for x in self._variants.get(key, ())), "")
            self._forget_replaced_objects(keeps_refusals=True)
            raise UnfusableError(last or "what it reads, or its arguments, change too often")
        self._forget_replaced_objects(keeps_refusals=False)
        variant = capture()
        self._captures += not variant.reason.startswith(RAISED)  # That may be a bad request.
        if len(self._variants) >= MOST_SIGNATURES:
            self._variants.clear()
        own = [variant, *self._variants.get(key, ())]
        if len(own) > _MOST_VARIANTS:
            own.remove(next((x for x in own[:0:-1] if x.reason), own[-1]))
        self._variants[key] = own
        return variant

    def _forget_replaced_objects(self, keeps_refusals: bool) -> None:
        """A variant for another value of a setting stays, since that value may come back."""
        self._variants = {
            key: [
                x
                for x in own
                if (keeps_refusals and x.reason) or not x.guards.keep_a_replaced_object()
            ]
            for key, own in self._variants.items()
        }

    def release_weights(self, but: Variant) -> None:
        """The others have the codes that these weights had before."""
        with _lock:
            lists = [own for x in (self, *self.relatives) for own in x._variants.values()]
            for variant in (x for own in lists for x in own if x is not but):
                variant.weights = None

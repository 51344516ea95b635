"""All that a capture has read, apart from its arguments, and whether it would read the same now."""

from collections.abc import Callable
from typing import Any

import numpy
import torch

from attn8.backends.cpu import _native

MISSING: Any = object()  # The value of a key that is absent, or of a call that raises.

# Nothing can change these, or be reached through them.
CONSTANTS = frozenset(
    [type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range]
    + [torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo]
    + [x for x in numpy.sctypeDict.values() if issubclass(x, numpy.number | numpy.bool_)]
)


class Guards:
    """Numbers, text and tuples are compared by value. Any other object must be the same one, and
    what was read of it has guards of its own."""

    def __init__(self) -> None:
        # How each value was read, of what, with which key, name or arguments, and the value.
        self._reads: list[tuple[str, Any, Any, Any]] = []
        self._known: set[tuple[Any, ...]] = set()
        self._of_cache: list[tuple[Callable[[Any], Any], Any]] = []

    def _note(self, how: str, subject: Any, key: Any, value: Any, known_as: Any = None) -> Any:
        if (own := known_as or (how, id(subject), key)) not in self._known:
            self._known.add(own)
            self._reads.append((how, subject, key, value))
        return value

    def look_up(self, table: dict[Any, Any], key: Any) -> Any:
        return self._note("key", table, key, dict.get(table, key, MISSING))

    def length(self, table: dict[Any, Any]) -> int:
        return self._note("length", table, None, dict.__len__(table))  # type: ignore[no-any-return]

    def type_of(self, x: Any) -> type:
        return self._note("type", x, None, type(x))  # type: ignore[no-any-return]

    def dict_of(self, x: Any) -> dict[str, Any]:
        return self._note("dict", x, None, object.__getattribute__(x, "__dict__"))  # type: ignore[no-any-return]

    def field(self, x: Any, name: str) -> Any:
        """Of a function, a cell or a class, which no Python code computes."""
        try:
            value = getattr(x, name)
        except ValueError:  # The cell is empty.
            value = MISSING
        return self._note("attribute", x, name, value)

    def ask(self, function: Callable[..., Any], *args: Any) -> Any:
        """The function is called again for each check, so it must change nothing."""
        value = MISSING
        try:
            return (value := function(*args))
        finally:
            self._note("call", function, args, value, (function, *map(id, args)))

    def ask_of_cache(self, function: Callable[[Any], Any], cache: Any) -> Any:
        """The same, of whichever cache a call brings."""
        self._of_cache.append((function, value := function(cache)))
        return value

    def include(self, other: "Guards") -> None:
        for how, subject, key, value in other._reads:
            known_as = (subject, *map(id, key)) if how == "call" else None
            self._note(how, subject, key, value, known_as)
        self._of_cache += other._of_cache

    def close(self) -> None:
        """From now on, `hold` says whether all would be read the same."""
        self._known.clear()
        self._reads.sort(key=lambda read: (read[0], id(read[1])))  # For the CPU's caches.
        self.hold = _native.Reads(self._reads, MISSING).are_unchanged

    def hold_for(self, cache: Any) -> bool:
        for function, value in self._of_cache:  # noqa: SIM110  A generator takes longer.
            if function(cache) != value:
                return False
        return True

    def keep_a_replaced_object(self) -> bool:
        """Whether they are all that may keep a weight or a module alive."""
        reads = [read for read in self._reads if _is_object(read[3])]
        return not _native.Reads(reads, MISSING).are_unchanged()


def _is_object(x: Any) -> bool:
    if type(x) is tuple:
        return any(map(_is_object, x))
    return x is not MISSING and type(x) not in CONSTANTS

"""All that a capture has read, apart from its arguments, and whether it would read the same now."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy
import torch

from attn8.backends.cpu import _native
from attn8.blocks.errors import UnfusableError

MISSING: Any = object()  # The value of a key that is absent, or of a call that raises.


class Withheld:
    """In place of an argument that differs in each call, and that a block may only hand on."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "withheld"

    def refuse(self, *_: Any) -> NoReturn:
        raise UnfusableError("it looks at an argument that is meant for its cache")

    __getattr__ = __bool__ = __eq__ = __ne__ = __getitem__ = __len__ = __iter__ = __index__ = refuse
    __lt__ = __le__ = __gt__ = __ge__ = refuse
    __hash__ = object.__hash__


WITHHELD = Withheld()

# Nothing can change these, or be reached through them.
CONSTANTS = frozenset(
    [type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range]
    + [torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo]
    + [Withheld]
    + [x for x in numpy.sctypeDict.values() if issubclass(x, numpy.number | numpy.bool_)]
)


class Guards:
    """Numbers, text and tuples are compared by value. Any other object must be the same one, and
    what was read of it has guards of its own."""

    def __init__(self) -> None:
        # How each value was read, of what, with which key, name or arguments, and the value.
        self._reads: list[tuple[str, Any, Any, Any]] = []
        self._known: set[tuple[Any, ...]] = set()
        self._of_cache: dict[tuple[Callable[[Any, Any], Any], Any], Any] = {}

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

    def ask_of_cache(self, function: Callable[[Any, Any], Any], place: Any, cache: Any) -> Any:
        """The same, of a place in whichever cache a call brings."""
        value = self._of_cache[function, place] = function(place, cache)
        return value

    def include(self, other: "Guards") -> None:
        for how, subject, key, value in other._reads:
            known_as = (subject, *map(id, key)) if how == "call" else None
            self._note(how, subject, key, value, known_as)
        self._of_cache |= other._of_cache

    def __len__(self) -> int:
        return len(self._reads)

    def keep(self, count: int) -> None:
        """Drops the later reads. No more may follow."""
        del self._reads[count:]

    def close(self) -> None:
        """From now on, `hold` says whether all would be read the same."""
        self._known.clear()
        self._reads.sort(key=lambda read: (read[0], id(read[1])))  # For the CPU's caches.
        self.hold = _native.Reads(self._reads, MISSING).are_unchanged

    def hold_for(self, cache: Any) -> bool:
        for (function, place), value in self._of_cache.items():
            if function(place, cache) != value:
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

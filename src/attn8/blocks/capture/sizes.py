"""The sizes that differ from call to call, and the conditions that a block's code puts on them."""

import functools
import operator
from collections.abc import Callable, Iterator
from itertools import product as combinations
from math import prod
from typing import Any

from torch import Tensor

from attn8.blocks.errors import UnfusableError
from attn8.blocks.graph import BATCH, TOKENS, Dim, Shape, Symbolic, product, quotient

MISMATCH = "the shapes of its tensors do not fit together"
_SYMBOLS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SYMBOLS |= {"add": "+", "sub": "-", "floordiv": "//", "mod": "%"}
_PROBE_BATCH, _PROBE_TOKENS = 2, 3


class Sizes:
    """A named size has its value in this call. The length of a cache has none: it is not read."""

    def __init__(self) -> None:
        self._given: dict[str, int] = {}  # The sizes of arguments.
        self._places: dict[str, str] = {}  # Where each of them is, among the arguments' shapes.
        self._values: dict[str, int] = {}  # With the formulas that the code has made of them.
        self._sequences: list[str] = []  # The names of the counts of tokens.
        self._conditions: dict[str, None] = {}
        self._lengths: dict[str, tuple[Dim, Dim | None]] = {}  # The least, and that of its masks.
        self._tables: dict[str, Dim | None] = {}  # Counts of rows, with the tokens that they fit.
        self._hidden_width = 0

    def shape_of(self, x: Tensor, number: int) -> Shape:
        """Of an argument. The hidden states must come first."""
        is_rows, shape = x.ndim == 3 and x.is_floating_point(), list[Dim]()
        self._hidden_width = self._hidden_width or x.shape[-1]
        is_table = x.ndim == 2 and x.is_floating_point() and not self._looks_like_a_mask(*x.shape)
        for axis, size in enumerate(x.shape):
            place, name = f"shapes[{number}][{axis}]", f"size{len(self._given)}"
            if axis == 0 and (is_rows or x.ndim == 4):
                name = self._shared([BATCH], place, size) or name
            elif axis == 0 and is_table:
                if (shared := self._shared([BATCH], place, size)) is None:
                    self._tables[name] = None
                name = shared or name
            elif axis == 1 and is_rows:
                name = self._shared(self._sequences or [TOKENS], place, size) or name
                self._sequences += [name] * (name not in self._sequences)
            is_fixed = (is_rows and axis == 2) or ((x.ndim == 4 or is_table) and axis == 1)
            if is_fixed or (axis == 0 and name != BATCH and size == 1 and x.ndim > 2):
                self._conditions[f"{place} == {size}"] = None
                shape.append(size)
            else:
                shape.append(self._named(name, place, size))
        return tuple(shape)

    def _looks_like_a_mask(self, rows: int, columns: int) -> bool:
        """Or else the columns are channels. A wrong guess leaves the block unfused, and no more."""
        counts = [self._given[name] for name in self._sequences]
        is_by_key = columns in counts and columns != self._hidden_width
        return is_by_key and (rows in (self._given[BATCH], columns) or rows == counts[0])

    def as_sequence(self, dim: Dim) -> Dim | None:
        """The count of an argument's tokens that this is equal to."""
        counts = (Symbolic((name,)) for name in self._sequences)
        return next((x for x in counts if self.compare("eq", x, dim)), None)

    def _shared(self, names: list[str], place: str, size: int) -> str | None:
        """The first that has this size. A call in which they are otherwise is captured anew."""
        for name in names:
            if self._given.get(name, size) == size:
                return name
            self._conditions[f"{place} != {name}"] = None
        return None

    def _named(self, name: str, place: str, size: int) -> Symbolic:
        if self._places.setdefault(name, place) != place:
            self._conditions[f"{place} == {name}"] = None
        self._given[name] = self._values[name] = size
        return Symbolic((name,))

    def cache_length(self, least: Dim = 1) -> Dim:
        self._lengths[name := f"keys{len(self._lengths)}"] = least, None
        return Symbolic((name,))

    def value(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if not all(name in self._values for name in dim.names):
            raise UnfusableError("it depends on the length of its cache")
        return dim.factor * prod(self._values[name] for name in dim.names)

    def fixed(self, dim: Dim) -> int:
        """Its value, to which this capture is then held."""
        self.compare("eq", dim, value := self.value(dim))
        return value

    def compare(self, name: str, first: Dim, second: Dim) -> bool:
        function = getattr(operator, name)
        if first == second:
            return bool(function(0, 0))
        outcome: bool = function(self.value(first), self.value(second))
        if not (isinstance(first, int) and isinstance(second, int)):
            self._conditions[f"{'not ' * (not outcome)}{first} {_SYMBOLS[name]} {second}"] = None
        return outcome

    def require_equal(self, first: Dim, second: Dim) -> None:
        if not self.compare("eq", first, second):
            raise UnfusableError(MISMATCH)

    def compute(self, name: str, first: Dim, second: Dim) -> Dim:
        if name == "mul":
            return product((first, second))
        if name == "floordiv" and (whole := quotient(first, second)) is not None:
            return whole
        formula = f"(({first}) {_SYMBOLS[name]} ({second}))"
        if not (self._is_length(first) or self._is_length(second)):
            if name in ("floordiv", "mod"):
                self.compare("ne", second, 0)
            self._values[formula] = getattr(operator, name)(self.value(first), self.value(second))
        return Symbolic((formula,))

    def _is_length(self, dim: Dim) -> bool:
        return isinstance(dim, Symbolic) and not self._values.keys() >= {*dim.names}

    def broadcast(self, first: Shape, second: Shape) -> Shape:
        rank = max(len(first), len(second))
        padded = [(1,) * (rank - len(x)) + x for x in (first, second)]
        return tuple(self._broadcast(*pair) for pair in zip(*padded, strict=True))

    def _broadcast(self, first: Dim, second: Dim) -> Dim:
        if first == second or 1 in (first, second):
            return second if first == 1 else first
        if self._is_length(first) or self._is_length(second):
            length, other = (first, second) if self._is_length(first) else (second, first)
            self._expect(str(length), other)
            return length
        if self.value(first) < self.value(second) or (
            self.value(first) == self.value(second)
            and (isinstance(second, int) or str(first) in self._tables)
        ):
            first, second = second, first
        if str(second) in self._tables and self.value(second) > 1:
            self._tables[str(second)] = first
        fits = self.value(second) in (1, self.value(first))
        self._conditions[f"{second} {'in' if fits else 'not in'} (1, {first})"] = None
        if not fits:
            raise UnfusableError(MISMATCH)
        return first

    def _expect(self, length: str, dim: Dim) -> None:
        """A mask tells how long the cache is. Whether it really is so is checked at each call."""
        least, known = self._lengths[length]
        if self.value(dim) > 1:
            self._lengths[length] = least, dim if known is None else self._broadcast(known, dim)
        fits = self.value(dim) == 1 or self.value(dim) >= self.value(least)
        self._conditions[f"{'not ' * (not fits)}({dim} == 1 or {dim} >= {least})"] = None
        if not fits:
            raise UnfusableError(MISMATCH)

    def test(self) -> str:
        """The source of a function of shapes: whether they would have led the code the same way."""
        names = ", ".join(self._places)
        conditions = " and ".join(self._conditions) or "True"
        return f"lambda shapes: (lambda {names}: {conditions})({', '.join(self._places.values())})"

    def probe(self, shapes: list[Shape]) -> dict[str, int]:
        """Values for all names that meet the conditions: small ones, or else those of this call."""
        takes = tester(self.test())
        return next(
            values
            for values in self._probes()
            if takes([[evaluated(dim, values) for dim in shape] for shape in shapes])
        )

    def _probes(self) -> Iterator[dict[str, int]]:
        given = self._given
        larger = sorted({*given.values()} - {1})
        small = {name: 1 if x == 1 else 4 + larger.index(x) for name, x in given.items()}
        tokens = [_PROBE_TOKENS, 1] if given[TOKENS] == 1 else [small[TOKENS]]
        for count, batch in combinations(tokens, [_PROBE_BATCH, given[BATCH]]):
            yield self._with_lengths(small | {BATCH: batch, TOKENS: count})
        yield self._with_lengths(given)

    def _with_lengths(self, values: dict[str, int]) -> dict[str, int]:
        values = values | {k: evaluated(x, values) for k, x in self._tables.items() if x}
        return values | {
            name: evaluated(least, values) + 2 if known is None else evaluated(known, values)
            for name, (least, known) in self._lengths.items()
        }


class FixedSizes(Sizes):
    """For recording a run on real tensors, in which each cache has the length of a probe."""

    def __init__(self, probe: dict[str, int]) -> None:
        super().__init__()
        self._probe = probe

    def shape_of(self, x: Tensor, number: int) -> Shape:
        return tuple(x.shape)

    def cache_length(self, least: Dim = 1) -> Dim:
        return self._probe[str(super().cache_length(least))]


@functools.lru_cache(maxsize=1024)
def tester(source: str) -> Callable[[list[Any]], bool]:
    return eval(source)  # type: ignore[no-any-return]


def evaluated(dim: Dim, values: dict[str, int]) -> int:
    if isinstance(dim, int):
        return dim
    return dim.factor * prod(values.get(name) or eval(name, {}, values) for name in dim.names)

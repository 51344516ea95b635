"""What a cache holds, and how that changes. The arguments have been checked."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from attn8.cache.pages import Page, Shelf
from attn8.cache.sources import Source, gather, source_of
from attn8.cache.widths import Widths
from attn8.numerics.page_codes import PAGE, Layout, score_noise
from attn8.spec.recipe import KEY_NOISE

# A page closes once this many tokens follow it. The newest tokens, which get much of the
# attention, are then always floats, and dropping a rejected draft rounds nothing twice.
_OPEN_TOKENS = 16


class Contents(NamedTuple):
    """Never changed in place: whoever holds these keeps the tokens of that moment."""

    keys: Shelf
    values: Shelf
    open_keys: torch.Tensor  # [batch, heads, the tokens after the pages, channels]
    open_values: torch.Tensor
    length: int

    def floats(
        self, is_key: bool, dtype: torch.dtype, newest: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The tokens, with the last ones as they were appended, if those are given."""
        shelf, rest = (self.keys, self.open_keys) if is_key else (self.values, self.open_values)
        older = self.length - (0 if newest is None else newest.shape[2])
        if newest is not None and older == 0:
            return newest.to(dtype)
        out = rest.new_empty(*rest.shape[:2], self.length, rest.shape[3], dtype=dtype)
        shelf.read_into(out[:, :, : PAGE * min(shelf.count, -(-older // PAGE))])
        out[:, :, PAGE * shelf.count :] = rest
        if newest is not None:
            out[:, :, older:] = newest
        return out


class Unheard(NamedTuple):
    """A step on a GPU whose noise has not been looked at."""

    noise: Callable[[], float]
    query: torch.Tensor
    scale: float


class Store:
    def __init__(self, widths: Widths, contents: Contents | None = None) -> None:
        self.widths = widths
        self.worst_noise = 0.0  # That has been dealt with.
        self.unheard: Unheard | None = None
        self._settle(contents)

    def _settle(self, contents: Contents | None) -> None:
        """The pages that are closed now will not be coded again."""
        self.contents = contents
        self._settled_pages = 0 if contents is None else contents.keys.count
        self._settled_open_keys = None if contents is None else contents.open_keys
        self._sources: list[Source] = []

    def __copy__(self) -> "Store":
        twin = Store(self.widths)
        vars(twin).update(vars(self), _sources=list(self._sources))
        return twin

    @property
    def nbytes(self) -> int:
        if self.contents is None:
            return 0
        keys, values, open_keys, open_values, _ = self.contents
        earlier = self._settled_open_keys
        kept = 0 if earlier is None or earlier is open_keys else earlier.nbytes
        return keys.nbytes + values.nbytes + open_keys.nbytes + open_values.nbytes + kept

    def append(self, key: torch.Tensor, value: torch.Tensor) -> Contents:
        source = source_of(key, self.contents.length if self.contents else 0)
        if key.dtype is torch.float64 or value.dtype is torch.float64:
            key, value = key.float(), value.float()
        keys, values, open_keys, open_values, length = self.contents or _empty(key, value)
        length += key.shape[2]
        held = length - PAGE * keys.count
        if held < PAGE + _OPEN_TOKENS:
            open_keys = torch.cat((open_keys, key), 2)
            open_values = torch.cat((open_values, value), 2)
        else:
            closing = (held - _OPEN_TOKENS) // PAGE * PAGE
            old_keys, open_keys = _split(open_keys, key, closing)
            old_values, open_values = _split(open_values, value, closing)
            keys = _close_keys(keys, old_keys, self.widths)
            choose = functools.partial(self.widths.for_values, heads=values.heads)
            values = values.extended(old_values, choose)
            self._sources = [x for x in self._sources if x.storage() is not None]
        self.contents = Contents(keys, values, open_keys, open_values, length)
        self._sources.append(source)
        return self.contents

    def append_as_floats(self, key: torch.Tensor, value: torch.Tensor) -> None:
        """Closes no page, and so can be traced."""
        keys, values, open_keys, open_values, length = self.contents or _empty(key, value)
        opened = torch.cat((open_keys, key), 2).float(), torch.cat((open_values, value), 2).float()
        self._settle(Contents(keys, values, *opened, length + key.shape[2]))
        self._settled_open_keys = None  # They may be many.

    def crop(self, length: int) -> None:
        if self.contents is None or length == self.contents.length:
            return
        keys, values, *opened, _ = self.contents
        count, rounded = min(keys.count, length // PAGE), min(self.widths.rounded, length)
        if count < keys.count:
            opened = [x.new_empty(*x.shape[:2], PAGE, x.shape[3]) for x in opened]
            keys.read_into(opened[0], count)
            values.read_into(opened[1], count)
            keys, values, rounded = keys.first(count), values.first(count), length
        open_keys, open_values = (x[:, :, : length - PAGE * count].clone() for x in opened)
        self.widths = replace(self.widths, rounded=rounded)
        self._settle(Contents(keys, values, open_keys, open_values, length))

    def reorder(self, indices: Sequence[int]) -> None:
        if self.contents is not None:
            keys, values, open_keys, open_values, length = self.contents
            if len(indices) != len(open_keys):
                self.unheard = None  # Its queries no longer fit.
            index = torch.tensor(indices, dtype=torch.int64, device=open_keys.device)
            opened = open_keys.index_select(0, index), open_values.index_select(0, index)
            self._settle(
                Contents(keys.of_items(indices), values.of_items(indices), *opened, length)
            )

    @property
    def has_new_pages(self) -> bool:
        return self.contents is not None and self.contents.keys.count > self._settled_pages

    def tolerates(self, noise: float) -> bool:
        """In pages that will not be coded again."""
        return noise <= max(KEY_NOISE[self.widths.bits].allowed, self.worst_noise)

    def accepts(self, contents: Contents, noise: float) -> bool:
        """Whether queries that met this much noise in the pages need no closer look."""
        if noise > KEY_NOISE[self.widths.bits].allowed and (
            noise > self.worst_noise or contents.keys.count > self._settled_pages
        ):
            return False
        if contents is self.contents:
            self._settle(contents)
        return True

    def meet(self, contents: Contents, query: torch.Tensor, scale: float) -> Contents:
        """Widens what these queries need widened, and warns where that is too late."""
        if not (contents.keys.count and query.numel() and contents.keys.items):
            self.accepts(contents, 0.0)
            return contents
        rows = query.detach().float().nan_to_num(0.0, 0.0, 0.0) * scale
        squares = rows.square().unflatten(1, (contents.keys.heads, -1)).mean((2, 3))[:, None]
        steps = contents.keys.steps()
        noise = score_noise(steps, squares).nan_to_num(0.0)
        if self.accepts(contents, float(noise.max())):
            return contents
        contents = self._recode(contents, self.widths.after(noise, steps))
        worst = float(score_noise(contents.keys.steps(), squares).nan_to_num(0.0).max())
        if worst > KEY_NOISE[self.widths.bits].harmful >= self.worst_noise:
            warnings.warn(
                f"these queries are too long for keys that attn8's cache coded earlier: scores may "
                f"be off by {worst:.2g}. New pages will be wider. To widen all, fill a new cache "
                "and keep the keys that you append alive until its first attend",
                RuntimeWarning,
                stacklevel=2,
            )
        self.worst_noise = max(self.worst_noise, worst)
        return contents

    def meet_unseen_queries(self, contents: Contents) -> Contents:
        """Nothing will show that 4 bits are too few, so the keys get 8 from now on."""
        if self.widths.fewest_key_bits < 8:
            return self._recode(contents, replace(self.widths, fewest_key_bits=8))
        self.accepts(contents, 0.0)
        return contents

    def _recode(self, contents: Contents, widths: Widths) -> Contents:
        if contents is self.contents:
            if contents.keys.count > self._settled_pages:
                contents = contents._replace(keys=self._coded_again(contents, widths))
            self._settle(contents)
        self.widths = widths
        return contents

    def _coded_again(self, contents: Contents, widths: Widths) -> Shelf:
        """A page is replaced only if the floats that were found still give its old codes."""
        keys, like = contents.keys, contents.open_keys
        settled = keys.first(self._settled_pages)
        shape = (*like.shape[:2], PAGE * (keys.count - settled.count), like.shape[3])
        found = like.new_full(shape, torch.nan)
        start, earlier = PAGE * settled.count, self._settled_open_keys
        sources = self._sources if earlier is None else [source_of(earlier, start), *self._sources]
        gather(sources, found, start)
        as_before, wider = (_close_keys(settled, found, x).items for x in (self.widths, widths))
        items = zip(keys.items, as_before, wider, strict=True)
        return replace(keys, items=tuple(tuple(map(_replacement, *item)) for item in items))


def _split(held: torch.Tensor, new: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """That many tokens, and a copy of the rest."""
    tokens = torch.cat((held, new), 2) if held.shape[2] else new
    return tokens[:, :, :count], tokens[:, :, count:].clone(memory_format=torch.contiguous_format)


def _replacement(held: Page, as_before: Page, wider: Page) -> Page:
    is_wider = wider.bits != held.bits
    return wider if is_wider and torch.equal(held.data, as_before.data) else held


def _close_keys(keys: Shelf, tokens: torch.Tensor, widths: Widths) -> Shelf:
    choose = functools.partial(widths.for_keys, heads=keys.heads, width=keys.layout.width)
    return keys.extended(tokens, choose)


def _empty(key: torch.Tensor, value: torch.Tensor) -> Contents:
    batch, heads = key.shape[:2]
    keys = Shelf(Layout(key.shape[3], True), heads, ((),) * batch)
    values = Shelf(Layout(value.shape[3], False), heads, ((),) * batch)
    open_keys, open_values = (x.new_empty(batch, heads, 0, x.shape[3]) for x in (key, value))
    return Contents(keys, values, open_keys, open_values, 0)

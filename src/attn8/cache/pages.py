"""Closed pages. They never change, so copies of a cache and its beams can share them."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from attn8.numerics import page_codes
from attn8.numerics.page_codes import KEY_BITS, PAGE, Blocks, Layout
from attn8.spec.problem import saturated

# Numbers that are coded or decoded at once, so that the temporaries stay in the CPU's caches.
_SLAB = 1 << 18
_SLAB_ON_A_GPU = 1 << 24

# For blocks in the order [item, page, head], given the pages' positions: how many bits each gets.
ChooseBits = Callable[[Blocks, range], torch.Tensor]


@dataclass(frozen=True, eq=False)
class Page:
    """One batch item's block of each head: all their headers, then all their bodies."""

    data: torch.Tensor
    bits: tuple[int, ...]
    layout: Layout

    @functools.cached_property
    def native(self) -> Any:
        from attn8.backends.cpu.pages import native_page

        return native_page(self.data, self.bits, self.layout)

    @functools.cached_property
    def addresses(self) -> np.ndarray:
        """[head, 3]: where its header and its body are, and its bits."""
        bits, start = np.array(self.bits, np.int64), self.data.data_ptr()
        headers = start + self.layout.header_bytes * np.arange(len(bits) + 1, dtype=np.int64)
        bodies = headers[-1] + self.layout.body_bytes(1) * (bits.cumsum() - bits)
        return np.stack([headers[:-1], bodies, bits], 1)


@dataclass(frozen=True, eq=False)
class Shelf:
    """The closed pages of the keys, or of the values."""

    layout: Layout
    heads: int
    items: tuple[tuple[Page, ...], ...]
    count: int = 0  # Of each item.

    @functools.cached_property
    def native(self) -> Any:
        from attn8.backends.cpu.pages import native_table

        return native_table([[page.native for page in pages] for pages in self.items])

    @functools.cached_property
    def addresses(self) -> torch.Tensor:
        """[batch, page, head, 3], on the pages' device."""
        table = np.array([[page.addresses for page in pages] for pages in self.items])
        return torch.from_numpy(table).to(self.items[0][0].data.device)

    @functools.cached_property
    def blocks_by_bits(self) -> Counter[int]:
        return Counter(bits for pages in self.items for page in pages for bits in page.bits)

    @property
    def nbytes(self) -> int:
        return sum(page.data.nbytes for page in {page for pages in self.items for page in pages})

    def first(self, count: int) -> "Shelf":
        return Shelf(self.layout, self.heads, tuple(pages[:count] for pages in self.items), count)

    def of_items(self, indices: Sequence[int]) -> "Shelf":
        return Shelf(self.layout, self.heads, tuple(self.items[i] for i in indices), self.count)

    def extended(self, tokens: torch.Tensor, choose_bits: ChooseBits) -> "Shelf":
        """With pages for tokens [batch, heads, a multiple of PAGE, channels]."""
        added: list[list[Page]] = [[] for _ in self.items]
        end = self.count + tokens.shape[2] // PAGE
        for span in self._slabs(self.count, end, tokens.device):
            part = tokens.narrow(2, (span.start - self.count) * PAGE, len(span) * PAGE)
            blocks = page_codes.measure(part.unflatten(2, (-1, PAGE)).transpose(1, 2), self.layout)
            for index, page in enumerate(self._encode(blocks, choose_bits(blocks, span))):
                added[index // len(span)].append(page)
        items = tuple((*old, *new) for old, new in zip(self.items, added, strict=True))
        return Shelf(self.layout, self.heads, items, end)

    def read_into(self, out: torch.Tensor, first: int = 0) -> None:
        """Fills [batch, heads, a multiple of PAGE, channels] from that page on."""
        for span in self._slabs(first, first + out.shape[2] // PAGE, out.device):
            tokens = self._decode([pages[i] for pages in self.items for i in span])
            part = out.narrow(2, (span.start - first) * PAGE, len(span) * PAGE)
            shape = (len(self.items), len(span), self.heads, PAGE, -1)
            tokens = saturated(tokens, out.dtype)  # A code can lie beyond the largest number.
            part.unflatten(2, (-1, PAGE)).copy_(tokens.reshape(shape).transpose(1, 2))

    def steps(self) -> torch.Tensor:
        """[batch, pages, heads, channels]"""
        headers = self._headers([page for pages in self.items for page in pages])
        steps = page_codes.steps_of(headers, self.layout)[:, : self.layout.width]
        return steps.view(len(self.items), self.count, self.heads, self.layout.width)

    def _slabs(self, first: int, end: int, device: torch.device) -> Iterator[range]:
        numbers = len(self.items) * self.heads * PAGE * self.layout.padded
        size = max(1, (_SLAB if device.type == "cpu" else _SLAB_ON_A_GPU) // max(1, numbers))
        return (range(i, min(end, i + size)) for i in range(first, end, size) if numbers)

    def _encode(self, blocks: Blocks, bits: torch.Tensor) -> Iterator[Page]:
        widths = bits.tolist()
        if len(set(widths)) == 1:
            coded = page_codes.encode(blocks, widths[0])
            parts = list(zip(*(x.view(len(widths) // self.heads, -1) for x in coded), strict=True))
        else:
            parts = self._encode_mixed(blocks, bits)
        for i, pieces in enumerate(parts):
            own = tuple(widths[i * self.heads : (i + 1) * self.heads])
            yield Page(torch.cat(pieces), own, self.layout)

    def _encode_mixed(self, blocks: Blocks, bits: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
        widths = bits.tolist()
        coded = {
            width: zip(*page_codes.encode(blocks.select(bits == width), width), strict=True)
            for width in set(widths)
        }
        headers, bodies = zip(*(next(coded[width]) for width in widths), strict=True)
        starts = range(0, len(widths), self.heads)
        return [headers[i : i + self.heads] + bodies[i : i + self.heads] for i in starts]

    def _headers(self, pages: list[Page]) -> torch.Tensor:
        size = self.layout.header_bytes
        return torch.cat([page.data[: self.heads * size] for page in pages]).view(-1, size)

    def _decode(self, pages: list[Page]) -> torch.Tensor:
        layout, headers = self.layout, self._headers(pages)
        bodies = torch.cat([page.data[self.heads * layout.header_bytes :] for page in pages])
        widths = [bits for page in pages for bits in page.bits]
        if len(set(widths)) == 1:
            return page_codes.decode(headers, bodies.view(len(widths), -1), widths[0], layout)
        bits = torch.tensor(widths, device=bodies.device)
        starts = (bits.cumsum(0) - bits) // KEY_BITS[0]
        tokens = bodies.new_empty(len(widths), PAGE, layout.width, dtype=torch.float32)
        for width in set(widths):
            chosen = bits.new_tensor([i for i, own in enumerate(widths) if own == width])
            windows = bodies.unfold(0, layout.body_bytes(width), layout.body_bytes(KEY_BITS[0]))
            selected = windows.index_select(0, starts[chosen])
            tokens[chosen] = page_codes.decode(headers[chosen], selected, width, layout)
        return tokens

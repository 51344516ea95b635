"""Finds the floats of the newest keys again, if their owner still holds them.

A prompt's keys are appended before its queries are seen. Copying them until then would take the
memory that the cache is meant to save, so it remembers only where they were.
"""

import weakref
from typing import NamedTuple

import torch


class Source(NamedTuple):
    first: int  # Among the cache's tokens.
    storage: "weakref.ref[torch.UntypedStorage]"
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    def find(self) -> torch.Tensor | None:
        """What lies there now, which may have been changed since."""
        storage = self.storage()
        last = self.offset + sum((n - 1) * x for n, x in zip(self.shape, self.strides, strict=True))
        if storage is None or storage.nbytes() <= last * self.dtype.itemsize:
            return None
        found = torch.empty(0, dtype=self.dtype, device=storage.device)
        return found.set_(storage, self.offset, self.shape, self.strides)


def source_of(key: torch.Tensor, first: int) -> Source:
    storage = weakref.ref(key.untyped_storage())
    return Source(first, storage, key.dtype, int(key.storage_offset()), key.shape, key.stride())


def gather(sources: list[Source], out: torch.Tensor, first: int) -> None:
    """Fills what it can of [batch, heads, tokens from that one on, channels]."""
    for source in sources:
        skipped = max(0, first - source.first)
        part = out[:, :, source.first + skipped - first :][
            :, :, : max(0, source.shape[2] - skipped)
        ]
        if part.numel() and (found := source.find()) is not None:
            part.copy_(found.narrow(2, skipped, part.shape[2]))

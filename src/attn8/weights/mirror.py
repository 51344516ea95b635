"""The codes of float weights, which are valid for as long as their memory is unchanged.

A tensor's version misses writes through ``.data``, which is how LoRAs are merged. So memory that
only torch can write is marked copy-on-write, with no copy: torch clears that mark whenever anything
may write to it, or takes its address. Any other memory is read in full before each use.
"""

import ctypes
import functools
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from attn8.backends.cpu import _native, machine
from attn8.backends.cpu.backend import capsule
from attn8.torch_private import is_unwritten, mark_unwritten, swap_memory, users_of
from attn8.weights import coding, memory
from attn8.weights.format import Form

_lock = threading.RLock()
_mirrors: "weakref.WeakKeyDictionary[UntypedStorage, Mirror]" = weakref.WeakKeyDictionary()


@dataclass
class Entry:
    codes: Tensor
    checksum: int
    # The weights as [outputs, inputs]. torch does not know it for theirs, so using it clears no
    # mark. It is valid only while the weight is held.
    floats: Tensor
    epoch: int  # Of its mirror, when it was last compared with the memory.


class Mirror:
    """Of one storage. All of attn8's ways of noticing writes to float weights are here."""

    changes = 0  # Counts the times that any weight has been marked or forgotten.

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], Entry] = {}
        self._epoch, self._address = 0, 0
        self._is_marked = False
        self._refused_with: object = None  # The storage's users, when it could not be marked.
        self._mapping: UntypedStorage | None = None  # The file's pages, once it has left them.

    @classmethod
    def entry(cls, weight: Tensor, form: Form, may_read: bool) -> Entry | None:
        """None if others can write the weight, unless it may be read in full to find out."""
        storage = weight.untyped_storage()
        key = weight.storage_offset(), weight.stride(), weight.dtype, form
        self = _mirrors.get(storage)
        if self is not None and self._is_marked and is_unwritten(weight):
            entry = self._entries.get(key)
            if entry is not None and entry.epoch == self._epoch:
                return entry
        with _lock:
            self = _mirrors.setdefault(storage, cls())
            if not (self._is_marked and is_unwritten(weight)):
                self._epoch += 1
                self._is_marked = self._mark(weight, storage)
                cls.changes += self._is_marked
            return self._compared(weight, form, key) if self._is_marked or may_read else None

    @staticmethod
    def codes_of(weight: Tensor) -> list[Tensor]:
        self = _mirrors.get(weight.untyped_storage())
        return [] if self is None else [entry.codes for entry in self._entries.values()]

    @classmethod
    def forget(cls, weight: Any) -> None:
        """Frees its codes, and leaves its storage as attn8 found it."""
        if type(weight) not in (Tensor, torch.nn.Parameter) or weight.layout != torch.strided:
            return
        with _lock:
            if (self := _mirrors.pop(storage := weight.untyped_storage(), None)) is None:
                return
            cls.changes += 1
            _unmark(weight)
            vars(storage).pop("resize_", None)
            is_ours = self._mapping is not None and self._address == storage.data_ptr()
            if self._mapping is not None and is_ours and memory.is_private(weight):
                pages, own = (
                    weight.new_empty(0, dtype=torch.uint8).set_(x) for x in (self._mapping, storage)
                )
                if not torch.equal(pages, own):
                    pages.copy_(own)
                swap_memory(storage, self._mapping)

    def _mark(self, weight: Tensor, storage: UntypedStorage) -> bool:
        self._address, users = _unmark(weight), (users_of(weight), storage.is_shared())
        if users == self._refused_with:
            return False
        self._refused_with = users
        if not memory.is_private(weight):
            return False
        if not mark_unwritten(weight):
            # A mapped file cannot carry the mark. Memory that another library lends stays put.
            if not memory.is_mapped_checkpoint(self._address):
                return False
            if not swap_memory(storage, mapping := storage.clone()):
                return False
            memory.release_pages(self._address, storage.nbytes())
            self._mapping, self._address = mapping, storage.data_ptr()
            mark_unwritten(weight)
        # Sharded training frees weights so, after which torch could not clear the mark.
        vars(storage)["resize_"] = functools.partial(_resize, weakref.ref(storage))
        self._refused_with = None
        return True

    def _compared(self, weight: Tensor, form: Form, key: tuple[Any, ...]) -> Entry:
        span = 1 + sum((size - 1) * step for size, step in zip(weight.shape, key[1], strict=True))
        if (key[0] + span) * weight.itemsize > weight.untyped_storage().nbytes():
            raise ValueError(f"a weight of shape {tuple(weight.shape)} has had its storage freed")
        start = self._address + key[0] * weight.itemsize
        raw = (ctypes.c_char * (span * weight.itemsize)).from_address(start)
        floats = torch.frombuffer(raw, dtype=weight.dtype)
        checksum = _native.checksum(capsule(floats.view(torch.uint8)), machine.threads())
        floats, old = floats.as_strided(weight.shape, key[1]), self._entries.get(key)
        codes = old.codes if old and old.checksum == checksum else coding.encode(floats, form)
        entry = Entry(codes, checksum, floats.T if form.transposed else floats, self._epoch)
        self._entries[key] = entry
        return entry


def _unmark(weight: Tensor) -> int:
    """Returns the storage's address."""
    try:
        return weight.untyped_storage().data_ptr()
    except RuntimeError:
        # Growing a marked tensor leaves half of the mark, on which torch fails. This completes it.
        mark_unwritten(weight)
        return weight.untyped_storage().data_ptr()


def _resize(reference: "weakref.ref[UntypedStorage]", size: int) -> Any:
    storage: Any = reference()
    storage.data_ptr()
    return UntypedStorage.resize_(storage, size)

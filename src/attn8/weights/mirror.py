"""The codes of float weights, which are valid for as long as their memory is unchanged.

A tensor's version misses writes through ``.data``, which is how LoRAs are merged. So memory that
only torch can write is marked copy-on-write, with no copy: torch clears that mark whenever anything
may write to it, or takes its address. Any other memory is read in full before each use.
"""

import ctypes
import functools
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from attn8.backends.cpu import _native, machine
from attn8.backends.cpu.backend import capsule
from attn8.spec.weight_format import Form
from attn8.torch_private import is_unwritten, mark_unwritten, storage_address, swap_memory, users_of
from attn8.weights import coding, memory, writers

_EARLIER_MEMORY = "_attn8_earlier"  # Of a storage that has moved. Other threads may still read it.

_lock = threading.RLock()
_mirrors: "weakref.WeakKeyDictionary[UntypedStorage, Mirror]" = weakref.WeakKeyDictionary()


class Entry(NamedTuple):
    codes: Tensor
    checksum: int
    # The weights as [outputs, inputs]. torch does not know it for theirs, so using it clears no
    # mark. It is valid only while their storage is held.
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

    @classmethod
    def entry(
        cls, weight: Tensor, form: Form, may_read: bool
    ) -> tuple[Entry | None, UntypedStorage]:
        """None if others can write the weight, unless it may be read in full to find out.

        Another thread may give the weight other memory, so the caller must hold the storage.
        """
        cls.notice_finished_writes()
        while True:
            storage = weight.untyped_storage()
            key = weight.storage_offset(), weight.stride(), weight.dtype, form
            if weight.untyped_storage() is storage:
                return cls._entry(weight, storage, key, may_read), storage

    @classmethod
    def _entry(
        cls, weight: Tensor, storage: UntypedStorage, key: tuple[Any, ...], may_read: bool
    ) -> Entry | None:
        self = _mirrors.get(storage)
        if self is not None and self._is_marked and is_unwritten(weight):
            entry = self._entries.get(key)
            if entry is not None and entry.epoch == self._epoch:
                return entry
        with _lock:
            self = _mirrors.setdefault(storage, cls())
            if not (self._is_marked and is_unwritten(weight)):
                self._epoch += 1
                cls.changes += self._is_marked  # Before anyone sees the new mark.
                self._is_marked = self._mark(weight, storage)
                cls.changes += self._is_marked
            return self._compared(storage, key) if self._is_marked or may_read else None

    @classmethod
    def notice_finished_writes(cls) -> None:
        if writers.unfinished and writers.have_any_finished():
            with _lock:
                cls.changes += 1
                for self in writers.finished():
                    self._epoch += 1

    @staticmethod
    def codes_of(weight: Tensor) -> list[Tensor]:
        self = _mirrors.get(weight.untyped_storage())
        return [] if self is None else [entry.codes for entry in self._entries.values()]

    @classmethod
    def forget(cls, weight: Any) -> None:
        """Frees its codes and clears its mark. Its memory stays put: a thread may be reading it."""
        if type(weight) not in (Tensor, torch.nn.Parameter) or weight.layout != torch.strided:
            return
        with _lock:
            if _mirrors.pop(storage := weight.untyped_storage(), None) is None:
                return
            cls.changes += 1
            _unmark(weight)
            vars(storage).pop("resize_", None)

    def _mark(self, weight: Tensor, storage: UntypedStorage) -> bool:
        self._address, users = _unmark(weight), (users_of(weight), storage.is_shared())
        if users == self._refused_with:
            return False
        self._refused_with = users
        if not memory.is_private(weight):
            return False
        if (clone := mark_unwritten(weight)) is None:
            # A mapped file cannot carry the mark. Memory that another library lends stays put.
            if (file := memory.mapped_checkpoint(self._address)) is None:
                return False
            if not swap_memory(storage, mapping := storage.clone()):
                return False
            vars(storage)[_EARLIER_MEMORY] = mapping
            memory.release_pages(file, self._address, storage.nbytes())
            clone = mark_unwritten(weight)
        if clone is not None and storage_address(clone) != storage_address(weight):
            vars(storage)[_EARLIER_MEMORY] = clone  # A write has begun, and moved to a copy.
        del clone
        self._address = storage_address(weight)
        writers.watch(self)
        # Sharded training frees weights so, after which torch could not clear the mark.
        vars(storage)["resize_"] = functools.partial(_resize, weakref.ref(storage))
        self._refused_with = None
        return True

    def _compared(self, storage: UntypedStorage, key: tuple[Any, ...]) -> Entry:
        offset, strides, dtype, form = key
        span = 1 + sum((size - 1) * step for size, step in zip(form.shape, strides, strict=True))
        if (offset + span) * dtype.itemsize > storage.nbytes():
            raise ValueError(f"a weight of shape {form.shape} has had its storage freed")
        start = self._address + offset * dtype.itemsize
        raw = (ctypes.c_char * (span * dtype.itemsize)).from_address(start)
        floats = torch.frombuffer(raw, dtype=dtype)
        checksum = _native.checksum(capsule(floats.view(torch.uint8)), machine.threads())
        floats, old = floats.as_strided(form.shape, strides), self._entries.get(key)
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

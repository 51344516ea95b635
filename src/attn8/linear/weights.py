"""Keeps the packed form of each weight for as long as its memory is unchanged.

A tensor's version misses writes through ``.data``, which is how LoRAs are merged. So the storage is
marked copy-on-write, with no copy: torch clears that mark whenever anything may write to it.
"""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from attn8.backends.cpu import _native, machine
from attn8.backends.cpu.backend import capsule
from attn8.torch_private import is_unwritten, mark_unwritten, move_to_own_memory


@dataclass
class _Packs:
    address: int
    earlier_memory: Any = None  # A view from outside torch may still point into it.
    by_view: dict[tuple[Any, ...], "_native.Linear"] = field(default_factory=dict)


_lock = threading.Lock()
_packs: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Packs]" = weakref.WeakKeyDictionary()


def packed(weight: torch.Tensor, transposed: bool, isa: str) -> "_native.Linear | None":
    """None if writes to this weight could not be noticed."""
    storage = weight.untyped_storage()
    view = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, transposed, isa
    packs = _packs.get(storage)
    if packs is not None and is_unwritten(weight) and (found := packs.by_view.get(view)):
        return found
    with _lock:
        packs = _current_packs(weight, storage)
        if packs is None:
            return None
        if view not in packs.by_view:
            rows = weight.detach().T if transposed else weight.detach()
            layer = _native.Linear(isa, capsule(rows.contiguous()), machine.threads())
            layer.watch(capsule(rows))
            packs.by_view[view] = layer
        mark_unwritten(weight)  # Taking its address has cleared the mark.
        return packs.by_view[view]


def _current_packs(weight: torch.Tensor, storage: torch.UntypedStorage) -> _Packs | None:
    packs, was_unwritten = _packs.get(storage), is_unwritten(weight)
    if packs is not None and was_unwritten and packs.address == storage.data_ptr():
        return packs
    earlier_memory = packs and packs.earlier_memory
    if storage.is_shared():
        return None
    if not mark_unwritten(weight):
        # A checkpoint that is mapped from its file cannot carry the mark.
        earlier_memory = move_to_own_memory(storage)
        if earlier_memory is None:
            return None
    _packs[storage] = packs = _Packs(storage.data_ptr(), earlier_memory)
    return packs


def forget(weight: Any) -> None:
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout == torch.strided
    if is_plain and (packs := _packs.get(weight.untyped_storage())):
        packs.by_view = {}

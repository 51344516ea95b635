"""Who, apart from torch, can write to a tensor's memory."""

import ctypes
import gc
import mmap
import sys
from pathlib import Path

from torch import Tensor, nn

from attn8.torch_private import is_alias, users_of, view_base


def is_private(weight: Tensor) -> bool:
    """Whether no other process, and no view of another library, reaches its storage."""
    storage = weight.untyped_storage()
    if storage.is_shared():
        return False
    own = [weight] if (base := view_base(weight)) is None else [weight, base]
    if _are_its_only_users(own):
        return True
    # NumPy makes a storage fixed in size, and holds a tensor that looks like any other.
    if not storage.resizable():
        return False
    found = (x for x in gc.get_objects() if type(x) in (Tensor, nn.Parameter))
    return _are_its_only_users([*own, *(x for x in found if is_alias(x, weight))])


def _are_its_only_users(tensors: list[Tensor]) -> bool:
    """Python holds each of these tensors once, and each view holds its base. DLPack would too."""
    distinct = {id(x): x for x in tensors}.values()
    views = sum(view_base(x) is not None for x in distinct)
    counts = [users_of(x) for x in distinct]
    return (
        counts[0][0] == len(distinct) and sum(held for _, held in counts) == len(distinct) + views
    )


def mapped_checkpoint(address: int) -> range | None:
    """The private mapping of a safetensors or torch file in which it lies, on Linux."""
    if sys.platform != "linux":
        return None
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, _, _, _, *path = line.split(maxsplit=5)
        start, end = (int(x, 16) for x in span.split(b"-"))
        if start <= address < end and access.endswith(b"p") and path and path[0].startswith(b"/"):
            head = ctypes.string_at(start, 9)
            return range(start, end) if head.startswith(b"PK") or head.endswith(b"{") else None
    return None


def release_pages(mapping: range, address: int, size: int) -> None:
    """Those of a mapped file that lie wholly in this part. They would be read again if needed."""
    # Or else reading a bias beside them would map a huge page of them again.
    _advise(mapping, mmap.MADV_NOHUGEPAGE)
    first, last = -(-address // mmap.PAGESIZE), (address + size) // mmap.PAGESIZE
    _advise(range(first * mmap.PAGESIZE, last * mmap.PAGESIZE), mmap.MADV_DONTNEED)


def _advise(pages: range, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(pages.start), ctypes.c_size_t(len(pages)), advice)

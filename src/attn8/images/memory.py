"""The memory of pending images. It is used again, since fresh pages cost more than filling them."""

import math
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from attn8.images.terms import strides_of
from attn8.torch_private import users_of

_FEWEST_REUSED_BYTES = 1 << 18
_MOST_IDLE_BYTES = 1 << 27  # That a thread keeps for later images, and for its next call.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Tensor] = []  # The smallest first.


_own = _Thread()


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """With its channels last."""
    size, strides = math.prod(shape) * dtype.itemsize, strides_of(shape, True)
    if size < _FEWEST_REUSED_BYTES:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    block = next((x for x in _own.blocks if size <= x.nbytes <= 2 * size and _is_idle(x)), None)
    if block is None:
        release()
        with torch.inference_mode(False):  # A later call may be outside it.
            block = torch.empty(size + -size % 64, dtype=torch.uint8, device="cpu")
        _own.blocks = sorted([*_own.blocks, block], key=len)
    return block.view(dtype).as_strided(shape, strides)


def release() -> None:
    left, kept = _MOST_IDLE_BYTES, []
    for block in _own.blocks:
        if not _is_idle(block) or (left := left - block.nbytes) >= 0:
            kept.append(block)
    _own.blocks = kept


def _is_idle(block: Tensor) -> bool:
    return users_of(block)[0] == 1

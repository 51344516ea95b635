"""The rotation of a weight's inputs in plain PyTorch, as docs/convert.md defines it."""

import functools
import math

import torch
from torch import Tensor

from attn8.spec.weight_format import LARGEST_MIXED_PRIME, MOST_MIXED_SLICES, SLICE

_REFLECTED_PRIMES = (3, 5)


def _factor(prime: int) -> Tensor:
    """Hartley's matrix of order two is Hadamard's."""
    index = torch.arange(prime, dtype=torch.float64)
    if prime in _REFLECTED_PRIMES:
        return torch.eye(prime, dtype=torch.float64) - 2 / prime
    angles = 2 * math.pi / prime * index.outer(index)
    return (angles.cos() + angles.sin()) / math.sqrt(prime)


@functools.lru_cache(maxsize=32)
def mixing(count: int, device: torch.device) -> Tensor:
    """The symmetric, orthonormal matrix that mixes so many items, or runs of fewer."""
    with torch.device("cpu"), torch.inference_mode(False):
        matrix = torch.ones(1, 1, dtype=torch.float64)
        for prime in range(2, LARGEST_MIXED_PRIME + 1):
            while count % prime == 0:
                count //= prime
                if len(matrix) * prime <= MOST_MIXED_SLICES:
                    matrix = torch.kron(_factor(prime), matrix)
        return matrix.float().to(device)


def rotated(rows: Tensor) -> Tensor:
    """Of padded rows in float32. The rotation is its own inverse."""
    within, across = (mixing(x, rows.device) for x in (SLICE, rows.shape[1] // SLICE))
    with torch.autocast(rows.device.type, enabled=False):
        return (across @ (rows.reshape(-1, len(across), SLICE) @ within)).view(rows.shape)

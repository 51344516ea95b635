"""Reads a cache's pages in place on a GPU, once the kernel has proved right there."""

import functools
import warnings

import torch

from attn8.backends.candidates import load_backend
from attn8.backends.protocol import KernelError, Tensors
from attn8.backends.triton.backend import TritonBackend
from attn8.cache.pages import Shelf
from attn8.cache.store import Contents
from attn8.numerics.exact import exact
from attn8.numerics.metrics import relative_error
from attn8.numerics.page_codes import KEY_BITS, PAGE, Layout
from attn8.spec.problem import Operand, Problem

_MOST_ERROR = 0.005


def read(problem: Problem, contents: Contents) -> tuple[Tensors, float]:
    backend = load_backend("triton")
    assert isinstance(backend, TritonBackend)
    keys, values, open_keys, open_values, _ = contents
    return backend.read_pages(problem, (keys.addresses, values.addresses), (open_keys, open_values))


@functools.cache
def is_proven(device: torch.device, head_sizes: tuple[int, int]) -> bool:
    try:
        error = _self_check(device, head_sizes)
        fault = None if error <= _MOST_ERROR else f"its self-check was off by {error:.1%}"
    except KernelError as failure:
        fault = str(failure)
    if fault is not None:
        warn_of_float_copies(fault)
    return fault is None


@functools.cache
def warn_of_float_copies(reason: str) -> None:
    warnings.warn(
        f"attn8's cache cannot be read in place on this GPU, so each step decodes it: {reason}",
        RuntimeWarning,
        stacklevel=2,
    )


def _self_check(device: torch.device, head_sizes: tuple[int, int]) -> float:
    """A page of each width and some open tokens, in two splits."""
    generator, closed = torch.Generator().manual_seed(0), len(KEY_BITS) * PAGE

    def noise(tokens: int, width: int) -> torch.Tensor:
        shape = (1, 1, tokens, width)
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    keys, values = (
        Shelf(Layout(width, is_key), 1, ((),)).extended(
            noise(closed, width), lambda *_: torch.tensor(KEY_BITS, device=device)
        )
        for width, is_key in zip(head_sizes, (True, False), strict=True)
    )
    contents = Contents(
        keys, values, noise(20, head_sizes[0]), noise(20, head_sizes[1]), closed + 20
    )
    key, value = (Operand(contents.floats(is_key, torch.float32)) for is_key in (True, False))
    problem = Problem(Operand(noise(3, head_sizes[0])), key, value, torch.float32)
    with torch.autocast(device.type, enabled=False):
        return relative_error(read(problem, contents)[0][0], exact(problem)[0])

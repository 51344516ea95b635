"""The backends by name, and the order in which they are tried on each type of device."""

import functools

from attn8.backends.protocol import Backend

CANDIDATES = {"cpu": ("cpu",), "cuda": ("triton",)}
# For precision="fp8", these are tried first.
FP8_CANDIDATES = {"cuda": ("flash",)}


@functools.cache
def load_backend(name: str) -> Backend:
    if name == "reference":
        from attn8.backends.reference import ReferenceBackend

        return ReferenceBackend()
    if name == "triton":
        from attn8.backends.triton.backend import TritonBackend

        return TritonBackend()
    if name == "flash":
        from attn8.backends.triton.flash_backend import FlashBackend

        return FlashBackend()
    from attn8.backends.cpu.backend import CpuBackend

    return CpuBackend()

"""The C++ kernels."""

from typing import TYPE_CHECKING, NoReturn


class _Missing:
    """Stands for the extension until it is used, so that the GPU backend runs without a build."""

    def __init__(self, cause: ImportError) -> None:
        self._cause = cause

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ImportError(f"attn8's CPU kernels did not load: {self._cause}") from self._cause


try:
    from attn8.backends.cpu import _native
except ImportError as error:
    if not TYPE_CHECKING:
        _native = _Missing(error)

__all__ = ["_native"]

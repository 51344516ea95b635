"""The C++ kernels."""

import importlib.util
import sys
from typing import TYPE_CHECKING, NoReturn

_COMPILERS = {
    "win32": "Visual Studio's Build Tools with the C++ Clang tools",
    "darwin": "Xcode's command line tools",
}
_REMEDY = (
    f"install {_COMPILERS.get(sys.platform, 'GCC or clang, for C++20')}, then attn8 again with "
    "pip install --force-reinstall --no-deps --no-cache-dir"
)


class _Missing:
    """Stands for the extension until it is used, so that the other paths run without a build."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ImportError(NO_KERNELS)


NO_KERNELS: str | None = None  # Why there are none, and how to get them.
try:
    from attn8.backends.cpu import _native
except ImportError as error:
    _is_built = importlib.util.find_spec(f"{__name__}._native") is not None
    _cause = f"did not load ({error})" if _is_built else "were not built"
    NO_KERNELS = f"its CPU kernels {_cause}; {_REMEDY}"
    if not TYPE_CHECKING:
        _native = _Missing()

__all__ = ["NO_KERNELS", "_native"]

"""What Triton's interpreter needs in order to run the kernels."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from triton.runtime import interpreter

# The interpreter swaps the functions of triton.language for the length of a launch.
_one_at_a_time = threading.RLock()


_patch_tensor = interpreter._patch_lang_tensor


def _patch_tensor_for_new_numpy(tensor: Any, scope: Any) -> None:
    """Triton 3.6 takes a loop bound with int(array), which NumPy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


@contextlib.contextmanager
def quiet_and_patched() -> Iterator[None]:
    with (
        _one_at_a_time,
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor_for_new_numpy),
        np.errstate(all="ignore"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        yield

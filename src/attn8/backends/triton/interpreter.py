"""What Triton's interpreter needs in order to run the kernels."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import numpy as np

# The interpreter swaps the functions of triton.language for the length of a launch.
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def quiet_and_patched() -> Iterator[None]:
    with _one_at_a_time, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        yield

"""Which kernel this process uses, and on whose threads."""

import functools
import os
import warnings
from pathlib import Path

import torch

from attn8.backends.cpu import _native, leads
from attn8.backends.cpu.samples import self_check

# The later of two instruction sets is chosen unless it is clearly slower, so noise decides nothing.
_LEAST_LEAD = 0.9


@functools.cache
def built() -> tuple[str, ...]:
    return tuple(name for name, _ in _native.instruction_sets())


@functools.cache
def runnable() -> tuple[str, ...]:
    return tuple(name for name, runs in _native.instruction_sets() if runs)


def selected() -> str:
    """The fastest instruction set, unless ATTN8_ISA names one."""
    forced = os.environ.get("ATTN8_ISA", "").strip().lower()
    if not forced:
        return _fastest()
    if forced not in runnable():
        trouble = "cannot run on this CPU" if forced in built() else "is not in this build"
        raise ValueError(
            f"ATTN8_ISA={forced} {trouble}; unset it or use one of {', '.join(runnable())}"
        )
    if failure := self_check(forced):
        raise ValueError(f"ATTN8_ISA={forced} {failure}; unset it")
    return forced


@functools.cache
def _fastest() -> str:
    latest = next(filter(_works, runnable()[:0:-1]), "scalar")
    rival = runnable()[max(0, runnable().index(latest) - 1)]
    if rival != "scalar" and leads.of_instruction_set(latest, rival) < _LEAST_LEAD:
        return rival if _works(rival) else latest
    return latest


def _works(isa: str) -> bool:
    if failure := self_check(isa):
        warnings.warn(f"attn8's {isa} kernel {failure}, and is OFF", RuntimeWarning, stacklevel=1)
    return not failure


def threads() -> int:
    return torch.get_num_threads() if _found_torch_threads() else 1


@functools.cache
def _found_torch_threads() -> bool:
    folder = Path(torch.__file__).parent / "lib"
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        # The bare name finds a copy that was loaded from elsewhere, as conda's is.
        if _native.use_threads_of(str(folder / name)) or _native.use_threads_of(name):
            return True
    warnings.warn("attn8 cannot reach torch's thread pool and will use one core", stacklevel=1)
    return False

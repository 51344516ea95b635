"""Memory and utilisation while something runs."""

import contextlib
import ctypes
import re
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

import psutil
import torch

_STATUS = Path("/proc/self/status")


def peak_extra_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """The most memory that the call holds above what was held before it, its output included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    if sys.platform != "linux":  # No other system lets a process reset its peak.
        return None
    try:
        ctypes.CDLL(None).malloc_trim(0)  # Or the call would reuse freed pages unseen.
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError):
        return None
    before = _kibibytes("VmRSS")
    call()
    return 1024 * max(0, _kibibytes("VmHWM") - before)


def _kibibytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", _STATUS.read_text())[0])


@contextlib.contextmanager
def sampled(device: torch.device) -> Iterator[dict[str, float]]:
    """Fills the dictionary on exit: mean utilisation in percent, and peak memory."""
    process, done = psutil.Process(), threading.Event()
    loads: list[float] = []
    memory: list[int] = []

    def sample() -> None:
        finished = False
        while not finished:
            finished = done.wait(0.05)
            if device.type == "cuda":
                memory.append(torch.cuda.memory_allocated(device))
                with contextlib.suppress(ImportError):  # Without NVML there is no utilisation.
                    loads.append(torch.cuda.utilization(device))
            else:
                memory.append(process.memory_info().rss)
                loads.append(process.cpu_percent() / (psutil.cpu_count() or 1))

    process.cpu_percent()
    sampler, usage = threading.Thread(target=sample), dict[str, float]()
    sampler.start()
    try:
        yield usage
    finally:
        done.set()
        sampler.join()
    usage["peak_bytes"] = max(memory)
    if loads:
        usage["utilisation"] = fmean(loads)

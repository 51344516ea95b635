"""What `attn8 tune` found for this machine. Nothing about its file can break a call."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from attn8.spec.files import read_versioned_json, write_atomically
from attn8.spec.problem import Problem
from attn8.stored.formats import VERSIONS

_FORMAT, _VERSION = "attn8-tuning", VERSIONS["tuning"]
# Raise it when a change to a kernel outdates measurements of its schedules.
KERNEL_VERSION = 1

MEASURED_SLOWER = "attn8 tune measured torch as faster"

Schedule = tuple[int, int, int]
# For a class of shapes: "schedule", and "faster": "exact" or "kernel". Either may be absent.
Entry = dict[str, Any]


class _Trial(threading.local):
    entry: Entry | None = None


_trial = _Trial()


@contextlib.contextmanager
def trying(entry: Entry) -> Iterator[None]:
    """Puts this entry in place of the file's, for every call of this thread."""
    try:
        _trial.entry = entry
        yield
    finally:
        _trial.entry = None


def shape_class(problem: Problem) -> str | None:
    """Sizes to within a factor of two. None for the options that are never measured."""
    only_causal = problem.right == 0 and problem.diagonal == 0
    measured = ("bottom_right", "right") if only_causal else ("bottom_right",)
    if problem.quantized or problem.empty or any(x.name not in measured for x in problem.options):
        return None
    batch, heads, queries, width = problem.query.data.shape
    sizes = (batch * heads, problem.group, queries, problem.keys)
    floors = ",".join(str(1 << size.bit_length() - 1) for size in sizes)
    dtype = str(problem.query.data.dtype).removeprefix("torch.")
    causal = " causal" if problem.right == 0 else ""
    return f"{floors},{width},{problem.head_sizes[1]} {dtype} {problem.precision}{causal}"


def schedule(problem: Problem, kernel: str, known: Sequence[Schedule]) -> Schedule | None:
    stored = _entry(problem, kernel).get("schedule")
    return next((each for each in known if list(each) == stored), None)


def overrule(problem: Problem, kernel: str, estimated: str | None) -> str | None:
    """Why the kernel would not pay: by measurement where there is one, or else as estimated."""
    return _overruled(_entry(problem, kernel), estimated)


def overrule_class(name: str, device: torch.device, kernel: str, estimated: str) -> str | None:
    """The same, for a linear layer."""
    return _overruled(load(device, kernel).get(name, {}), estimated)


def _overruled(entry: Entry, estimated: str | None) -> str | None:
    if (faster := entry.get("faster")) == "exact":
        return MEASURED_SLOWER
    return None if faster == "kernel" else estimated


def _entry(problem: Problem, kernel: str) -> Entry:
    if _trial.entry is not None:
        return _trial.entry
    entries = load(problem.device, kernel)
    return entries.get(shape_class(problem) or "", {}) if entries else {}


def cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    for line in listing.read_text().splitlines() if listing.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _hardware(device: torch.device, kernel: str) -> str:
    name = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{cpu_name()}, {os.cpu_count()} cores"
    )
    return f"{name}, {kernel}, kernel version {KERNEL_VERSION}"


def path_for(device: torch.device, kernel: str) -> Path:
    folder = os.environ.get("ATTN8_CACHE_DIR")
    if not folder:
        import platformdirs

        folder = platformdirs.user_cache_dir("attn8")
    digest = hashlib.sha256(_hardware(device, kernel).encode()).hexdigest()[:12]
    return Path(folder, f"tuning-{kernel}-{digest}.json")


@functools.cache
def load(device: torch.device, kernel: str) -> dict[str, Entry]:
    try:
        document = read_versioned_json(path_for(device, kernel), _FORMAT, _VERSION)
        if document["hardware"] != _hardware(device, kernel):
            return {}
        return {
            name: entry for name, entry in document["classes"].items() if isinstance(entry, dict)
        }
    except (OSError, ValueError, KeyError, AttributeError, RuntimeError, ImportError):
        return {}


def save(device: torch.device, kernel: str, entries: dict[str, Entry]) -> Path:
    """Keeps the classes that were not measured again."""
    load.cache_clear()
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "hardware": _hardware(device, kernel),
        "classes": load(device, kernel) | entries,
    }
    write_atomically(path_for(device, kernel), json.dumps(document, indent=1) + "\n")
    load.cache_clear()
    return path_for(device, kernel)

"""What has been found on each model of GPU: which binaries are right, and which calls gain.

It is stored beside the tuning. Nothing about the file can break a call.
"""

import contextlib
import ctypes
import functools
import json
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from attn8.backends import tuning
from attn8.backends.triton.tiles import kernel_name
from attn8.spec.files import read_versioned_json, write_atomically
from attn8.stored.formats import VERSIONS

_FORMAT, _VERSION = "attn8-gpu-verdict", VERSIONS["gpu-verdict"]

BEFORE_CAPTURE = "its kernels must have been tried and raced before a CUDA graph is captured"


class Verdicts(NamedTuple):
    speedups: dict[str, float]  # Over torch, by the kind of call.
    proven: set[str]  # Digests of kernels that have matched their reference.
    failed: dict[str, str]  # Of those that have not, with what happened.


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def path_for(device: torch.device) -> Path:
    tuned = tuning.path_for(device, kernel_name(device))
    return tuned.with_name(tuned.name.replace("tuning", "verdict", 1))


def _software() -> str:
    """An upgrade of either side outdates the verdicts."""
    import triton

    try:
        own = metadata.version("attn8")
    except metadata.PackageNotFoundError:
        own = "from source"
    return f"attn8 {own}, torch {torch.__version__}, triton {triton.__version__}"


@functools.cache
def driver_version() -> str:
    """NVIDIA's, or else that of the Linux kernel and of AMD's module for it."""
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        library.nvmlInit_v2()
        library.nvmlSystemGetDriverVersion(text := ctypes.create_string_buffer(80), len(text))
        library.nvmlShutdown()
        return text.value.decode()
    module = Path("/sys/module/amdgpu/version")
    return platform.release() + (module.read_text() if module.exists() else "")


def _read(device: torch.device) -> dict[str, Verdicts]:
    """By software, so that two environments do not undo each other's."""
    try:
        document = read_versioned_json(path_for(device), _FORMAT, _VERSION)
        return {
            software: Verdicts(
                {name: x for name, x in speedups.items() if type(x) is float},
                {x for x in document.get("proven", {}).get(software, ()) if type(x) is str},
                {name: str(x) for name, x in document.get("failed", {}).get(software, {}).items()},
            )
            for software, speedups in document["speedups"].items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, ImportError):
        return {}


@functools.cache
def load(device: torch.device) -> Verdicts:
    """Add to it, and then call `save`."""
    return _read(device).get(_software(), Verdicts({}, set(), {}))


def save(device: torch.device) -> None:
    stored, own = _read(device), load(device)
    merged = stored.setdefault(_software(), Verdicts({}, set(), {}))
    merged.speedups.update(own.speedups)
    merged.proven.update(own.proven)
    merged.failed.update(own.failed)
    _write(device, stored)


def forget_failures(device: torch.device) -> None:
    load(device).failed.clear()
    _write(device, {software: x._replace(failed={}) for software, x in _read(device).items()})


def _write(device: torch.device, stored: dict[str, Verdicts]) -> None:
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "speedups": {software: each.speedups for software, each in stored.items()},
        "proven": {software: sorted(each.proven) for software, each in stored.items()},
        "failed": {software: each.failed for software, each in stored.items()},
    }
    with contextlib.suppress(OSError, ImportError):  # Then each process finds out for itself.
        write_atomically(path_for(device), json.dumps(document, indent=1) + "\n")

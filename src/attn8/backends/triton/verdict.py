"""What has been found on each model of GPU: which binaries are right, and which calls gain.

It is stored beside the tuning. Nothing about the file can break a call.
"""

import contextlib
import functools
import json
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from attn8.backends import tuning
from attn8.backends.triton.tiles import kernel_name
from attn8.spec.files import read_versioned_json, write_atomically
from attn8.stored.formats import VERSIONS

_FORMAT, _VERSION = "attn8-gpu-verdict", VERSIONS["gpu-verdict"]

BEFORE_CAPTURE = "the first call of its kind must come before a CUDA graph is captured"


class Verdicts(NamedTuple):
    speedups: dict[str, float]  # Over torch, by the kind of call.
    proven: set[str]  # Digests of binaries that have matched their reference.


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


def _read(device: torch.device) -> dict[str, Verdicts]:
    """By software, so that two environments do not undo each other's."""
    try:
        document = read_versioned_json(path_for(device), _FORMAT, _VERSION)
        return {
            software: Verdicts(
                {name: x for name, x in speedups.items() if type(x) is float},
                {x for x in document.get("proven", {}).get(software, ()) if type(x) is str},
            )
            for software, speedups in document["speedups"].items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, ImportError):
        return {}


@functools.cache
def load(device: torch.device) -> Verdicts:
    """Add to it, and then call `save`."""
    return _read(device).get(_software(), Verdicts({}, set()))


def save(device: torch.device) -> None:
    stored, own = _read(device), load(device)
    merged = stored.setdefault(_software(), Verdicts({}, set()))
    merged.speedups.update(own.speedups)
    merged.proven.update(own.proven)
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "speedups": {software: each.speedups for software, each in stored.items()},
        "proven": {software: sorted(each.proven) for software, each in stored.items()},
    }
    with contextlib.suppress(OSError, ImportError):  # Then each process finds out for itself.
        write_atomically(path_for(device), json.dumps(document, indent=1) + "\n")

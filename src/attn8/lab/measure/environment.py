"""What this installation and machine are."""

import os
import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from attn8.backends.cpu import NO_KERNELS, _native, machine
from attn8.backends.tuning import cpu_name

_PACKAGES = ("attn8", "torch", "triton", "transformers", "diffusers", "onnxruntime", "openvino")


def describe_environment() -> dict[str, Any]:
    return {
        "format": "attn8-info",
        "version": 1,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {name: _version(name) for name in _PACKAGES},
        "commit": _commit(),
        "extension": None if NO_KERNELS else _native.__file__,
        "cpu": {
            "name": cpu_name(),
            "cores": os.cpu_count(),
            **_kernels(),
            "torch_capability": torch.backends.cpu.get_cpu_capability(),
        },
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
    }


def _kernels() -> dict[str, Any]:
    if NO_KERNELS:
        none = {"built": [], "runnable": [], "selected": "none"}
        return {"threads": torch.get_num_threads(), **none, "missing": NO_KERNELS}
    left_out = ", ".join(_native.left_out())
    return {
        "threads": machine.threads(),
        "built": list(machine.built()),
        "runnable": list(machine.runnable()),
        "selected": machine.selected(),
        "missing": f"this CPU could run {left_out}; build attn8 with a newer compiler and assembler"
        if left_out
        else None,
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _commit() -> str | None:
    """Known only when attn8 runs from a checkout."""
    root = Path(__file__).parents[4]
    if not ((root / ".git").exists() and (root / "csrc").exists() and shutil.which("git")):
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12"]
    return (
        subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
    )

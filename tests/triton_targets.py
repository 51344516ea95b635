"""Compiles the Triton kernels for a chip that is not there."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from attn8.backends.triton import launch


class StubDriver:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture  # Triton keeps its compiled kernels by device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        if self.architecture.startswith("sm_"):
            return GPUTarget("cuda", int(self.architecture[3:]), 32)
        return GPUTarget(
            "hip", self.architecture, 64 if self.architecture.startswith("gfx9") else 32
        )


def compile_for(architecture, problem, tile=None, only=None):
    """Each kernel that the problem would launch, with its recipe."""
    kernels = []

    def compile_only(kernel, programs, *args, **options):
        if only in (None, kernel.__name__):
            compiled = kernel.warmup(*args, grid=(programs,), **options, enable_fp_fusion=True)
            kernels.append((compiled, args[-1]))

    with contextlib.ExitStack() as undo:
        undo.callback(driver.set_active, None)
        driver.set_active(StubDriver(architecture))
        launch.pack(problem, launch.Target(architecture, tile=tile, launch=compile_only)).run()
    return kernels


def assembly(kernel):
    return kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]


def spilled_bytes(kernel):
    tool = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])

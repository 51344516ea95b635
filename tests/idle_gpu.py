"""A GPU that computes nothing, so that Triton's real loader and launcher run on CPU tensors."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from triton.backends.nvidia import driver as nvidia
from triton.runtime import driver

from attn8.backends import candidates
from attn8.backends.triton import (
    backend,
    converted,
    launch,
    launcher,
    linear,
    tiles,
    trial_process,
    trials,
    verdict,
)
from attn8.cache import on_gpu as cache_on_gpu
from attn8.weights import on_gpu

HERE = Path(__file__).parent
_load_verdicts = verdict.load


@functools.cache
def _library():
    """Every entry point that Triton names succeeds. idle_gpu.c has those that must answer."""
    sources = Path(nvidia.__file__).parent.glob("driver.*")
    names = {name for file in sources for name in re.findall(r"\bcu[A-Z]\w+", file.read_text())}
    stubs = [
        f"__attribute__((weak)) int {name}{version}() {{ return 0; }}"
        for name in sorted(names)
        for version in ("", "_v2")
    ]
    folder = tempfile.TemporaryDirectory()
    file = Path(folder.name, "libcuda.so.1")
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{file.name}", "-o", file]
    subprocess.run(
        [*command, HERE / "idle_gpu.c", "-xc", "-"], input="\n".join(stubs), text=True, check=True
    )
    file.with_suffix("").symlink_to(file)
    return ctypes.CDLL(str(file), ctypes.RTLD_GLOBAL), folder


class _Everything(set):
    def __contains__(self, _):
        return True


@contextlib.contextmanager
def hopper(index=0, shared_bytes=227 * 1024, proven=None, in_child=False):
    """Yields the count of launches. Triton remembers what it has loaded by the index.

    No self-check can pass here, so by default every binary counts as proven. With
    `in_child`, verdicts are stored and trials get their own process, as they do for users.
    """
    verdicts = verdict.Verdicts({}, _Everything() if proven is None else proven, {})
    library, folder = _library()
    ctypes.c_int.in_dll(library, "shared_bytes").value = shared_bytes
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=folder.name))
        idle = nvidia.CudaDriver()
        idle.get_current_device = lambda: index
        idle.get_current_stream = lambda *_: 0
        idle.get_device_capability = lambda *_: (9, 0)
        driver.set_active(idle)
        stack.callback(driver.set_active, None)
        for patch in (
            mock.patch.dict(candidates.CANDIDATES, cpu=("triton",)),
            mock.patch.dict(launch._plans, clear=True),
            mock.patch.dict(launcher._attempts, clear=True),
            mock.patch.multiple(
                backend,
                _why_no_triton=lambda _: None,
                target_of=lambda _: tiles.Target("sm_90"),
                running_on=lambda _: contextlib.nullcontext(),
            ),
            mock.patch.multiple(
                on_gpu,
                target_of=lambda _: tiles.Target("sm_90"),
                running_on=lambda _: contextlib.nullcontext(),
            ),
            mock.patch.multiple(cache_on_gpu, running_on=lambda _: contextlib.nullcontext()),
            mock.patch.dict(linear._plans, clear=True),
            mock.patch.multiple(tiles, architecture_of=lambda _: "sm_90"),
            mock.patch.object(launcher, "tries_in_this_process", not in_child),
            mock.patch.multiple(verdict, load=lambda _: verdicts)
            if not in_child
            else contextlib.nullcontext(),
        ):
            stack.enter_context(patch)
        for cached in (candidates.load_backend, _load_verdicts, tiles.kernel_name):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        yield ctypes.c_long.in_dll(library, "launches")


def try_as_a_child(fault):
    """In place of `trial_process.main`. With no fault, the results count as right."""
    with hopper(), contextlib.ExitStack() as stack:
        ctypes.c_int.in_dll(_library()[0], "fault").value = {"crash": 1, "hang": 2}.get(fault, 0)
        for module in (trials, linear, converted) if fault is None else ():
            stack.enter_context(mock.patch.object(module, "fault_in", return_value=None))
        trial_process.main()

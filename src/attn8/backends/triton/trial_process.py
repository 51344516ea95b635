"""Runs a trial in a process of its own: an illegal access ruins a whole context, and a hang too."""

import faulthandler
import hashlib
import importlib
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import JITFunction

from attn8.backends.protocol import KernelError
from attn8.backends.triton import compiled, verdict
from attn8.backends.triton.compiled import Launch, Trial
from attn8.torch_private import no_function_handling, tensor_without_data

SECONDS_TO_RUN, SECONDS_IN_ALL = 60.0, 600.0
PROGRAM = f"from {__name__} import main; main()"
# A race between a kernel's threads shows in few runs, and then as other bits.
_RUNS = 64
_FROM_OUTSIDE = ("SIGINT", "SIGTERM", "SIGKILL", "SIGHUP")


class Outcome(NamedTuple):
    fault: str | None
    is_of_the_kernels: bool = False  # Or else the next start may fare better.
    binaries: str = ""  # Their digest, if they have passed.


def digest(*about: object) -> str:
    return hashlib.sha256(repr((verdict.driver_version(), about)).encode()).hexdigest()[:32]


class Job(NamedTuple):
    """The launches of a user's call, which are only compiled, and the trial of those binaries."""

    device: torch.device
    launches: Sequence[Launch]
    trial: Callable[[], Trial]
    partner: str

    def digest_of(self, binaries: dict[str, Any]) -> str:
        return digest(self.partner, [x.hash for x in binaries.values()])

    def run(self, on_compiled: Callable[[], None] = lambda: None) -> Outcome:
        try:
            binaries = compiled.binaries_of(self.launches)
        except KernelError as failure:  # Perhaps for lack of a C compiler.
            return Outcome(str(failure))
        on_compiled()
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                fault = self._fault_in(binaries)
        except torch.OutOfMemoryError:
            return Outcome("there was no memory for the GPU kernels' self-check")
        except Exception as error:  # That is how torch tells of an illegal access.
            return Outcome(f"the GPU kernels crashed in their trial ({compiled.told(error)})", True)
        if fault:
            return Outcome(f"the GPU kernels failed their self-check ({fault})", True)
        return Outcome(None, binaries=self.digest_of(binaries))

    def _fault_in(self, binaries: dict[str, Any]) -> str | None:
        trial = self.trial()
        if not compiled.can_stand_in(trial.launches, self.launches):
            return "no small input has this layout"
        compiled.run(binaries, trial.launches)
        if fault := trial.fault():
            return fault
        first = trial.out.clone()
        for _ in range(_RUNS - 1):
            compiled.run(binaries, trial.launches)
            if not ((trial.out == first) | (first != first)).all():
                return "two runs differ"
        return None


class _Outline(Tensor):
    """All of a user's tensor that reaches the child."""

    __torch_function__ = no_function_handling
    misalignment: int

    def data_ptr(self) -> int:
        return self.misalignment

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise TypeError(f"a trial cannot take {func} of the caller's tensors")


def _outline(misalignment: int, *about: Any) -> Tensor:
    outline: _Outline = tensor_without_data(_Outline, *about)
    outline.misalignment = misalignment
    return outline


def _kernel(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


class _Pickler(pickle.Pickler):
    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            x = x.resolve_neg()
            return _outline, (x.data_ptr() % 16, tuple(x.shape), x.dtype, x.device, x.stride())
        if isinstance(x, JITFunction):
            return _kernel, (x.fn.__module__, x.__name__)
        return NotImplemented


def pickled(job: Job) -> bytes:
    file = io.BytesIO()
    pickle.dump(job.device, file)
    _Pickler(file).dump(job)
    return file.getvalue()


def run_in_child(job: bytes) -> Outcome:
    try:
        with tempfile.TemporaryDirectory(prefix="attn8-", ignore_cleanup_errors=True) as name:
            (folder := Path(name)).joinpath("job").write_bytes(job)
            return _outcome_in(folder, _exit_status(folder))
    except OSError as error:
        return Outcome(f"the GPU kernels' trial could not start ({error})")


def _exit_status(folder: Path) -> int | None:
    """None if it ran out of time."""
    with (folder / "log").open("wb") as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", PROGRAM, folder, str(SECONDS_TO_RUN)],
            stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )  # fmt: skip
    try:
        return child.wait(SECONDS_IN_ALL)
    except subprocess.TimeoutExpired:
        child.kill()  # One that is stuck in the driver may never end, so nothing waits for that.
        return None


def _outcome_in(folder: Path, status: int | None) -> Outcome:
    if (folder / "outcome").exists():
        return Outcome(*json.loads((folder / "outcome").read_bytes()))
    has_begun = (folder / "hang").exists()
    if has_begun and (status is None or (folder / "hang").stat().st_size):
        return Outcome("the GPU kernels hung in their trial", True)
    names = {-x.value: x.name for x in signal.Signals}
    ending = "no answer" if status is None else names.get(status, f"exit status {status}")
    if has_begun and ending not in _FROM_OUTSIDE:
        return Outcome(f"the GPU kernels crashed in their trial ({ending})", True)
    last = (folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
    return Outcome(f"the GPU kernels' trial could not run ({': '.join([ending, *last])})")


def main() -> None:
    folder, seconds = Path(sys.argv[1]), float(sys.argv[2])
    with (folder / "job").open("rb") as file:
        if (device := pickle.load(file)).type == "cuda":
            torch.cuda.set_device(device)
        torch.ones(1, device=device).item()  # A GPU that takes no second process raises here.
        job = pickle.load(file)
    with (folder / "hang").open("w") as hang:
        # This timer needs neither the interpreter nor the parent.
        outcome = job.run(lambda: faulthandler.dump_traceback_later(seconds, file=hang, exit=True))
        (folder / "draft").write_text(json.dumps(outcome))
        (folder / "draft").replace(folder / "outcome")
        os._exit(0)  # Closing a ruined context may hang.

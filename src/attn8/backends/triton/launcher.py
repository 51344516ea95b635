"""Launches kernels, once they have passed their trial on this GPU, driver and Triton."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attn8.backends.protocol import KernelError, OnTrialError
from attn8.backends.triton import compiled, trial_process, verdict
from attn8.backends.triton.compiled import Launch, Trial
from attn8.backends.triton.trial_process import Job, Outcome, digest

# For a process that exists only to try kernels, and would waste the time of starting others.
tries_in_this_process = False

# By device and digest. What is not stored, such as a lack of memory, is kept here.
_attempts: dict[tuple[torch.device, str], "_Attempt"] = {}
_starting, _one_at_a_time = threading.Lock(), threading.Lock()


class Launcher:
    """For launches of one signature. Nothing runs before `load` has succeeded."""

    def __init__(self, device: torch.device, interpreted: bool) -> None:
        self._device, self._interpreted = device, interpreted
        self._binaries: dict[str, Any] = {}

    @property
    def has_binaries(self) -> bool:
        return bool(self._binaries) and not self._interpreted

    @property
    def is_loaded(self) -> bool:
        return bool(self._binaries)

    def __call__(self, *launches: Launch) -> None:
        if not self._interpreted:
            return compiled.run(self._binaries, launches)
        for launch in launches:
            launch.kernel[launch.programs, 1, 1](*launch.arguments)

    def load(
        self, launches: Sequence[Launch], trial: Callable[[], Trial], partner: str = ""
    ) -> None:
        """Raises OnTrialError while the trial runs. It must pickle, and reads no tensor's data.

        `partner` names another library's kernel that the trial runs too.
        """
        if self._interpreted:
            self._binaries = {launch.kernel.__name__: launch.kernel for launch in launches}
            return
        job = Job(self._device, launches, trial, partner)
        # The sources come first, since the compiler can crash too.
        sources = digest(
            partner, compiled.signature(launches), [x.kernel.cache_key for x in launches]
        )
        _require_proof(sources, sources, job)
        binaries = compiled.binaries_of(launches)
        _require_proof(job.digest_of(binaries), sources, job)
        self._binaries = binaries


def _require_proof(name: str, sources: str, job: Job) -> None:
    known = verdict.load(job.device)
    if name in known.proven:
        return
    if name not in known.failed:
        with _starting:
            if (attempt := _attempts.get((job.device, name))) is None:
                attempt = _attempts[job.device, name] = _Attempt(name, sources, job)
        if not attempt.has_ended.is_set():
            if verdict.is_capturing(job.device):
                raise KernelError(verdict.BEFORE_CAPTURE, is_lasting=False)
            raise OnTrialError(attempt.wait)
        if name in known.proven:
            return
        if name not in known.failed:
            raise KernelError(attempt.fault)
    raise KernelError(f"{known.failed[name]}; attn8 tune --device cuda lets them try again")


class _Attempt:
    """The program's end waits for the one that is running, so that its verdict is stored."""

    def __init__(self, name: str, sources: str, job: Job) -> None:
        self._name, self._sources, self._device = name, sources, job.device
        self.fault = "the GPU kernels' trial compiled other binaries than this process"
        self.has_ended = threading.Event()
        if tries_in_this_process:
            self._take(job.run)
        else:
            run = functools.partial(trial_process.run_in_child, trial_process.pickled(job))
            threading.Thread(target=self._queue, args=(run,), daemon=False).start()

    def wait(self) -> None:
        self.has_ended.wait()

    def _queue(self, run: Callable[[], Outcome]) -> None:
        has_waited = _one_at_a_time.locked()
        with _one_at_a_time:
            is_late = has_waited and not threading.main_thread().is_alive()
            self._take((lambda: Outcome("the program has ended")) if is_late else run)

    def _take(self, run: Callable[[], Outcome]) -> None:
        try:
            outcome, known = run(), verdict.load(self._device)
            self.fault = outcome.fault or self.fault
            if outcome.fault is None:
                known.proven.update((self._sources, outcome.binaries))
            elif outcome.is_of_the_kernels:
                known.failed[self._name] = outcome.fault
            else:
                return
            verdict.save(self._device)
        finally:
            self.has_ended.set()

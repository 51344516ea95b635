"""attn8.check"""

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from attn8.advice.drift import Snapshot, drift, snapshot
from attn8.advice.findings import Check, Trial
from attn8.advice.job import Job
from attn8.advice.shares import Shares, measure_shares
from attn8.dispatch.record import record
from attn8.hosts.apply import apply, stats
from attn8.hosts.modules import named_modules, suited_linear_layers
from attn8.hosts.patch import handler_of
from attn8.hosts.switch import Switch
from attn8.measure.statistics import FEWEST_FOR_A_MEDIAN

# Rounds go on while the verdict is open, or while they are cheap.
_MOST_OPEN_ROUNDS, _MOST_ROUNDS, _CHEAP_SECONDS = 15, 50, 2.0
# With less of the time, or fewer tokens, an option cannot pay.
_LEAST_LINEAR_SHARE, _LEAST_ATTENTION_SHARE, _FEWEST_SPARSE_TOKENS = 0.1, 0.2, 2048
_MOST_SHARE_RUNS = 5
_TOLERANCE = 0.03


def check(model: Any, run: Callable[..., Any], **apply_options: Any) -> Check:
    """Times a job with and without attn8, compares its outputs, and says whether to use attn8.

    The model is left as it was. Print the result, or read ``worthwhile``, ``speedup``,
    ``interval``, ``drift`` and ``attention_share``.

    Args:
        run: Takes the model and returns its output: any nest of tensors, arrays, numbers and
            strings. It is called many times, without gradients and with the same random state.
        apply_options: For ``apply``. With none, ``linear=True`` and a tolerance are also tried
            where they could pay.
    """
    job = Job(model, run)
    with _progress() as advance, Switch(model) as switch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "attn8 is idle")  # The result says so.
        checker = _Checker(model, job, switch, advance)
        with checker.applied(apply_options):
            pass  # Bad options fail before any work.
        want = checker.first_output()
        checker.try_out(apply_options, want)
        shares = _shares_of(job)
        for options in () if apply_options else checker.alternatives(shares):
            try:
                checker.try_out(options, want)
            except Exception as error:  # Nobody asked for it, so it must not cost the answer.
                checker.notes.append(f"With {options}, the job raised {error!r}.")
        checker.race(want)
    if torch.is_grad_enabled():
        checker.notes.append("All ran under torch.no_grad(), which attn8 needs.")
    return Check(checker.trials, shares, checker.notes)


class _Checker:
    def __init__(
        self, model: Any, job: Job, switch: Switch, advance: Callable[[int], None]
    ) -> None:
        self._model, self._job, self._switch, self._advance = model, job, switch, advance
        self._baseline: list[float] = []
        self._longest = 0
        self.trials: list[Trial] = []
        self.notes: list[str] = []

    def applied(self, options: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        return self._switch.using(repr(options), lambda: apply(self._model, **options))

    def _run(self) -> tuple[Any, float]:
        result = self._job()
        self._advance((len(self.trials) + 1) * (max(FEWEST_FOR_A_MEDIAN, len(self._baseline)) + 2))
        return result

    def first_output(self) -> Snapshot:
        output = self._run()[0]
        if not (want := snapshot(output)):
            raise ValueError(
                f"run returned {type(output).__name__}, which holds nothing to compare; "
                "return the model's output: tensors, arrays, numbers or strings"
            )
        return want

    def try_out(self, options: dict[str, Any], want: Snapshot) -> None:
        """This run also compiles, packs and warms up."""
        with self.applied(options):
            with record() as calls:
                got = snapshot(self._run()[0])
            handlers = [
                handler for _, x in named_modules(self._model) if (handler := handler_of(x))
            ]
            counts = stats(self._model)
            if not (counts.low_precision or counts.exact) and "torch._dynamo" in sys.modules:
                with _uncompiled():  # A graph on a GPU counts no calls.
                    self._run()
                counts = stats(self._model)
        lengths = [
            min(x.query_shape[2], x.key_shape[2])
            for x in calls
            if x.backend == "cpu" and x.kind == "attention"
        ]
        self._longest = max([self._longest, *lengths])
        idle = sorted(handlers[0].caller.notices.given)
        self.trials.append(Trial(options, counts, idle, drift(got, want), self._baseline))

    def alternatives(self, shares: Shares) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        is_on_cpu = all(device.type == "cpu" for device in self._job.devices)
        if is_on_cpu and shares.linear >= _LEAST_LINEAR_SHARE and suited_linear_layers(self._model):
            found.append({"linear": True})
        if shares.attention >= _LEAST_ATTENTION_SHARE and self._longest >= _FEWEST_SPARSE_TOKENS:
            found += [options | {"tolerance": _TOLERANCE} for options in ({}, *found)]
        return found

    def race(self, want: Snapshot) -> None:
        start, arms = time.perf_counter(), [None, *self.trials]
        while self._needs_a_round(time.perf_counter() - start):
            for trial in arms[:: -1 if len(self._baseline) % 2 else 1]:
                if trial is not None:
                    with self.applied(trial.options):
                        trial.seconds.append(self._run()[1])
                else:
                    self._time_baseline(want)

    def _time_baseline(self, want: Snapshot) -> None:
        output, seconds = self._run()
        if not self._baseline and (own := drift(snapshot(output), want)):
            self.notes.append(
                f"Without attn8, two runs differ by {own:.2%}, which the drift includes. "
                "Let run make its own generators and caches."
            )
        self._baseline.append(seconds)

    def _needs_a_round(self, seconds: float) -> bool:
        rounds = len(self._baseline)
        return (
            rounds < FEWEST_FOR_A_MEDIAN
            or (rounds < _MOST_OPEN_ROUNDS and any(trial.is_open for trial in self.trials))
            or (rounds < _MOST_ROUNDS and seconds < _CHEAP_SECONDS)
        )


def _shares_of(job: Job) -> Shares:
    """From the fastest of a few runs, since one pause would swamp a short job."""
    runs: list[Shares] = []
    while len(runs) < _MOST_SHARE_RUNS and sum(x.seconds for x in runs) <= _CHEAP_SECONDS:
        with job.undone(), _uncompiled():
            runs.append(measure_shares(job.bare, job.wait))
    return min(runs, key=lambda x: x.seconds)


def _uncompiled() -> contextlib.AbstractContextManager[Any]:
    if "torch._dynamo" not in sys.modules:  # Then nothing is compiled, and importing it is slow.
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int], None]]:
    """Yields what to call after each run, with the number of runs now expected."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    # No thread of its own may draw during a timing.
    with Progress(
        console=console, transient=True, auto_refresh=False, redirect_stdout=False,
        redirect_stderr=False, disable=not (console.is_terminal or console.is_jupyter),
    ) as progress:  # fmt: skip
        bar = progress.add_task("With and without attn8", total=None)
        yield lambda total: progress.update(bar, advance=1, total=total, refresh=True)

"""attn8.check"""

import contextlib
import functools
import operator
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from attn8.calibration.text import is_a_language_model
from attn8.drift.compare import drifts
from attn8.drift.outputs import snapshot
from attn8.hosts.apply import apply, convert_on_trial, stats
from attn8.hosts.convert import has_coded_weights, weight_bytes
from attn8.hosts.modules import named_modules, suited_linear_layers
from attn8.hosts.patch import handler_of
from attn8.hosts.switch import Switch
from attn8.hosts.tabular.libraries import networks
from attn8.lab.advice.findings import Check, Line, Trial
from attn8.lab.advice.job import Job
from attn8.lab.advice.shares import Shares, measure_shares
from attn8.lab.measure.statistics import FEWEST_FOR_A_MEDIAN
from attn8.timing import alternate

# Rounds go on while the verdict is open, or while they are cheap.
_MOST_OPEN_ROUNDS, _MOST_ROUNDS, _CHEAP_SECONDS = 15, 50, 2.0
# With less of the time, or fewer tokens, an option cannot pay.
_LEAST_LINEAR_SHARE, _LEAST_ATTENTION_SHARE, _FEWEST_SPARSE_TOKENS = 0.1, 0.2, 2048
_MOST_SHARE_RUNS = 5
_TOLERANCE = 0.03


def check(model: Any, run: Callable[..., Any], **apply_options: Any) -> Check:
    """Times a job with and without attn8, compares its outputs, and says whether to use attn8.

    The model is left as it was. Print the result, or read its ``best`` line.

    Args:
        run: Takes the model and returns its output: any nest of tensors, arrays, numbers and
            strings. It is called many times, without gradients and with the same random state.
        apply_options: For ``apply``. With none, ``linear=True``, ``convolutions=True``,
            ``convert`` and a tolerance are also tried where they could pay.
            With ``bits``, they are for ``convert``, and the job is
            the example of a model that needs one.
    """
    job, asked = Job(model, run), Line(apply_options, converts="bits" in apply_options)
    if apply_options.get("bits") == 4 and not is_a_language_model(model):
        asked.options.setdefault("example", run)
    with _progress() as advance, Switch(model) as switch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "attn8 is idle")  # The result says so.
        warnings.filterwarnings("ignore", ".*global hooks")  # Of the uncompiled runs for shares.
        checker = _Checker(model, job, switch, advance)
        with checker.applied(asked):
            pass  # Bad options fail before any work.
        checker.take_baseline()
        checker.try_out(asked)
        shares = _shares_of(job)
        for line in () if apply_options else checker.alternatives(shares):
            try:
                checker.try_out(line)
            except Exception as error:  # Nobody asked for it, so it must not cost the answer.
                checker.notes.append(f"With {line}, the job raised {error!r}.")
        checker.race()
    if torch.is_grad_enabled():
        checker.notes.append("All ran under torch.no_grad(), which attn8 needs.")
    return Check(checker.trials, shares, checker.weight_bytes, checker.notes)


class _Checker:
    def __init__(
        self, model: Any, job: Job, switch: Switch, advance: Callable[[int], None]
    ) -> None:
        self._model, self._job, self._switch, self._advance = model, job, switch, advance
        self._baseline: list[float] = []
        self._want: Any = None
        self.weight_bytes = 0  # Without attn8.
        self.trials: list[Trial] = []
        self.notes: list[str] = []

    def applied(self, line: Line) -> contextlib.AbstractContextManager[None]:
        patch = convert_on_trial if line.converts else apply
        return self._switch.using(str(line), lambda: patch(self._model, **line.options))

    def _run(self) -> tuple[Any, float]:
        result = self._job()
        self._advance((len(self.trials) + 1) * (max(FEWEST_FOR_A_MEDIAN, len(self._baseline)) + 2))
        return result

    def take_baseline(self) -> None:
        output = self._run()[0]
        self._want, self.weight_bytes = snapshot(output), weight_bytes(self._model)
        if any(map(has_coded_weights, self._job.modules)):
            self.notes.append("The model is converted, so its weights have 8 bits in every line.")
        if not drifts(self._want, self._want):
            raise ValueError(
                f"run returned {type(output).__name__}, which holds nothing to compare; "
                "return the model's output: tensors, arrays, numbers or strings"
            )

    def try_out(self, line: Line) -> None:
        """This run also compiles, packs and warms up."""
        with self.applied(line):
            got = snapshot(self._run()[0])
            handlers = [
                handler for _, x in named_modules(self._model) if (handler := handler_of(x))
            ]
            counts = stats(self._model)
            if not (counts.low_precision or counts.exact) and "torch._dynamo" in sys.modules:
                with _uncompiled():  # A graph on a GPU counts no calls.
                    self._run()
                counts = stats(self._model)
            size = weight_bytes(self._model)
        idle, moved = sorted(handlers[0].caller.notices.given), drifts(got, self._want)
        self.trials.append(Trial(line, counts, idle, moved, size, self._baseline))

    def alternatives(self, shares: Shares) -> list[Line]:
        found: list[Line] = []
        if shares.linear >= _LEAST_LINEAR_SHARE and suited_linear_layers(self._model):
            found.append(Line({"linear": True}))
        is_on_cpu = all(device.type == "cpu" for device in self._job.devices)
        if is_on_cpu and shares.convolutions >= _LEAST_LINEAR_SHARE:
            found.append(Line({"linear": True, "convolutions": True}))
        is_converted = any(map(has_coded_weights, self._job.modules))
        may_convert = networks(self._model) is None and not is_converted
        converting = [Line(x.options, converts=True) for x in found[-1:] if may_convert]
        is_long = shares.longest >= _FEWEST_SPARSE_TOKENS
        if is_on_cpu and is_long and shares.attention >= _LEAST_ATTENTION_SHARE:
            found += [Line(x.options | {"tolerance": _TOLERANCE}) for x in (Line({}), *found)]
        # First, since converting frees the codes that the other lines keep.
        return converting + found

    def race(self) -> None:
        start = time.perf_counter()
        self.trials.sort(key=lambda trial: trial.line.converts)
        arms = [self._time_baseline, *(functools.partial(self._time, x) for x in self.trials)]
        alternate(
            dict(enumerate(arms)),
            lambda _: self._needs_a_round(time.perf_counter() - start),
            operator.call,
        )

    def _time(self, trial: Trial) -> None:
        with self.applied(trial.line):
            trial.seconds.append(self._run()[1])

    def _time_baseline(self) -> None:
        output, seconds = self._run()
        if not self._baseline and (own := max(drifts(snapshot(output), self._want).values())):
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
            runs.append(measure_shares(job.bare, job.wait, job.modules))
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

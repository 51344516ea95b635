"""Runs a baseline and test arms on the same items, and scores each against the baseline."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from attn8.dispatch.record import record
from attn8.hosts.switch import Switch
from attn8.lab.measure import arms
from attn8.lab.measure.identity import checkpoints, digest_of_files
from attn8.lab.measure.peers import UnavailableError
from attn8.lab.measure.results import Result, open_result, save_result
from attn8.plans.plan import Plan
from attn8.spec.files import UnreadableError
from attn8.timing import time_call
from attn8.torch_private import more_graphs

IN_BFLOAT16 = "baseline in bfloat16"


def _is_own(arm: str) -> bool:
    return arm in arms.CACHES or arms.own_options(arm) is not None


@dataclass
class Settings:
    """What every evaluation takes."""

    model: str
    baseline: str = "sdpa"
    tests: list[str] = field(default_factory=lambda: ["auto"])
    dtype: str = "float32"
    device: str = "cpu"
    warmup: int = 1
    plan: str | None = None
    for_scale: bool = False

    def __post_init__(self) -> None:
        known = (*arms.FOR_MODELS, *arms.CACHES)
        names = [arms.known_arm(name, known) for name in (self.baseline, *self.tests)]
        self.baseline, *self.tests = names
        if len(set(names)) < len(names):
            raise ValueError(f"an arm appears twice in {', '.join(names)}; name each once")
        self.dtype = arms.known_name("dtype", self.dtype, arms.DTYPES)
        device = arms.usable_device(self.device)
        for name in (name for name in names if not _is_own(name)):
            with _naming(name):
                arms.peer(name, device)
        if self.plan is not None and "auto" not in self.tests:
            raise ValueError("--plan stands in for the arm auto; add --test auto")
        if self.for_scale and self.dtype != "float32":
            raise ValueError(
                "the comparison with bfloat16 starts from float32; pass --dtype float32"
            )


@dataclass
class Task:
    """One evaluation, loaded. `config` holds whatever else its results depend on."""

    kind: str
    config: dict[str, Any]
    model: Any
    items: list[str]
    load: Callable[[int], Any]
    run: Callable[[Any], Any]
    score: Callable[[Any, Any], dict[str, Any]]  # Of a test's output, given the baseline's.
    metrics: list[str]
    keep: Callable[[int, str, Any], dict[str, Any]] = lambda index, arm, output: {}
    notes: list[str] = field(default_factory=list)
    # In place of `run`, if an arm has a cache: takes the item and the arm's bits, or None.
    decode: Callable[[Any, int | None], Any] | None = None
    files: list[Path] = field(default_factory=list)  # That the items are read from.
    is_compiled: bool = False


@contextlib.contextmanager
def _naming(arm: str) -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        raise ValueError(f"the arm {arm} is unavailable: {error}") from None


class _Arms:
    def __init__(self, task: Task, settings: Settings, switch: Switch) -> None:
        self._task, self._settings, self._device = task, settings, torch.device(settings.device)
        self._switch = switch
        self.names = [settings.baseline, *settings.tests, *[IN_BFLOAT16] * settings.for_scale]
        self.plan = None if settings.plan is None else Plan.load(settings.plan)
        self.forced: dict[str, str] = {}
        if task.decode is None and (cached := [x for x in self.names if x in arms.CACHES]):
            raise ValueError(f"the arm {cached[0]} is for attn8 eval text")

    def _output(self, arm: str, item: Any) -> Any:
        decode = self._task.decode
        return self._task.run(item) if decode is None else decode(item, arms.CACHES.get(arm))

    def run(self, name: str, item: Any) -> tuple[Any, dict[str, Any]]:
        arm = self._settings.baseline if name == IN_BFLOAT16 else name
        options = {"backend": self.forced.get(name), "plan": self.plan if name == "auto" else None}
        patch = functools.partial(arms.run_as, self._task.model, arm, self._device, **options)
        outputs = []
        with (
            _naming(name),
            self._switch.using(f"{arm} on {options['backend']}", patch),
            torch.autocast(self._device.type, torch.bfloat16, enabled=name == IN_BFLOAT16),
            record() as calls,
        ):
            seconds = time_call(lambda: outputs.append(self._output(arm, item)), self._device)
        return outputs[0], {
            "seconds": seconds,
            "coverage": arms.coverage(calls) if _is_own(arm) else None,
        }

    def warm_up(self, item: Any) -> None:
        """Also forces the kernel on an arm that would otherwise measure nothing."""
        for name in self.names:
            if arms.own_options(name) is not None:
                with torch.compiler.set_stance("force_eager"):
                    coverage = self.run(name, item)[1]["coverage"]
                if coverage["calls"] and not coverage["low_precision"]:
                    self.forced[name] = "cpu" if self._device.type == "cpu" else "triton"
            for _ in range(max(self._settings.warmup, self._task.is_compiled)):
                self.run(name, item)


@torch.no_grad()
def evaluate(
    task: Task, settings: Settings, path: Path | None, fresh: bool, advance: Callable[[], None]
) -> Result:
    """Saves after each item, and resumes an unfinished result."""
    # Each arm has its own graphs. Beyond its limit, torch would silently stop compiling.
    with Switch(task.model) as switch, more_graphs(len(settings.tests) + 2):
        return _evaluate(task, settings, _Arms(task, settings, switch), path, fresh, advance)


def sources_of(settings: Settings, files: list[Path]) -> dict[str, str]:
    return checkpoints([settings.model]) | {"an input file": digest_of_files(files)}


def _evaluate(
    task: Task, settings: Settings, runners: _Arms, path: Path | None, fresh: bool,
    advance: Callable[[], None],
) -> Result:  # fmt: skip
    plan = (
        None
        if runners.plan is None
        else runners.plan.precisions
        | {x: f"tolerance={y:g}" for x, y in runners.plan.tolerances.items()}
    )
    config = (
        asdict(settings)
        | task.config
        | {"plan": plan, "items": task.items, "metrics": task.metrics}
    )
    result = open_result(f"eval {task.kind}", config, path, fresh, sources_of(settings, task.files))
    warm = False
    for index, label in enumerate(task.items):
        if index >= len(result["entries"]):
            try:
                item = task.load(index)
            except UnreadableError as error:
                result["entries"].append({"item": label, "skipped": str(error)})
            else:
                if not warm:
                    runners.forced = result.get("forced", {})
                    runners.warm_up(item)
                    result["forced"], result["notes"], warm = runners.forced, task.notes, True
                result["entries"].append(
                    {"item": label, "arms": _run_item(task, runners, index, item)}
                )
            save_result(result, path)
        advance()
    result["complete"] = True
    save_result(result, path)
    return result


def _run_item(task: Task, runners: _Arms, index: int, item: Any) -> dict[str, Any]:
    ran = {name: runners.run(name, item) for name in runners.names[:: -1 if index % 2 else 1]}
    want = ran[runners.names[0]][0]
    scored = {}
    for name in runners.names:
        output, figures = ran[name]
        metrics = {} if name == runners.names[0] else task.score(output, want)
        scored[name] = figures | {"metrics": metrics} | task.keep(index, name, output)
    return scored

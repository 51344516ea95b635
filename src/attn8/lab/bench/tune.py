"""Measures schedules, and whether exact attention wins, for one class of shapes."""

from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from attn8.backends import tuning
from attn8.backends.cpu.backend import SCHEDULES as CPU_SCHEDULES
from attn8.backends.protocol import KernelError
from attn8.backends.triton.backend import SCHEDULES as GPU_SCHEDULES
from attn8.dispatch.decide import Decision, decide
from attn8.lab.bench.config import KernelCase
from attn8.lab.bench.kernel import generate
from attn8.lab.measure.statistics import Ratio, paired
from attn8.spec.describe import describe
from attn8.timing import alternate, ratios, time_call

_ROUNDS, _SECONDS_PER_TURN = 10, 0.01
_SMALLEST_GAIN = 1.02
# A class spans a factor of two, and in a model the kernel starts cold: it must win by more.
_SMALLEST_GAIN_OVER_EXACT = 1.3


def _race(
    baseline: Callable[[], object], test: Callable[[], object], device: torch.device
) -> Ratio:
    repeats = max(1, min(15, int(_SECONDS_PER_TURN / time_call(baseline, device))))
    seconds = alternate(
        {0: baseline, 1: test},
        _ROUNDS,
        lambda call: median(time_call(call, device) for _ in range(repeats)),
    )
    return paired(ratios(*seconds.values()))


def tune_case(
    case: KernelCase, precision: str, device: torch.device
) -> tuple[str, str, tuning.Entry]:
    """The kernel's name, the case's class, and what was found for it."""
    inputs = generate(case, device)
    problem, _ = describe(
        *inputs.tensors, is_causal=case.causal, enable_gqa=True, precision=precision
    )
    backend = decide(problem, "cpu" if device.type == "cpu" else "triton").backend
    assert backend is not None

    def run(entry: tuning.Entry) -> torch.Tensor:
        with tuning.trying(entry):
            return backend.run(problem)[0]

    best: tuning.Entry = {}
    want = run(best).view(torch.uint8)
    for schedule in CPU_SCHEDULES[1:] if device.type == "cpu" else GPU_SCHEDULES:
        candidate = {"schedule": list(schedule)}
        try:
            identical = torch.equal(run(candidate).view(torch.uint8), want)
        except KernelError:  # The tile does not fit.
            continue
        if (
            identical
            and _race(partial(run, best), partial(run, candidate), device).low > _SMALLEST_GAIN
        ):
            best = candidate

    over_exact = _race(partial(Decision().run, problem), partial(run, best), device)
    if over_exact.high < 1:
        best["faster"] = "exact"
    elif over_exact.low > _SMALLEST_GAIN_OVER_EXACT:
        best["faster"] = "kernel"
    return (
        backend.kernel(device),
        tuning.shape_class(problem) or "",
        best | {"over_exact": str(over_exact)},
    )

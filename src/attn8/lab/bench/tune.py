"""Measures schedules, and whether exact attention wins, for one class of shapes."""

from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from attn8.backends import tuning
from attn8.backends.cpu.backend import SCHEDULES as CPU_SCHEDULES
from attn8.backends.protocol import KernelError, after_trials
from attn8.backends.triton.backend import SCHEDULES as GPU_SCHEDULES
from attn8.backends.triton.backend import running_on
from attn8.dispatch.decide import Decision, decide
from attn8.lab.bench.config import KernelCase
from attn8.lab.bench.kernel import generate
from attn8.lab.measure.statistics import Ratio, paired
from attn8.spec.describe import describe
from attn8.spec.weight_format import Form
from attn8.timing import alternate, ratios, time_call
from attn8.weights import coding, on_gpu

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
            return after_trials(partial(backend.run, problem))[0]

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
    entry = best | _finding(over_exact, _SMALLEST_GAIN_OVER_EXACT)
    return backend.kernel(device), tuning.shape_class(problem) or "", entry


def _finding(over_exact: Ratio, smallest_gain: float) -> tuning.Entry:
    entry = {}
    if over_exact.high < 1:
        entry["faster"] = "exact"
    elif over_exact.low > smallest_gain:
        entry["faster"] = "kernel"
    return entry | {"over_exact": str(over_exact)}


def tune_linear(
    tokens: int, inputs: int, outputs: int, dtype: torch.dtype, device: torch.device
) -> dict[str, tuning.Entry]:
    """On a GPU, by class: for floats in either order, and for a converted weight."""
    x, weight = (
        torch.randn(rows, inputs, dtype=dtype, device=device) for rows in (tokens, outputs)
    )
    form, found = Form(outputs, inputs), {}
    weights: list[tuple[torch.Tensor, Form | None]] = [
        (weight, None),
        (weight.T.contiguous().T, None),
    ]
    if on_gpu.takes_codes(codes := coding.encode(weight, form), form):
        weights.append((codes, form))
    for own, own_form in weights:
        if reason := on_gpu.run(x, own, None, dtype, "auto", "triton", own_form).reason:
            raise ValueError(f"attn8 cannot run this layer: {reason}")
        with running_on(device):
            in_torch, kernels = on_gpu.arms(
                on_gpu.product_of(x, own, None, dtype, "auto", own_form)
            )
            after_trials(kernels)
            entry = _finding(_race(in_torch, kernels, device), _SMALLEST_GAIN)
        found[on_gpu.class_of(tokens, own, own_form, dtype)] = entry
    return found

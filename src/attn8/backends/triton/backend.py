"""Decides whether the Triton kernels can and should run. Triton is imported on first use."""

import functools
import importlib.util
import os
from contextlib import AbstractContextManager

import torch

from attn8.backends import tuning
from attn8.backends.protocol import (
    LOST_THE_RACE,
    SWITCHED_OFF,
    TOO_SMALL,
    KernelError,
    Packed,
    Tensors,
    unsupported_by_kernels,
)
from attn8.backends.triton import race
from attn8.backends.triton.tiles import (
    CHIPS,
    Target,
    Tile,
    architecture_of,
    is_interpreted,
    kernel_name,
    target_of,
)
from attn8.spec.problem import Problem

# Queries in a tile, warps and pipeline stages, for attn8 tune to try.
SCHEDULES = ((64, 4, 2), (64, 4, 3), (128, 4, 2), (128, 8, 2), (128, 8, 3))

_KERNELS = ("attention", "hopper", "flash", "linear", "cache")
_LARGEST_HEAD = 256
_LONGEST = 2**28
# Estimates, not measurements: below these, three launches and a pass over the inputs cannot pay.
_FEWEST_TOKENS = 2048
_FEWEST_PRODUCTS = 2**35


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def is_off(kernel: str) -> bool:
    setting = os.environ.get("ATTN8_GPU_OFF", "")
    names = set(setting.lower().replace(",", " ").split())
    if not names <= {"all", *_KERNELS}:
        raise ValueError(f"ATTN8_GPU_OFF={setting!r}; use all, or some of {', '.join(_KERNELS)}")
    return not names.isdisjoint((kernel, "all"))


class TritonBackend:
    name = "triton"
    honours = frozenset(
        {"mask", "left", "right", "bottom_right", "softcap", "sinks", "return_lse"}
        | {"cos", "sin", "interleaved", "query_offsets", "key_offsets"}
    )

    def __init__(self) -> None:
        self._failed_kinds: dict[tuple[torch.device, str], str] = {}

    def precision_for(self, problem: Problem) -> str:
        return problem.precision

    def kernel(self, device: torch.device) -> str:
        return kernel_name(device)

    def unavailable(self, device: torch.device) -> str | None:
        return why_unavailable("attention", device)

    def unsupported(self, problem: Problem) -> str | None:
        if max(problem.queries, problem.keys) > _LONGEST:
            return f"a sequence has more than {_LONGEST} tokens"
        return unsupported_by_kernels(problem, _LARGEST_HEAD)

    def unprofitable(self, problem: Problem) -> str | None:
        kernel = self.kernel(problem.device)
        if problem.precision == "fp8" or problem.query_offsets is not None:
            return tuning.overrule(problem, kernel, None)
        if problem.quantized or (problem.queries >= 64 and not problem.fits_sdpa):
            return None
        if reason := _why_hopeless(problem):
            return tuning.overrule(problem, kernel, reason)
        if (reason := tuning.overrule(problem, kernel, LOST_THE_RACE)) != LOST_THE_RACE:
            return reason
        return self._why_slower(problem)

    def _why_slower(self, problem: Problem) -> str | None:
        kind = problem.device, race.kind_of(problem)
        if kind not in self._failed_kinds:
            try:
                return race.why_slower(problem, self.run)
            except KernelError as failure:
                if not failure.is_lasting:
                    raise
                self._failed_kinds[kind] = str(failure)
        raise KernelError(self._failed_kinds[kind])

    def target(self, problem: Problem) -> Target:
        usual = target_of(problem.device)
        usual = usual._replace(has_gluon=False) if is_off("hopper") else usual
        tuned = tuning.schedule(problem, self.kernel(problem.device), SCHEDULES)
        return usual._replace(tile=Tile(*tuned)) if tuned else usual

    def run(self, problem: Problem) -> Tensors:
        from attn8.backends.triton import launch

        with running_on(problem.device):
            return launch.run(problem, self.target(problem))

    def pack(self, problem: Problem) -> Packed:
        from attn8.backends.triton import launch

        device = problem.device
        with running_on(device):
            packed = launch.pack(problem, self.target(problem))

        def run() -> Tensors:
            with running_on(device):
                return packed.run()

        return Packed(run, packed.nbytes)


def why_unavailable(kernel: str, device: torch.device) -> str | None:
    return SWITCHED_OFF if is_off(kernel) else _why_no_triton(device)


def _why_no_triton(device: torch.device) -> str | None:
    if device.type != "cuda" and not (device.type == "cpu" and is_interpreted()):
        return f"the tensors are on {device}, not on a GPU"
    if not _has_triton():
        return "Triton is not installed; it comes with attn8's gpu extra"
    if not is_interpreted() and architecture_of(device) not in CHIPS:
        return f"there is no kernel for {architecture_of(device)}"
    return None


def _why_hopeless(problem: Problem) -> str | None:
    if problem.precision == "int16" and problem.query.data.dtype != torch.float32:
        return "SDPA multiplies 16-bit floats already"
    products = problem.query.data.numel() * problem.keys
    if min(problem.queries, problem.keys) < _FEWEST_TOKENS or products < _FEWEST_PRODUCTS:
        return TOO_SMALL
    return None


def running_on(device: torch.device) -> AbstractContextManager[None]:
    if not is_interpreted():
        return torch.cuda.device(device)
    from attn8.backends.triton.interpreter import quiet_and_patched

    return quiet_and_patched()

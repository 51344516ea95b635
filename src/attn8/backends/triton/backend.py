"""Decides whether the Triton kernels can and should run. Triton is imported on first use."""

import importlib.util
import os
import warnings
from contextlib import AbstractContextManager

import torch

from attn8.backends import tuning
from attn8.backends.protocol import (
    LOST_THE_RACE,
    TOO_SMALL,
    KernelError,
    Packed,
    Tensors,
    unsupported_by_kernels,
)
from attn8.backends.triton import verdict
from attn8.backends.triton.tiles import CHIPS, Target, Tile, architecture_of
from attn8.numerics.exact import exact
from attn8.numerics.metrics import relative_error
from attn8.spec.problem import Operand, Problem

# Queries in a tile, warps and pipeline stages, for attn8 tune to try.
SCHEDULES = ((64, 4, 2), (64, 4, 3), (128, 4, 2), (128, 8, 2), (128, 8, 3))

_LARGEST_HEAD = 256
_LONGEST = 2**28
# Estimates, not measurements: below these, three launches and a pass over the inputs cannot pay.
_FEWEST_TOKENS = 2048
_FEWEST_PRODUCTS = 2**35
_SELF_CHECK_BOUNDS = {"auto": 0.04, "int16": 0.006}


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


class TritonBackend:
    name = "triton"
    honours = frozenset(
        {"mask", "left", "right", "bottom_right", "softcap", "sinks", "return_lse"}
        | {"cos", "sin", "interleaved", "query_offsets", "key_offsets"}
    )

    def __init__(self) -> None:
        self._is_interpreted = _interpreted()
        self._verdicts: dict[torch.device, str | None] = {}
        self._failed_kinds: dict[tuple[torch.device, str], str] = {}

    def precision_for(self, problem: Problem) -> str:
        return problem.precision

    def kernel(self, device: torch.device) -> str:
        return "interpreter" if self._is_interpreted else architecture_of(device)

    def unavailable(self, device: torch.device) -> str | None:
        if device in self._verdicts:
            return self._verdicts[device]
        if device.type != "cuda" and not (device.type == "cpu" and _interpreted()):
            return f"the tensors are on {device}, not on a GPU"
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed; it comes with attn8's gpu extra"
        if not _interpreted() and architecture_of(device) not in CHIPS:
            return f"there is no kernel for {architecture_of(device)}"
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "the first call on a device must come before a CUDA graph is captured"
        fault = self._verdicts[device] = self._self_check(device)
        if fault is not None:
            warnings.warn(f"attn8's GPU kernels are OFF on {device}: {fault}", RuntimeWarning, 1)
        return fault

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
        return self._why_slower(problem, kernel)

    def _why_slower(self, problem: Problem, kernel: str) -> str | None:
        kind = problem.device, verdict.kind_of(problem)
        if kind not in self._failed_kinds:
            try:
                return verdict.why_slower(problem, kernel, self.run)
            except KernelError as failure:
                self._failed_kinds[kind] = str(failure)
        raise KernelError(self._failed_kinds[kind])

    def target(self, problem: Problem) -> Target:
        kernel = self.kernel(problem.device)
        tuned = tuning.schedule(problem, kernel, SCHEDULES)
        # The interpreter stands in for the chip that has every format.
        interpreted = kernel == "interpreter"
        return Target("sm_90" if interpreted else kernel, interpreted, tuned and Tile(*tuned))

    def run(self, problem: Problem) -> Tensors:
        from attn8.backends.triton import launch

        with _on(problem.device):
            return launch.run(problem, self.target(problem))

    def pack(self, problem: Problem) -> Packed:
        from attn8.backends.triton import launch

        device = problem.device
        with _on(device):
            packed = launch.pack(problem, self.target(problem))

        def run() -> Tensors:
            with _on(device):
                return packed.run()

        return Packed(run, packed.nbytes)

    def read_pages(
        self, problem: Problem, tables: Tensors, opened: Tensors
    ) -> tuple[Tensors, float]:
        from attn8.backends.triton import pages

        with _on(problem.device):
            return pages.attend(problem, self.target(problem), tables, opened)

    def _self_check(self, device: torch.device) -> str | None:
        """A narrow and a widened head, with enough tiles to fill the pipelines of both loops."""
        generator = torch.Generator().manual_seed(0)
        shape = (3, 1, 2, 648, 128)
        data = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").half()
        data[0, :, 1] *= 8

        def problem(x: torch.Tensor, precision: str) -> Problem:
            query, key, value = map(Operand, (x[0, :, :, :100], x[1], x[2]))
            return Problem(query, key, value, x.dtype, precision, right=0, bottom_right=True)

        want = exact(problem(data.float(), "exact"))[0]
        for precision, bound in _SELF_CHECK_BOUNDS.items():
            try:
                out = self.run(problem(data.to(device), precision))[0]
                errors = list(map(relative_error, out[0].cpu(), want[0]))
            except Exception as failure:  # Whatever the compiler or driver raised is the finding.
                return f"the self-check raised {type(failure).__name__}: {failure}"
            if off := [error for error in errors if not error <= bound]:
                return f"the self-check of {precision} was off by {max(off):.1%}"
        return None


def _why_hopeless(problem: Problem) -> str | None:
    if problem.precision == "int16" and problem.query.data.dtype != torch.float32:
        return "SDPA multiplies 16-bit floats already"
    products = problem.query.data.numel() * problem.keys
    if min(problem.queries, problem.keys) < _FEWEST_TOKENS or products < _FEWEST_PRODUCTS:
        return TOO_SMALL
    return None


def _on(device: torch.device) -> AbstractContextManager[None]:
    if not _interpreted():
        return torch.cuda.device(device)
    from attn8.backends.triton.interpreter import quiet_and_patched

    return quiet_and_patched()

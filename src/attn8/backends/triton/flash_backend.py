"""FlashAttention's FP8 kernel as a backend, where its package is installed. Triton feeds it."""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from attn8.backends.candidates import load_backend
from attn8.backends.protocol import KernelError, OnTrialError, Packed, Tensors, warn_once
from attn8.backends.triton import race
from attn8.backends.triton.backend import is_off, running_on, why_unavailable
from attn8.backends.triton.tiles import target_of
from attn8.spec.problem import Problem

if TYPE_CHECKING:
    from attn8.backends.triton.flash_launch import FlashPlan

# By architecture: the name, the module, and its function that takes descales.
PACKAGES = {
    "sm_90": ("FlashAttention-3", "flash_attn_interface", "flash_attn_func"),
    "sm_100": ("FlashAttention-4", "flash_attn.cute.interface", "_flash_attn_fwd"),
}


class Kernel(NamedTuple):
    name: str
    version: str
    function: Callable[..., Any]


@functools.cache
def find(architecture: str) -> Kernel | str:
    """Or why there is none."""
    if architecture not in PACKAGES:
        return f"FlashAttention has no FP8 kernel for {architecture}"
    name, module, function = PACKAGES[architecture]
    try:
        package = importlib.import_module(module)
        # Its builds often share one version number, so the file's date stands for the build.
        return Kernel(
            name, str(Path(package.__file__ or "").stat().st_mtime), getattr(package, function)
        )
    except Exception as error:  # A build for another torch can raise anything.
        return f"{name} cannot be imported: {error}"


class FlashBackend:
    name = "flash"
    honours = frozenset({"right", "bottom_right", "cos", "sin", "interleaved"})

    def precision_for(self, problem: Problem) -> str:
        return problem.precision

    def kernel(self, device: torch.device) -> str:
        return PACKAGES[target_of(device).architecture][0]

    def unavailable(self, device: torch.device) -> str | None:
        if reason := why_unavailable("flash", device):
            return reason
        found = find(target_of(device).architecture)
        return found if isinstance(found, str) else None

    def unsupported(self, problem: Problem) -> str | None:
        if problem.precision != "fp8":
            return 'it runs only precision="fp8"'
        if problem.right is not None and (
            problem.right or problem.diagonal != problem.keys - problem.queries
        ):
            return "it hides only the keys after the diagonal that ends at the bottom right"
        if problem.head_sizes[0] != problem.head_sizes[1] or not problem.scale > 1e-30:
            return "it needs a positive scale, and one head size for keys and values"
        return load_backend("triton").unsupported(problem)

    def unprofitable(self, problem: Problem) -> str | None:
        """Beside attn8's own FP8 kernel, which also takes over if this one fails."""
        if problem.quantized:
            return "it would round 8-bit inputs again"
        try:
            with running_on(problem.device):
                self._plan(problem).load(problem)
            if is_off("attention"):
                return None
            rival = self.kernel(problem.device), load_backend("triton").run
            return race.why_slower(problem, self.run, rival)
        except OnTrialError as trial:
            return str(trial)
        except KernelError as failure:
            warn_once(f"attn8 does not use {self.kernel(problem.device)}: {failure}")
            return str(failure)

    def run(self, problem: Problem) -> Tensors:
        return self.pack(problem).run()

    def pack(self, problem: Problem) -> Packed:
        plan, device = self._plan(problem), problem.device
        with running_on(device):
            held = plan.pack(problem)

        def run() -> Tensors:
            with running_on(device):
                return plan.run(held)

        return Packed(run, sum(x.nbytes for x in held.codes))

    def _plan(self, problem: Problem) -> "FlashPlan":
        from attn8.backends.triton.flash_launch import plan_for

        target = target_of(problem.device)
        kernel = find(target.architecture)
        assert isinstance(kernel, Kernel)
        return plan_for(problem, target, kernel)

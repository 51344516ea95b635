"""Decides whether the Triton kernels can and should run. Triton is imported on first use."""

import contextlib
import importlib.util
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace

import torch

from attn8.backends import tuning
from attn8.backends.protocol import TOO_SMALL, Packed, Tensors, unsupported_by_kernels
from attn8.backends.triton.tiles import CHIPS, Tile, architecture_of
from attn8.numerics.emulation import emulate
from attn8.numerics.metrics import relative_error
from attn8.spec.problem import Operand, Problem

# Queries in a tile, warps and pipeline stages, for attn8 tune to try.
SCHEDULES = ((64, 4, 2), (64, 4, 3), (128, 4, 2), (128, 8, 2), (128, 8, 3))

_LARGEST_HEAD = 256
_LONGEST = 2**28
# Estimates, not measurements: below these, seven launches and a pass over the inputs cannot pay.
_FEWEST_TOKENS = 2048
_FEWEST_PRODUCTS = 2**35
_SELF_CHECK_BOUNDS = {"auto": 0.06, "int16": 0.006}


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


class TritonBackend:
    name = "triton"
    honours = frozenset(
        {"mask", "left", "right", "bottom_right", "softcap", "sinks", "return_lse"}
        | {"cos", "sin", "interleaved", "query_offsets", "key_offsets"}
    )

    def __init__(self) -> None:
        self._verdicts: dict[torch.device, str | None] = {}

    def precision_for(self, problem: Problem) -> str:
        return problem.precision

    def kernel(self, device: torch.device) -> str:
        return "interpreter" if _interpreted() else architecture_of(device)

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
        verdict = self._verdicts[device] = self._self_check(device)
        if verdict is not None:
            warnings.warn(f"attn8's GPU kernels are OFF on {device}: {verdict}", RuntimeWarning, 1)
        return verdict

    def unsupported(self, problem: Problem) -> str | None:
        if max(problem.queries, problem.keys) > _LONGEST:
            return f"a sequence has more than {_LONGEST} tokens"
        return unsupported_by_kernels(problem, _LARGEST_HEAD)

    def unprofitable(self, problem: Problem) -> str | None:
        return tuning.overrule(problem, self.kernel(problem.device), self._by_estimate(problem))

    def _by_estimate(self, problem: Problem) -> str | None:
        if problem.precision == "fp8" or problem.query_offsets is not None:
            return None
        if problem.quantized or (problem.queries >= 64 and not problem.fits_sdpa):
            return None
        if problem.precision == "int16" and problem.query.data.dtype != torch.float32:
            return "SDPA multiplies 16-bit floats already"
        products = problem.query.data.numel() * problem.keys
        if min(problem.queries, problem.keys) < _FEWEST_TOKENS or products < _FEWEST_PRODUCTS:
            return TOO_SMALL
        return None

    def run(self, problem: Problem) -> Tensors:
        return self.pack(problem).run()

    def pack(self, problem: Problem) -> Packed:
        from attn8.backends.triton import launch

        device = problem.device
        # The interpreter stands in for the chip that has every format.
        target = launch.Target(
            "sm_90" if _interpreted() else architecture_of(device), _interpreted()
        )
        if tuned := tuning.schedule(problem, self.kernel(device), SCHEDULES):
            target.tile = Tile(*tuned)
        with _on(device):
            packed = launch.pack(problem, target)

        def run() -> Tensors:
            with _on(device):
                return packed.run()

        return Packed(run, packed.nbytes)

    def _self_check(self, device: torch.device) -> str | None:
        """Runs one narrow and one widened head against the reference backend's finest format."""
        generator = torch.Generator().manual_seed(0)
        data = torch.randn(3, 1, 2, 72, 64, generator=generator, dtype=torch.float32, device="cpu")
        data[0, :, 1] *= 8
        query, key, value = map(Operand, data.half())
        on_host = Problem(query, key, value, torch.float16, "int16", right=0)
        want = emulate(on_host)[0]
        query, key, value = (Operand(x.data.to(device)) for x in on_host.operands)
        for precision, bound in _SELF_CHECK_BOUNDS.items():
            try:
                out = self.run(
                    replace(on_host, query=query, key=key, value=value, precision=precision)
                )[0]
                error = max(map(relative_error, out[0].cpu(), want[0]))
            except Exception as failure:  # Whatever the compiler or driver raised is the finding.
                return f"the self-check raised {type(failure).__name__}: {failure}"
            if error > bound:
                return f"the self-check of {precision} was off by {error:.1%}"
        return None


@contextlib.contextmanager
def _on(device: torch.device) -> Iterator[None]:
    if not _interpreted():
        with torch.cuda.device(device):
            yield
        return
    from attn8.backends.triton.interpreter import quiet_and_patched

    with quiet_and_patched():
        yield

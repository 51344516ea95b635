"""The recipe in plain PyTorch. Slow, on any device, and never chosen automatically."""

import torch

from attn8.backends.protocol import Packed, Tensors, integer_precision, packed_result
from attn8.numerics.emulation import emulate
from attn8.spec.problem import Problem


class ReferenceBackend:
    name = "reference"
    honours = frozenset(
        {"mask", "left", "right", "bottom_right", "softcap", "sinks", "return_lse"}
        | {"cos", "sin", "interleaved", "query_offsets", "key_offsets"}
    )

    def precision_for(self, problem: Problem) -> str:
        return integer_precision(problem)

    def kernel(self, device: torch.device) -> str:
        return "emulation"

    def unavailable(self, device: torch.device) -> str | None:
        return "Apple GPUs have no float64" if device.type == "mps" else None

    def unsupported(self, problem: Problem) -> str | None:
        return None

    def unprofitable(self, problem: Problem) -> str | None:
        return "it only emulates low precision"

    def run(self, problem: Problem) -> Tensors:
        return problem.outputs.adopt(*emulate(problem))

    def pack(self, problem: Problem) -> Packed:
        return packed_result(self.run(problem))

"""A lowered block: native stages, and the Python calls between them. It holds no weight."""

from dataclasses import dataclass, field
from typing import Any

import torch

from attn8.blocks.steps import CacheUse, LinearOperands, PythonCall, Register, Slot, Step

Stored = dict[tuple[Slot, torch.dtype], Register]  # The register that holds a slot in some type.


@dataclass(eq=False)
class Stage:
    """Steps on one sequence of tokens, whichever block's weights they get."""

    sequence: Register
    steps: list[tuple[Any, ...]] = field(default_factory=list)
    sizes: tuple[int, ...] = ()  # The floats of a row in each area.
    layers: list[LinearOperands] = field(default_factory=list)
    weights: list[Register] = field(default_factory=list)
    tensors: list[Register] = field(default_factory=list)  # Those that it reads or writes.
    outputs: list[tuple[Register, int, torch.dtype]] = field(default_factory=list)  # With widths.
    noted: list[Step] = field(default_factory=list)  # Its linear layers and attention, in order.
    handlers: list[Register] = field(default_factory=list)  # Those of its attention.


@dataclass(eq=False)
class NativeCall:
    """Consecutive stages on one sequence, which one team of threads runs."""

    stages: list[Stage]
    tensors: list[Register]  # Those of all its stages. Keys and values lie side by side.


@dataclass(eq=False)
class Program:
    parts: list[Stage | PythonCall]
    caches: list[CacheUse]
    result: Any  # A nest of constants, registers and views.
    stored: Stored
    registers: int

    @property
    def stages(self) -> list[Stage]:
        return [part for part in self.parts if isinstance(part, Stage)]

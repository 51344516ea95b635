"""Lets a run start at a later block, so that calibrating takes time in proportion to depth."""

import copy
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn


def blocks_of(model: nn.Module, job: Callable[[], Tensor]) -> list[nn.Module]:
    """Its largest list of modules, or none unless each needs only the output of the last."""
    lists = [x for x in model.modules() if isinstance(x, nn.ModuleList) and len(x) > 1]
    blocks = [*max(lists, key=lambda x: sum(y.numel() for y in x.parameters()), default=())]
    if blocks:
        replay = Replay(blocks, job)
        with suppress(Exception):  # A block may miss what another leaves behind, such as keys.
            if torch.equal(replay(blocks[-1]), replay(blocks[-1])):
                return blocks
    return []


class Replay:
    """One job. It keeps a block's output, which then stands for that block and those before it."""

    def __init__(self, blocks: list[nn.Module], job: Callable[[], Tensor]) -> None:
        self._blocks, self._job = blocks, job
        self._skipped, self._output = 0, None

    def __call__(self, first: nn.Module) -> Tensor:
        """`first` is the earliest module that must run, now or later."""
        start = next((i for i, x in enumerate(self._blocks) if first in x.modules()), 0)
        kept = self._output

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            self._skipped, self._output = start, copy.deepcopy(output)

        def skip(*_: Any, **__: Any) -> Any:
            return copy.deepcopy(kept)  # The model may write to it.

        with ExitStack() as stack:
            for block in self._blocks[: self._skipped] if start else ():
                stack.enter_context(mock.patch.object(block, "forward", skip))
            if start > self._skipped:
                stack.enter_context(self._blocks[start - 1].register_forward_hook(keep))
            return self._job()

"""Runs a user's callable again and again from one state."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from attn8.hosts.calibrate import bound
from attn8.hosts.modules import named_modules


class Job:
    def __init__(self, model: Any, run: Callable[..., Any]) -> None:
        self._run = bound(run, model)
        self.modules = modules = [module for _, module in named_modules(model)]
        self.devices = {x.device for module in modules for x in module.parameters(recurse=False)}
        self._accelerators = [x for x in self.devices if x.type not in ("cpu", "meta")]
        # A module in training mode updates its statistics as it runs.
        self._buffers = [
            (x, x.clone())
            for module in modules
            if module.training
            for x in module.buffers(recurse=False)
            if not (x.is_meta or x.is_inference() or torch.nn.parameter.is_lazy(x))
        ]

    def wait(self) -> None:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)

    def __call__(self) -> tuple[Any, float]:
        """The output and the seconds."""
        with self.undone():
            self.wait()
            start = time.perf_counter()
            output = self.bare()
            self.wait()
            return output, time.perf_counter() - start

    def bare(self) -> Any:
        with torch.no_grad():
            return self._run()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Puts back the random generators and the model's buffers."""
        python, numpy = random.getstate(), np.random.get_state()
        kind = next((x.type for x in self._accelerators), "cuda")
        try:
            with torch.random.fork_rng(self._accelerators, device_type=kind):
                yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            with torch.no_grad():
                for buffer, copy in self._buffers:
                    if not torch.equal(buffer, copy):
                        buffer.resize_as_(copy).copy_(copy)

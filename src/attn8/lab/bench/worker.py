"""The process in which one arm is measured."""

import time
from typing import Any

import torch

import attn8
from attn8.lab.bench.config import KernelCase, ModelCase
from attn8.lab.bench.kernel import KernelBench
from attn8.lab.measure.arms import usable_device
from attn8.lab.measure.environment import describe_environment
from attn8.lab.measure.isolation import Message, serve
from attn8.lab.measure.peers import UnavailableError


class Session:
    def __init__(self) -> None:
        self._bench: Any = None

    @torch.no_grad()
    def answer(self, request: Message) -> Message:
        try:
            reply: Message = getattr(self, request.pop("do"))(**request)
        except UnavailableError as error:
            return {"status": "unavailable", "reason": str(error)}
        except Exception as error:  # Any failure costs this cell, and is shown in it.
            line = (str(error).strip().splitlines() or [""])[0]
            return {"status": "failed", "reason": f"{type(error).__name__}: {line}"}
        return reply

    def identify(self) -> Message:
        return {"package": attn8.__file__, "environment": describe_environment()}

    def load(self, kind: str, case: Message, arm: str) -> Message:
        if case["threads"]:
            torch.set_num_threads(case["threads"])
        device = usable_device(case["device"])
        if kind == "kernel":
            self._bench = KernelBench(KernelCase(**case), arm, device)
        else:
            from attn8.lab.bench.model import ModelBench

            self._bench = ModelBench(ModelCase(**case), arm, device)
        return {"facts": self._bench.facts()}

    def burst(self, seconds: float) -> Message:
        """At least one sample. Given time for more, the first only wakes the threads and caches."""
        end = time.perf_counter() + seconds
        samples = [self._bench.sample()]
        while time.perf_counter() < end:
            samples.append(self._bench.sample())
        return {"samples": samples[1:] or samples}


if __name__ == "__main__":
    serve(Session().answer)

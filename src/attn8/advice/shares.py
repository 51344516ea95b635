"""The shares of a job's time that go on attention and on linear layers."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attn8.intercept.operators import PRODUCTS, meaning
from attn8.torch_private import builtin_sdpa, multi_head_body

_MOST_SECONDS_TO_WATCH = 2e-5


class Shares(NamedTuple):
    attention: float
    linear: float
    seconds: float = 1.0  # Of the run that they are shares of.
    operations: int = 0

    def of_a_run_that_takes(self, seconds: float) -> "Shares":
        """Watching has a cost for each operation, which a usual run does not have."""
        least = self.seconds - self.operations * _MOST_SECONDS_TO_WATCH
        total = max(
            min(self.seconds, seconds), least, self.seconds * (self.attention + self.linear)
        )
        growth = self.seconds / total
        return Shares(growth * self.attention, growth * self.linear, total)


class _Clock(TorchFunctionMode):
    """Written-out attention is whatever lies from one product, over a softmax, to the next."""

    def __init__(self, now: Callable[[], float]) -> None:
        super().__init__()
        self.attention = self.linear = 0.0
        self.operations = 0
        self._now, self._has_softmax = now, False
        self._scored_at: float | None = None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.operations += 1
        if func is functional.multi_head_attention_forward:
            with self:
                return multi_head_body(*args, **kwargs)
        name = meaning(func)[0]
        self._has_softmax |= name == "softmax"
        if not (func is builtin_sdpa or name == "linear" or name in PRODUCTS):
            return func(*args, **kwargs)
        start = self._now()
        result = func(*args, **kwargs)
        end, scored_at, self._scored_at = self._now(), self._scored_at, None
        if func is builtin_sdpa:
            self.attention += end - start
        elif name == "linear":
            self.linear += end - start
        elif scored_at is not None and self._has_softmax:
            self.attention += end - scored_at
        else:
            self._scored_at, self._has_softmax = start, False
        return result


def measure_shares(job: Callable[[], object], wait: Callable[[], None]) -> Shares:
    """Of this thread's work. `wait` returns once the model's device is idle."""

    def now() -> float:
        wait()
        return time.perf_counter()

    start = now()
    with _Clock(now) as clock:
        job()
    total = now() - start
    return Shares(clock.attention / total, clock.linear / total, total, clock.operations)

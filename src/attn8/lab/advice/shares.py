"""The shares of a job's time that go on attention, linear layers and convolutions."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from attn8.intercept.operators import PRODUCTS, meaning
from attn8.torch_private import builtin_sdpa, multi_head_body, pop_mode, push_mode

_MOST_SECONDS_TO_WATCH = 2e-5
_MOST_SECONDS_TO_LEAVE = 60

_Span = tuple[float, float]


class Shares(NamedTuple):
    attention: float
    linear: float
    seconds: float = 1.0  # Of the run that they are shares of.
    operations: int = 0
    longest: int = 0  # The most tokens that an attention call had, as both queries and keys.
    convolutions: float = 0.0

    def of_a_run_that_takes(self, seconds: float) -> "Shares":
        """Watching has a cost for each operation, which a usual run does not have."""
        least = self.seconds - self.operations * _MOST_SECONDS_TO_WATCH
        total = max(
            min(self.seconds, seconds),
            least,
            self.seconds * (self.attention + self.linear + self.convolutions),
        )
        growth = self.seconds / total
        attention, linear = growth * self.attention, growth * self.linear
        return Shares(attention, linear, total, convolutions=growth * self.convolutions)


class _Clock(TorchFunctionMode):
    """Of one thread. Written-out attention lies from one product, over a softmax, to the next."""

    def __init__(self, now: Callable[[], float]) -> None:
        super().__init__()
        self.attention, self.linear, self.convolutions = (list[_Span]() for _ in range(3))
        self.operations = self.longest = 0
        self.outermost: nn.Module | None = None  # The module that it was turned on for.
        self._now, self._has_softmax = now, False
        self._scored_at: float | None = None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.operations += 1
        if func is functional.multi_head_attention_forward:
            with self:
                return multi_head_body(*args, **kwargs)
        name = meaning(func)[0]
        if name == "softmax" and self._scored_at is not None and args:
            self._has_softmax, self.longest = True, max(self.longest, min(args[0].shape[-2:]))
        convolves = func in (torch.conv1d, torch.conv2d, torch.conv3d)
        if not (func is builtin_sdpa or name == "linear" or name in PRODUCTS or convolves):
            return func(*args, **kwargs)
        start = self._now()
        result = func(*args, **kwargs)
        end, scored_at, self._scored_at = self._now(), self._scored_at, None
        if func is builtin_sdpa:
            self.attention.append((start, end))
            key = args[1] if len(args) > 1 else kwargs["key"]
            self.longest = max(self.longest, min(result.size(-2), key.size(-2)))
        elif convolves:
            self.convolutions.append((start, end))
        elif name == "linear":
            self.linear.append((start, end))
        elif scored_at is not None and self._has_softmax:
            self.attention.append((scored_at, end))
        else:
            self._scored_at, self._has_softmax = start, False
        return result


@contextlib.contextmanager
def _clocks(modules: Iterable[nn.Module], now: Callable[[], float]) -> Iterator[list[_Clock]]:
    """One for this thread, and one for each other while it is inside one of the modules."""
    own, identities = threading.get_ident(), {id(module) for module in modules}
    clocks, running = [_Clock(now)], dict[int, _Clock]()

    def enter(module: nn.Module, _: Any) -> None:
        thread = threading.get_ident()
        if thread != own and thread not in running and id(module) in identities:
            clocks.append(clock := running.setdefault(thread, _Clock(now)))
            clock.outermost = module
            push_mode(clock)

    def leave(module: nn.Module, *_: Any) -> None:
        clock = running.get(threading.get_ident())
        if clock is not None and clock.outermost is module:
            pop_mode()
            del running[threading.get_ident()]

    with register_module_forward_hook(leave, always_call=True):
        with register_module_forward_pre_hook(enter), clocks[0]:
            yield clocks
        for _ in range(_MOST_SECONDS_TO_LEAVE * 100):  # A thread's call may outlast the job.
            if not running:
                break
            time.sleep(0.01)


def _length(spans: list[_Span]) -> float:
    """Of the time in which any of them was open."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def measure_shares(
    job: Callable[[], object], wait: Callable[[], None], modules: Iterable[nn.Module] = ()
) -> Shares:
    """`wait` returns once the model's device is idle."""

    def now() -> float:
        wait()
        return time.perf_counter()

    with _clocks(modules, now) as clocks:
        start = now()
        job()
        total = now() - start
    spans = [span for clock in clocks for span in clock.attention]
    attention = _length(spans)
    linear = _length(spans + [span for clock in clocks for span in clock.linear]) - attention
    operations, longest = sum(x.operations for x in clocks), max(x.longest for x in clocks)
    convolutions = _length([span for clock in clocks for span in clock.convolutions]) / total
    return Shares(attention / total, linear / total, total, operations, longest, convolutions)

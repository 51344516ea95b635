"""Describes launches, compiles their kernels, and says what a binary is specialised on."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import triton.language as tl
from triton import knobs
from triton.runtime import driver

from attn8.backends.protocol import KernelError

_MOST_PLANS = 512

Planned = TypeVar("Planned")


class Plans(dict[tuple[Any, ...], Planned]):
    """What depends only on the outline of a call, by that outline."""

    def add(self, outline: tuple[Any, ...], plan: Planned) -> Planned:
        if len(self) >= _MOST_PLANS:
            self.clear()
        self[outline] = plan
        return plan


def constants(bundle: Any) -> Any:
    return type(bundle)(*map(tl.constexpr, bundle))


class Launch(NamedTuple):
    """A kernel with its arguments."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def compile(self) -> Any:
        options = self.options | {"enable_fp_fusion": True}
        return self.kernel.warmup(*self.arguments, grid=(self.programs,), **options)


class Trial(NamedTuple):
    """The launches of a small call, and what is wrong with their result once they have run."""

    launches: Sequence[Launch]
    fault: Callable[[], str | None]
    out: torch.Tensor  # What they write last.


_ONE, _ALIGNED, _UNALIGNED = "1", "multiple of 16", "any"


def _traits(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for x in arguments:
        if type(x) is int:
            yield _ONE if x == 1 else _UNALIGNED if x % 16 else _ALIGNED
            yield x >= 2**31
        elif isinstance(x, torch.Tensor):
            yield x.dtype
            yield _UNALIGNED if x.data_ptr() % 16 else _ALIGNED
        elif isinstance(x, tuple):
            yield from _traits(x)
        else:
            yield x.value if isinstance(x, tl.constexpr) else type(x)


def signature(launches: Sequence[Launch]) -> tuple[Any, ...]:
    """All that Triton specialises their binaries on."""
    return tuple(
        trait
        for launch in launches
        for trait in (launch.kernel.__name__, *launch.options.items(), *_traits(launch.arguments))
    )


def can_stand_in(trial: Sequence[Launch], launches: Sequence[Launch]) -> bool:
    """Whether the binaries of these launches can take the trial's arguments."""
    given, assumed = signature(trial), signature(launches)
    pairs = zip(given, assumed, (None, *assumed), strict=False)
    # A binary for any integer, or for one of 64 bits, takes the others too.
    return len(given) == len(assumed) and all(
        x == y or y is _UNALIGNED or (y is True and before in (_ALIGNED, _UNALIGNED))
        for x, y, before in pairs
    )


def binaries_of(launches: Sequence[Launch]) -> dict[str, Any]:
    """By the kernels' names. They are loaded, which shows whether they fit, but do not run."""
    binaries = {}
    for launch in launches:
        try:
            binaries[launch.kernel.__name__] = binary = launch.compile()
            binary[1, 1, 1]
        except Exception as error:  # Whatever the compiler or the driver raised is the finding.
            raise KernelError(
                f"the GPU kernel {launch.kernel.__name__} does not compile or fit ({told(error)})"
            ) from error
    return binaries


def told(error: BaseException) -> str:
    """Its first cause, in one line."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0 if isinstance(error, RuntimeError) else -1][:300]}"


def run(binaries: dict[str, Any], launches: Sequence[Launch]) -> None:
    active = driver.active
    stream = active.get_current_stream(active.get_current_device())
    is_watched = knobs.runtime.launch_enter_hook.calls or knobs.runtime.launch_exit_hook.calls
    for kernel, programs, arguments, _ in launches:
        binary = binaries[kernel.__name__]
        if is_watched:  # By a profiler.
            binary[programs, 1, 1](*arguments, stream=stream)
        else:  # As Inductor launches, in half the time.
            about = binary.function, binary.packed_metadata, None, None, None
            binary.run(programs, 1, 1, stream, *about, *arguments)

"""Compiles kernels once, proves the binaries right, and launches them with little overhead."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import triton.language as tl
from triton.runtime import driver

from attn8.backends.protocol import KernelError
from attn8.backends.triton import verdict

# By the launches' signature. Triton would try to compile a failure again at every call.
_failures: dict[tuple[Any, ...], str] = {}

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


class Launcher:
    """For launches of one signature. Nothing runs before `load` has succeeded."""

    def __init__(self, device: torch.device, interpreted: bool) -> None:
        self._device, self._interpreted = device, interpreted
        self._binaries: dict[str, Any] = {}

    @property
    def is_loaded(self) -> bool:
        return bool(self._binaries)

    def __call__(self, *launches: Launch) -> None:
        self._run(self._binaries, launches)

    def load(
        self, launches: Sequence[Launch], trial: Callable[[], Trial], partner: str = ""
    ) -> None:
        """Unless they have been proven on this model of GPU, the binaries run the trial.

        `partner` names another library's kernel that the trial runs too.
        """
        if self._interpreted:
            self._binaries = {launch.kernel.__name__: launch.kernel for launch in launches}
            return
        key = self._device, partner, signature(launches)
        if key in _failures:
            raise KernelError(_failures[key])
        binaries = {launch.kernel.__name__: _compiled(launch, key) for launch in launches}
        digest = hashlib.sha256(
            " ".join([partner, *(x.hash for x in binaries.values())]).encode()
        ).hexdigest()
        proven = verdict.load(self._device).proven
        if digest[:32] not in proven:
            if fault := self._fault_in(binaries, launches, trial):
                _failures[key] = f"the GPU kernels failed their self-check ({fault})"
                raise KernelError(_failures[key])
            proven.add(digest[:32])
            verdict.save(self._device)
        self._binaries = binaries

    def _fault_in(
        self, binaries: dict[str, Any], launches: Sequence[Launch], make: Callable[[], Trial]
    ) -> str | None:
        """Raises for an obstacle that a later call may not meet."""
        if verdict.is_capturing(self._device):
            raise KernelError(verdict.BEFORE_CAPTURE, is_lasting=False)
        try:
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                trial = make()
                if not can_stand_in(trial.launches, launches):
                    return "no small input has this layout"
                self._run(binaries, trial.launches)
                return trial.fault()
        except torch.OutOfMemoryError as error:
            reason = "there was no memory for the GPU kernels' self-check"
            raise KernelError(reason, is_lasting=False) from error

    def _run(self, binaries: dict[str, Any], launches: Sequence[Launch]) -> None:
        options = {}
        if not self._interpreted:
            active = driver.active
            options["stream"] = active.get_current_stream(active.get_current_device())
        for launch in launches:
            binaries[launch.kernel.__name__][launch.programs, 1, 1](*launch.arguments, **options)


def _compiled(launch: Launch, key: tuple[Any, ...]) -> Any:
    try:
        binary = launch.compile()
        binary[1, 1, 1]  # Loads it, which shows whether it fits.
    except Exception as error:  # Whatever the compiler or the driver raised is the finding.
        cause = error
        while isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        detail = (str(cause).strip().splitlines() or [""])[-1][:300]
        _failures[key] = (
            f"the GPU kernel {launch.kernel.__name__} does not compile or fit "
            f"({type(cause).__name__}: {detail})"
        )
        raise KernelError(_failures[key]) from error
    return binary

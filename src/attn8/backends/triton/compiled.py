"""Compiles kernels once, and launches them without Triton's inspection of every argument."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.runtime import driver

from attn8.backends.protocol import KernelError

# By kernel, chip and constants. Triton would try to compile a failure again at every call.
_failures: dict[tuple[Any, ...], str] = {}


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


class Launcher:
    """For launches whose arguments differ only in where their tensors are, by multiples of 16."""

    def __init__(self, interpreted: bool, variant: tuple[Any, ...]) -> None:
        self._interpreted, self._variant = interpreted, variant
        self._runners: dict[str, Any] = {}

    def __call__(self, *launches: Launch) -> None:
        options = {}
        if not self._interpreted:
            active = driver.active
            options["stream"] = active.get_current_stream(active.get_current_device())
        for launch in launches:
            runner = self._runners.get(launch.kernel.__name__) or self.load(launch)
            runner(*launch.arguments, **options)

    def has_loaded(self, kernel: Any) -> bool:
        return kernel.__name__ in self._runners

    def load(self, launch: Launch) -> Any:
        name, grid = launch.kernel.__name__, (launch.programs, 1, 1)
        if self._variant in _failures:
            raise KernelError(_failures[self._variant])
        try:
            runner = (launch.kernel if self._interpreted else launch.compile())[grid]
        except Exception as error:  # Whatever the compiler or the driver raised is the finding.
            cause = error
            while isinstance(cause.__cause__, Exception):
                cause = cause.__cause__
            detail = (str(cause).strip().splitlines() or [""])[-1][:300]
            reason = (
                f"the GPU kernel {name} does not compile or fit ({type(cause).__name__}: {detail})"
            )
            raise KernelError(_failures.setdefault(self._variant, reason)) from error
        self._runners[name] = runner
        return runner

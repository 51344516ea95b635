"""A log of where each call ran."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import torch

from attn8.spec.problem import Problem


@dataclass(frozen=True)
class Call:
    """One attention call. Shapes are [batch, heads, tokens, channels]."""

    backend: str
    precision: str
    fallback: str | None
    kernel: str | None
    query_shape: tuple[int, ...]
    key_shape: tuple[int, ...]
    value_shape: tuple[int, ...]
    module: str | None


class ModuleName:
    """The module that makes a call.

    A compiled graph takes the name as a tensor: a string would have each of a model's repeated
    blocks compiled anew.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        padded = text.encode().ljust(256, b"\0")  # One shape for all, or that would be guarded.
        self.encoded = torch.tensor(list(padded), dtype=torch.uint8, device="cpu")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return ModuleName, (self.text,)


class Calls(list[Call]):
    """A list of calls that prints as a table."""

    def __str__(self) -> str:
        rows = [("layer", "shape (B,H,L,S,D)", "backend", "precision", "calls", "fallback")]
        for call, repeats in groupby(self):
            sizes = (*call.query_shape[:3], *call.key_shape[2:])
            shape = ",".join(map(str, sizes)) or "-"
            backend = f"{call.backend} ({call.kernel})" if call.kernel else call.backend
            count = str(len(list(repeats)))
            rows.append(
                (call.module or "-", shape, backend, call.precision, count, call.fallback or "")
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    __repr__ = __str__


class _Recorders(threading.local):
    open: tuple[Calls, ...] = ()


_recorders = _Recorders()


@contextmanager
def record() -> Iterator[Calls]:
    """Lists the attention calls that this thread makes through attn8, and where each ran."""
    calls = Calls()
    try:
        _recorders.open = (*_recorders.open, calls)
        yield calls
    finally:
        _recorders.open = tuple(other for other in _recorders.open if other is not calls)


def is_recording() -> bool:
    return bool(_recorders.open)


def note(call: Call) -> None:
    for calls in _recorders.open:
        calls.append(call)


def call_of(
    problem: Problem, module: str | None, backend: str, kernel: str | None, fallback: str | None
) -> Call:
    query, key, value = (tuple(operand.data.shape) for operand in problem.operands)
    precision = "exact" if backend == "torch" else problem.precision
    return Call(backend, precision, fallback, kernel, query, key, value, module)

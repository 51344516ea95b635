"""Attention over what a cache held at one moment."""

import functools
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any, TypeVar

import torch

from attn8.backends.candidates import load_backend
from attn8.backends.cpu import NO_KERNELS
from attn8.backends.protocol import KernelError, OnTrialError, Tensors, after_trials
from attn8.cache import on_gpu
from attn8.cache.in_place import are_few, reader_for
from attn8.cache.store import Contents, Store, Unheard
from attn8.dispatch import op
from attn8.dispatch.attention import shaped, solve
from attn8.dispatch.caller import Caller
from attn8.dispatch.decide import Decision, training_reason
from attn8.dispatch.execute import execute
from attn8.dispatch.record import BY_CHOICE, Call, note, recorders
from attn8.numerics.page_codes import PAGE
from attn8.spec.checks import check_method
from attn8.spec.describe import describe
from attn8.spec.problem import Operand, Problem, saturated
from attn8.torch_private import in_forward_differentiation, is_traced, is_transformed

FLOAT_COPY = "the model's own code read the cache as floats"

Result = TypeVar("Result")

_AS_HELD = "as held"  # In place of a precision: record the formats of the keys.
_FORMATS = {4: "int4", 8: "int8", 16: "int16", 32: "float32"}


@functools.cache
def _cpu_pages() -> ModuleType:
    """Imported late, since the GPU backend runs without the extension."""
    from attn8.backends.cpu import pages

    return pages


def _fill(
    out: torch.Tensor, query: torch.Tensor, contents: Contents, *args: Any, **options: Any
) -> float:
    keys, values, open_keys, open_values, _ = contents
    tables = keys.native, values.native
    noise: float = _cpu_pages().attend(query, tables, open_keys, open_values, out, *args, **options)
    return noise


def _read_on_cpu(problem: Problem, contents: Contents) -> tuple[Tensors, float]:
    out, lse = replace(problem.outputs, dtype=torch.float32).allocate()
    options = _cpu_pages().options_of(problem, lse)
    noise = _fill(out, problem.query.data, contents, problem.scale, problem.mask, **options)
    return (saturated(out, problem.out_dtype).to(problem.out_dtype), lse), noise


class Reading:
    """`newest` are the keys and values that were just appended. Many queries use them unrounded."""

    __slots__ = ("contents", "has_met_queries", "newest", "queries", "store")

    def __init__(
        self, store: Store, contents: Contents, newest: tuple[torch.Tensor, ...] | None = None
    ) -> None:
        self.store, self.contents, self.newest = store, contents, newest
        self.has_met_queries = newest is None
        # With their scale, if the host has shown them before it does its own arithmetic.
        self.queries: tuple[torch.Tensor, float | None] | None = None

    def step(
        self, query: Any, mask: Any, scale: Any, grouped: Any, caller: Caller | None
    ) -> torch.Tensor | None:
        """A decoding step, which takes less time than describing it would.

        Whatever is in any way unusual, errors included, gives None and is left to `attend`.
        """
        open_keys, open_values = self.contents[2:4]
        if (
            type(query) is not torch.Tensor
            or not (mask is None or (type(mask) is torch.Tensor and not mask.requires_grad))
            or not (scale is None or type(scale) is float)
            or not (query.is_cpu and open_keys.is_cpu)
            or NO_KERNELS
            or query.requires_grad
            or is_traced()
            or torch.is_autocast_enabled("cpu")
            or in_forward_differentiation()
        ):
            return None
        try:
            batch, heads, queries, width = query.shape
            _, key_heads, _, value_width = open_values.shape
            is_few = are_few(queries, heads // key_heads, self.contents.length)
            if not (is_few and (grouped is True or (grouped is False and heads == key_heads))):
                return None
            out = query.new_empty((batch, heads, queries, value_width), dtype=torch.float32)
            scale = width**-0.5 if scale is None else scale
            self._read_in_place(lambda x: (None, _fill(out, query, x, scale, mask)), query, scale)
        except (TypeError, ValueError, RuntimeError, BufferError, ZeroDivisionError):
            return None
        if caller is not None or recorders.open:
            self._note(Decision(load_backend("cpu"), _AS_HELD), query.shape, caller)
        return out if query.dtype is torch.float32 else saturated(out, query.dtype).to(query.dtype)

    def attend(
        self, query: torch.Tensor, options: dict[str, Any], backend: str | None,
        caller: Caller | None = None,
    ) -> Any:  # fmt: skip
        """Takes the keywords of `attention`."""
        problem, leading = describe(query, *self._outlines(query), **options)
        check_method(problem.precision, backend)
        return shaped(self._solve(problem, backend, caller), leading, problem.return_lse)

    def floats(self, is_key: bool, dtype: torch.dtype) -> torch.Tensor:
        """For code that does its own arithmetic."""
        if is_key and not self.has_met_queries:
            self._meet_queries()
            if self._reads_pages:
                shape = () if self.queries is None else self.queries[0].shape
                self._note(Decision(precision=_AS_HELD, reason=FLOAT_COPY), shape, None)
        newest = None if self.newest is None else self.newest[not is_key]
        return self.contents.floats(is_key, dtype, newest)

    def _meet_queries(self) -> None:
        if self.queries is None or not self._fits(self.queries[0]):
            self.contents = self.store.meet_unseen_queries(self.contents)
        else:
            query, scale = self.queries
            self._meet(query, query.shape[3] ** -0.5 if scale is None else scale)
        self.has_met_queries = True

    def _fits(self, query: torch.Tensor) -> bool:
        batch, heads, _, width = self.contents.open_keys.shape
        is_alike = query.ndim == 4 and query.shape[3] == width and batch in (1, len(query))
        return is_alike and heads > 0 and query.shape[1] % heads == 0

    @property
    def _reads_pages(self) -> bool:
        is_all_new = self.newest is not None and self.newest[0].shape[2] == self.contents.length
        return self.contents.keys.count > 0 and not is_all_new

    def _outlines(self, query: torch.Tensor) -> list[torch.Tensor]:
        """Tensors with the shapes of the keys and values, and no memory."""
        dtype = query.dtype if isinstance(query, torch.Tensor) else None
        return [
            x.new_empty((), dtype=dtype).expand(*x.shape[:2], self.contents.length, x.shape[3])
            for x in self.contents[2:4]
        ]

    def _solve(self, problem: Problem, backend: str | None, caller: Caller | None) -> Tensors:
        query = problem.query.data
        is_plain = not op.is_needed(problem) and training_reason(problem) is None
        if is_plain and (result := self._solve_in_place(problem, backend, caller)):
            return result
        if not torch.compiler.is_compiling():
            self.queries = None if is_transformed() else (query, problem.scale)
            self._meet_queries()
        key, value = (
            Operand(self.floats(is_key, query.dtype).expand(like.data.shape))
            for is_key, like in ((True, problem.key), (False, problem.value))
        )
        # Rounding codes to other 8 bits would double their error.
        is_finer = problem.precision == "auto" and (self._reads_pages or caller is None)
        is_finer = is_finer and problem.tolerance is None
        precision = "int16" if is_finer else problem.precision
        floats = replace(problem, key=key, value=value, precision=precision)
        if not is_plain:
            return solve(floats, backend, caller)

        def note(decision: Decision, *_: object) -> None:
            if self._reads_pages and problem.precision == "auto":
                decision.precision = _AS_HELD
            self._note(decision, query.shape, caller, self._reads_pages)

        warn = None if caller is None else caller.warn
        return execute(floats, backend, caller, lambda x: x.run(floats, warn), note)

    def _solve_in_place(
        self, problem: Problem, backend: str | None, caller: Caller | None
    ) -> Tensors | None:
        query, reader = problem.query.data, reader_for(problem, self.contents, backend)
        if reader is None:
            return None
        try:
            if reader == "cpu":
                read = functools.partial(_read_on_cpu, problem)
                result = self._read_in_place(read, query, problem.scale)
            else:
                result = after_trials(lambda: self._read_on_gpu(problem), backend is not None)
        except OnTrialError:
            return None
        except KernelError as failure:
            on_gpu.warn_of_float_copies(str(failure))
            return None
        self._note(Decision(load_backend(reader), _AS_HELD), query.shape, caller)
        return result

    def _read_on_gpu(self, problem: Problem) -> Tensors:
        """Waits for the device only while some pages could still be coded again.

        For the others the noise can only cause a warning and widen later pages, so the next step
        hears of it.
        """
        query, store = problem.query.data, self.store
        earlier, store.unheard = store.unheard, None
        if earlier is not None and not store.tolerates(earlier.noise()):
            self._meet(earlier.query, earlier.scale)
        if self.contents is store.contents and not store.has_new_pages:
            result, noise = on_gpu.read(problem, self.contents)
            store.accepts(self.contents, 0.0)
            store.unheard, self.has_met_queries = Unheard(noise, query, problem.scale), True
            return result

        def read(contents: Contents) -> tuple[Tensors, float]:
            result, noise = on_gpu.read(problem, contents)
            return result, noise()

        return self._read_in_place(read, query, problem.scale)

    def _read_in_place(
        self, read: Callable[[Contents], tuple[Result, float]], query: torch.Tensor, scale: float
    ) -> Result:
        """Reads again if the noise that `read` reports has widened some keys."""
        contents = self.contents
        result, noise = read(contents)
        self.has_met_queries = True
        if not self.store.accepts(contents, noise):
            self._meet(query, scale)
            if self.contents is not contents:
                result = read(self.contents)[0]
        return result

    def _meet(self, query: torch.Tensor, scale: float) -> None:
        self.contents = self.store.meet(self.contents, query, scale)

    def _note(
        self, decision: Decision, query: Any, caller: Caller | None, reads_pages: bool = True
    ) -> None:
        backend, (keys, _, *opened, length) = decision.backend, self.contents
        if caller is not None:
            caller.count(None if backend else decision.reason or BY_CHOICE)
        if not recorders.open:
            return
        blocks = keys.blocks_by_bits if reads_pages else {}
        held_as = "+".join(_FORMATS[bits] for bits in sorted(blocks)) or _FORMATS[32]
        call = Call(
            backend.name if backend else "torch",
            held_as if decision.precision == _AS_HELD else decision.precision,
            decision.reason,
            backend.kernel(opened[0].device) if backend else None,
            tuple(query),
            (*opened[0].shape[:2], length, opened[0].shape[3]),
            (*opened[1].shape[:2], length, opened[1].shape[3]),
            caller.name if caller else None,
            widened=PAGE * sum(n for bits, n in blocks.items() if bits > self.store.widths.bits),
            density=decision.density,
            estimated_error=decision.estimated_error,
        )
        note(call)

"""Catches the calls that this thread makes to torch's attention."""

import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attn8.dispatch.attention import shaped, solve
from attn8.dispatch.record import Call, ModuleName, is_recording, note
from attn8.dispatch.select import choose
from attn8.dispatch.shortcut import short_call
from attn8.integrations.cached_tensor import CachedTensor
from attn8.spec.describe import describe
from attn8.spec.options import check_method
from attn8.spec.problem import FEWEST_QUERIES, Problem

_NEED_WEIGHTS = 15  # Its position among the arguments of multi_head_attention_forward.

# That function, less its check for modes. torch.overrides.redispatch_function does the same, but
# not under torch.compile, nor in every torch that attn8 supports.
_multi_head_body = types.FunctionType(
    functional.multi_head_attention_forward.__code__,
    {name: x for name, x in vars(functional).items() if name != "__name__"}
    | {"has_torch_function": lambda _: False},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)


class _Thread(threading.local):
    tally: "Tally | None" = None


this_thread = _Thread()


@dataclass
class Tally:
    """The attention that one forward pass has met."""

    calls: int = 0
    all_short: bool = True  # Too few queries for a kernel, however many keys.
    unprofitable: int = 0


@dataclass
class Site:
    """How the attention of one module, or of one `enabled` block, is to run."""

    precision: str = "auto"
    backend: str | None = None
    module: ModuleName | None = None
    observer: Callable[[str, Problem], None] | None = None

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        **options: Any,
    ) -> Any:
        if not torch.compiler.is_compiling():
            _count(query.ndim > 1 and query.is_cpu and query.shape[-2] < FEWEST_QUERIES)
        if type(key) is CachedTensor and (cache := key.cache_shared_with(value, dropout_p)):
            return cache.attend(
                query, attn_mask, is_causal=is_causal, scale=scale, causal_align="top_left",
                precision=self.precision, backend=self.backend, **options,
            )  # fmt: skip
        key, value = CachedTensor.plain(key), CachedTensor.plain(value)
        if self.backend is None and not options:
            out = short_call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
            if out is not None:
                return out
        problem, leading = describe(
            query, key, value,
            attn_mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale,
            enable_gqa=enable_gqa, precision=self.precision, **options,
        )  # fmt: skip
        if self.observer is not None and self.module is not None:
            self.observer(self.module.text, problem)
        tally = None if torch.compiler.is_compiling() else this_thread.tally
        # Once one call has met a kernel, the others need not be asked.
        if tally is not None and tally.unprofitable == tally.calls - 1:
            tally.unprofitable += choose(problem, self.backend).backend is None
        return shaped(solve(problem, self.backend, self.module), leading, False)

    def decline(self, reason: str, shapes: list[tuple[int, ...]]) -> None:
        """Notes a call that is left to its own code."""
        if self.backend is not None and self.precision != "exact":
            raise ValueError(f"backend={self.backend!r} cannot run this call: {reason}")
        if torch.compiler.is_compiling():
            return
        _count(False)
        if is_recording():
            name = None if self.module is None else self.module.text
            note(Call("torch", "exact", reason, None, shapes[0], shapes[1], shapes[2], name))


def _count(short: bool) -> None:
    if (tally := this_thread.tally) is not None:
        tally.calls += 1
        tally.all_short &= short


class Interceptor(TorchFunctionMode):
    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    def __torch_function__(
        self, func: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.scaled_dot_product_attention:
            return self._sdpa(func, args, kwargs or {})
        if func is functional.multi_head_attention_forward:
            return self._multi_head(func, args, kwargs or {})
        if func is torch.Tensor.unflatten and torch.compiler.is_compiling():
            func = torch.unflatten  # Called from a mode, the method is more than Dynamo can trace.
        return func(*args, **kwargs) if kwargs else func(*args)

    def _sdpa(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        if any(_has_its_own_attention(x) for x in tensors):
            self.site.decline("a nested tensor or tensor subclass", [(), (), ()])
            return func(*args, **kwargs)
        return self.site.attend(*args, **kwargs)

    def _multi_head(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        weights = (
            args[_NEED_WEIGHTS] if len(args) > _NEED_WEIGHTS else kwargs.get("need_weights", True)
        )
        if weights:
            reason = "MultiheadAttention returns its weights; pass need_weights=False"
            self.site.decline(reason, [_split_heads(x.shape, args[4]) for x in args[:3]])
            return func(*args, **kwargs)
        # torch takes a mode off the stack while it handles a call, which hides the SDPA inside.
        with self:
            return _multi_head_body(*args, **kwargs)


def _has_its_own_attention(x: torch.Tensor) -> bool:
    if torch.compiler.is_compiling() or type(x) in (torch.Tensor, torch.nn.Parameter, CachedTensor):
        return x.is_nested
    return not isinstance(x, torch._subclasses.FakeTensor)


def _split_heads(shape: torch.Size, heads: int) -> tuple[int, ...]:
    return shape[1] if len(shape) == 3 else 1, heads, shape[0], shape[-1] // heads


@contextmanager
def enabled(precision: str = "auto", *, backend: str | None = None) -> Iterator[None]:
    """Runs every ``scaled_dot_product_attention`` call of this thread through attn8."""
    check_method(precision, backend)
    with Interceptor(Site(precision, backend)):
        yield

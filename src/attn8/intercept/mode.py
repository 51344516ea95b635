"""Catches the attention that this thread computes."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attn8.cache.cached_tensor import CachedTensor
from attn8.intercept.deferred import Deferred, computed, mapped
from attn8.intercept.gate import leaves_to_host
from attn8.intercept.handler import Handler
from attn8.intercept.layout import as_sdpa_lays_it_out
from attn8.intercept.operators import meaning
from attn8.intercept.written.scores import Scores
from attn8.intercept.written.traced import TracedFollower
from attn8.intercept.written.watcher import WATCHED, WATCHED_NAMES, Watcher
from attn8.torch_private import (
    builtin_sdpa,
    is_fake,
    mode_at,
    mode_count,
    multi_head_body,
    only_inlined,
    pop_mode,
    push_mode,
)

NO_SUBCLASSES = "it takes no nested tensor or tensor subclass"
_multi_head, _unflatten = functional.multi_head_attention_forward, torch.Tensor.unflatten
_OPERANDS = ("query", "key", "value")


class Interceptor(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        self.handler: Handler | None = handler  # None once it has stopped.
        self.is_paused = False  # While an inner module or block has the say.
        self.watcher: Watcher | None = None  # Made at the first product.
        is_traced_whole = torch.compiler.is_compiling() and handler.follows_written_out
        self.follower = TracedFollower(handler) if is_traced_whole else None

    @only_inlined  # As a graph of its own, its guards would take x.shape for x.device.
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is _unflatten and torch.compiler.is_compiling():
            func = torch.unflatten  # Called from a mode, the method is more than Dynamo traces.
        handler = self.handler
        outer = _innermost() if mode_count() and _may_be_attention(func) else None
        if handler is not None and outer is not None and not outer.is_paused:
            try:
                outer.is_paused = True
                return self.__torch_function__(func, types, args, kwargs)
            finally:
                outer.is_paused = False
        if handler is None or self.is_paused:
            pass
        elif func is builtin_sdpa or func is _multi_head:
            if self.follower is not None:
                self.follower.forget_all()
            if func is builtin_sdpa:
                return _run_sdpa(handler, args, kwargs or {})
            # torch takes a mode off while it handles a call, which hides the attention inside.
            return run_with(handler, multi_head_body, args, kwargs or {})
        elif not torch.compiler.is_compiling():
            if self.follower is not None:
                self.follower.forget_all()
            if func in WATCHED and handler.follows_written_out:
                self.watcher = self.watcher or Watcher(handler)
                if (out := self.watcher.call(func, args, kwargs or {})) is not None:
                    return out
        elif self.follower is not None:
            return self.follower.call(func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)

    def stop(self) -> None:
        self.handler = None
        if self.watcher is not None:
            self.watcher.stop()


def _run_sdpa(handler: Handler, args: Any, kwargs: dict[str, Any]) -> Any:
    given = (*args, *kwargs.values())
    if not torch.compiler.is_compiling() and {Scores, Deferred} & {*map(type, given)}:
        mapped(computed, args, kwargs)
    operands = (*args[:3], *[kwargs.get(name) for name in _OPERANDS[len(args) :]])
    if leaves_to_host(handler, *operands):
        pass
    elif any(_has_its_own_attention(x) for x in given):
        handler.decline(NO_SUBCLASSES, ((), (), ()))
    elif (out := handler.attend(*args, **kwargs)) is not None:
        return as_sdpa_lays_it_out(out, operands, args, kwargs)
    return builtin_sdpa(*args, **kwargs)


def _may_be_attention(func: Any) -> bool:
    return func is builtin_sdpa or func is _multi_head or meaning(func)[0] in WATCHED_NAMES


def _innermost() -> Interceptor | None:
    for index in range(mode_count() - 1, -1, -1):
        if type(mode := mode_at(index)) is Interceptor and mode.handler is not None:
            return mode
    return None


def active_handler() -> Handler | None:
    """That of the innermost watched module or `enabled` block, in compiled code too."""
    mode = _innermost()
    return None if mode is None or mode.is_paused else mode.handler


def _has_its_own_attention(x: Any) -> bool:
    if not isinstance(x, torch.Tensor):
        return False
    if torch.compiler.is_compiling() or type(x) in (torch.Tensor, torch.nn.Parameter, CachedTensor):
        return x.is_nested
    return not is_fake(x)


def run_with(handler: Handler | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Sends the function's attention to the handler. With None, nothing watches its ops.

    A mode costs on every op, so this one takes the place of the caller's instead of joining it.
    """
    if torch.compiler.is_compiling():
        if handler is None:
            return function(*args, **kwargs)
        with Interceptor(handler):
            return function(*args, **kwargs)
    if handler is None:
        return (
            run_under(None, function, args, kwargs) if mode_count() else function(*args, **kwargs)
        )
    own = Interceptor(handler)
    try:
        return run_under(own, function, args, kwargs)
    finally:
        own.stop()


def run_under(own: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """With this mode, or none, in place of the caller's interceptor. For eager code."""
    before = modes()
    outer = before[-1] if before and type(before[-1]) is Interceptor else None
    buried = [x for x in before[:-1] if type(x) is Interceptor and not x.is_paused]
    try:
        for mode in buried:
            mode.is_paused = True
        if outer is not None:
            pop_mode()
        if own is not None:
            push_mode(own)
        result = function(*args, **kwargs)
        if own is not None:
            pop_mode()
        if outer is not None:
            push_mode(outer)
        return result
    except BaseException as error:
        restore_modes(before, error)
        raise
    finally:
        for mode in buried:
            mode.is_paused = False


def modes() -> tuple[Any, ...]:
    return tuple(map(mode_at, range(mode_count())))


def restore_modes(stack: tuple[Any, ...], error: BaseException) -> None:
    """Ctrl-C can strike anywhere, even while torch has taken a mode off the stack."""
    # A context manager that was cut short would put that mode back once the traceback is freed.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(contextlib) and frame.f_code.co_name.endswith("__"):
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()
    while mode_count():
        pop_mode()
    for mode in stack:
        push_mode(mode)

"""Catches the attention that this thread computes."""

import contextlib
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attn8.cache.cached_tensor import CachedTensor
from attn8.dispatch.record import note_short
from attn8.intercept.deferred import Deferred, computed
from attn8.intercept.gate import leaves_to_host, why_not_follow
from attn8.intercept.handler import Handler
from attn8.intercept.layout import as_sdpa_lays_it_out
from attn8.intercept.written.scores import Scores, mapped
from attn8.intercept.written.traced import TracedFollower
from attn8.intercept.written.watcher import WATCHED, Watcher
from attn8.torch_private import (
    builtin_sdpa,
    is_fake,
    is_traced,
    mode_at,
    mode_count,
    multi_head_body,
    only_inlined,
    pop_mode,
    push_mode,
)

NO_SUBCLASSES = "it takes no nested tensor or tensor subclass"
_multi_head = functional.multi_head_attention_forward
_HEADS, _NEED_WEIGHTS = 4, 15  # Positions among its arguments.
_OPERANDS = ("query", "key", "value")


class _Handing(threading.local):
    back = False  # A call is on its way back to the host, past any outer interceptor.


_handing = _Handing()


class Interceptor(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        self.handler: Handler | None = handler  # None once it has stopped.
        self.watcher: Watcher | None = None  # Made at the first product.
        is_traced_whole = torch.compiler.is_compiling() and handler.follows_written_out
        self.follower = TracedFollower(handler) if is_traced_whole else None

    @only_inlined  # As a graph of its own, its guards would take x.shape for x.device.
    def __torch_function__(
        self, func: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handler = self.handler
        if func is builtin_sdpa or func is _multi_head:
            if handler is not None and (torch.compiler.is_compiling() or not _handing.back):
                if self.follower is not None:
                    self.follower.forget_all()
                run = _run_sdpa if func is builtin_sdpa else _run_multi_head
                return run(handler, args, kwargs or {})
        elif torch.compiler.is_compiling():
            if func is torch.Tensor.unflatten:
                func = torch.unflatten  # Called from a mode, the method is more than Dynamo traces.
            if self.follower is not None:
                return self.follower.call(func, args, kwargs or {})
        else:
            if self.follower is not None:
                self.follower.forget_all()
            if func in WATCHED and handler and handler.follows_written_out and not _handing.back:
                self.watcher = self.watcher or Watcher(handler)
                if (out := self.watcher.call(func, args, kwargs or {})) is not None:
                    return out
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
    return _hand_back(builtin_sdpa, args, kwargs)


def _run_multi_head(handler: Handler, args: Any, kwargs: dict[str, Any]) -> Any:
    wants_weights = (
        args[_NEED_WEIGHTS] if len(args) > _NEED_WEIGHTS else kwargs.get("need_weights", True)
    )
    if wants_weights and not is_traced():
        shapes = tuple(_split_heads(x.shape, args[_HEADS]) for x in args[:3])
        if short := why_not_follow(handler.method, shapes[0], shapes[1][2], args[0].is_cpu):
            note_short(short, shapes, handler.caller, handler.method.tolerance)
            return _hand_back(_multi_head, args, kwargs)
    # torch takes a mode off the stack while it handles a call, which hides the attention inside.
    return run_with(handler, multi_head_body, args, kwargs)


def _hand_back(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a host's own attention, which no interceptor then catches."""
    if torch.compiler.is_compiling() or not mode_count():
        return function(*args, **kwargs)
    try:
        _handing.back = True
        return function(*args, **kwargs)
    finally:
        _handing.back = False


def active_handler() -> Handler | None:
    """That of the innermost watched module or `enabled` block, in compiled code too."""
    if not torch.compiler.is_compiling() and _handing.back:
        return None
    for index in range(mode_count() - 1, -1, -1):
        if type(mode := mode_at(index)) is Interceptor:
            return mode.handler
    return None


def _has_its_own_attention(x: Any) -> bool:
    if not isinstance(x, torch.Tensor):
        return False
    if torch.compiler.is_compiling() or type(x) in (torch.Tensor, torch.nn.Parameter, CachedTensor):
        return x.is_nested
    return not is_fake(x)


def _split_heads(shape: torch.Size, heads: int) -> tuple[int, ...]:
    return shape[1] if len(shape) == 3 else 1, heads, shape[0], shape[-1] // heads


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
    try:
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

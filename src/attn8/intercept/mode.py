"""Catches the attention that this thread computes."""

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attn8.cache.cached_tensor import CachedTensor
from attn8.dispatch.caller import Caller, Notices
from attn8.intercept.deferred import Deferred, computed
from attn8.intercept.encoders import (
    Layer,
    as_the_fused_layer_reads,
    calls_going_through,
    is_stock,
    reaches_torchs_forward,
    would_fuse,
)
from attn8.intercept.layout import as_sdpa_lays_it_out
from attn8.intercept.site import Site
from attn8.intercept.written.scores import Scores, mapped
from attn8.intercept.written.shadow import Shadow
from attn8.intercept.written.watcher import WATCHED, Watcher
from attn8.spec.checks import check_method, checked_tolerance
from attn8.torch_private import (
    builtin_sdpa,
    is_fake,
    is_traced,
    mode_at,
    mode_count,
    multi_head_body,
    multi_head_body_around,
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
    def __init__(self, site: Site) -> None:
        self.site: Site | None = site  # None once its time is over.
        self.watcher: Watcher | None = None  # Made at the first product.
        is_traced_whole = torch.compiler.is_compiling() and site.takes_written_out
        self.shadow = Shadow(site) if is_traced_whole else None

    def __torch_function__(
        self, func: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is builtin_sdpa or func is _multi_head:
            if self.site is not None and (torch.compiler.is_compiling() or not _handing.back):
                if self.shadow is not None:
                    self.shadow.forget_all()
                handle = _run_sdpa if func is builtin_sdpa else _run_multi_head
                return handle(self.site, args, kwargs or {})
        elif torch.compiler.is_compiling():
            if func is torch.Tensor.unflatten:
                func = torch.unflatten  # Called from a mode, the method is more than Dynamo traces.
            if self.shadow is not None:
                return self.shadow.call(func, args, kwargs or {})
        else:
            if self.shadow is not None:
                self.shadow.forget_all()
            site = self.site
            if func in WATCHED and site and site.takes_written_out and not _handing.back:
                self.watcher = self.watcher or Watcher(site)
                if (out := self.watcher.call(func, args, kwargs or {})) is not None:
                    return out
        return func(*args, **kwargs) if kwargs else func(*args)

    def stop(self) -> None:
        self.site = None
        if self.watcher is not None:
            self.watcher.stop()


def _run_sdpa(site: Site, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_compiling() and {Scores, Deferred} & {
        *map(type, (*args, *kwargs.values()))
    }:
        mapped(computed, args, kwargs)
    operands = (*args[:3], *[kwargs.get(name) for name in _OPERANDS[len(args) :]])
    if site.passes(*operands):
        pass
    elif any(_has_its_own_attention(x) for x in (*args, *kwargs.values())):
        site.decline(NO_SUBCLASSES, ((), (), ()))
    elif (out := site.attend(*args, **kwargs)) is not None:
        return as_sdpa_lays_it_out(out, operands, args, kwargs)
    return hand_back(builtin_sdpa, args, kwargs)


def _run_multi_head(site: Site, args: Any, kwargs: dict[str, Any]) -> Any:
    wants_weights = (
        args[_NEED_WEIGHTS] if len(args) > _NEED_WEIGHTS else kwargs.get("need_weights", True)
    )
    if wants_weights and not is_traced():
        shapes = tuple(_split_heads(x.shape, args[_HEADS]) for x in args[:3])
        if short := site.why_not_follow(shapes[0], shapes[1][2], args[0].is_cpu):
            site.note_short(short, shapes)
            return hand_back(_multi_head, args, kwargs)
    elif not is_traced() and functional.scaled_dot_product_attention is builtin_sdpa:
        # Watching the body's fifty other ops would cost as much as a small layer takes.
        body = multi_head_body_around(lambda *given, **options: _run_sdpa(site, given, options))
        return run_at(None, body, args, kwargs)
    # torch takes a mode off the stack while it handles a call, which hides the attention inside.
    return run_at(site, multi_head_body, args, kwargs)


def hand_back(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a host's own attention, which no interceptor then catches."""
    if torch.compiler.is_compiling() or not mode_count():
        return function(*args, **kwargs)
    try:
        _handing.back = True
        return function(*args, **kwargs)
    finally:
        _handing.back = False


def active_site() -> Site | None:
    """That of the innermost applied module or `enabled` block, in compiled code too."""
    for index in range(mode_count() - 1, -1, -1):
        if type(mode := mode_at(index)) is Interceptor:
            return mode.site
    return None


def module_site() -> Site | None:
    """That of the applied module which is running eagerly, if attention is watched for there."""
    if torch.compiler.is_compiling() or _handing.back or not mode_count():
        return None
    mode = mode_at(mode_count() - 1)
    site = mode.site if type(mode) is Interceptor else None
    return site if type(site) is Site and site.caller.name is not None else None


def _has_its_own_attention(x: Any) -> bool:
    if not isinstance(x, torch.Tensor):
        return False
    if torch.compiler.is_compiling() or type(x) in (torch.Tensor, torch.nn.Parameter, CachedTensor):
        return x.is_nested
    return not is_fake(x)


def _split_heads(shape: torch.Size, heads: int) -> tuple[int, ...]:
    return shape[1] if len(shape) == 3 else 1, heads, shape[0], shape[-1] // heads


def run_at(site: Site | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Sends the function's attention to the site. With None, nothing watches its ops.

    A mode costs on every op, so this one takes the place of the caller's instead of joining it.
    """
    if torch.compiler.is_compiling():
        if site is None:
            return function(*args, **kwargs)
        with Interceptor(site):
            return function(*args, **kwargs)
    before = _modes() if mode_count() else ()
    outer = before[-1] if before and type(before[-1]) is Interceptor else None
    if site is None and outer is None:
        return function(*args, **kwargs)
    own = None if site is None else Interceptor(site)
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
        _restore_modes(before, error)
        raise
    finally:
        if own is not None:
            own.stop()


def _modes() -> tuple[Any, ...]:
    return tuple(map(mode_at, range(mode_count())))


def _restore_modes(modes: tuple[Any, ...], error: BaseException) -> None:
    """Ctrl-C can strike anywhere, even while torch has taken a mode off the stack."""
    # A context manager that was cut short would put that mode back once the traceback is freed.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(contextlib) and frame.f_code.co_name.endswith("__"):
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()
    while mode_count():
        pop_mode()
    for mode in modes:
        push_mode(mode)


class _Lifted(threading.local):
    site: Site | None = (
        None  # Of the `enabled` block whose mode is off, for torch to choose a path.
    )


_lifted = _Lifted()


def _call_in_enabled_block(module: Any, *args: Any, **kwargs: Any) -> Any:
    """For torch.nn's encoders and their attention."""
    call = functools.partial(torch.nn.Module.__call__, module)
    if torch.compiler.is_compiling() or "_attn8" in vars(module):
        return call(*args, **kwargs)
    outer, mode = _lifted.site, mode_at(mode_count() - 1) if mode_count() else None
    site = mode.site if type(mode) is Interceptor else outer
    source: Any = args[0] if args else kwargs.get("src", kwargs.get("query"))
    if site is None:
        return call(*args, **kwargs)
    is_nested = isinstance(source, torch.Tensor) and source.is_nested
    if isinstance(module, Layer) and is_stock(module):
        if is_nested:
            rest = {name: x for name, x in kwargs.items() if name != "src"}
            items = [module(x[None], *args[1:], **rest)[0] for x in source.unbind()]
            return torch.nested.as_nested_tensor(items)
        return run_at(site, call, *as_the_fused_layer_reads(module, args, kwargs))
    if isinstance(module, Layer):
        torch_chooses = reaches_torchs_forward(type(module).forward) and would_fuse(module, source)
    else:
        torch_chooses = is_nested or getattr(module, "use_nested_tensor", False)
    try:
        _lifted.site = site
        return run_at(None if torch_chooses else site, call, args, kwargs)
    finally:
        _lifted.site = outer


@contextlib.contextmanager
def enabled(
    precision: str = "auto", *, backend: str | None = None, tolerance: float | None = None
) -> Iterator[None]:
    """Runs the attention of this thread through attn8: SDPA calls, and what is written out."""
    check_method(precision, backend)
    tolerance = checked_tolerance(tolerance, precision)
    if torch.compiler.is_compiling():
        with Interceptor(Site(precision, backend, _IN_COMPILED_BLOCKS, tolerance=tolerance)):
            yield
        return
    caller = Caller(None, Notices("this enabled() block"))
    own = Interceptor(Site(precision, backend, caller, tolerance=tolerance))
    before = _modes()
    try:
        push_mode(own)
        with calls_going_through(_call_in_enabled_block):
            yield
        pop_mode()
    except BaseException as error:
        # A block that is only collected ends at a time, and in a thread, that are not its own.
        others = tuple(mode for mode in _modes() if mode is not own)
        _restore_modes(others if isinstance(error, GeneratorExit) else before, error)
        raise
    finally:
        own.stop()


_IN_COMPILED_BLOCKS = Caller(None, Notices("an enabled() block"))

"""attn8.enabled"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from attn8.dispatch.caller import Caller, Notices
from attn8.hosts.patch import patch_of
from attn8.hosts.torch_nn import Layer, call_encoder_layer, call_multi_head
from attn8.intercept.handler import Handler
from attn8.intercept.mode import Interceptor, active_handler, modes, restore_modes, run_with
from attn8.spec.checks import check_method, checked_tolerance
from attn8.spec.method import Method
from attn8.torch_private import pop_mode, push_mode

_IN_COMPILED_BLOCKS = Caller(None, Notices("an enabled() block"))
_FUSING_CLASSES = (nn.TransformerEncoder, Layer, nn.MultiheadAttention)

_lock, _open_blocks = threading.RLock(), [0]  # The collector may end a block within another.


class _Suspended(threading.local):
    handler: Handler | None = None  # Of the block whose mode is off, for torch to choose a path.


_suspended = _Suspended()


@contextlib.contextmanager
def enabled(
    precision: str = "auto", *, backend: str | None = None, tolerance: float | None = None
) -> Iterator[None]:
    """Runs the attention of this thread through attn8: SDPA calls, and what is written out."""
    check_method(precision, backend)
    method = Method(precision, backend, checked_tolerance(tolerance, precision))
    if torch.compiler.is_compiling():
        with Interceptor(Handler(method, _IN_COMPILED_BLOCKS)):
            yield
        return
    own = Interceptor(Handler(method, Caller(None, Notices("this enabled() block"))))
    before = modes()
    try:
        push_mode(own)
        with _seeing_torchs_encoders():
            yield
        pop_mode()
    except BaseException as error:
        # A block that is only collected ends at a time, and in a thread, that are not its own.
        others = tuple(mode for mode in modes() if mode is not own)
        restore_modes(others if isinstance(error, GeneratorExit) else before, error)
        raise
    finally:
        own.stop()


@contextlib.contextmanager
def _seeing_torchs_encoders() -> Iterator[None]:
    """A function mode turns torch's fused paths off, and is not told which module is running."""
    try:
        with _lock:
            _open_blocks[0] += 1
            for cls in _FUSING_CLASSES:
                cls.__call__ = _call  # type: ignore[method-assign]
        yield
    finally:
        with _lock:
            _open_blocks[0] -= 1
            for cls in () if _open_blocks[0] else _FUSING_CLASSES:
                del cls.__call__


def _call(module: Any, *args: Any, **kwargs: Any) -> Any:
    call, outer = functools.partial(nn.Module.__call__, module), _suspended.handler
    is_left = torch.compiler.is_compiling() or patch_of(module) is not None
    if is_left or (handler := active_handler() or outer) is None:
        return call(*args, **kwargs)

    def watched(*given: Any, **options: Any) -> Any:
        return run_with(handler, call, given, options)

    try:
        _suspended.handler = handler
        if isinstance(module, Layer):
            return call_encoder_layer(module, handler, (call, watched, watched), args, kwargs)
        if isinstance(module, nn.MultiheadAttention):
            return call_multi_head(module, handler, call, args, kwargs)
        zeroes_padding = getattr(module, "use_nested_tensor", False)  # If it sees no mode.
        return run_with(None if zeroes_padding else handler, call, args, kwargs)
    finally:
        _suspended.handler = outer

"""Reaches the models, such as PixArt, that do not pass their options to ComfyUI's attention.

They call it by a global name. While a patched model runs, that name stands for a function which
adds the override, in this thread alone.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from attn8.hosts.comfyui.override import ATTENTION_MODULE, OVERRIDE, Function, Override
from attn8.intercept.handler import Handler

_NAMES = ("optimized_attention", "optimized_attention_masked")
_OPTIONS = 5  # The position of transformer_options among the arguments of apply_model.
_REPLACED = "a later node has replaced its attention override; put attn8's node last"
_UNREACHED = (
    "no attention reached it; the model, or an earlier node's override, computes attention itself"
)


class _Running(threading.local):
    override: Function | None = None


_running = _Running()
_lock = threading.Lock()
_users: dict[tuple[str, str], int] = {}  # Of each global that has been replaced.
_homes: "weakref.WeakKeyDictionary[nn.Module, set[str]]" = weakref.WeakKeyDictionary()


class Detour:
    """A wrapper around ComfyUI's apply_model."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        options = args[_OPTIONS] if len(args) > _OPTIONS else kwargs["transformer_options"]
        override, outer = options.get(OVERRIDE), _running.override
        try:
            _running.override = override
            with _replaced(_homes_of(executor.class_obj.diffusion_model)):
                out = executor(*args, **kwargs)
        finally:
            _running.override = outer
        if not self._handler.caller.notices.met_attention:
            self._handler.miss(_UNREACHED if isinstance(override, Override) else _REPLACED)
        return out


def _homes_of(network: nn.Module) -> set[str]:
    """The Python modules whose code the network runs."""
    if network not in _homes:
        kinds = {type(module) for module in network.modules()}
        _homes[network] = {base.__module__ for x in kinds for base in x.__mro__} | {
            ATTENTION_MODULE
        }
    return _homes[network]


@contextmanager
def _replaced(homes: set[str]) -> Iterator[None]:
    taken = []
    try:
        with _lock:
            for place in ((home, name) for home in homes & sys.modules.keys() for name in _NAMES):
                namespace = vars(sys.modules[place[0]])
                # Only ComfyUI's own wrapper has this attribute, and looks for an override.
                if hasattr(namespace.get(place[1]), "container_function"):
                    if not _users.get(place):
                        namespace[place[1]] = _adding_the_override(namespace[place[1]])
                    _users[place] = _users.get(place, 0) + 1
                    taken.append(place)
        yield
    finally:
        with _lock:
            for home, name in taken:
                _users[home, name] -= 1
                namespace = vars(sys.modules[home])
                if not _users[home, name]:
                    namespace[name] = getattr(namespace[name], "_attn8_own", namespace[name])


@functools.cache  # A compiled model would be compiled again for each new function.
def _adding_the_override(attention: Function) -> Function:
    @functools.wraps(attention)
    def with_the_override(*args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("transformer_options") or {}
        if OVERRIDE not in options and _running.override is not None:
            kwargs["transformer_options"] = options | {OVERRIDE: _running.override}
        return attention(*args, **kwargs)

    vars(with_the_override)["_attn8_own"] = attention
    return with_the_override

"""Meets each attention call of a transformers model where the model asks for its function.

Importing this hooks that lookup. It changes nothing for a module without a handler, and it is the
one place that knows a model's own eager function.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

from attn8.cache.cached_tensor import CachedTensor
from attn8.dispatch.caller import Caller, Notices, this_thread
from attn8.hosts.patch import handler_of
from attn8.hosts.transformers.eager import run_eager
from attn8.intercept.gate import leaves_to_host
from attn8.intercept.handler import Handler
from attn8.intercept.mode import run_with
from attn8.spec.method import Method
from attn8.torch_private import mode_count

NAME = "attn8"
CHECKED = "_attn8_checked"  # On the copy of a module whose block is being checked: its attention.
# A config keeps one of these only if it was edited by hand. No check has then run, so the model
# gets what all models take: eager's masks and eager's meaning.
_unchecked_names: list[str] = []
_OF_UNCHECKED_NAMES = Handler(Method(), Caller(None, Notices(f'a model on "{NAME}"')))
# Tensors that models hand on to every attention function, and that eager ones rightly ignore.
_BOOKKEEPING = {
    *("position_ids", "cache_position", "labels", "s_aux", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("query", "key", "value", "attention_mask", "position_bias", "sinks"),
}

_look_up = AttentionInterface.get_interface


def _get_interface(self: Any, attn_implementation: Any, default: Any) -> Any:
    is_unchecked = attn_implementation in _unchecked_names
    host = default if is_unchecked else _look_up(self, attn_implementation, default)
    return functools.partial(route, attn_implementation, host, host is default)


def route(
    name: str, host: Callable[..., Any], is_eager: bool, /, module: Any, *args: Any, **kwargs: Any
) -> Any:
    handler = handler_of(module)
    if handler is None and (checked := getattr(module, "__dict__", {}).get(CHECKED)):
        return checked(host, module, args, kwargs)
    if len(args) == 4 and type(args[1]) is CachedTensor:
        args[1].reading.queries = args[0], kwargs.get("scaling")
    if name in _unchecked_names:
        _refuse_unknown_tensors(kwargs, _BOOKKEEPING)
        handler = handler or _OF_UNCHECKED_NAMES
    if handler is None:
        return host(module, *args, **kwargs)
    operands = args[:3]
    if len(operands) < 3:
        operands += tuple(kwargs.get(x) for x in ("query", "key", "value")[len(args) :])
    if leaves_to_host(handler, *operands):
        if is_dynamo_compiling() or not mode_count():
            return host(module, *args, **kwargs)
        return run_with(None, host, (module, *args), kwargs)
    if is_eager:
        return run_eager(handler, host, module, args, kwargs)
    if "flash" in name or "flex" in name or name == "paged|eager":
        handler.miss(
            f'the model runs on "{name}"; load it with attn_implementation="sdpa"', operands
        )
        return host(module, *args, **kwargs)
    if torch.compiler.is_compiling():
        return run_with(handler, host, (module, *args), kwargs)
    calls = this_thread.calls
    result = run_with(handler, host, (module, *args), kwargs)
    if this_thread.calls == calls:
        handler.miss(f'the function behind "{name}" does not call torch\'s SDPA', operands)
    return result


def _refuse_unknown_tensors(kwargs: dict[str, Any], known: set[str]) -> None:
    for keyword, x in kwargs.items():
        if isinstance(x, torch.Tensor) and keyword not in known:
            raise ValueError(
                f"attn8 does not know the keyword {keyword!r} that this model passes to attention. "
                f'Do not write "{NAME}" into a config; call model.set_attn_implementation("{NAME}")'
            )


def _indexed_by_name(module: Any, *args: Any, **kwargs: Any) -> Any:
    """For code that indexes the registry itself, and so shows no function of its own."""
    _refuse_unknown_tensors(kwargs, _BOOKKEEPING - {"s_aux", "sinks"})
    handler = handler_of(module) or _OF_UNCHECKED_NAMES
    return run_with(handler, sdpa_attention_forward, (module, *args), kwargs)


def register(name: str) -> None:
    if name not in _unchecked_names:
        _unchecked_names.append(name)
        AttentionInterface.register(name, _indexed_by_name)
        AttentionMaskInterface.register(name, eager_mask)


AttentionInterface.get_interface = _get_interface  # type: ignore[method-assign]
register(NAME)

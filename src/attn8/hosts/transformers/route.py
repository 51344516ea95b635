"""Meets each attention call of a transformers model where the model asks for its function.

Importing this hooks that lookup. It changes nothing for a module without a site, and it is the
one place that knows a model's own eager function.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

from attn8.cache.cached_tensor import CachedTensor
from attn8.dispatch.caller import Caller, Notices
from attn8.hosts.transformers.eager import run_eager
from attn8.intercept.mode import run_at
from attn8.intercept.site import Site, this_thread
from attn8.intercept.wrap import site_of
from attn8.torch_private import mode_count

NAME = "attn8"
# A config keeps one of these only if it was edited by hand, or stored by the first release. No
# check has then run, so the model gets what all models take: eager's masks and eager's meaning.
_LEFTOVER_NAMES = (NAME, "attn8_eager")
_LEFTOVER_SITE = Site(caller=Caller(None, Notices(f'a model on "{NAME}"')))
# Tensors that models hand on to every attention function, and that eager ones rightly ignore.
_BOOKKEEPING = {
    *("position_ids", "cache_position", "labels", "s_aux", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("query", "key", "value", "attention_mask", "position_bias", "sinks"),
}
# For a single query, transformers' SDPA function reads only the first two of these.
_STEP_KEYWORDS = {"dropout", "scaling", "is_causal", "sliding_window", "position_ids", "use_cache"}

_look_up = AttentionInterface.get_interface


def _get_interface(self: Any, attn_implementation: Any, default: Any) -> Any:
    is_leftover = attn_implementation in _LEFTOVER_NAMES
    host = default if is_leftover else _look_up(self, attn_implementation, default)
    return functools.partial(route, attn_implementation, host, host is default)


def route(
    name: str, host: Callable[..., Any], is_eager: bool, /, module: Any, *args: Any, **kwargs: Any
) -> Any:
    site = site_of(module) if isinstance(module, Module) else None
    if len(args) == 4 and type(args[1]) is CachedTensor:
        args[1].reading.queries = args[0], kwargs.get("scaling")
        if host is sdpa_attention_forward and (out := _step(site, args, kwargs)) is not None:
            return out, None
    if name in _LEFTOVER_NAMES:
        _refuse_unknown_tensors(kwargs, _BOOKKEEPING)
        site = site or (_LEFTOVER_SITE if name == NAME else None)
    if site is None:
        return host(module, *args, **kwargs)
    operands = args[:3]
    if len(operands) < 3:
        operands += tuple(kwargs.get(x) for x in ("query", "key", "value")[len(args) :])
    if site.passes(*operands):
        if is_dynamo_compiling() or not mode_count():
            return host(module, *args, **kwargs)
        return run_at(None, host, (module, *args), kwargs)
    if is_eager:
        return run_eager(site, host, module, args, kwargs)
    if "flash" in name or "flex" in name or name == "paged|eager":
        site.miss(f'the model runs on "{name}"; load it with attn_implementation="sdpa"', operands)
        return host(module, *args, **kwargs)
    if torch.compiler.is_compiling():
        return run_at(site, host, (module, *args), kwargs)
    calls = this_thread.calls
    result = run_at(site, host, (module, *args), kwargs)
    if this_thread.calls == calls:
        site.miss(f'the function behind "{name}" does not call torch\'s SDPA', operands)
    return result


def _step(site: Site | None, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """One token on an Attn8Cache. The way through SDPA would cost 2% of a small model's step."""
    query, key, value, mask = args
    if (
        not kwargs.keys() <= _STEP_KEYWORDS
        or kwargs.get("dropout")
        or query.shape[2:-1] != (1,)
        or not key.pairs_with(query, value)
        or (site is not None and (site.precision != "auto" or site.backend is not None))
    ):
        return None
    out = key.reading.step(query, mask, kwargs.get("scaling"), True, site and site.caller)
    return None if out is None else out.transpose(1, 2)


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
    site = site_of(module) or _LEFTOVER_SITE
    return run_at(site, sdpa_attention_forward, (module, *args), kwargs)


AttentionInterface.get_interface = _get_interface  # type: ignore[method-assign]
for _name in _LEFTOVER_NAMES:
    AttentionInterface.register(_name, _indexed_by_name)
    AttentionMaskInterface.register(_name, eager_mask)

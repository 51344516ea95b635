"""Lets fused blocks skip a batch's padding where the model's caller cannot see it.

Skipped tokens give NaN, so whatever has depended on one shows in the result. The call then runs
again in full, and that kind of call skips no more.
"""

import copy
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache

from attn8.blocks.guards import CONSTANTS
from attn8.blocks.run import padding
from attn8.hosts.patch import Target, has_own_forward
from attn8.hosts.transformers import growing
from attn8.hosts.transformers.blocks import is_a_collector
from attn8.torch_private import FORWARD_HOOKS, global_forward_hooks

_FEWEST_PADDED = 16  # Fewer do not repay looking at every module.
_LIBRARIES = ("attn8", "kernels", "peft", "sentence_transformers", "torch", "transformers")
_HEADS = ("ForSequenceClassification", "ForMultipleChoice")
_ASKING_FOR_MORE = ("output_hidden_states", "output_attentions")
_MOST_FRAMES = 40


class _Use(NamedTuple):
    """What the caller does with the result."""

    name: str
    whole: nn.Module  # All the modules that get to see it.
    sees_cache: bool = False
    pools: bool = False  # Whether it reads only those hidden states that the mask leaves.


def run(target: Target, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`call` runs the model on these arguments."""
    ids, mask = (*args, kwargs.get("input_ids"))[0], (*args[1:], kwargs.get("attention_mask"))[0]
    if not (type(ids) is type(mask) is Tensor and mask.is_cpu and ids.shape == mask.shape):
        return call()
    if mask.numel() < _FEWEST_PADDED or mask.numel() - int(mask.count_nonzero()) < _FEWEST_PADDED:
        return call()
    use, failed = _use_of(model := target.module()), target.state.setdefault("seen padding", set())
    given = [x for x in (*args, *kwargs.values()) if type(x) not in (Tensor, *CONSTANTS)]
    if use is None or use.name in failed or padding.is_unseen or not _is_unwatched(use.whole):
        return call()
    if any(kwargs.get(x) or getattr(model.config, x, False) for x in _ASKING_FOR_MORE):
        return call()
    if given and not (use.name == "generate" and all(map(_is_an_empty_cache, given))):
        return call()
    layers = [[*map(copy.copy, cache.layers)] for cache in given]
    calls, padding.is_unseen = padding.calls, True
    try:
        result = call()
        is_in_buffers = all(growing.held_by(x) for cache in given for x in cache.layers)
        if padding.calls == calls or (is_in_buffers and _shows_no_padding(result, mask, use)):
            return result
    except Exception:
        if padding.calls == calls:
            raise
    finally:
        padding.is_unseen = False
    for cache, empty in zip(given, layers, strict=True):
        cache.layers[:] = empty
    result = call()
    if all(map(_is_finite, _fields(result).values())):  # Or else the request was to blame.
        failed.add(use.name)
    return result


def _use_of(model: nn.Module) -> _Use | None:
    """By the functions that have led to this call, as long as they are the libraries' own."""
    frame: Any = sys._getframe()
    homes = _homes()
    for _ in range(_MOST_FRAMES):
        if frame is None or not frame.f_code.co_filename.startswith(homes):
            break
        home, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if home == "transformers.generation.utils" and name == "_prefill":
            own = frame.f_locals
            settings, caches = own.get("generation_config"), own.get("model_kwargs", {}).values()
            is_kept = any(getattr(x, "_is_user_defined", False) for x in caches)
            is_returned = getattr(settings, "return_dict_in_generate", True)
            return None if is_kept or is_returned else _Use("generate", model)
        if home.startswith("sentence_transformers.") and name in (
            "_inference",
            "encode",
            "predict",
        ):
            return _use_by_sentence_transformers(frame.f_locals, name, model)
        frame = frame.f_back
    return _Use("head", model, sees_cache=True) if type(model).__name__.endswith(_HEADS) else None


def _use_by_sentence_transformers(variables: Any, name: str, model: nn.Module) -> _Use | None:
    whole = variables.get("self")
    if not isinstance(whole, nn.Sequential) or variables.get("output_value", name) is None:
        return None
    first, *others = whole.children()
    if type(first).__name__ != "Transformer" or all(x is not model for x in first.modules()):
        return None
    kinds = [type(x).__name__ for x in others]
    pools = kinds[:1] == ["Pooling"] and {*kinds} <= {"Pooling", "Dense", "Normalize"}
    return _Use("encode", whole, pools=pools)


def _homes() -> tuple[str, ...]:
    modules = filter(None, map(sys.modules.get, _LIBRARIES))
    return tuple(f"{Path(str(x.__file__)).parent}{os.sep}" for x in modules)


def _is_unwatched(whole: nn.Module) -> bool:
    """Whether only the libraries' own code gets to see what its modules compute."""
    modules, homes = [*whole.modules()], _homes()
    if any(global_forward_hooks) or any(map(has_own_forward, modules)):
        return False
    hooks = (x for module in modules for name in FORWARD_HOOKS for x in vars(module)[name].values())
    if not all(map(is_a_collector, hooks)):
        return False
    if torch.is_grad_enabled() and any(x.requires_grad for x in whole.parameters()):
        return False
    return all(
        kind.__module__.partition(".")[0] in _LIBRARIES
        and getattr(getattr(kind.forward, "__code__", None), "co_filename", "").startswith(homes)
        for kind in set[Any](map(type, modules))
    )


def _is_an_empty_cache(x: Any) -> bool:
    return type(x) is DynamicCache and all(map(growing.is_empty, x.layers))


def _fields(result: Any) -> dict[Any, Any]:
    if isinstance(result, Mapping):
        return dict(result)
    return dict(enumerate(result if isinstance(result, tuple) else [result]))


def _is_finite(x: Any) -> bool:
    return not isinstance(x, Tensor) or bool(x.isfinite().all())


def _shows_no_padding(result: Any, mask: Tensor, use: _Use) -> bool:
    """The hidden states that pooling will weigh with zero become zeros."""
    fields = _fields(result)
    if use.pools and type(hidden := fields.pop("last_hidden_state", None)) is Tensor:
        are_skipped = hidden.sum(-1).isnan()
        if are_skipped.shape != mask.shape or (are_skipped & mask.bool()).any():
            return False
        hidden.masked_fill_(are_skipped[..., None], 0)
    return all(
        _is_finite(x) if type(x) is Tensor else isinstance(x, Cache) and not use.sees_cache
        for x in fields.values()
    )

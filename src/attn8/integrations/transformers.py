"""Registers ``attn_implementation="attn8"`` with transformers, on import.

Models on "sdpa" need none of this: `apply` catches their calls. It moves a model on "eager", as
those with a soft cap or sinks are, to a second name whose masks are eager's own.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask, sdpa_mask

from attn8.integrations.intercept import Site
from attn8.integrations.transformers_cache import Attn8Cache
from attn8.integrations.wrap import site_of

__all__ = ["Attn8Cache"]

_EAGER_NAME = "attn8_eager"
_DEFAULT_SITE = Site()
_UNDERSTOOD = {
    *("module", "query", "key", "value", "attention_mask"),
    *("dropout", "scaling", "softcap", "position_bias", "kwargs"),
}


def _attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    options: dict[str, Any],
) -> tuple[torch.Tensor, None]:
    """The mask already holds any sliding window; the other options are the model's forward's."""
    if mask is not None and mask.shape[-1] > key.shape[2]:
        mask = mask[..., : key.shape[2]]
    if (bias := options.get("position_bias")) is not None:
        if mask is None:
            mask = bias
        else:
            mask = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    extras = {"softcap": options.get("softcap"), "sinks": options.get("s_aux")}
    out = (site_of(module) or _DEFAULT_SITE).attend(
        query, key, value, mask, float(options.get("dropout", 0.0)), is_causal,
        options.get("scaling"), True,
        **{name: x for name, x in extras.items() if x is not None},
    )  # fmt: skip
    return out.transpose(1, 2).contiguous(), None


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if _wants_weights(module, options):
        raise ValueError('attn8 returns no attention weights; use attn_implementation="eager"')
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    # A mask is left out only where causality from the top left says it all.
    is_causal = bool(causal and attention_mask is None and query.shape[2] > 1)
    return _attend(module, query, key, value, attention_mask, is_causal, options)


def _in_place_of_eager(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> Any:
    eager = _eager_function(type(module))
    site = site_of(module)
    if site is None:
        return eager(module, query, key, value, attention_mask, **options)
    takes = _parameters(type(module))
    if _wants_weights(module, options) or not _UNDERSTOOD.issuperset(takes):
        reason = "the model's own attention returns weights or takes options that attn8 lacks"
        site.decline(reason, [tuple(x.shape) for x in (query, key, value)])
        return eager(module, query, key, value, attention_mask, **options)
    # What the model's own function ignores must stay ignored.
    used = {name: x for name, x in options.items() if name in takes or name == "s_aux"}
    return _attend(module, query, key, value, attention_mask, False, used)


def _wants_weights(module: nn.Module, options: dict[str, Any]) -> bool:
    default = getattr(getattr(module, "config", None), "output_attentions", False)
    return bool(options.get("output_attentions", default))


def _eager_function(layer_class: type) -> Any:
    for base in layer_class.__mro__:
        if function := getattr(sys.modules[base.__module__], "eager_attention_forward", None):
            return function
    raise LookupError(f"{layer_class.__name__} has no eager attention function")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _parameters(layer_class: type) -> tuple[str, ...]:
    return _cached_parameters(layer_class)


@functools.cache
def _cached_parameters(layer_class: type) -> tuple[str, ...]:
    return tuple(inspect.signature(_eager_function(layer_class)).parameters)


def _can_switch(model: nn.Module) -> bool:
    """A model that runs on another kernel too has put all that its attention does in arguments."""
    return (
        isinstance(model, PreTrainedModel)
        and model.config._attn_implementation == "eager"
        and (model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn)
        and any(
            hasattr(sys.modules.get(base.__module__), "eager_attention_forward")
            for base in type(model).__mro__
        )
    )


def switch_eager_models(modules: Iterable[nn.Module]) -> None:
    """Gives the models configs of their own, since others may share the present ones."""
    modules = list(modules)
    models: list[Any] = [module for module in modules if _can_switch(module)]
    copies: dict[int, Any] = {}
    for model in models:
        copy.deepcopy(model.config, copies)._attn_implementation_internal = _EAGER_NAME
    for module in modules:
        config = vars(module).get("config")
        if config is not None and id(config) in copies:
            vars(module).update(config=copies[id(config)], _attn8_config=config)


def restore_config(module: nn.Module) -> None:
    original, current = vars(module).pop("_attn8_config"), vars(module)["config"]
    # Keeps what was set on the config in the meantime.
    for name, setting in vars(current).items():
        if name not in type(current).sub_configs and not (
            isinstance(setting, str) and setting == _EAGER_NAME
        ):
            vars(original)[name] = setting
    vars(module)["config"] = original


AttentionInterface.register("attn8", _attention)
AttentionMaskInterface.register("attn8", sdpa_mask)
AttentionInterface.register(_EAGER_NAME, _in_place_of_eager)
AttentionMaskInterface.register(_EAGER_NAME, eager_mask)

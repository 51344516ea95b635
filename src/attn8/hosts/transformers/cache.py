"""A transformers Cache that holds the keys and values of full attention in few bits."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from attn8.cache.kv_cache import check_bits
from attn8.hosts.transformers.cache_layers import PagedLayer, bytes_of, own_layer

_NEEDS_CONFIG = (
    "this model has layers that are not plain attention; pass Attn8Cache(config=model.config)"
)
_NEEDS_BOTH_SIDES = (
    "an encoder-decoder model needs a cache for each side; pass "
    "EncoderDecoderCache(Attn8Cache(config=model.config), Attn8Cache(config=model.config))"
)
# Models call these only for layers that a cache must have been told of.
_OF_OTHER_LAYERS = (
    *("get_conv_state", "update_conv_state", "get_recurrent_state", "update_recurrent_state"),
    *("has_previous_state", "increase_count", "get_compression_tail", "update_compressed_states"),
)


class Attn8Cache(DynamicCache):
    """Pass one to a model as ``cache``.

    Args:
        config: The model's. Without it, every layer is taken for full attention.
        bits: 8 or 4.
    """

    _fits_its_model = False

    def __init__(self, config: PreTrainedConfig | None = None, bits: int = 8) -> None:
        check_bits(bits)
        if config is not None and not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config is a {type(config).__name__}; pass model.config")
        super().__init__(config=config)
        if not self.layers:
            self.layer_class_to_replicate = functools.partial(PagedLayer, bits)  # type: ignore[assignment]
            return
        self.layers = [own_layer(layer, bits) for layer in self.layers]
        if not any(isinstance(layer, PagedLayer) for layer in self.layers):
            warnings.warn(
                "Attn8Cache quantizes nothing in this model, which has no layer of plain full "
                "attention",
                stacklevel=2,
            )

    def __copy__(self) -> "Attn8Cache":
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self), layers=copy.deepcopy(self.layers))
        return twin

    @property
    def nbytes(self) -> int:
        """The memory of all its layers, quantized or not."""
        return sum(map(bytes_of, self.layers))

    def update(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._fits_its_model:
            self._check_the_calling_model()
        return super().update(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _check_the_calling_model(self) -> None:
        """A model never shows itself to its cache, and runs on with one that does not fit."""
        configs, is_one_side = [], False
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if isinstance(owner := frame.f_locals.get("self"), torch.nn.Module):
                is_one_side |= any(map(self._is_side_of, frame.f_locals.values()))
                configs += [owner.config] if isinstance(owner, PreTrainedModel) else []
        if not is_one_side and any(getattr(x, "is_encoder_decoder", False) for x in configs):
            raise ValueError(_NEEDS_BOTH_SIDES)
        if configs and self.layer_class_to_replicate and not _has_only_attention(configs[0]):
            raise ValueError(_NEEDS_CONFIG)
        self._fits_its_model = bool(configs)

    def _is_side_of(self, x: Any) -> bool:
        return isinstance(x, EncoderDecoderCache) and (
            self is x.self_attention_cache or self is x.cross_attention_cache
        )


def _has_only_attention(config: PreTrainedConfig) -> bool:
    try:
        kinds = [type(layer) for layer in DynamicCache(config=config).layers]
    except (AttributeError, KeyError):
        return True  # transformers itself gives this model a cache without a config.
    # The first layer's length stands for that of all, so it must hold tokens.
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    return set(kinds[:1]) <= {*plain} and set(kinds) <= {*plain, DummyLayer}


def _needing_config(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(self: Attn8Cache, *args: Any, **kwargs: Any) -> Any:
        if self.layer_class_to_replicate is not None:
            raise ValueError(_NEEDS_CONFIG)
        return method(self, *args, **kwargs)

    return checked


for _name in _OF_OTHER_LAYERS:
    if hasattr(DynamicCache, _name):
        setattr(Attn8Cache, _name, _needing_config(getattr(DynamicCache, _name)))

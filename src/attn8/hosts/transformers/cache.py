"""A transformers Cache that holds the keys and values of full attention in few bits."""

import copy
import copyreg
import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, cache_utils
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from attn8.cache.kv_cache import check_bits
from attn8.hosts.transformers.cache_layers import (
    PagedHybridLayer,
    PagedLayer,
    WindowLayer,
    bytes_of,
    own_layer,
)
from attn8.stored import load, reduced
from attn8.stored.formats import stamped

_NEEDS_CONFIG = (
    "this model has layers that are not full attention; pass Attn8Cache(config=model.config)"
)
_NEEDS_BOTH_SIDES = (
    "an encoder-decoder model needs a cache for each side; pass "
    "EncoderDecoderCache(Attn8Cache(config=model.config), Attn8Cache(config=model.config))"
)
_EMPTY_LAYERS = {x for x in [getattr(cache_utils, "DummyLayer", None)] if x}  # Not in 5.17.
_MASK_MAKERS = {f"create_{x}causal_mask" for x in ("", "sliding_window_", "chunked_")}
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

    _bits = 8
    _fits_its_model = False
    _unmasked_window: int | None = None  # That the model expects its cache to enforce.

    def __init__(
        self, config: PreTrainedConfig | None = None, bits: int = 8, *, offloading: bool = False
    ) -> None:
        check_bits(bits)
        if offloading:  # Models that build a cache anew from its class pass this.
            raise ValueError("Attn8Cache cannot offload; leave offloading off")
        self._bits = bits
        if config is not None and not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config is a {type(config).__name__}; pass model.config")
        super().__init__(config=config)
        if not self.layers:
            part = {"part": "paged", "bits": bits}
            self.layer_class_to_replicate = functools.partial(load, stamped("cache part", part))  # type: ignore[assignment]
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

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int,
        *args: Any, **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
        if not self._fits_its_model:
            self._fit_the_calling_model()
        if self._unmasked_window and self.get_seq_length(layer_idx) >= self._unmasked_window:
            raise ValueError(_NEEDS_CONFIG)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _fit_the_calling_model(self) -> None:
        """A model runs on with a cache that does not fit it, and is then silently wrong."""
        models, pairs = _callers()
        if any(self is pair.cross_attention_cache for pair in pairs):
            # The config's windows are the decoder's own. It sees all of the encoder's tokens.
            self.layers = [
                PagedLayer(self._bits) if type(x) is WindowLayer and not x.is_initialized else x
                for x in self.layers
            ]
        elif models:
            is_one_side = any(self is pair.self_attention_cache for pair in pairs)
            if not is_one_side and any(getattr(x.config, "is_encoder_decoder", 0) for x in models):
                raise ValueError(_NEEDS_BOTH_SIDES)
            if self.layer_class_to_replicate is not None:
                self._unmasked_window = _check_for_full_attention(models[0])
        self._fits_its_model = bool(models)


def _callers() -> tuple[list[PreTrainedModel], list[EncoderDecoderCache]]:
    """The running models, innermost first, and their caches. None shows itself to a cache."""
    held: list[Any] = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if "self" in frame.f_code.co_varnames[:1]:
            own = frame.f_locals
            held += own.values() if isinstance(own.get("self"), torch.nn.Module) else []
    models = [x for x in held if isinstance(x, PreTrainedModel)]
    return models, [x for x in held if isinstance(x, EncoderDecoderCache)]


def _check_for_full_attention(model: PreTrainedModel) -> int | None:
    """Refuses layers that hold other state. Returns a window that the model's masks leave out."""
    try:
        layers = DynamicCache(config=model.config).layers
    except (AttributeError, KeyError):
        return None  # transformers itself gives this model a cache without a config.
    kinds, plain = list(map(type, layers)), {DynamicLayer, DynamicSlidingWindowLayer}
    # The first layer's length stands for that of all, so it must hold tokens.
    if not (set(kinds[:1]) <= plain and set(kinds) <= plain | _EMPTY_LAYERS):
        raise ValueError(_NEEDS_CONFIG)
    masks = _MASK_MAKERS & vars(sys.modules.get(type(model).__module__, sys)).keys()
    windows = [x.sliding_window for x in layers if isinstance(x, DynamicSlidingWindowLayer)]
    return min(windows) if windows and masks == {"create_causal_mask"} else None


def _needing_config(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(self: Attn8Cache, *args: Any, **kwargs: Any) -> Any:
        if self.layer_class_to_replicate is not None:
            raise ValueError(_NEEDS_CONFIG)
        return method(self, *args, **kwargs)

    return checked


# By the names that pickles know them by.
PARTS: dict[str, Any] = {
    "whole": Attn8Cache,
    "paged": PagedLayer,
    "hybrid": PagedHybridLayer,
    "window": WindowLayer,
}


def _reduce(name: str, part: Any) -> tuple[Any, ...]:
    return *reduced("cache part", {"part": name}), vars(part)


for _name, _class in PARTS.items():
    copyreg.pickle(_class, functools.partial(_reduce, _name))
for _name in _OF_OTHER_LAYERS:
    if hasattr(DynamicCache, _name):
        setattr(Attn8Cache, _name, _needing_config(getattr(DynamicCache, _name)))

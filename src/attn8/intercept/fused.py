"""Tells which calls of torch.nn's attention modules are too short to leave their fused path for."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from attn8.intercept.site import Site
from attn8.torch_private import is_traced

_ATTENTION_CODE, _LAYER_CODE = vars(nn.modules.activation), vars(nn.modules.transformer)
_NEED_WEIGHTS = 4  # Its position among the arguments of MultiheadAttention.
_PLAIN = (Tensor, nn.Parameter)


class ShortCall(NamedTuple):
    site: Site
    reason: str
    shapes: tuple[tuple[int, ...], ...]


def short_call(forward: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> ShortCall | None:
    """The attention that this forward is about to run, if it is torch's own and cannot gain."""
    code = getattr(forward, "__globals__", None)
    if code is _ATTENTION_CODE:
        query = args[0] if args else kwargs.get("query")
        key = args[1] if len(args) > 1 else kwargs.get("key")
        has_position = len(args) > _NEED_WEIGHTS
        wants_weights = args[_NEED_WEIGHTS] if has_position else kwargs.get("need_weights", True)
        return _short_attention(module, query, key, wants_weights)
    if code is not _LAYER_CODE:
        return None
    # The fused layer would pass over linear layers that run in 8 bits.
    if "_attn8" in vars(module.linear1) or "_attn8" in vars(module.linear2):
        return None
    source = args[0] if args else kwargs.get("src")
    return _short_attention(module.self_attn, source, source, False)


def _short_attention(attention: Any, query: Any, key: Any, wants_weights: bool) -> ShortCall | None:
    wrapping = vars(attention).get("_attn8")
    # Other kinds of site measure every call.
    if wrapping is None or not wrapping.is_multi_head or type(wrapping.site) is not Site:
        return None
    if type(query) not in _PLAIN or type(key) not in _PLAIN or is_traced():
        return None
    query_shape = _by_heads(attention, query)
    key_shape = query_shape if key is query else _by_heads(attention, key)
    if not (query_shape and key_shape):
        return None
    site: Site = wrapping.site
    why_not = site.why_not_follow if wants_weights else site.why_not_unfuse
    reason = why_not(query_shape, key_shape[2], query.is_cpu)
    return ShortCall(site, reason, (query_shape, key_shape, key_shape)) if reason else None


def _by_heads(attention: nn.MultiheadAttention, x: Tensor) -> tuple[int, ...]:
    """Empty for a rank that torch refuses. A nested tensor would run item by item."""
    if x.is_nested:
        batch, tokens = 1, max(map(len, x.unbind()), default=0)
    elif len(shape := x.shape) == 3:
        batch, tokens = shape[:2] if attention.batch_first else shape[1::-1]
    elif len(shape) == 2:
        batch, tokens = 1, shape[0]
    else:
        return ()
    return batch, attention.num_heads, tokens, attention.head_dim

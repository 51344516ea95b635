"""Tells which calls of torch.nn's attention modules are too short to leave their fused path for."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from attn8.backends.cpu import NO_KERNELS
from attn8.dispatch.record import BY_CHOICE
from attn8.intercept.gate import why_short_to_unfuse
from attn8.intercept.site import Site
from attn8.torch_private import children_by_name

# Its site, the reason, and the shapes of its operands.
ShortCall = tuple[Site, str, tuple[tuple[int, ...], ...]]

_ATTENTION_CODE, _LAYER_CODE = vars(nn.modules.activation), vars(nn.modules.transformer)
_NEED_WEIGHTS = 4  # Its position among the arguments of MultiheadAttention.
_PLAIN = (Tensor, nn.Parameter)


def short_call(forward: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> ShortCall | None:
    """The attention that this forward is about to run, if it is torch's own and cannot gain."""
    code = getattr(forward, "__globals__", None)
    if code is _ATTENTION_CODE:
        query: Any = args[0] if args else kwargs.get("query")
        key: Any = args[1] if len(args) > 1 else kwargs.get("key")
        has_position = len(args) > _NEED_WEIGHTS
        wants_weights = args[_NEED_WEIGHTS] if has_position else kwargs.get("need_weights", True)
    elif code is _LAYER_CODE:
        parts = children_by_name(module)
        for name in ("linear1", "linear2"):  # The fused layer would not run them in 8 bits.
            linear = getattr(parts.get(name), "__dict__", {}).get("_attn8")
            if linear is not None and linear.transposed is not None:
                return None
        query = key = args[0] if args else kwargs.get("src")
        module, wants_weights = parts.get("self_attn"), False
    else:
        return None
    wrapping = getattr(module, "_attn8", None)
    site = wrapping.site if wrapping is not None and wrapping.is_multi_head else None
    # Other kinds of site measure every call.
    if type(site) is not Site or type(query) not in _PLAIN or type(key) not in _PLAIN:
        return None
    queries = () if is_dynamo_compiling() else _by_heads(module, query)
    keys = queries if key is query or not queries else _by_heads(module, key)
    if not keys:
        return None
    is_cpu, precision = query.is_cpu, site.precision
    if precision == "exact":
        return site, BY_CHOICE, (queries, keys, keys)
    if NO_KERNELS and is_cpu:
        site.caller.warn(NO_KERNELS)
    reason = why_short_to_unfuse(
        queries, keys[2], bool(wants_weights), is_cpu, precision, site.backend
    )
    return (site, reason, (queries, keys, keys)) if reason else None


def _by_heads(attention: nn.MultiheadAttention, x: Tensor) -> tuple[int, ...]:
    """Empty for a rank that torch refuses, and for sizes that are being traced."""
    if x.is_nested:  # It would run item by item.
        batch, tokens = 1, max(map(len, x.unbind()), default=0)
    elif len(shape := x.shape) == 3:
        batch, tokens = (shape[0], shape[1]) if attention.batch_first else (shape[1], shape[0])
    elif len(shape) == 2:
        batch, tokens = 1, shape[0]
    else:
        return ()
    is_fixed = type(batch) is type(tokens) is int
    return (batch, attention.num_heads, tokens, attention.head_dim) if is_fixed else ()

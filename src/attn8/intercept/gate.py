"""When attention is too short to repay catching it, going by shapes alone.

Short calls ask with cold caches, where each Python function costs microseconds.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attn8.backends.cpu import NO_KERNELS
from attn8.dispatch.decide import TOO_FEW_QUERIES, tracing_reason, why_short
from attn8.dispatch.record import BY_CHOICE, note_short
from attn8.intercept.handler import Handler
from attn8.spec.method import Method
from attn8.torch_private import is_traced

# Following the operations takes about a millisecond, so the least that pays is this many times
# that of an SDPA call. The GPU's figure is a guess from its peak rate.
_HANDICAP_ON_CPU, _HANDICAP_ON_GPU = 16, 1024
# What a query saves on this many keys is spent on quantizing it.
_UNPAID_KEYS = 96
# Leaving torch's fused attention takes half as long as following, but copies each token more often.
_UNPAID_KEYS_UNFUSED = 128
_FEWEST_WATCHED_NUMBERS = 1 << 15
_NARROWEST_HEAD = 16
_UNDERSTOOD = (Tensor, type(None), int, float, str)


def leaves_to_host(handler: Handler, query: Any, key: Any, value: Any) -> bool:
    """Whether a call of SDPA's kind is not even worth describing. If so, it is noted."""
    are_plain = not is_dynamo_compiling() and type(query) is type(key) is Tensor
    if are_plain and not (query.is_nested or key.is_nested):
        (precision, backend, tolerance), shape, key_shape = handler.method, query.shape, key.shape
        # Under any other tracer, a size that may vary is not an int.
        are_fixed = len(shape) == len(key_shape) > 1 and type(sum(shape) + key_shape[-2]) is int
        is_whole = are_fixed and shape[:-2] >= key_shape[:-2]  # Not broadcast to the keys.
        short = is_whole and why_short(shape, key_shape[-2], precision, backend)
        if short and (short is TOO_FEW_QUERIES or not query.requires_grad):
            if NO_KERNELS and query.is_cpu:
                handler.caller.warn(NO_KERNELS)
            note_short(short, (query, key, value), handler.caller, tolerance)
            return True
        if precision == "exact":
            note_short(BY_CHOICE, (query, key, value), handler.caller, None)
            return True
    if reason := tracing_reason() if is_traced() else None:
        handler.miss(reason)
    return reason is not None


def why_not_follow(method: Method, query: Sequence[int], keys: int, is_cpu: bool) -> str | None:
    """Of attention that is written out."""
    handicap = _HANDICAP_ON_CPU if is_cpu else _HANDICAP_ON_GPU
    return _why_not(method, query, keys - _UNPAID_KEYS, handicap)


def why_not_unfuse(method: Method, query: Sequence[int], keys: int, is_cpu: bool) -> str | None:
    """Of attention that torch.nn would run in one fused operator."""
    handicap = _HANDICAP_ON_CPU if is_cpu else _HANDICAP_ON_GPU
    return _why_not(method, query, keys - _UNPAID_KEYS_UNFUSED, handicap // 2)


def _why_not(method: Method, query: Sequence[int], paid_keys: int, handicap: int) -> str | None:
    if method.precision == "exact":
        return BY_CHOICE
    return why_short(query, max(paid_keys, 0), method.precision, method.backend, handicap)


def why_not_watch(method: Method, inputs: Sequence[Any]) -> str | None:
    """Of a module that may write attention out, whose inputs hold only a few tokens."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if not tensors or not tensors[0].is_floating_point() or any(x.is_nested for x in tensors):
        return None
    if type(sum(sizes := [x.numel() for x in tensors])) is not int:
        return None
    shape, numbers = tensors[0].shape, max(sizes)
    if numbers < _FEWEST_WATCHED_NUMBERS and (tokens := shape[:-1].numel()) <= _UNPAID_KEYS:
        return why_not_follow(method, (tokens, 1), tokens, True)
    if not all(isinstance(x, _UNDERSTOOD) for x in inputs):  # A cache may hold more tokens.
        return None
    head_size = min([_NARROWEST_HEAD, *shape[-2:]]) or 1
    return why_not_follow(method, (numbers // head_size, 1), max(map(_most_tokens, tensors)), True)


def _most_tokens(x: Tensor) -> int:
    """Whichever axis holds the channels."""
    axes = sorted(size for size in x.shape if size > 1)
    return prod(axes[1:] or axes)

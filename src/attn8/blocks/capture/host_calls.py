"""What a block asks of its host library: its cache, its attention, and its collectors of outputs.

The host's objects are bound to the graph, and do the work when the block runs.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from attn8.blocks.capture.operators import scores_of
from attn8.blocks.capture.recorder import Recorder, Traced

Heads = tuple[int, int, torch.dtype]  # Their number, their size and their type.


class CacheLayer(Protocol):
    """One layer's place in whichever cache a call brings."""

    def update(self, cache: Any, key: Tensor, value: Tensor, args: Any, kwargs: Any) -> Any:
        """All its keys and values, once these have joined them."""

    def read(self, cache: Any) -> Any:
        """Its keys and values."""

    def mark(self, cache: Any, is_filled: bool) -> None: ...

    def held(self, cache: Any, batch: int, appended: tuple[Heads, ...] | None) -> Any:
        """Its keys and values for native steps to read, or to append such heads to: two tensors, or
        a native buffer and None. None if only its own code knows how. What it holds is unchanged.
        """

    def may_need_gradients(self, cache: Any) -> bool: ...


class Meaning(NamedTuple):
    """Of a host's attention function that computes no more than SDPA, with its masks added."""

    is_causal: bool
    scale: float | None
    bias: str | None  # The option that holds one.


class HostAttention(NamedTuple):
    function: Any  # Of a query, key, value, mask and options. Gives the output and the weights.
    handler: Any
    meaning: Meaning | None


def update_cache(
    recorder: Recorder, layer: CacheLayer, key: Any, value: Any, args: Any, kwargs: Any
) -> tuple[Traced, ...]:
    given = recorder.exported((key, value, args, kwargs))
    call = recorder.graph.add("update_cache", recorder.bind(layer), recorder.cache, *given)
    length = recorder.sizes.cache_length(given[0].shape[2])
    return recorder.results(
        call, *(((*x.shape[:2], length, x.shape[3]), x.dtype) for x in given[:2])
    )


def read_cache(recorder: Recorder, layer: CacheLayer, heads: Any) -> tuple[Traced, ...]:
    call = recorder.graph.add("read_cache", recorder.bind(layer), recorder.cache)
    batch = recorder.inputs[recorder.hidden].node.shape[0]
    length = recorder.sizes.cache_length()
    return recorder.results(call, *(((batch, n, length, width), x) for n, width, x in heads))


def mark_cache(recorder: Recorder, layer: CacheLayer, is_filled: bool) -> None:
    recorder.graph.add("mark_cache", recorder.bind(layer), recorder.cache, is_filled)


def collect(recorder: Recorder, hook: Any, args: Any, result: Any) -> None:
    """Of a hook of the host's that only keeps a part's input or result."""
    recorder.graph.add("collect", recorder.bind(hook), *recorder.exported((args, result)))


def attend(
    recorder: Recorder, host: HostAttention, query: Any, key: Any, value: Any, mask: Any,
    options: dict[str, Any],
) -> tuple[Traced, Traced | None]:  # fmt: skip
    """The output is [batch, tokens, heads, channels]. One with a meaning gives no weights."""
    bias = host.meaning and host.meaning.bias
    masks = [x for x in (options[bias] if bias else None, mask) if x is not None and host.meaning]
    batch, heads, tokens, _ = scores = scores_of(recorder, [query, key, value], masks)
    (*_, width), dtype = recorder.describe(value)
    given = recorder.exported((query, key, value, mask, options, host.meaning and (*host.meaning,)))
    bound = recorder.bind(host.function), recorder.bind(host.handler)
    call = recorder.graph.add("host_attention", *given, *bound)
    results = [((batch, tokens, heads, recorder.sizes.fixed(width)), dtype), (scores, dtype)]
    out, *weights = recorder.results(call, *results[: 1 if host.meaning else 2])
    out.memory.is_writable = True
    return out, next(iter(weights), None)

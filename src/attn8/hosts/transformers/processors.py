"""Suppresses tokens by their numbers, where transformers searches the vocabulary at each step.

Importing this hooks the making of `generate`'s list of processors. It changes nothing for a model
that attn8 has not been applied to.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock
from transformers.generation.utils import GenerationMixin

from attn8.hosts.patch import patch_of

# Of a processor and the number of tokens so far: those that it forbids, and whether it does now.
_FORBIDDEN: dict[type, Callable[[Any, int], tuple[Any, bool]]] = {
    stock.SuppressTokensLogitsProcessor: lambda x, _: (x.suppress_tokens, True),
    stock.SuppressTokensAtBeginLogitsProcessor: lambda x, n: (
        x.begin_suppress_tokens,
        n == x.begin_index,
    ),
    stock.MinLengthLogitsProcessor: lambda x, n: (x.eos_token_id, n < x.min_length),
    stock.MinNewTokensLengthLogitsProcessor: lambda x, n: (
        x.eos_token_id,
        n - x.prompt_length_to_skip < x.min_new_tokens,
    ),
}


class Processors(stock.LogitsProcessorList):
    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        for processor in self:
            own = _suppressed(processor, input_ids.shape[-1], scores)
            scores = _call_list([processor], input_ids, scores, **kwargs) if own is None else own  # type: ignore[arg-type]
        return scores


def _suppressed(processor: Any, length: int, scores: Any) -> Tensor | None:
    rule = _FORBIDDEN.get(type(processor))
    if rule is None or type(scores) is not Tensor or not scores.is_cpu:
        return None
    if type(processor).__call__.__code__.co_filename != stock.__file__:
        return None
    tokens, is_due = rule(processor, length)
    if not is_due:
        return scores.clone()
    if type(tokens) is not Tensor or tokens.dtype != torch.int64 or tokens.ndim != 1:
        return None
    numbers = tokens.tolist()
    are_tokens = numbers and min(numbers) >= 0 and max(numbers) < scores.shape[-1]
    return scores.index_fill(-1, tokens, -math.inf) if are_tokens and tokens.is_cpu else None


_call_list = stock.LogitsProcessorList.__call__
_make_list = GenerationMixin._get_logits_processor


@functools.wraps(_make_list)
def _get_logits_processor(self: Any, *args: Any, **kwargs: Any) -> Any:
    found, patch = _make_list(self, *args, **kwargs), patch_of(self)
    is_stock = type(found) is stock.LogitsProcessorList and type(found).__call__ is _call_list
    return Processors(found) if is_stock and patch else found


GenerationMixin._get_logits_processor = _get_logits_processor  # type: ignore[method-assign]

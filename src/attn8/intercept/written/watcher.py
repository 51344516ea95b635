"""In eager mode: defers each product that a kernel would take, were it attention's first."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from attn8.dispatch.caller import this_thread
from attn8.dispatch.decide import GRADIENTS
from attn8.intercept.deferred import Step, computed, mapped
from attn8.intercept.gate import why_not_follow
from attn8.intercept.handler import Handler
from attn8.intercept.operators import FUNCTIONS, PRODUCTS, bind
from attn8.intercept.written.ending import attention_of
from attn8.intercept.written.formula import Formula, begin, snapshot
from attn8.intercept.written.products import Sizes, product_of, sizes_of
from attn8.intercept.written.scores import (
    NOT_FOLLOWED,
    Scores,
    is_pending,
    is_plain,
    probe,
    tensors_in,
)
from attn8.torch_private import is_traced, view_base

WATCHED_NAMES = (*PRODUCTS, "softmax")
WATCHED = frozenset(x for x, (name, _) in FUNCTIONS.items() if name in WATCHED_NAMES)
_MOST_CANDIDATES = 8
_TRACED = "its written-out attention runs under a tracer, a transform or a CUDA graph's capture"


@dataclass(slots=True)
class _Candidate:
    """A product, which is known for attention only once a softmax and another have followed."""

    watcher: "Watcher"
    shapes: tuple[tuple[int, ...], ...]
    reason: str
    is_remarkable: bool = True
    is_normalised: bool = False

    @property
    def handler(self) -> Handler | None:
        return self.watcher.handler


class Watcher:
    def __init__(self, handler: Handler) -> None:
        self.handler: Handler | None = handler
        self._candidates: dict[int, _Candidate] = {}  # By their number of scores.

    def stop(self) -> None:
        self.handler = None
        self._candidates.clear()

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """None if the function is to run itself."""
        name = FUNCTIONS[function][0]
        if name == "softmax":
            self._note_softmax(args or tensors_in(args, kwargs))
            return None
        if self.handler is None:
            return None
        tensors = tensors_in(args, kwargs)
        if any(x.is_nested for x in tensors):
            return None
        if is_traced() and any(type(x.numel()) is not int for x in tensors):
            return None
        for x in tensors:
            candidate = self._candidates.get(x.numel())
            if candidate is not None and candidate.is_normalised:
                del self._candidates[x.numel()]
                return self._weigh(self.handler, candidate, function, args, kwargs)
        if any(is_pending(x) and x.formula and x.formula.is_weights for x in tensors):
            return None
        return self._score(self.handler, function, *mapped(computed, args, kwargs))

    def _note_softmax(self, operands: Any) -> None:
        if operands and isinstance(scores := operands[0], Tensor) and not scores.is_nested:
            size = scores.numel()
            if type(size) is int and size in self._candidates:  # A traced size has no hash.
                self._candidates[size].is_normalised = True

    def _weigh(
        self, handler: Handler, candidate: _Candidate, function: Any, args: Any, kwargs: Any
    ) -> Tensor:
        calls = this_thread.calls
        out: Tensor = function(*args, **kwargs)
        if this_thread.calls == calls:
            handler.miss(candidate.reason, candidate.shapes, warns=candidate.is_remarkable)
        return out

    def _score(self, handler: Handler, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        tensors = tensors_in(args, kwargs)
        if not all(is_plain(x) and not _is_a_weight(x) for x in tensors):
            return None
        call = bind(function, args, kwargs)
        sizes = call and sizes_of(call)
        if sizes is None:
            return None
        query, key = sizes
        if short := why_not_follow(handler.method, query, key[2], tensors[0].is_cpu):
            self._expect(sizes, short, False)
            return None
        formula = _formula(function, args, kwargs)
        if formula is None:
            return None
        reason, is_remarkable = handler.foresee(*attention_of(formula, formula.key)[:2])
        if reason is None and (is_traced() or _is_captured(tensors[0])):
            reason = _TRACED
        if reason is None and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            reason = GRADIENTS
        candidate = self._expect(sizes, reason or NOT_FOLLOWED.format("scores"), is_remarkable)
        like = None if reason else probe(function, args, kwargs)
        if like is None:
            return None
        args, kwargs = mapped(snapshot, args, kwargs)
        steps = (Step.now(function, args, kwargs, like.device.type),)
        scores = Scores.of(steps, formula.seen_shape(), like)
        scores.origin, scores.formula = candidate, _formula(function, args, kwargs)
        return scores

    def _expect(self, sizes: Sizes, reason: str, is_remarkable: bool) -> _Candidate:
        if len(self._candidates) >= _MOST_CANDIDATES:
            del self._candidates[next(iter(self._candidates))]
        query, key = sizes
        candidate = _Candidate(self, (query, key, key), reason, is_remarkable)
        self._candidates[prod(query[:3]) * key[2]] = candidate
        return candidate


def _formula(function: Any, args: Any, kwargs: dict[str, Any]) -> Formula | None:
    call = bind(function, args, kwargs)
    product = call and product_of(call)
    return begin(product, call) if call and product else None


def _is_a_weight(x: Tensor) -> bool:
    return x.ndim == 2 and torch.nn.Parameter in (type(x), type(view_base(x)))


def _is_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()

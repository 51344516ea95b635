"""In eager mode: defers each product that a kernel would take, were it attention's first."""

from dataclasses import dataclass
from math import prod
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from attn8.dispatch.decide import GRADIENTS
from attn8.intercept.deferred import computed
from attn8.intercept.site import Site, this_thread
from attn8.intercept.written.ending import attention_of
from attn8.intercept.written.formula import Formula, begin, snapshot
from attn8.intercept.written.products import Sizes, product_of, sizes_by_shape, sizes_of
from attn8.intercept.written.scores import (
    NOT_FOLLOWED,
    Scores,
    Step,
    is_pending,
    is_plain,
    mapped,
    probe,
    tensors_in,
)
from attn8.intercept.written.vocabulary import FUNCTIONS, PRODUCTS, bind
from attn8.torch_private import is_traced, view_base

WATCHED = frozenset(x for x, (name, _) in FUNCTIONS.items() if name in (*PRODUCTS, "softmax"))
_ARGUMENTS = {"matmul": 2, "baddbmm": 3, "einsum": 3}  # Where the last two are the factors.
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
    is_short: bool = False

    @property
    def site(self) -> Site | None:
        return self.watcher.site


class Watcher:
    def __init__(self, site: Site) -> None:
        self.site: Site | None = site
        self._candidates: dict[int, _Candidate] = {}  # By their number of scores.

    def stop(self) -> None:
        self.site = None
        self._candidates.clear()

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """None if the function is to run itself."""
        name = FUNCTIONS[function][0]
        if name == "softmax":
            self._note_softmax(args or tensors_in(args, kwargs))
            return None
        if self.site is None or self._passes(self.site, name, args):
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
                return self._weigh(self.site, candidate, function, args, kwargs)
        if any(is_pending(x) and x.formula and x.formula.is_weights for x in tensors):
            return None
        return self._score(self.site, function, *mapped(computed, args, kwargs))

    def _note_softmax(self, operands: Any) -> None:
        if operands and isinstance(scores := operands[0], Tensor) and not scores.is_nested:
            size = scores.numel()
            if type(size) is int and size in self._candidates:  # A traced size has no hash.
                self._candidates[size].is_normalised = True

    def _passes(self, site: Site, name: str, args: Any) -> bool:
        """Takes note of a product of short attention in its usual spelling, at the least cost."""
        candidates = self._candidates
        if len(args) != _ARGUMENTS[name] or not type(args[-2]) is type(args[-1]) is Tensor:
            return False
        equation, left, right = args[0] if name == "einsum" else None, args[-2], args[-1]
        if left.is_nested or right.is_nested:
            return False
        for size in (left.numel(), right.numel()):
            if type(size) is not int:  # It is being traced.
                return False
            if (candidate := candidates.get(size)) is not None and candidate.is_normalised:
                if candidate.is_short:
                    site.note_short(candidates.pop(size).reason, candidate.shapes)
                return candidate.is_short
        shapes = left.shape, right.shape
        # A matrix may be a layer's weight.
        is_batched = len(shapes[0]) > 2 < len(shapes[1]) and type(equation) in (str, NoneType)
        sizes = sizes_by_shape(equation, *shapes) if is_batched else None
        short = sizes and site.why_not_follow(sizes[0], sizes[1][2], left.is_cpu)
        if sizes and short:
            self._expect(sizes, short, False).is_short = True
        return bool(short)

    def _weigh(
        self, site: Site, candidate: _Candidate, function: Any, args: Any, kwargs: Any
    ) -> Tensor:
        calls = this_thread.calls
        out: Tensor = function(*args, **kwargs)
        if this_thread.calls == calls:
            site.miss(candidate.reason, candidate.shapes, warns=candidate.is_remarkable)
        return out

    def _score(self, site: Site, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        tensors = tensors_in(args, kwargs)
        if not all(is_plain(x) and not _is_a_weight(x) for x in tensors):
            return None
        call = bind(function, args, kwargs)
        sizes = call and sizes_of(call)
        if sizes is None:
            return None
        query, key = sizes
        if short := site.why_not_follow(query, key[2], tensors[0].is_cpu):
            self._expect(sizes, short, False)
            return None
        formula = _formula(function, args, kwargs)
        if formula is None:
            return None
        reason, is_remarkable = site.foresee(*attention_of(formula, formula.key)[:2])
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
        return Scores.of(
            candidate, _formula(function, args, kwargs), steps, formula.seen_shape, like
        )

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

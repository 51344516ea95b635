"""Under a compiler: follows the model's operations, and puts attn8's in place of the last.

The others stay in the graph, and the compiler drops them unless something else reads them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn8.dispatch.caller import Caller
from attn8.dispatch.decide import GRADIENTS, tracing_reason
from attn8.intercept.deferred import mapped
from attn8.intercept.gate import why_not_follow
from attn8.intercept.handler import Handler
from attn8.intercept.layout import order_of
from attn8.intercept.operators import METADATA, PRODUCTS, Operation, bind, meaning
from attn8.intercept.written.ending import Attention, Change, end
from attn8.intercept.written.formula import DTYPES, Formula, begin, follow, snapshot
from attn8.intercept.written.products import product_of
from attn8.intercept.written.run import run
from attn8.intercept.written.scores import tensors_in
from attn8.spec.method import Method
from attn8.torch_private import last_traced, may_have_used

_library = torch.library.Library("attn8", "FRAGMENT")
_library.define(
    "written_out(Tensor query, Tensor key, Tensor value, float scale, float? softcap, "
    "Tensor[] values, float[] factors, Tensor?[] masks, bool[] fills_where, "
    "str precision, str? backend, float? tolerance, Tensor? module) -> Tensor",
    # It reads the masks on the host.
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe),
)


class _Followed(NamedTuple):
    tensor: Tensor
    formula: Formula | None  # None if a write may have reached it.
    origin: int
    memory: str  # Its name under Dynamo.


class TracedFollower:
    def __init__(self, handler: Handler, counts: bool = True) -> None:
        """Calls are counted through a tensor, which only Dynamo can add to a graph's inputs."""
        self.handler, self.has_attended, self._counts = handler, False, counts
        self._followed: list[_Followed] = []
        self._origins = 0
        self._last_seen = ""

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = meaning(function)[0]
        if name == METADATA or not (self._followed or name in PRODUCTS):
            return function(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            return self._follow(name, function, args, kwargs)
        # Dynamo shows a mode no x.mT, x.data, loop over x or, in newer torch, x[i] = y.
        self._forget([x for x in self._followed if may_have_used(x.memory, self._last_seen)])
        out = self._follow(name, function, args, kwargs)
        if self._followed:
            self._last_seen = last_traced()[0]
        return out

    def _follow(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        used = [x for y in tensors_in(args, kwargs) for x in self._followed if x.tensor is y]
        own = used[0] if len(used) == 1 else None
        call = bind(function, args, kwargs)
        if call is not None and name in PRODUCTS:
            out = function(*args, **kwargs)
            self._forget(used)
            if own is not None and own.formula is not None and own.formula.is_weights:
                return self._attend(own.tensor, own.formula, call, out)
            self._begin(bind(function, *mapped(snapshot, args, kwargs)), out)
            return out
        if call is None or own is None or own.formula is None:
            self._forget(used)
            return function(*args, **kwargs)
        subject = own.tensor
        kept = bind(function, *mapped(lambda x: x if x is subject else snapshot(x), args, kwargs))
        out = function(*args, **kwargs)
        formula = None
        if kept is not None and _is_usual(out, subject):
            is_reinterpreted = name == "reshape" and out.dtype != subject.dtype
            formula = (
                None if is_reinterpreted else follow(own.formula, kept, subject, (*out.shape,))
            )
        if formula is None:
            self._forget(used)
            return out
        self._followed = [
            x._replace(formula=None) if call.in_place and x.origin == own.origin else x
            for x in self._followed
            if x.tensor is not out
        ]
        self._take(out, formula, own.origin)
        return out

    def _take(self, out: Tensor, formula: Formula, origin: int) -> None:
        memory = ""
        if torch.compiler.is_dynamo_compiling():
            out.detach()  # Now the last operation is surely on its memory.
            memory = last_traced()[1]
        self._followed = [*self._followed, _Followed(out, formula, origin, memory)]

    def forget_all(self) -> None:
        """For when operations have run that it did not see."""
        self._followed = []

    def _forget(self, used: list[_Followed]) -> None:
        origins = [x.origin for x in used]
        self._followed = [x for x in self._followed if x.origin not in origins]

    def _begin(self, call: Operation | None, out: Tensor) -> None:
        product = None if call is None else product_of(call)
        if call is not None and product is not None and _is_usual(out, out):
            formula = begin(product, call)
            if formula is not None:
                self._origins += 1
                self._take(out, formula, self._origins)

    def _attend(self, weights: Tensor, formula: Formula, call: Operation, exact: Tensor) -> Tensor:
        product = None if call.name == "baddbmm" else product_of(call)
        ending = None if product is None else end(formula, product, weights)
        if ending is None:
            return exact
        self.has_attended = True
        handler, attention, changes = self.handler, ending.attention, ending.attention.changes
        if reason := tracing_reason() or (GRADIENTS if attention.needs_gradients() else None):
            handler.miss(reason)
            return exact
        handler.caller.note_traced_call()
        if handler.method.precision == "exact" or _is_always_short(attention, handler):
            return exact
        out = torch.ops.attn8.written_out.default(
            attention.query, attention.key, attention.value, attention.scale, attention.softcap,
            [x.values for x in changes], [x.factor for x in changes],
            [x.mask for x in changes], [x.fills_where for x in changes],
            *handler.method,
            handler.caller.tag if self._counts and exact.device.type == "cpu" else None,
        )  # fmt: skip
        return ending.shaped(out, exact.dtype, order_of(exact) if call.name == "einsum" else None)


def _is_always_short(attention: Attention, handler: Handler) -> bool:
    """Then the compiler's own code is quicker than a call of the operator."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    shape, keys = attention.query.shape, attention.key.shape[2]
    is_fixed = all(has_static_value(size) for size in (*shape, keys))
    return is_fixed and bool(why_not_follow(handler.method, shape, keys, attention.query.is_cpu))


def _is_usual(out: Any, before: Tensor) -> bool:
    return isinstance(out, Tensor) and out.dtype in DTYPES and out.device == before.device


def _written_out(*arguments: Any) -> Tensor:
    changes = list(map(Change, *arguments[5:9]))
    *method, tag = arguments[9:]
    handler = Handler(Method(*method), _UNCOUNTED if tag is None else Caller.of(tag))
    out = run(handler, Attention._make((*arguments[:5], changes)), must_answer=True)
    assert out is not None
    return out.contiguous()


def _fake_written_out(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:3], value.shape[3])


_UNCOUNTED = Caller()
_library.impl("written_out", _written_out, "CompositeExplicitAutograd")
torch.library.register_fake("attn8::written_out", _fake_written_out, lib=_library)

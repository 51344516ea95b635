"""attn8.prepare: attention in two steps, so that the float inputs can be freed between them."""

import inspect
from dataclasses import replace
from typing import Any

from attn8.backends.protocol import Packed, packed_result
from attn8.dispatch.attention import attention, shaped
from attn8.dispatch.decide import Decision, decide, training_reason
from attn8.dispatch.record import Call, call_of, note
from attn8.spec.checks import check_method
from attn8.spec.describe import Input, Shape, describe
from attn8.spec.problem import Problem, compact

_SIGNATURE = inspect.signature(attention)


class Prepared:
    """A call whose inputs are already quantized."""

    def __init__(self, packed: Packed, call: Call, leading: Shape, return_lse: bool) -> None:
        self._packed, self._call = packed, call
        self._leading, self._return_lse = leading, return_lse

    @property
    def nbytes(self) -> int:
        """The memory held, apart from the copy of the mask."""
        return self._packed.nbytes

    def run(self) -> Any:
        """What ``attention`` would have returned, bit for bit. May be called again."""
        result = self._packed.run()
        note(self._call)
        return shaped(result, self._leading, self._return_lse)


def prepare(query: Input, key: Input, value: Input, *args: Any, **kwargs: Any) -> Prepared:
    """Takes the arguments of ``attention``, quantizes now, and keeps none of the tensors."""
    arguments = _SIGNATURE.bind(query, key, value, *args, **kwargs).arguments
    backend = arguments.pop("backend", None)
    problem, leading = describe(**arguments)
    check_method(problem.precision, backend)
    if reason := training_reason(problem):
        raise ValueError(f"prepare is for inference, but {reason}; call attn8.attention instead")

    return prepared(decide(problem, backend), problem, leading, None)


def prepared(decision: Decision, problem: Problem, leading: Shape, module: str | None) -> Prepared:
    packed = None
    if decision.backend is not None and not problem.empty and problem.tolerance is None:
        copies: dict[str, Any] = {
            name: compact(x.detach()).clone().expand(x.shape)
            for name, x in problem.option_tensors.items()
        }
        packed = decision.pack(replace(problem, **copies))
    packed = packed or packed_result(decision.run(problem))
    return Prepared(packed, call_of(decision, problem, module), leading, problem.return_lse)

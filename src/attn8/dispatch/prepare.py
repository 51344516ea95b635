"""attn8.prepare: attention in two steps, so that the float inputs can be freed between them."""

import inspect
from dataclasses import replace
from typing import Any

import torch

from attn8.backends.protocol import Packed, packed_result
from attn8.dispatch.attention import attention, shaped
from attn8.dispatch.record import Call, note
from attn8.dispatch.select import choose, training_reason
from attn8.spec.describe import Input, Shape, describe
from attn8.spec.options import check_method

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

    choice = choose(problem, backend)
    if choice.backend is None or problem.empty:
        packed = packed_result(choice.run(problem))
    else:
        snapshot = replace(problem, mask=_copy(problem.mask), sinks=_copy(problem.sinks))
        packed = choice.backend.pack(snapshot)
    return Prepared(packed, choice.describe(problem, None), leading, problem.return_lse)


def _copy(x: torch.Tensor | None) -> torch.Tensor | None:
    """A copy that stays as small as the original if that was expanded."""
    if x is None:
        return None
    distinct = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in x.stride())
    return x.detach()[distinct].clone().expand(x.shape)

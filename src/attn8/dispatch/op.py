"""The torch operator. The backend is chosen inside it, so that no threshold becomes a guard."""

from typing import Any

import torch

from attn8.backends.protocol import Tensors
from attn8.dispatch.caller import Caller
from attn8.dispatch.execute import execute
from attn8.spec.dtypes import DTYPE_NUMBERS, NUMBERED_DTYPES
from attn8.spec.problem import OPTIONS, Operand, Problem
from attn8.torch_private import is_traced

_PLAIN = {torch.Tensor, torch.nn.Parameter, type(None)}
_OPTIONS = tuple(each for each in OPTIONS if each.schema is not None)

# The options have defaults, so that a program saved before one was added still loads.
_library = torch.library.Library("attn8", "DEF")
_SCHEMA = (
    "(Tensor query, Tensor key, Tensor value, "
    "Tensor? query_descale, Tensor? key_descale, Tensor? value_descale, "
    "SymInt[] blocks, SymInt[] zero_points, str? backend, Tensor? module, "
    "int out_dtype, str precision, float? scale, "
    + ", ".join(f"{each.schema} {each.name}={each.default}" for each in _OPTIONS)
    + ") -> (Tensor, Tensor)"
)
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
_library.define(f"attention{_SCHEMA}", tags=_TAGS)
# The same, for calls that may read results on the host. A CUDA graph cannot replay that.
_library.define(f"attention_with_sync{_SCHEMA}", tags=(*_TAGS, torch.Tag.cudagraph_unsafe))


def is_needed(problem: Problem) -> bool:
    """Eager calls on plain tensors skip the operator."""
    tensors = problem.mask, problem.query.data, problem.key.data, problem.value.data
    return is_traced() or not _PLAIN.issuperset(map(type, tensors))


def run(problem: Problem, backend: str | None, caller: Caller | None) -> Tensors:
    if not is_needed(problem):
        return _decide_and_run(problem, backend, caller)
    if caller is not None:
        caller.note_traced_call()
    # A CPU tensor among a GPU graph's inputs would keep it from being captured.
    tag = caller.tag if caller is not None and problem.device.type == "cpu" else None
    query, key, value = problem.operands
    may_sync = problem.tolerance is not None or problem.query_offsets is not None
    operator = torch.ops.attn8.attention
    if may_sync and problem.device.type != "cpu":
        operator = torch.ops.attn8.attention_with_sync
    return operator.default(  # type: ignore[no-any-return]
        query.data, key.data, value.data,
        query.descale, key.descale, value.descale,
        [query.block, key.block, value.block],
        [query.zero_point, key.zero_point, value.zero_point],
        backend, tag, DTYPE_NUMBERS[problem.out_dtype], problem.precision, problem.given_scale,
        *[getattr(problem, each.name) for each in _OPTIONS],
    )  # fmt: skip


def _unpack(arguments: tuple[Any, ...]) -> tuple[Problem, str | None, torch.Tensor | None]:
    blocks, zero_points, backend, tag, dtype_number, precision, scale, *settings = arguments[6:]
    query, key, value = map(Operand, arguments[:3], arguments[3:6], blocks, zero_points)
    out_dtype = NUMBERED_DTYPES[dtype_number]
    # torch leaves out the last arguments if they are at their defaults.
    options = {each.name: setting for each, setting in zip(_OPTIONS, settings, strict=False)}
    return Problem(query, key, value, out_dtype, precision, scale, **options), backend, tag


def _attention(*arguments: Any) -> Tensors:
    problem, backend, tag = _unpack(arguments)
    return _decide_and_run(problem, backend, None if tag is None else Caller.of(tag))


def _decide_and_run(problem: Problem, backend: str | None, caller: Caller | None) -> Tensors:
    # The callers have ruled training out, and a compiled graph always runs as if it were training.
    warn = None if caller is None else caller.warn
    return execute(problem, backend, caller, lambda x: x.run(problem, warn), may_train=False)


def _fake_attention(*arguments: Any) -> Tensors:
    return _unpack(arguments)[0].outputs.allocate()


for _name in ("attention", "attention_with_sync"):
    _library.impl(_name, _attention, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attn8::{_name}", _fake_attention, lib=_library)

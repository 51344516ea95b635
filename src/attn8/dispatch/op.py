"""The torch operator. The backend is chosen inside it, so that no threshold becomes a guard."""

from typing import Any

import torch

from attn8.backends.protocol import Tensors
from attn8.dispatch.record import is_recording, note
from attn8.dispatch.select import choose
from attn8.spec.problem import Operand, Problem

_library = torch.library.Library("attn8", "DEF")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "attention(Tensor query, Tensor key, Tensor value, "
    "Tensor? query_descale, Tensor? key_descale, Tensor? value_descale, "
    "SymInt[] blocks, SymInt[] zero_points, str? backend, str? module, "
    "ScalarType out_dtype, str precision, float? scale, Tensor? mask, "
    "SymInt? left, SymInt? right, bool bottom_right, float? softcap, Tensor? sinks, "
    "Tensor? cos, Tensor? sin, bool interleaved, Tensor? query_offsets, Tensor? key_offsets, "
    "bool return_lse) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)


def run_op(problem: Problem, backend: str | None, module: str | None) -> Tensors:
    query, key, value = problem.operands
    return torch.ops.attn8.attention.default(  # type: ignore[no-any-return]
        query.data, key.data, value.data,
        query.descale, key.descale, value.descale,
        [query.block, key.block, value.block],
        [query.zero_point, key.zero_point, value.zero_point],
        backend, module,
        problem.out_dtype, problem.precision, problem.given_scale, problem.mask,
        problem.left, problem.right, problem.bottom_right, problem.softcap, problem.sinks,
        problem.cos, problem.sin, problem.interleaved, problem.query_offsets, problem.key_offsets,
        problem.return_lse,
    )  # fmt: skip


def _unpack(arguments: tuple[Any, ...]) -> tuple[Problem, str | None, str | None]:
    data, descales, (blocks, zero_points, backend, module) = (
        arguments[:3],
        arguments[3:6],
        arguments[6:10],
    )
    query, key, value = map(Operand, data, descales, blocks, zero_points)
    # From out_dtype on, the schema lists the fields of a Problem in their order.
    return Problem(query, key, value, *arguments[10:]), backend, module


def _attention(*arguments: Any) -> Tensors:
    problem, backend, module = _unpack(arguments)
    choice = choose(problem, backend)
    result = choice.run(problem)
    if is_recording():
        note(choice.describe(problem, module))
    return result


def _fake_attention(*arguments: Any) -> Tensors:
    return _unpack(arguments)[0].outputs.allocate()


_library.impl("attention", _attention, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("attn8::attention", _fake_attention, lib=_library)

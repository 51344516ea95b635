"""The torch operator. The backend is chosen inside it, so that no threshold becomes a guard."""

from typing import Any

import torch

from attn8.backends.protocol import Tensors
from attn8.dispatch.record import ModuleName, is_recording, note
from attn8.dispatch.select import choose
from attn8.spec.problem import Operand, Problem

_library = torch.library.Library("attn8", "DEF")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, "
    "Tensor? query_descale, Tensor? key_descale, Tensor? value_descale, "
    "SymInt[] blocks, SymInt[] zero_points, str? backend, Tensor? module, "
    "ScalarType out_dtype, str precision, float? scale, Tensor? mask, "
    "SymInt? left, SymInt? right, bool bottom_right, float? softcap, Tensor? sinks, "
    "Tensor? cos, Tensor? sin, bool interleaved, Tensor? query_offsets, Tensor? key_offsets, "
    "bool return_lse) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)


def is_traced() -> bool:
    """Whether something other than a kernel is to receive torch's operators."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def run(problem: Problem, backend: str | None, module: ModuleName | None) -> Tensors:
    tensors = [problem.mask, *(operand.data for operand in problem.operands)]
    if is_traced() or any(x is not None and type(x) is not torch.Tensor for x in tensors):
        # A CPU tensor among a GPU graph's inputs would keep it from being captured.
        encoded = module.encoded if module is not None and problem.device.type == "cpu" else None
        return _through_op(problem, backend, encoded)
    return _run_chosen(problem, backend, None if module is None else module.text)


def _through_op(problem: Problem, backend: str | None, module: torch.Tensor | None) -> Tensors:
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


def _unpack(arguments: tuple[Any, ...]) -> tuple[Problem, str | None, torch.Tensor | None]:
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
    name = (
        bytes(module.tolist()).rstrip(b"\0").decode()
        if module is not None and is_recording()
        else None
    )
    return _run_chosen(problem, backend, name)


def _run_chosen(problem: Problem, backend: str | None, module: str | None) -> Tensors:
    choice = choose(problem, backend)
    result = choice.run(problem)
    if is_recording():
        note(choice.describe(problem, module))
    return result


def _fake_attention(*arguments: Any) -> Tensors:
    return _unpack(arguments)[0].outputs.allocate()


_library.impl("attention", _attention, "CompositeExplicitAutograd")
torch.library.register_fake("attn8::attention", _fake_attention, lib=_library)

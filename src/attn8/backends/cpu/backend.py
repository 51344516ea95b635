"""Hands problems to the C++ core."""

from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from attn8.backends.cpu import _native, machine
from attn8.backends.cpu.profit import why_unprofitable
from attn8.backends.protocol import Packed, Tensors, unsupported_by_kernels
from attn8.numerics.inputs import read_offsets
from attn8.spec.problem import Operand, Outputs, Problem


class CpuBackend:
    name = "cpu"

    def kernel(self, device: torch.device) -> str:
        return machine.selected()

    def unavailable(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else f"the tensors are on {device}"

    def unsupported(self, problem: Problem) -> str | None:
        return unsupported_by_kernels(problem, _native.MAX_HEAD_SIZE)

    def unprofitable(self, problem: Problem) -> str | None:
        return why_unprofitable(problem, machine.selected())

    def run(self, problem: Problem) -> Tensors:
        return _finish(_call(problem), problem.outputs)

    def pack(self, problem: Problem) -> Packed:
        call, outputs = _call(problem), problem.outputs
        call.pack(machine.threads())
        return Packed(lambda: _finish(call, outputs), call.packed_bytes)


def _call(problem: Problem) -> _native.Call:
    query_offsets, key_offsets = read_offsets(problem)
    sinks = None if problem.sinks is None else problem.sinks.float()[None, :, None, None]
    return _native.Call(
        machine.selected(),
        problem.precision,
        _data(problem.query),
        _data(problem.key),
        _data(problem.value),
        _encoding(problem.query),
        _encoding(problem.key),
        _encoding(problem.value),
        scale=problem.scale,
        softcap=problem.softcap or 0.0,
        mask=capsule(problem.mask),
        sinks=capsule(sinks),
        left=problem.left,
        right=problem.right,
        bottom_right=problem.bottom_right,
        cos=_table(problem.cos),
        sin=_table(problem.sin),
        interleaved=problem.interleaved,
        query_offsets=query_offsets,
        key_offsets=key_offsets,
    )


def _finish(call: _native.Call, outputs: Outputs) -> Tensors:
    out, lse = outputs.allocate()
    call.run(capsule(out), capsule(lse[..., None]) if outputs.with_lse else None, machine.threads())
    return out, lse


def capsule(x: torch.Tensor | None) -> Any:
    if x is None:
        return None
    # Sharded training frees the storage of tensors that stay alive.
    if x.untyped_storage().nbytes() == 0 and x.numel() > 0:
        raise ValueError(f"a tensor of shape {tuple(x.shape)} has had its storage freed")
    return to_dlpack(x.resolve_neg())


def _table(x: torch.Tensor | None) -> Any:
    return None if x is None else capsule(x.float().contiguous())


def _data(operand: Operand) -> Any:
    return capsule(operand.data if operand.descale is None else operand.data.view(torch.uint8))


def _encoding(operand: Operand) -> tuple[str, Any, int, float] | None:
    if operand.descale is None:
        return None
    name = str(operand.data.dtype).removeprefix("torch.")
    return name, capsule(operand.descale), operand.block, float(operand.zero_point)

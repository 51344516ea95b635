"""Hands problems to the C++ core."""

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from attn8.backends import tuning
from attn8.backends.cpu import NO_KERNELS, _native, machine
from attn8.backends.cpu.precisions import native_precision
from attn8.backends.cpu.profit import why_unprofitable
from attn8.backends.protocol import (
    Measured,
    Packed,
    Tensors,
    integer_precision,
    packed_result,
    unsupported_by_kernels,
)
from attn8.numerics.inputs import read_offsets
from attn8.spec.options import why_not_honoured
from attn8.spec.problem import Operand, Outputs, Problem, saturated
from attn8.spec.recipe import RECIPES_WITHIN

# Strips of queries for each job, key tiles for each sweep, and whether heads go to one thread each
# (1) or to all (2). Zero leaves a choice to the core. The first is the default.
SCHEDULES = ((0, 8, 0), (1, 8, 2), (4, 4, 2), (8, 32, 2), (16, 4, 2), (8, 8, 1), (16, 4, 1))
_MOST_DIRECT_ROWS = 32
_OPTIONS_WITHIN = frozenset(
    {"mask", "left", "right", "bottom_right", "softcap", "cos", "sin", "interleaved", "tolerance"}
)


class CpuBackend:
    name = "cpu"
    honours = frozenset(
        {"mask", "left", "right", "bottom_right", "softcap", "sinks", "return_lse"}
        | {"cos", "sin", "interleaved", "query_offsets", "key_offsets"}
    )

    def precision_for(self, problem: Problem) -> str:
        return integer_precision(problem)

    def kernel(self, device: torch.device) -> str:
        return machine.selected()

    def unavailable(self, device: torch.device) -> str | None:
        return NO_KERNELS if device.type == "cpu" else f"the tensors are on {device}"

    def unsupported(self, problem: Problem) -> str | None:
        return unsupported_by_kernels(problem, _native.MAX_HEAD_SIZE)

    def unprofitable(self, problem: Problem) -> str | None:
        isa = machine.selected()
        return tuning.overrule(problem, isa, why_unprofitable(problem, isa))

    def run(self, problem: Problem) -> Tensors:
        if not _reads_directly(problem):
            return _finish(_call(problem).run, problem.outputs)
        out, lse = _finish(_call(problem).run_direct, replace(problem.outputs, dtype=torch.float32))
        return saturated(out, problem.out_dtype).to(problem.out_dtype), lse

    def run_within(
        self,
        problem: Problem,
        tolerance: float,
        precisions: list[str],
        picture: torch.Tensor | None = None,
    ) -> Measured | None:
        """A picture, bytes [batch, heads, rows, columns], gets 1 where scores were computed."""
        if why_not_honoured(problem.options, _OPTIONS_WITHIN) or _reads_directly(problem):
            return None
        out, lse = problem.outputs.allocate()
        steps = RECIPES_WITHIN if "auto" in precisions else RECIPES_WITHIN[-1:]
        recipes = [recipe[:3] for _, recipe in steps]
        heads = _call(problem).run_within(
            capsule(out), tolerance, recipes, capsule(picture), machine.threads()
        )
        if heads is None:
            return None
        errors, densities, widths = zip(*heads, strict=True)
        return Measured((out, lse), steps[max(widths)][0], fmean(densities), max(errors))

    def pack(self, problem: Problem) -> Packed:
        if _reads_directly(problem):
            return packed_result(self.run(problem))
        call, outputs = _call(problem), problem.outputs
        call.pack(machine.threads())
        return Packed(lambda: _finish(call.run, outputs), call.packed_bytes)


def _reads_directly(problem: Problem) -> bool:
    """Whether 8-bit keys and values meet too few queries to be worth packing."""
    coded = problem.key.descale is not None and problem.value.descale is not None
    return (
        coded
        and problem.precision != "fp8"
        and problem.group * problem.queries <= _MOST_DIRECT_ROWS
    )


def _call(problem: Problem) -> "_native.AttentionCall":
    query_offsets, key_offsets = read_offsets(problem)
    isa = machine.selected()
    return _native.AttentionCall(
        isa,
        native_precision(problem.precision),
        _data(problem.query),
        _data(problem.key),
        _data(problem.value),
        _encoding(problem.query),
        _encoding(problem.key),
        _encoding(problem.value),
        scale=problem.scale,
        softcap=problem.softcap or 0.0,
        mask=capsule(problem.mask),
        sinks=sinks_of(problem),
        left=problem.left,
        right=problem.right,
        bottom_right=problem.bottom_right,
        cos=_table(problem.cos),
        sin=_table(problem.sin),
        interleaved=problem.interleaved,
        query_offsets=query_offsets,
        key_offsets=key_offsets,
        schedule=tuning.schedule(problem, isa, SCHEDULES) or SCHEDULES[0],
    )


def _finish(run: Callable[..., None], outputs: Outputs) -> Tensors:
    out, lse = outputs.allocate()
    run(capsule(out), capsule(lse[..., None]) if outputs.with_lse else None, machine.threads())
    return out, lse


def capsule(x: torch.Tensor | None) -> Any:
    if x is None:
        return None
    # Sharded training frees the storage of tensors that stay alive.
    if x.untyped_storage().nbytes() == 0 and x.numel() > 0:
        raise ValueError(f"a tensor of shape {tuple(x.shape)} has had its storage freed")
    return to_dlpack(x.resolve_neg())


def sinks_of(problem: Problem) -> Any:
    return None if problem.sinks is None else capsule(problem.sinks.float()[None, :, None, None])


def _table(x: torch.Tensor | None) -> Any:
    return None if x is None else capsule(x.float().contiguous())


def _data(operand: Operand) -> Any:
    return capsule(operand.data if operand.descale is None else operand.data.view(torch.uint8))


def _encoding(operand: Operand) -> tuple[str, Any, int, float] | None:
    if operand.descale is None:
        return None
    name = str(operand.data.dtype).removeprefix("torch.")
    return name, capsule(operand.descale), operand.block, float(operand.zero_point)

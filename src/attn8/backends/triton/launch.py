"""Allocates the packed buffers and launches the kernels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from attn8.backends.protocol import Packed, Tensors
from attn8.backends.triton import inputs
from attn8.backends.triton.kernels.arguments import KEY_TILE, QUERY_SLOT, Codes, Recipe, Statistics
from attn8.backends.triton.kernels.flash import attend
from attn8.backends.triton.kernels.quantize import (
    QUERY_ROWS,
    quantize_keys_and_values,
    quantize_queries,
)
from attn8.backends.triton.kernels.statistics import take_statistics
from attn8.backends.triton.tiles import CHIPS, Tile, tile_for
from attn8.spec.problem import Problem

_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def _launch(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
    kernel[(programs,)](*args, **options, enable_fp_fusion=True)


@dataclass
class Target:
    architecture: str
    interpreted: bool = False
    tile: Tile | None = None  # In place of the table's.
    launch: Callable[..., None] = _launch


def keeps_its_codes(problem: Problem) -> bool:
    """Whether Q, K and V are E4M3 already, with one scale for each tile of keys."""
    return (
        all(operand.data.dtype in _E4M3 for operand in problem.operands)
        and problem.cos is None
        and problem.key.block > 0
        and problem.key.block % KEY_TILE.value == 0
    )


def _recipes(problem: Problem, target: Target) -> list[Recipe]:
    """One, or for `auto` the narrow one and then the one for heads that it cannot resolve."""
    fp8 = CHIPS[target.architecture].fp8
    narrow_values = "fp16" if fp8 is None else "fp8"
    precision = problem.precision
    if precision == "auto" and problem.quantized:
        precision = "fp8" if fp8 is not None and keeps_its_codes(problem) else "int16"
    formats = {
        "auto": [("int8", narrow_values, "narrow"), ("fp16", "fp16", "wide")],
        "int8": [("int8", narrow_values, "all")],
        "int16": [("fp16", "fp16", "all")],
        "fp8": [("fp8", "fp8", "all")],
    }[precision]
    additive = problem.mask is not None and problem.mask.dtype != torch.bool
    width, value_width = (max(32, triton.next_power_of_2(size)) for size in problem.head_sizes)
    query_dtype, key_dtype, value_dtype = (
        inputs.dtype_name(x.data.dtype) for x in problem.operands
    )
    return [
        Recipe(
            width=width,
            value_width=value_width,
            query_dtype=query_dtype,
            key_dtype=key_dtype,
            value_dtype=value_dtype,
            interleaved=problem.interleaved,
            score_format=scores,
            value_format=values,
            fp8_top=torch.finfo(fp8 or torch.float8_e4m3fn).max,
            round_by_hand=fp8 is None or target.interpreted,
            pass_through=precision == "fp8" and keeps_its_codes(problem),
            sizes_join_late=additive or problem.softcap is not None,
            room=2 if heads == "narrow" else 1,
            value_room=2 if heads == "narrow" and values == "fp8" else 1,
            heads=heads,
        )
        for scores, values, heads in formats
    ]


class _Buffers:
    def __init__(self, problem: Problem, target: Target, extent: Any, widest: Recipe) -> None:
        self._dtypes = {
            "int8": torch.int8,
            "fp16": torch.float16,
            "fp8": CHIPS[target.architecture].fp8 or torch.float16,
        }
        heads = extent.key_heads * extent.group
        offsets = problem.query_offsets
        rows = extent.key_heads * (len(problem.query.data) if offsets is None else len(offsets) - 1)
        queries = heads * extent.queries.slots * QUERY_SLOT.value
        keys = extent.key_heads * extent.keys.slots * KEY_TILE.value

        def new(count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return torch.empty(count, dtype=dtype, device=problem.device)

        self.rows = rows
        self.statistics = Statistics(
            query_centre=new(rows * extent.group * widest.width),
            key_centre=new(rows * widest.width),
            value_centre=new(rows * widest.value_width),
            query_gain=new(rows * widest.width),
            key_gain=new(rows * widest.width),
            value_unit=new(rows),
            grain=new(4 * rows),
        )
        self._codes = Codes(
            queries=new(queries * widest.width, self._dtypes[widest.score_format]),
            keys=new(keys * widest.width, self._dtypes[widest.score_format]),
            value_codes=new(keys * widest.value_width, self._dtypes[widest.value_format]),
            query_steps=new(queries),
            query_terms=new(queries),
            key_steps=new(keys // KEY_TILE.value),
            key_terms=new(keys * extent.group),
            value_sizes=new(keys),
            value_masses=new(keys),
        )
        self.nbytes = sum(x.nbytes for x in (*self.statistics, *self._codes))

    def codes(self, recipe: Recipe) -> Codes:
        return self._codes._replace(
            queries=self._codes.queries.view(self._dtypes[recipe.score_format]),
            keys=self._codes.keys.view(self._dtypes[recipe.score_format]),
            value_codes=self._codes.value_codes.view(self._dtypes[recipe.value_format]),
        )


def _constant(recipe: Recipe) -> Recipe:
    return Recipe(*map(tl.constexpr, recipe))


def pack(problem: Problem, target: Target) -> Packed:
    recipes, extent, rotary = (
        _recipes(problem, target),
        inputs.extent(problem),
        inputs.rotary(problem),
    )
    buffers = _Buffers(problem, target, extent, recipes[-1])
    query, key, value = map(inputs.source, problem.operands)
    seen, sample = inputs.mask_summary(problem)
    root_scale = math.sqrt(abs(problem.scale) * math.log2(math.e))
    query_slots = extent.key_heads * extent.group * extent.queries.slots
    width = max(recipes[0].width, recipes[0].value_width)
    warps = 8 if width > 64 else 4

    target.launch(
        take_statistics, buffers.rows, query, key, value, rotary, extent, sample,
        buffers.statistics, root_scale, math.copysign(1, problem.scale), _constant(recipes[0]),
        num_warps=warps,
    )  # fmt: skip
    for recipe in recipes:
        shared = buffers.statistics, buffers.codes(recipe), _constant(recipe)
        target.launch(
            quantize_queries, query_slots * (QUERY_SLOT.value // QUERY_ROWS.value),
            query, rotary, extent, *shared, num_warps=warps,
        )  # fmt: skip
        target.launch(
            quantize_keys_and_values, extent.key_heads * extent.keys.slots,
            key, value, rotary, extent, seen, *shared, num_warps=warps,
        )  # fmt: skip

    banded = problem.left is not None or problem.right is not None
    kind = "tensor" if problem.mask is not None else "band" if banded else "none"
    tile = target.tile or tile_for(target.architecture, width, kind, problem.queries)
    outputs, softcap = problem.outputs, problem.softcap
    mask = None if problem.mask is None else inputs.strided(problem.mask)
    sinks = None if problem.sinks is None else problem.sinks.float().contiguous()
    options = {
        "ROWS": tile.queries,
        "BANDED": banded,
        "MASK_DTYPE": None if problem.mask is None else inputs.dtype_name(problem.mask.dtype),
        "MASK_HAS_ROWS": mask is not None and mask.row != 0,
        "OUT_DTYPE": inputs.dtype_name(outputs.dtype),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }

    def run() -> Tensors:
        out, lse = outputs.allocate()
        for recipe in recipes:
            target.launch(
                attend, query_slots * (QUERY_SLOT.value // tile.queries),
                buffers.codes(recipe), buffers.statistics, extent, mask, softcap, sinks,
                inputs.strided(out), inputs.strided(lse[..., None]) if outputs.with_lse else None,
                outputs.shape[3], _constant(recipe), **options,
            )  # fmt: skip
        return out, lse

    return Packed(run, buffers.nbytes)

"""The formats that a problem is packed in, and where each part of its workspace lies."""

import torch
import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import (
    NOTES_BESIDE_SUMS,
    TILE,
    WORD,
    Extent,
    Parts,
    Recipe,
    count_of,
)
from attn8.backends.triton.kernels.rotation import BLOCK
from attn8.backends.triton.kernels.runs import SCAN
from attn8.backends.triton.tiles import CHIPS, Target
from attn8.spec.problem import Problem
from attn8.spec.recipe import RECIPES

_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_TRITON_TYPES = {torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e4m3fnuz: tl.float8e4b8}
_ALIGNMENT = 256
_READ_BEYOND = 2048  # By load_columns: a float for each of the most threads.


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def keeps_its_codes(problem: Problem) -> bool:
    """Whether Q, K and V are E4M3 already, with one scale for each tile of keys."""
    return (
        all(operand.data.dtype in _E4M3 for operand in problem.operands)
        and problem.cos is None
        and problem.key.block > 0
        and problem.key.block % TILE.value == 0
    )


def precision_for(problem: Problem, target: Target) -> str:
    has_fp8 = CHIPS[target.architecture].fp8 is not None
    if problem.precision == "auto" and problem.quantized:
        return "fp8" if has_fp8 and keeps_its_codes(problem) else "int16"
    outputs = problem.queries * problem.head_sizes[1]
    return "int16" if outputs < RECIPES[problem.precision].fewest_outputs else problem.precision


def recipe_for(problem: Problem, target: Target) -> Recipe:
    fp8 = CHIPS[target.architecture].fp8
    precision = precision_for(problem, target)
    scores, values, noise_limit, _ = RECIPES[precision]
    if precision == "int16":
        scores, values = "none", "fp16"
    query, key, value = (operand.data.dtype for operand in problem.operands)
    has_wide = precision in ("auto", "int16")
    is_exact_if_wide = key.itemsize == 2 and problem.cos is None
    is_8_bit = values == "int8" or (values == "fp8" and fp8 is not None)
    width, value_width = (max(32, triton.next_power_of_2(size)) for size in problem.head_sizes)
    return Recipe(
        width=width,
        value_width=value_width,
        query_dtype=dtype_name(query),
        key_dtype=dtype_name(key),
        value_dtype=dtype_name(value),
        rotary_width=0 if problem.cos is None else problem.cos.shape[3],
        interleaved=problem.interleaved,
        score_format=scores,
        value_format=values,
        planes=has_wide * (2 if torch.float32 in (query, key) else 1),
        wide_is_centred=not (has_wide and is_exact_if_wide),
        noise_limit=noise_limit if has_wide else 0.0,
        fp8=tl.float16 if fp8 is None else _TRITON_TYPES[fp8],
        fp8_top=torch.finfo(fp8 or torch.float8_e4m3fn).max,
        round_by_hand=fp8 is None or target.interpreted,
        pass_through=precision == "fp8" and keeps_its_codes(problem),
        operand_order=is_8_bit and target.architecture.startswith("sm_"),
    )


def lay_out(
    recipe: Recipe, extent: Extent, sequences: int, lists_lean_tiles: bool
) -> tuple[Parts, int]:
    """The offsets, and the size of the whole in bytes."""
    slots = extent.key_heads * extent.group * count_of(extent.queries.slots)
    tiles = extent.key_heads * count_of(extent.keys.slots)
    queries, keys, heads = slots * TILE.value, tiles * TILE.value, sequences * extent.key_heads
    code_bytes = {"none": 0, "int8": 1, "fp8": recipe.fp8.primitive_bitwidth // 8, "fp16": 2}
    narrow, wide = recipe.width * code_bytes[recipe.score_format], recipe.width * 2 * recipe.planes
    list_words = 1 + triton.cdiv(count_of(extent.keys.slots), SCAN.value) * SCAN.value // WORD.value
    sizes = {
        "key_codes": keys * narrow,
        "value_codes": keys * recipe.value_width * code_bytes[recipe.value_format],
        "query_codes": queries * narrow,
        "wide_queries": queries * wide,
        "wide_keys": keys * wide,
    }
    for count, names in (
        (queries, "query_steps wide_query_steps query_terms"),
        (keys, "key_flaws"),
        (slots, "slot_step_squares slot_norm_squares"),
        (tiles, "tile_norm_squares tile_is_regular"),
        (tiles * (NOTES_BESIDE_SUMS.value + recipe.value_width), "tile_notes"),
        (slots * 2 * list_words * lists_lean_tiles, "tile_lists"),
        (heads * recipe.width, "key_centre balance inverse_balance"),
        (heads * recipe.value_width, "value_centre value_unit inverse_value_unit"),
        (BLOCK.value**2 // 2, "hadamard"),
    ):
        sizes |= dict.fromkeys(names.split(), 4 * count)
    offsets, end = [], 0
    for name in Parts._fields:
        offsets.append(end // 16)
        end += -(-sizes[name] // _ALIGNMENT) * _ALIGNMENT
    return Parts(*offsets), end + _READ_BEYOND

"""Every entry of the tile table compiles for its chip, to the instructions intended."""

import re

import pytest
import torch

import attn8
from attn8.backends.triton.tiles import CHIPS, TILES
from attn8.spec.describe import describe

pytestmark = pytest.mark.compiles
targets = pytest.importorskip("triton_targets")

# The matrix instructions for 8-bit integers and for FP8.
INSTRUCTIONS = {
    "sm_80": (r"mma\.sync\S*\.s8\.s8", None),
    "sm_89": (r"mma\.sync\S*\.s8\.s8", r"mma\.sync\S*\.e4m3\.e4m3"),
    "sm_90": (r"wgmma\S*\.s8\.s8", r"wgmma\S*\.e4m3\.e4m3"),
    "sm_100": (r"tcgen05\.mma\S*kind::i8|mma\.sync\S*\.s8\.s8", r"tcgen05\.mma\S*kind::f8f6f4"),
    "sm_120": (r"mma\.sync\S*\.s8\.s8", r"mma\.sync\S*\.e4m3\.e4m3"),
    "gfx942": (r"v_mfma_i32\w*_i8", r"v_mfma_f32\w*_fp8_fp8"),
    "gfx950": (r"v_mfma_i32\w*_i8", r"v_mfma\w*(_fp8_fp8|_f8f6f4)"),
    "gfx1100": (r"v_wmma_i32\w*_iu8", None),
    "gfx1201": (r"v_wmma_i32\w*_iu8", r"v_wmma_f32\w*_fp8_fp8"),
}
# Length classes that share a tile share the compiled kernel.
ENTRIES = list(dict.fromkeys((*key[:3], tile) for key, tile in TILES.items()))


def problem_with(width, mask="none", **options):
    x = torch.empty(1, 2, 256, width, dtype=torch.bfloat16)
    options |= {"is_causal": mask == "band"}
    if mask == "tensor":
        options["attn_mask"] = torch.ones(256, 256, dtype=torch.bool)
    return describe(x, x, x, **options)[0]


def check(architecture, kernel, recipe):
    assert kernel.metadata.shared <= CHIPS[architecture].shared_bytes
    if architecture.startswith("sm_") and recipe.width.value <= 128:
        assert targets.spilled_bytes(kernel) == 0
    if kernel.name == "attend":
        int8, fp8 = INSTRUCTIONS[architecture]
        if recipe.score_format.value == "int8":
            assert re.search(int8, targets.assembly(kernel))
        if recipe.value_format.value == "fp8" and fp8:
            assert re.search(fp8, targets.assembly(kernel))


@pytest.mark.parametrize(("architecture", "width", "mask", "tile"), ENTRIES, ids=str)
def test_table_entry(architecture, width, mask, tile):
    kernels = targets.compile_for(architecture, problem_with(width, mask), tile, only="attend")
    assert [recipe.heads.value for _, recipe in kernels] == ["narrow", "wide"]
    for kernel, recipe in kernels:
        check(architecture, kernel, recipe)


@pytest.mark.parametrize("architecture", CHIPS)
def test_quantizers_and_all_fp8(architecture):
    kernels = targets.compile_for(architecture, problem_with(128, precision="fp8"))
    assert len(kernels) == 4
    for kernel, recipe in kernels:
        check(architecture, kernel, recipe)


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_every_option_at_once(architecture):
    table = torch.ones(256, 32)
    options = {"softcap": 9.0, "sinks": torch.ones(2), "return_lse": True, "window": (9, 9)}
    with_floats = problem_with(
        64, attn_mask=torch.ones(256, 256), rope=attn8.Rope(table, table), **options
    )
    x = attn8.quantize(torch.ones(1, 2, 256, 64))
    packed = describe(x, x, x, **options)[0]
    packed.query_offsets = packed.key_offsets = torch.tensor([0, 256])
    for problem in (with_floats, packed):
        for kernel, _ in targets.compile_for(architecture, problem):
            assert kernel.metadata.shared <= CHIPS[architecture].shared_bytes

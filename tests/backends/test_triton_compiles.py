"""The kernels compile for every chip, to the instructions intended, and load as on a GPU."""

import re
from unittest import mock

import pytest
import torch

import attn8
from attn8.backends.protocol import TOO_SMALL
from attn8.backends.triton import flash_backend, verdict
from attn8.backends.triton.tiles import CHIPS, Target
from attn8.dispatch import decide
from attn8.spec.describe import describe
from attn8.spec.weight_format import Form
from oracle import attention64, head_error, inputs

pytestmark = pytest.mark.compiles
targets = pytest.importorskip("triton_targets")
idle_gpu = pytest.importorskip("idle_gpu")
compiled = pytest.importorskip("attn8.backends.triton.compiled")
flash_launch = pytest.importorskip("attn8.backends.triton.flash_launch")
linear = pytest.importorskip("attn8.backends.triton.linear")
converted = pytest.importorskip("attn8.backends.triton.converted")
trial_process = pytest.importorskip("attn8.backends.triton.trial_process")
trials = pytest.importorskip("attn8.backends.triton.trials")
pages = pytest.importorskip("attn8.backends.triton.pages")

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


def problem_with(width=128, dtype=torch.bfloat16, **options):
    x = torch.empty(1, 2, 256, width, dtype=dtype)
    return describe(x, x, x, **options)[0]


def fitting(architecture, problem, only=None):
    """Compiles the kernels, and returns the last."""
    kernels = targets.compile_for(problem, Target(architecture), only)
    assert max(kernel.shared_bytes for kernel in kernels) <= CHIPS[architecture].shared_bytes
    if architecture == "sm_90":
        assert not kernels[-1].serialises_products
    return kernels[-1]


@pytest.mark.parametrize("architecture", CHIPS)
def test_auto_multiplies_integers(architecture):
    kernel = fitting(architecture, problem_with())
    assert re.search(INSTRUCTIONS[architecture][0], kernel.assembly)


@pytest.mark.parametrize("architecture", CHIPS)
def test_fp8_multiplies_fp8_where_the_chip_can(architecture):
    kernel = fitting(architecture, problem_with(64, precision="fp8", is_causal=True), "attend")
    assert re.search(INSTRUCTIONS[architecture][1] or "f16", kernel.assembly)


@pytest.mark.parametrize("architecture", ["sm_90", "sm_100", "gfx942"])
def test_the_smallest_heads_fit(architecture):
    fitting(architecture, problem_with(8, torch.float16))


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90", "gfx942"])
def test_the_largest_heads_fit(architecture):
    fitting(architecture, problem_with(256, torch.float32))


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90", "gfx942"])
def test_int16_fits(architecture):
    fitting(architecture, problem_with(precision="int16"), "attend")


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
        fitting(architecture, problem)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_120", "gfx942", "gfx1100"])
def test_decoding_fits(architecture):
    q, k, v = inputs(1, 300, 128, heads=4, key_heads=2)
    problem, _ = describe(q, k, v, attn_mask=torch.ones(300) > 0, enable_gqa=True, softcap=9.0)
    table = torch.zeros(1, 4, 2, 3, dtype=torch.int64)
    for launch in pages.launches(problem, (table, table), (k, v))[2]:
        kernel = targets.Kernel(launch, architecture)
        assert kernel.shared_bytes <= CHIPS[architecture].shared_bytes


@pytest.mark.parametrize(("target", "most"), targets.MOST_INSTRUCTIONS_PER_SCORE.items(), ids=str)
def test_the_inner_loop_is_lean(target, most):
    assert targets.instructions_per_score(problem_with(), target) <= most


@pytest.mark.parametrize("mask", [None, torch.ones(256, 256, dtype=torch.bool)], ids=type)
def test_hoppers_lean_loops_spill_nothing_and_other_spills_do_not_grow(mask):
    problem = problem_with(attn_mask=mask)
    *packing, careful, lean = targets.compile_for(problem, Target("sm_90"))
    assert targets.spills_in_lean_loops(problem, Target("sm_90")) == 0
    assert careful.blocks_per_core >= 3
    assert max(kernel.spilled_bytes for kernel in packing) <= (0 if mask is None else 8)
    assert careful.spilled_bytes <= 96
    assert lean.spilled_bytes <= 160  # Addresses, saved once for each slot of queries.


@pytest.mark.parametrize("precision", ["auto", "fp8"])
@pytest.mark.parametrize("width", [64, 128])
def test_no_register_is_reused_while_an_asynchronous_product_reads_it(precision, width):
    problem = problem_with(width, precision=precision)
    for target in (Target("sm_90"), Target("sm_90", has_gluon=False)):
        for kernel in targets.compile_for(problem, target, "attend"):
            assert kernel.writes_to_operands_in_flight() == [], kernel.name


def test_a_planted_reuse_of_such_a_register_is_found():
    kernel = targets.compile_for(problem_with(), Target("sm_90"), "attend_on")[0]
    code = kernel.instructions
    at = max(i for i, x in enumerate(code) if "GMMA" in x.name and x.registers[1] is not None)
    write = code[at]._replace(name="MOV", operands=f"R{code[at].registers[1] + 3}, RZ")
    code.insert(at + 1, write)
    assert kernel.writes_to_operands_in_flight() == [(code[at], write)]


@pytest.mark.parametrize("architecture", ["sm_89", "sm_120"])
def test_the_portable_lean_loop_spills_nothing(architecture):
    assert targets.spills_in_lean_loops(problem_with(is_causal=True), Target(architecture)) == 0


@pytest.mark.parametrize("architecture", CHIPS)
def test_linear_layers_multiply_integers_and_spill_nothing(architecture):
    x, weight = (torch.empty(rows, 3072, dtype=torch.bfloat16) for rows in (512, 1024))
    product = linear.Product(x, weight, x[0, :1024], x.dtype, 0.04)
    launches = linear.LinearPlan(product, Target(architecture)).launches(product)[2]
    kernels = [targets.Kernel(launch, architecture) for launch in launches]
    assert re.search(INSTRUCTIONS[architecture][0], kernels[2].assembly)
    assert max(kernel.shared_bytes for kernel in kernels) <= CHIPS[architecture].shared_bytes
    assert {kernel.name: kernel.spilled_bytes for kernel in kernels if kernel.spilled_bytes} == {}


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90", "gfx942"])
@pytest.mark.parametrize(("inputs", "dtype"), [(15360, torch.bfloat16), (100, torch.float32)])
def test_wide_and_odd_linear_layers_fit(architecture, inputs, dtype):
    x, weight = torch.empty(9, inputs, dtype=dtype), torch.empty(inputs, 70, dtype=dtype).T
    product = linear.Product(x, weight, None, dtype, 0.04)
    for launch in linear.LinearPlan(product, Target(architecture)).launches(product)[2]:
        assert targets.Kernel(launch, architecture).shared_bytes <= CHIPS[architecture].shared_bytes


def converted_kernels(architecture, inputs, outputs=1024, dtype=torch.bfloat16):
    x, form = torch.empty(512, inputs, dtype=dtype), Form(outputs, inputs)
    codes = torch.empty(form.nbytes, dtype=torch.uint8)
    product = linear.Product(x, codes, x.new_empty(outputs), dtype, 0.04, form)
    launches = converted.ConvertedPlan(product, Target(architecture)).launches(product)[2]
    kernels = [targets.Kernel(launch, architecture) for launch in launches]
    assert max(kernel.shared_bytes for kernel in kernels) <= CHIPS[architecture].shared_bytes
    return kernels


@pytest.mark.parametrize("architecture", CHIPS)
def test_converted_layers_multiply_integers_and_spill_nothing(architecture):
    coding, product, *_ = converted_kernels(architecture, 3072)
    assert re.search(INSTRUCTIONS[architecture][0], product.assembly)
    assert (coding.spilled_bytes, product.spilled_bytes) == (0, 0)
    assert architecture != "sm_90" or product.writes_to_operands_in_flight() == []


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90", "gfx942"])
@pytest.mark.parametrize(("inputs", "dtype"), [(15360, torch.bfloat16), (130, torch.float32)])
def test_wide_and_odd_converted_layers_fit(architecture, inputs, dtype):
    converted_kernels(architecture, inputs, 70, dtype)


@pytest.mark.parametrize("architecture", flash_backend.PACKAGES)
def test_the_pass_that_feeds_flashattention_fits(architecture):
    table = torch.ones(256, 128)
    problem = problem_with(precision="fp8", rope=attn8.Rope(table, table))
    for launch in flash_launch.FlashPlan(problem, Target(architecture), None).coding(problem)[1]:
        assert targets.Kernel(launch, architecture).shared_bytes <= CHIPS[architecture].shared_bytes


def test_a_small_model_compiles_nothing(monkeypatch):
    monkeypatch.delattr(compiled.Launch, "compile")
    with idle_gpu.hopper(), attn8.record() as calls:
        attn8.attention(*inputs(512, 512))
    assert calls[0].fallback == TOO_SMALL


def test_a_binary_that_fails_its_self_check_gives_no_result():
    """This GPU computes nothing."""
    tensors, options = inputs(256, 256), {"softcap": 9.0}
    decide.warn_once.cache_clear()
    with idle_gpu.hopper(proven=set()) as launches:
        with pytest.warns(RuntimeWarning, match="failed their self-check") as caught:
            out = attn8.attention(*tensors, **options)
        before = launches.value
        with pytest.raises(ValueError, match="failed their self-check"):
            attn8.attention(*inputs(300, 200), backend="triton", **options)
    assert (len(caught), launches.value) == (1, before)
    assert head_error(out, attention64(*tensors, **options)[0]) < 1e-5


def test_the_portable_kernel_replaces_hoppers_if_that_fails(monkeypatch):
    monkeypatch.setattr(trials, "fault_in", mock.Mock(side_effect=["off by 90%", None]))
    monkeypatch.setattr(verdict, "save", mock.Mock())
    x = torch.empty(1, 2, 256, 128, dtype=torch.bfloat16)
    with idle_gpu.hopper(proven=set()) as launches:
        with pytest.warns(RuntimeWarning, match="portable kernel.*off by 90%"):
            attn8.attention(x, x, x, backend="triton")
        before = launches.value
        attn8.attention(x, x, x, backend="triton")
    assert launches.value - before == 3


def test_each_binary_is_checked_once_and_lack_of_memory_is_no_verdict(monkeypatch):
    proven, outcomes = set(), [torch.OutOfMemoryError(), None, None]
    monkeypatch.setattr(trials, "fault_in", mock.Mock(side_effect=outcomes))
    monkeypatch.setattr(verdict, "save", mock.Mock())

    def attend(tokens, softcap=9.0, **options):
        with idle_gpu.hopper(proven=proven):  # As a new process would.
            attn8.attention(*inputs(tokens, tokens), softcap=softcap, backend="triton", **options)
        return len(proven), verdict.save.call_count

    with idle_gpu.hopper(proven=proven):
        with pytest.raises(ValueError, match="no memory"):
            attn8.attention(*inputs(), softcap=9.0, backend="triton")
        assert not verdict.load(None).failed
    assert [attend(256), attend(512, 3.0), attend(256, return_lse=True)] == [(2, 1), (2, 1), (4, 2)]


def test_a_call_makes_four_launches():
    x = torch.empty(1, 2, 256, 128, dtype=torch.bfloat16)
    with idle_gpu.hopper() as launches:
        before = launches.value
        attn8.attention(x, x, x, backend="triton")
    assert launches.value - before == 4


def test_a_kernel_that_does_not_fit_gives_one_warning_and_the_exact_result():
    tensors, options = inputs(256, 256), {"softcap": 9.0}
    want = attention64(*tensors, **options)[0]
    decide.warn_once.cache_clear()
    with idle_gpu.hopper(index=1, shared_bytes=1024):
        with pytest.warns(RuntimeWarning, match="does not compile or fit.*shared") as caught:
            outs = [
                attn8.attention(*tensors, **options),
                attn8.attention(*tensors, **options),
                attn8.prepare(*tensors, **options).run(),
            ]
        with pytest.raises(ValueError, match="does not compile or fit"):
            attn8.attention(*tensors, backend="triton", **options)
    assert len(caught) == 1
    assert max(head_error(out, want) for out in outs) < 1e-5

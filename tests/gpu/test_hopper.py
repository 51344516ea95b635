"""Hopper's own lean kernel, on calls long enough to reach it. With no GPU, in a model of Gluon."""

import pytest
import torch

import attn8
from attn8.backends.triton import backend, launch, trials
from attn8.backends.triton.tiles import Target, target_of
from attn8.spec.describe import describe
from engines import TRITON_DEVICE, moved
from oracle import attention64, head_error, inputs

DEVICE = moved(torch.ones(1), TRITON_DEVICE).device
HOPPER = Target("sm_90", TRITON_DEVICE == "cpu", cores=2)
pytestmark = pytest.mark.skipif(target_of(DEVICE).architecture != "sm_90", reason="needs Hopper")


def run(problem):
    """The result, and how many wide and 8-bit tiles went to that kernel."""
    plan = launch.plan_for(problem, HOPPER)
    with backend.running_on(DEVICE):
        held = plan.pack(problem)
        result = moved(plan.run(held), "cpu")
    lists = held.workspace.view(torch.int32)[
        4 * plan.layout.tile_lists : 4 * plan.layout.key_centre
    ]
    words = 1 + 4 * -(-len(problem.key.data) * problem.keys // 128**2)
    counts = lists[: plan._slots * 2 * words].view(-1, 2, words)[..., 0].sum(0).tolist()
    return *result, counts[::-1]


def check(tensors, bound=0.03, precision="auto", **options):
    on_device = {name: moved(x, DEVICE) for name, x in options.items()}
    problem = describe(
        *moved(tuple(tensors), DEVICE), precision=precision, return_lse=True, **on_device
    )[0]
    out, lse, counts = run(problem)
    want, want_lse = attention64(*tensors, **options)
    assert head_error(out, want) < bound
    assert (lse - want_lse).where(lse != want_lse, 0).square().mean().sqrt() < bound
    return counts


def mixed(*sizes, **options):
    """Some keys widen for all queries, and some queries for all keys."""
    q, k, v = inputs(*sizes, **options)
    q[:, :, 128:256] *= 8
    k[:, :, 256:384] *= 8
    return q.bfloat16(), (k + 3).bfloat16(), v.bfloat16()


@pytest.mark.parametrize(("width", "value_width"), [(128, 128), (64, 104), (80, 40)])
def test_wide_8_bit_and_careful_tiles_merge(width, value_width):
    tensors = mixed(300, 700, width, heads=2, key_heads=1, value_width=value_width)
    assert check(tensors, enable_gqa=True) == [2 * 7, 2 * 8]


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "causal_align": "bottom_right"},
        {"window": (200, 200), "scale": -0.1},
        {"sinks": torch.tensor([12.0])},
        {"attn_mask": torch.arange(640) // 100 != 1},
        {"attn_mask": torch.zeros(640).where(torch.arange(640) < 400, torch.finfo().min)},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(options):
    assert min(check(mixed(260, 640, heads=1, batch=2), **options)) > 0


@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.025), ("fp8", 0.062)])
def test_precisions_that_do_not_widen(precision, bound):
    assert check(inputs(130, 640, 128, heads=1), bound, precision) == [0, 10]


def test_huge_wide_scores_keep_their_top():
    q, k, v = inputs(128, 256, heads=1)
    assert check([x.half() for x in (q * 60, k * 60, v)], 0.05) == [2, 0]


def test_more_tiles_than_one_correction_or_one_word_holds():
    q, k, v = inputs(64, 128 * 163, heads=1)
    k[:, :, 128 * 30 : 128 * 33] *= 8
    assert check([x.bfloat16() for x in (q, k, v + 1)]) == [3, 160]


def test_packed_sequences():
    q, k, v = mixed(600, 900, heads=1)
    problem = describe(*moved((q, k, v), DEVICE))[0]
    spans = [0, 10, 10, 400, 600], [0, 300, 310, 900, 900]
    problem.query_offsets, problem.key_offsets = (torch.tensor(x, device=DEVICE) for x in spans)
    out = run(problem)[0]
    for rows, keys in ((slice(10), slice(300)), (slice(10, 400), slice(310, 900))):
        want = attention64(q[:, :, rows], k[:, :, keys], v[:, :, keys])[0]
        assert head_error(out[:, :, rows], want) < 0.03
    assert not out[:, :, 400:].any()


@pytest.mark.parametrize("operand", [0, 1, 2])
def test_a_nan_shows_where_it_is_seen(operand):
    tensors = mixed(384, 384, heads=1)
    tensors[operand][0, 0, 200, 5] = torch.nan
    out = run(describe(*moved(tensors, DEVICE), is_causal=True)[0])[0]
    rows = out[0, 0].isnan().any(-1).nonzero().flatten().tolist()
    assert rows == ([200] if operand == 0 else list(range(200, 384)))


@pytest.mark.parametrize("mask", [None, torch.ones(9, 9, dtype=torch.bool)], ids=type)
def test_a_trial_passes_and_reaches_both_passes(mask):
    problem = describe(*moved(mixed(9, 9, 128, heads=1), DEVICE), attn_mask=moved(mask, DEVICE))[0]
    small = trials.small_call(problem, trials.QUERIES, trials.KEYS, "auto")
    *result, counts = run(small)
    assert min(counts) > 0
    assert trials.fault_in(small, moved(tuple(result), DEVICE)) is None


def test_float16_output_of_larger_values_is_not_merged():
    x = attn8.quantize(torch.ones(1, 1, 128, 64), block=128)
    problems = (describe(x, x, x, out_dtype=dtype)[0] for dtype in (torch.float16, torch.bfloat16))
    assert [launch.AttentionPlan(x, HOPPER).loop.lists_lean_tiles for x in problems] == [
        False,
        True,
    ]

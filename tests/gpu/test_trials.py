"""The small calls that prove a binary: it can run them, and they show its faults."""

import random
from dataclasses import replace

import pytest
import torch

import attn8
from attn8.backends.triton import backend, compiled, launch, pages, trials
from attn8.backends.triton.tiles import Target, target_of
from attn8.cache import on_gpu
from attn8.spec.describe import describe
from engines import TRITON_DEVICE, moved
from oracle import inputs

DEVICE = moved(torch.ones(1), TRITON_DEVICE).device


def oddly_laid_out(pick, shape, dtype):
    """With its axes in any order, gaps, broadcasts, overlaps, or an odd address."""
    way = pick(["plain", "plain", "permuted", "sliced", "expanded", "overlapping"])
    order = pick([(0, 2, 1, 3), (3, 2, 1, 0), (1, 0, 3, 2)]) if way == "permuted" else range(4)
    x = torch.zeros([shape[axis] + 3 * (way == "sliced") for axis in order], dtype=dtype)
    x = x.permute(*order)[tuple(slice(-size, None) for size in shape)]
    if way == "expanded":
        x = x.narrow(pick([0, 1, 2]), 0, 1).expand(shape)
    return x.as_strided(shape, (*x.stride()[:2], 1, 1)) if way == "overlapping" else x


def any_call(seed):
    pick = random.Random(seed).choice
    batch, key_heads, group = pick([1, 1, 3]), pick([1, 2, 3, 16, 20]), pick([1, 1, 2])
    heads, queries, keys = key_heads * group, pick([1, 17, 128]), pick([1, 130, 1024])
    width, value_width = pick([(64, 64), (128, 128), (40, 24), (8, 1), (1, 7)])
    dtype = pick([torch.bfloat16, torch.float16, torch.float32])
    shapes = (heads, queries, width), (key_heads, keys, width), (key_heads, keys, value_width)
    tensors = [oddly_laid_out(pick, (batch, *shape), dtype) for shape in shapes]
    if pick([0, 0, 1]):
        block = pick([1, 48, 128, 1024, None])
        tensors = [attn8.quantize(x, block=block) for x in tensors]
    options = {
        "precision": pick(["auto", "auto", "int8", "int16", "fp8"]),
        "window": pick([None, None, (1, 0), (None, 0), (4096, 5000), (7, 16)]),
        "return_lse": pick([False, True]),
        "softcap": pick([None, None, 30.0]),
        "sinks": pick([None, torch.ones(heads)]),
    }
    if pick([0, 1]):
        shape = [pick([1, size]) for size in (batch, heads, queries, keys)]
        options["attn_mask"] = oddly_laid_out(pick, shape, pick([torch.bool, dtype]))
    if width > 1 and pick([0, 1]):
        table = torch.ones(pick([1, batch]), 1024, pick([2, width]))
        options["rope"] = attn8.Rope(table, table, pick([False, True]))
    return describe(*tensors, enable_gqa=True, **options)[0]


@pytest.mark.skipif(TRITON_DEVICE != "cpu", reason="it launches nothing")
def test_the_binaries_of_any_call_can_run_its_trial():
    for seed in range(150):
        problem = any_call(seed)
        plan = launch.AttentionPlan(problem, Target("sm_90"))
        assert compiled.can_stand_in(plan.trial(problem).launches, plan.launches(problem)[1]), seed


def test_a_trial_that_breaks_an_assumption_of_the_binary_is_refused():
    def launches(*arguments):
        return [compiled.Launch(launch.attend, 1, arguments, {})]

    x = torch.ones(9, dtype=torch.int8)
    assert compiled.can_stand_in(launches(1, 32, 16, 16, x), launches(1, 16, 5, 2**40, x[1:]))
    for given, assumed in [(2, 1), (8, 16), (x[1:], x), (x.byte(), x), (None, x)]:
        assert not compiled.can_stand_in(launches(given), launches(assumed))


def run(launches):
    with backend.running_on(DEVICE):
        for each in launches:
            each.kernel[(each.programs,)](*each.arguments, **each.options)


@pytest.mark.parametrize("precision", ["auto", "fp8"])
def test_a_trial_passes_and_shows_a_lost_mask(monkeypatch, precision):
    monkeypatch.setattr(trials, "QUERIES", 144)
    monkeypatch.setattr(trials, "KEYS", 368)
    mask = torch.ones(50, 50, dtype=torch.bool, device=DEVICE)
    tensors = moved(inputs(50, 50, 32, heads=1), DEVICE)
    problem = describe(*tensors, attn_mask=mask, precision=precision, return_lse=True)[0]
    plan = launch.AttentionPlan(problem, target_of(DEVICE))
    trial = plan.trial(problem)
    run(trial.launches)
    assert trial.fault() is None

    launches = launch.AttentionPlan.launches
    hiding_nothing = lambda self, x: launches(self, replace(x, mask=x.mask | True))  # noqa: E731
    monkeypatch.setattr(launch.AttentionPlan, "launches", hiding_nothing)
    trial = plan.trial(problem)
    run(trial.launches)
    assert "off by" in trial.fault()


def test_the_trial_of_a_decoding_step():
    q, k, v = moved(inputs(1, 100, 40, heads=4, key_heads=2), DEVICE)
    cache = attn8.KVCache()
    cache.append(k, v)
    contents, mask = cache._store.contents, torch.ones(100, device=DEVICE) > 0
    problem = describe(q, k, v, attn_mask=mask, enable_gqa=True)[0]
    trial = on_gpu.trial(problem, contents[2:4])
    assert compiled.can_stand_in(
        trial.launches, pages.launches(problem, *on_gpu._places(contents))[2]
    )
    run(trial.launches)
    assert trial.fault() is None
    trial.launches[1].arguments[3].data[1, 3] *= 1.02
    assert "off by" in trial.fault()

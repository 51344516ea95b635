"""The feeding of FlashAttention's FP8 kernel. Its package is a stand-in here."""

import sys
import warnings

import pytest
import torch

import attn8
import flash_stand_in
from attn8 import compat
from attn8.backends import candidates
from attn8.backends.triton import (
    backend,
    compiled,
    flash_backend,
    flash_launch,
    race,
    trials,
    verdict,
)
from attn8.backends.triton.tiles import target_of
from attn8.lab.measure import peers
from attn8.spec.describe import describe
from engines import TRITON_DEVICE, Engine, moved
from oracle import attention64, head_error, inputs

DEVICE = moved(torch.ones(1), TRITON_DEVICE).device
FLASH = Engine("flash", None, "fp8", TRITON_DEVICE)
pytestmark = pytest.mark.skipif(target_of(DEVICE).architecture != "sm_90", reason="needs Hopper")


@pytest.fixture(autouse=True)
def package(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTN8_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "flash_attn_interface", flash_stand_in)
    monkeypatch.setitem(candidates.CANDIDATES, DEVICE.type, ("triton",))
    monkeypatch.setitem(candidates.FP8_CANDIDATES, DEVICE.type, ("flash",))
    monkeypatch.setattr(race, "SIZES", ((64, 1),))
    caches = flash_backend.find, flash_backend.warn_once, verdict.load, peers.find
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def table(width):
    angles = torch.randn(200, width // 2).repeat(1, 2)
    return angles.cos(), angles.sin()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"batch": 2, "heads": 4, "key_heads": 2}, {"enable_gqa": True, "scale": 0.11}),
        ({"queries": 130, "keys": 130, "width": 40}, {"is_causal": True}),
        ({"queries": 70, "keys": 40}, {"is_causal": True, "causal_align": "bottom_right"}),
        ({"width": 128}, {"rope": attn8.Rope(*table(96))}),
    ],
)
def test_it_has_the_error_of_fp8(shape, options):
    tensors = inputs(**shape)
    assert (
        0.02 < head_error(FLASH(*tensors, **options), attention64(*tensors, **options)[0]) < 0.062
    )


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_any_magnitude_and_an_offset_of_the_keys(size):
    q, k, v = inputs(heads=1)
    k[..., 3:8] += 200
    FLASH.check(q * size, k / size, v * size)


@pytest.mark.parametrize("operand", [0, 1, 2])
def test_a_token_that_the_sample_missed_is_not_clipped(operand):
    tensors = inputs(heads=2)
    tensors[operand][:, 1, 1] *= 300
    problem = describe(*moved(tensors, DEVICE), precision="fp8")[0]
    with backend.running_on(DEVICE):
        held = flash_backend.FlashBackend()._plan(problem).pack(problem)
    largest = held.codes[operand].float().abs().amax((0, 1, 3)).tolist()
    assert (8 < largest[0] < 64, 128 <= largest[1] <= 256) == (True, True)
    if operand == 2:
        FLASH.check(*tensors)


def test_small_values_beside_a_sample_of_zeros():
    q, k, v = inputs(heads=1)
    v[:, :, ::5] = 0
    FLASH.check(q, k, v * 1e-33)


@pytest.mark.parametrize("operand", [0, 1, 2])
def test_a_nan_shows_only_where_it_is_seen(operand):
    tensors = inputs(90, 90, heads=1)
    tensors[operand][:, :, 70, 3] = torch.nan
    rows = FLASH(*tensors, is_causal=True)[0, 0].isnan().any(-1).nonzero().flatten().tolist()
    assert rows == ([70] if operand == 0 else list(range(70, 90)))


def where_it_ran(function=attn8.attention, **options):
    with attn8.record() as calls:
        function(*moved(inputs(64, 96, heads=1), DEVICE), **options)
    return calls[0].backend, calls[0].kernel


def test_it_runs_where_it_beat_attn8s_own_fp8_kernel(monkeypatch):
    monkeypatch.setattr(race, "speedup", lambda *_: 1.3)
    assert where_it_ran(precision="fp8") == ("flash", "FlashAttention-3")
    assert where_it_ran(compat.fp8_fa3_sdpa)[0] == "flash"
    mask = torch.ones(96, device=DEVICE)
    for options in (
        {"is_causal": True},
        {"attn_mask": mask},
        {"return_lse": True},
        {"scale": -1.0},
    ):
        assert where_it_ran(precision="fp8", **options)[0] == "triton"
    with pytest.raises(ValueError, match="only precision"):
        where_it_ran(backend="flash")


def test_it_does_not_run_where_it_lost_or_is_missing(monkeypatch):
    monkeypatch.setattr("attn8.timing.time_call", lambda *_, **__: 1.0)
    assert where_it_ran(precision="fp8")[0] == "triton"
    assert verdict.load(DEVICE).speedups == {"FlashAttention-3 64,64 float32 fp8 64": 1.0}
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    flash_backend.find.cache_clear()
    with warnings.catch_warnings(action="error"):
        assert where_it_ran(precision="fp8")[0] == "triton"


def test_a_build_without_fp8_warns_once(monkeypatch):
    monkeypatch.setattr(flash_stand_in, "flash_attn_func", lambda *_, **__: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught:
        assert [where_it_ran(precision="fp8")[0] for _ in range(2)] == ["triton"] * 2
    assert len(caught) == 1


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_trial_shows_a_package_that_ignores_a_descale(monkeypatch, is_causal):
    monkeypatch.setattr(trials, "QUERIES", 80)
    monkeypatch.setattr(trials, "KEYS", 112)
    problem = describe(*moved(inputs(9, 9, heads=1), DEVICE), is_causal=is_causal, precision="fp8")[
        0
    ]

    def faulty(*codes, k_descale, **options):
        return flash_stand_in.flash_attn_func(*codes, k_descale=k_descale**0, **options)

    for function in (flash_stand_in.flash_attn_func, faulty):
        plan = flash_launch.FlashPlan(
            problem, target_of(DEVICE), flash_backend.Kernel("", "", function)
        )
        trial = plan.trial(problem)
        assert compiled.can_stand_in(trial.launches, plan.coding(problem)[1])
        with backend.running_on(DEVICE):
            for each in trial.launches:
                each.kernel[(each.programs,)](*each.arguments, **each.options)
        assert (trial.fault() is None) == (function is not faulty)


def test_the_benchmarks_arms():
    x = peers.Inputs(*(x.bfloat16() for x in moved(inputs(heads=1), DEVICE)))
    flash_stand_in.calls.clear()
    assert torch.equal(peers.ON_GPUS["fa3_fp8"](x).cpu(), FLASH(*x.tensors))
    assert flash_stand_in.calls
    with pytest.raises(peers.UnavailableError, match="FP8 only on sm_100"):
        peers.ON_GPUS["fa4_fp8"](x)

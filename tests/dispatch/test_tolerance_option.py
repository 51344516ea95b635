"""How a tolerance reaches the kernel. tests/conformance holds the kernels to it."""

import pickle
from pathlib import Path

import pytest
import torch

import attn8
from attn8.dispatch.decide import TOO_TIGHT
from attn8.lab.measure.usage import peak_extra_bytes
from models import Attend, idle_warnings, needs_tuned_kernel
from oracle import attention64, clustered, head_error, inputs

pytestmark = needs_tuned_kernel


def recorded(function, *args, **options):
    with attn8.record() as calls, torch.no_grad():
        out = function(*args, **options)
    (call,) = calls
    return out, call


@pytest.mark.parametrize("tolerance", [0, -0.1, 1, 3, torch.nan, torch.inf, True, "0.03"])
def test_only_a_number_between_0_and_1_will_do(tolerance):
    takers = [
        lambda **x: attn8.attention(*inputs(1), **x),
        lambda **x: attn8.apply(Attend(), **x),
        lambda **x: attn8.enabled(**x).__enter__(),
        lambda **x: attn8.calibrate(Attend(), print, **x),
    ]
    for taker in takers:
        with pytest.raises((TypeError, ValueError), match="tolerance"):
            taker(tolerance=tolerance)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_precision_that_cannot_widen_is_refused(precision):
    with pytest.raises(ValueError, match="leave precision out"):
        attn8.attention(*inputs(), precision=precision, tolerance=0.03)


def test_the_cache_refuses_one():
    (q, k, v), cache = inputs(1), attn8.KVCache()
    cache.append(k, v)
    with pytest.raises(ValueError, match="no tolerance"):
        cache.attend(q, tolerance=0.03)


def test_the_record_with_and_without():
    tensors = clustered()
    plain, within = (recorded(attn8.attention, *tensors, tolerance=x)[1] for x in (None, 0.03))
    assert (plain.density, plain.estimated_error) == (1.0, None)
    assert (within.density < 0.5, 0.005 < within.estimated_error < 0.03) == (True, True)
    assert recorded(attn8.attention, *inputs(1), tolerance=0.03)[1].estimated_error == 0


@pytest.mark.parametrize("tolerance", [1e-6, 2.1e-4])
@pytest.mark.parametrize("options", [{}, {"softcap": 30.0}])
def test_what_no_kernel_meets_runs_exactly_and_is_warned_of(tolerance, options):
    tensors = inputs(2048, 2048)
    out, call = recorded(attn8.attention, *tensors, tolerance=tolerance, **options)
    assert (call.backend, call.precision, call.fallback) == ("torch", "exact", TOO_TIGHT)
    assert head_error(out, attention64(*tensors, **options)[0]) < 1e-5
    with pytest.raises(ValueError, match=TOO_TIGHT):
        attn8.attention(*tensors, tolerance=tolerance, backend="cpu", **options)
    with idle_warnings() as said:
        recorded(attn8.apply(Attend(), tolerance=tolerance), *tensors)
    assert [TOO_TIGHT in x for x in said] == [True]


@pytest.mark.parametrize("is_causal", [False, True])
def test_same_bits_on_any_thread_count_and_after_other_calls(isa, is_causal):
    tensors, before, seen = clustered(1100, 3300, 16, 6, 3), torch.get_num_threads(), []
    options = {"is_causal": is_causal, "enable_gqa": True, "backend": "cpu"}
    want = attention64(*tensors, is_causal=is_causal, enable_gqa=True)[0]
    rounding = head_error(attn8.attention(*tensors, **options), want)
    options["tolerance"] = rounding if is_causal else 0.03  # One widens, and the other pools.
    for count in (1, 2, 5, before):
        torch.set_num_threads(count)
        seen.append(recorded(attn8.attention, *tensors, **options))
        attn8.attention(*clustered(1200, 1300, 24, heads=1), **options)
    assert all(torch.equal(out, seen[0][0]) and call == seen[0][1] for out, call in seen)
    assert seen[0][1].precision == "int16" if is_causal else seen[0][1].density < 0.9


def test_memory_is_linear():
    tensors = clustered(20000, 20000, 16, heads=1)
    extra = peak_extra_bytes(lambda: attn8.attention(*tensors, tolerance=0.05), tensors[0].device)
    assert extra < 20 * sum(x.nbytes for x in tensors)


def test_every_way_in_gives_the_same_bits():
    tensors = clustered()
    want, _ = recorded(attn8.attention, *tensors, tolerance=0.03)
    model = attn8.apply(Attend(), tolerance=0.03)

    def in_a_block(*tensors):
        with attn8.enabled(tolerance=0.03):
            return Attend()(*tensors)

    ways = [
        model,
        pickle.loads(pickle.dumps(model)),
        torch.compile(model, backend="aot_eager", fullgraph=True),
        in_a_block,
        lambda *x: attn8.prepare(*x, tolerance=0.03).run(),
    ]
    for way in ways:
        out, call = recorded(way, *tensors)
        assert (torch.equal(out, want), call.density < 0.5) == (True, True)


def test_calibrate_plans_it_and_the_plan_keeps_it(tmp_path, monkeypatch):
    clock = iter(range(10**6))
    # Each timing is shorter than the one before, so the last candidate that is within budget wins.
    monkeypatch.setattr("attn8.plans.measure._now", lambda _: -(0.9 ** next(clock)))
    tensors, model = clustered(), torch.nn.ModuleDict({"attend": Attend()})
    plan = attn8.calibrate(model, lambda: model["attend"](*tensors), tolerance=0.04)
    assert (plan.budget, plan.tolerances) == (0.04, {"attend": 0.04})
    assert "tolerance=0.04" in str(plan)
    plan.save(tmp_path / "plan.json")
    assert attn8.Plan.load(tmp_path / "plan.json") == plan
    assert recorded(attn8.apply(model, plan=plan)["attend"], *tensors)[1].density < 0.5
    with pytest.raises(ValueError, match="pass tolerance to calibrate"):
        attn8.apply(model, plan=plan, tolerance=0.03)
    strict = attn8.calibrate(model, lambda: model["attend"](*tensors), tolerance=0.04, budget=0.002)
    assert (strict.precisions, strict.tolerances) == ({"attend": "int16"}, {})


def test_a_stored_plan_with_tolerances():
    plan = attn8.Plan.load(Path(__file__).parents[1] / "data" / "plan-v2.json")
    assert plan.tolerances == {"layers.0": 0.03}


@pytest.mark.parametrize(
    "tolerances", ["[]", '{"a": 2}', '{"a": "0.03"}', '{"a": null}', '{"b": 0.1}']
)
def test_a_plan_with_bad_tolerances_is_refused(tmp_path, tolerances):
    head = '{"format": "attn8-plan", "version": 2, "precisions": {"a": "auto"}, "tolerances": '
    (tmp_path / "plan.json").write_text(head + tolerances + "}")
    with pytest.raises(ValueError, match=r"plan\.json.*tolerance"):
        attn8.Plan.load(tmp_path / "plan.json")

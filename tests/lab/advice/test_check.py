"""attn8.check. The job's time comes from a clock of the test's, so no verdict depends on speed."""

import math
import operator
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import attn8
from attn8.lab.advice import check, job, shares
from attn8.lab.measure.statistics import median_ratio
from attn8.numerics.metrics import relative_error
from attn8.torch_private import mode_count
from models import Stack, needs_tuned_kernel

LONG, SHORT = (torch.randn(1, n, 64, generator=torch.manual_seed(0)) for n in (1024, 12))
pytestmark = needs_tuned_kernel


@pytest.fixture(autouse=True)
def timed(monkeypatch):
    """Makes a job that takes 2 seconds, or this many once attn8 is applied."""
    now = [0.0]
    monkeypatch.setattr(job, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(check, "_CHEAP_SECONDS", 0)

    def make(run, seconds=1.0):
        def timed_run(model):
            is_applied = any("_attn8" in vars(x) for x in model.modules())
            now[0] += (seconds() if callable(seconds) else seconds) if is_applied else 2
            return run(model)

        return timed_run

    return make


@torch.no_grad()
def test_a_faster_job_is_worthwhile_and_its_drift_is_that_of_apply(timed):
    model = Stack()
    found, want = attn8.check(model, timed(lambda m: {"a": [m(LONG)]})), model(LONG)
    assert (found.worthwhile, found.speedup, found.interval) == (True, 2, (2, 2))
    assert not any({"_attn8", "forward"} & set(vars(x)) for x in model.modules())
    assert found.drift == pytest.approx(relative_error(attn8.apply(model)(LONG), want))
    assert str(found).startswith("Yes, attn8.apply(model) makes the job 2.00x as fast")
    assert "attn8.apply(model)" in str(found)
    assert "2 of 2 attention" in str(found)


def test_no_noise_makes_an_idle_attn8_worthwhile(timed):
    found = attn8.check(Stack(), timed(lambda m: m(SHORT)), linear=False)
    assert (found.worthwhile, found.drift, found.best) == (False, 0, None)
    assert str(found).startswith("No, attn8 replaces no call in this job: too few queries")


def test_an_unclear_gain_gets_more_rounds_and_then_a_no(timed):
    seconds = iter([1, 3] * 50)
    found = attn8.check(Stack(), timed(lambda m: m(LONG), seconds.__next__), precision="int8")
    assert not found.worthwhile
    assert found.interval[0] < 1 < found.interval[1]
    assert len(list(seconds)) == 100 - 16


def test_a_large_drift_is_a_no(timed):
    found = attn8.check(Stack(300.0, 300.0), timed(lambda m: m(LONG) - LONG), precision="int8")
    assert not found.worthwhile
    assert "drifts by" in str(found)


@pytest.mark.parametrize(
    ("found", "tokens", "lines"),
    [((0.5, 0.4), 2048, 4), ((0.5, 0.4), 1024, 2), ((0.1, 0.05), 2048, 1)],
)
def test_options_are_tried_where_they_could_pay(timed, monkeypatch, found, tokens, lines):
    monkeypatch.setattr(check, "measure_shares", lambda *_: shares.Shares(*found, longest=tokens))
    model, x = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 64), Stack(1.0)), LONG[..., :1]
    run = timed(lambda m: m(x.repeat(1, tokens // 1024, 512)))
    table = str(attn8.check(model, run)).split("\n\n")[1]
    assert table.count("attn8.apply(model") == lines
    assert ("attn8.apply(model, linear=True, tolerance=0.03)" in table) == (lines == 4)
    assert ("attn8.convert(model)" in table) == (lines > 1)
    assert "linear=True" not in str(attn8.check(model, run, precision="int8"))


def mlp():
    return nn.Sequential(nn.Linear(512, 2048), nn.Linear(2048, 512))


def is_converted(model):
    return type(model[0].weight) is not nn.Parameter


@pytest.mark.parametrize(
    ("converted", "line"),
    [(0.99, "attn8.apply(model, linear=True)"), (0.5, "attn8.convert(model)")],
)
def test_the_verdict_leads_with_the_best_line(timed, converted, line):
    model, x = mlp(), torch.randn(64, 512)
    before = [dict(vars(x)) for x in model.modules()], list(model.parameters())
    found = attn8.check(model, timed(model_of(x), lambda: converted if is_converted(model) else 1))
    assert (found.worthwhile, found.best.line, found.best.options) == (
        False,
        line,
        {"linear": True},
    )
    assert str(found).startswith(f"Yes, {line} makes the job {found.best.speedup:.2f}x as fast")
    assert 0.005 < found.best.drift < 0.03
    sizes = [float(x) for x in re.findall(r"([\d.]+) MB", str(found))]
    assert [x / sizes[0] for x in sizes] == pytest.approx([1, 1, 1.26, 0.26], abs=0.04)
    assert [vars(x) for x in model.modules()] == before[0]
    assert all(map(operator.is_, model.parameters(), before[1]))
    assert not model[0]._state_dict_hooks


def model_of(x):
    return lambda model: model(x)


def test_a_small_output_is_named_beside_a_large_one(timed):
    x = torch.randn(64, 512)
    run = timed(lambda m: {"scores": torch.full((64,), -1e4), "vectors": m(x)})
    found = attn8.check(mlp(), run, linear=True)
    assert found.drifts == {"scores": 0, "vectors": found.drift}
    assert found.drift > 0.005
    assert "in the output vectors" in str(found)


def test_work_in_other_threads_counts(timed):
    model, x = mlp(), torch.randn(4, 256, 512)
    with ThreadPoolExecutor(2) as pool:
        found = attn8.check(model, timed(lambda m: list(pool.map(torch.no_grad()(m), x))))
        assert not any(pool.map(lambda _: mode_count(), range(8)))
    assert found.best.options == {"linear": True}


def test_time_that_threads_share_counts_once():
    assert shares._length([(4, 5), (0, 2), (1, 3), (1, 2)]) == 4


def test_the_model_and_the_generators_are_left_as_they_were(timed):
    model = attn8.apply(nn.Sequential(nn.BatchNorm1d(1024), Stack()), precision="int16")
    before = [dict(vars(x)) for x in model.modules()]
    state, draws = torch.get_rng_state(), []

    def run(m):
        draws.append((float(torch.rand(())), random.random(), np.random.rand()))
        if len(draws) == 9:
            raise KeyboardInterrupt
        return m(LONG)

    with pytest.raises(KeyboardInterrupt):
        attn8.check(model, timed(run))
    assert [vars(x) for x in model.modules()] == before
    assert not model[0].running_mean.any()
    assert len(set(draws)) == 1
    assert torch.equal(torch.get_rng_state(), state)
    with torch.no_grad(), attn8.record() as calls:
        model(LONG)
    assert [call.precision for call in calls] == ["int16"] * 2
    assert attn8.stats(model).low_precision == 2


def test_a_compiled_model_is_compiled_once_for_each_arm(timed):
    torch.compiler.reset()
    model, counter = Stack(), CompileCounter()
    model.compile(backend=counter)
    found = attn8.check(model, timed(lambda m: m(LONG)), precision="int8")
    assert counter.frame_count == 2
    assert found.drift > 0


def test_a_job_that_varies_by_itself_is_called_out(timed):
    generator = torch.Generator()
    run = timed(lambda m: m(SHORT) + torch.rand(1, generator=generator))
    assert "two runs differ" in str(attn8.check(Stack(), run))


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="nothing to compare"):
        attn8.check(Stack(), lambda m: None)
    with pytest.raises(TypeError, match="lineer"):
        attn8.check(Stack(), lambda m: 1 / 0, lineer=True)


def test_a_notebook_shows_names_as_text(timed):
    model = nn.ModuleDict({"<b>": Stack()})
    page = attn8.check(model, timed(lambda m: m["<b>"](SHORT)), skip="<b>")._repr_html_()
    assert ("<table>" in page, "&lt;b&gt;" in page, "<b>" in page) == (True, True, False)


def test_it_needs_no_extra():
    program = """
import sys
sys.modules.update(dict.fromkeys("scipy PIL matplotlib jinja2 pydantic transformers".split()))
import attn8, torch
assert "rich" not in sys.modules
layer, x = torch.nn.TransformerEncoderLayer(64, 2, 64).eval(), torch.randn(12, 1, 64)
assert not attn8.check(layer, lambda m: m(x)).worthwhile
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("attend", "attention", "linear"),
    [
        (lambda x: nn.functional.scaled_dot_product_attention(x, x, x), 1 / 3, 0),
        (lambda x: (x @ x.mT / 8).softmax(-1) @ x, 3 / 5, 0),
        (lambda x: (x @ x.mT).relu() @ x, 0, 0),
        (lambda x: nn.MultiheadAttention(64, 2)(x, x, x, need_weights=False), 1 / 7, 2 / 7),
    ],
    ids=["sdpa", "written out", "no softmax", "multi-head"],
)
def test_shares_on_a_clock_that_ticks_when_read(monkeypatch, attend, attention, linear):
    monkeypatch.setattr(shares, "time", SimpleNamespace(perf_counter=iter(range(99)).__next__))
    assert shares.measure_shares(lambda: attend(SHORT), tuple)[:2] == (attention, linear)


@pytest.mark.parametrize(
    "attend",
    [nn.functional.scaled_dot_product_attention, lambda q, k, v: (q @ k.mT).softmax(-1) @ v],
)
def test_the_longest_call_is_noted(attend):
    assert shares.measure_shares(lambda: attend(LONG[:, :99], LONG, LONG), tuple).longest == 99


@pytest.mark.parametrize(("operations", "share"), [(10**6, 0.4), (0, 0.2)])
def test_the_cost_of_watching_is_taken_out_but_not_the_machines_noise(operations, share):
    assert shares.Shares(0.2, 0.1, 2.0, operations).of_a_run_that_takes(1.0).attention == share


@pytest.mark.parametrize(("count", "interval"), [(5, (0, math.inf)), (6, (1, 6)), (20, (6, 15))])
def test_the_interval_is_that_of_the_sign_tests_table(count, interval):
    assert median_ratio(list(range(1, count + 1)))[1:] == interval

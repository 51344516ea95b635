"""A kernel's first run is in another process, so no fault of it reaches the user's job."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import attn8
from attn8.backends.protocol import ON_TRIAL, SWITCHED_OFF
from attn8.backends.triton.backend import is_off
from attn8.dispatch import decide
from oracle import attention64, head_error, inputs

pytestmark = pytest.mark.compiles
idle_gpu = pytest.importorskip("idle_gpu")
launcher = pytest.importorskip("attn8.backends.triton.launcher")
trial_process = pytest.importorskip("attn8.backends.triton.trial_process")
verdict = pytest.importorskip("attn8.backends.triton.verdict")

TENSORS, OPTIONS = inputs(256, 256), {"softcap": 9.0}  # These need no race.


@pytest.fixture(autouse=True)
def children(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTN8_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trial_process, "SECONDS_TO_RUN", 20)
    started, run = [], trial_process.run_in_child
    monkeypatch.setattr(trial_process, "run_in_child", lambda x: started.append(x) or run(x))
    return started


def plant(monkeypatch, fault):
    program = f"import idle_gpu; idle_gpu.try_as_a_child({fault!r})"
    monkeypatch.setattr(trial_process, "PROGRAM", program)
    if fault == "hang":
        monkeypatch.setattr(trial_process, "SECONDS_TO_RUN", 2)


def attend():
    with attn8.record() as calls:
        out = attn8.attention(*TENSORS, **OPTIONS)
    if calls[0].backend == "torch":
        assert head_error(out, attention64(*TENSORS, **OPTIONS)[0]) < 1e-5
    return calls[0].fallback


def wait():
    for attempt in launcher._attempts.values():
        attempt.wait()


def start():
    decide.warn_once.cache_clear()
    return idle_gpu.hopper(in_child=True)


@pytest.mark.parametrize(
    ("fault", "words"), [("crash", "crashed.*SIGABRT"), ("hang", "hung"), ("wrong", "self-check")]
)
def test_the_job_goes_on_exactly_and_the_next_start_does_not_retry(
    monkeypatch, children, fault, words
):
    plant(monkeypatch, fault)
    with start() as launches:
        before = launches.value
        with warnings.catch_warnings(action="error"):
            assert [attend(), attend()] == [ON_TRIAL] * 2
        wait()
        with pytest.warns(RuntimeWarning, match=words) as said:
            assert attend() == attend() != ON_TRIAL
    with start(), pytest.warns(RuntimeWarning, match=words):
        attend()
    assert (len(said), len(children), launches.value) == (1, 1, before)
    with start():
        verdict.forget_failures(torch.device("cpu"))
        assert attend() == ON_TRIAL
        wait()


def test_a_kernel_that_passes_runs_until_the_driver_changes(monkeypatch, children):
    plant(monkeypatch, None)
    with start() as launches:
        before = launches.value
        attn8.attention(*TENSORS, **OPTIONS, backend="triton")  # It waits.
        assert launches.value - before == 3
    with start():
        assert (attend(), len(children)) == (None, 1)
    assert TENSORS[0][0, 0, 0].numpy().tobytes() not in children[0]
    monkeypatch.setattr(verdict, "driver_version", lambda: "newer")
    with start():
        assert attend() == ON_TRIAL
        wait()


@pytest.mark.parametrize("kind", ["hopper", "floats", "codes", "cache"])
def test_every_kind_of_trial_reaches_the_child(monkeypatch, children, kind):
    plant(monkeypatch, None)
    x, layer = torch.ones(1, 2, 200, 64, dtype=torch.bfloat16), torch.nn.Linear(64, 64).bfloat16()
    with start(), torch.no_grad(), attn8.record() as calls, warnings.catch_warnings():
        warnings.filterwarnings("error", "attn8 (runs|is idle)|.*in place")
        if kind == "hopper":
            attn8.attention(x, x, x, backend="triton")
        elif kind == "cache":
            (cache := attn8.KVCache()).append(x, x)
            cache.attend(x[:, :, :1], backend="triton")
        else:
            change = attn8.convert if kind == "codes" else attn8.apply
            change(layer, linear=True, backend="triton")(x)
    assert (calls[0].backend, len(children)) == ("triton", 1)


def test_a_child_that_cannot_start_is_no_verdict(monkeypatch, children):
    monkeypatch.setattr(trial_process, "PROGRAM", "raise SystemExit('the device is busy')")
    for _ in range(2):
        with start():
            attend(), wait()
            with pytest.warns(RuntimeWarning, match="could not run.*busy"):
                attend()
    assert len(children) == 2


def test_a_job_that_ends_at_once_still_leaves_the_verdict(monkeypatch):
    program = """import attn8, idle_gpu, oracle
from attn8.backends.triton import trial_process
trial_process.PROGRAM = "import idle_gpu; idle_gpu.try_as_a_child('crash')"
(gpu := idle_gpu.hopper(in_child=True)).__enter__()
attn8.attention(*oracle.inputs(256, 256), softcap=9.0)"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    with start(), pytest.warns(RuntimeWarning, match="crashed"):
        attend()


def test_runs_that_differ_fail_the_trial(monkeypatch):
    runs = []

    def run(_, launches):
        runs.append(launches[-1].arguments[-4].data.fill_(len(runs) == 40))

    monkeypatch.setattr("attn8.backends.triton.trials.fault_in", lambda *_: None)
    monkeypatch.setattr("attn8.backends.triton.compiled.run", run)
    decide.warn_once.cache_clear()
    with idle_gpu.hopper(proven=set()), pytest.warns(RuntimeWarning, match="two runs differ"):
        attend()


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*met no attention")
def test_one_switch_turns_off_any_kernel(monkeypatch, request):
    def switch(setting):
        monkeypatch.setenv("ATTN8_GPU_OFF", setting)
        is_off.cache_clear()

    request.addfinalizer(is_off.cache_clear)
    x = torch.empty(1, 2, 256, 128, dtype=torch.bfloat16)
    with idle_gpu.hopper() as launches, torch.no_grad():
        before = launches.value
        switch("Hopper, linear")
        attn8.attention(x, x, x, backend="triton")
        attn8.convert(torch.nn.Linear(128, 64).bfloat16(), backend="triton")(x)
        switch("all")
        assert (attend(), launches.value - before) == (SWITCHED_OFF, 3)
        switch("hoper")
        with pytest.raises(ValueError, match="some of attention, hopper"):
            attend()

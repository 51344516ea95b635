"""With backend=None, a GPU is never made slower or broken."""

import json
import warnings

import pytest
import torch

import attn8
from attn8.backends import candidates
from attn8.backends.protocol import LOST_THE_RACE, TOO_SMALL, KernelError
from attn8.backends.triton import backend, pages, race, verdict
from attn8.cache import on_gpu
from attn8.dispatch import decide
from attn8.spec.describe import describe
from engines import TRITON_DEVICE, moved
from oracle import attention64, head_error, inputs

DEVICE = moved(torch.ones(1), TRITON_DEVICE).device
VERSION_1 = """{"format": "attn8-gpu-verdict", "version": 1, "speedups": {"SOFTWARE":
    {"64,64 float32 auto 256": 1.5, "64,64 float32 auto causal 256": 0.9}}}"""


def forget():
    """As a new process would."""
    candidates.load_backend("triton")._failed_kinds.clear()
    for cached in (verdict.load, decide.warn_once):
        cached.cache_clear()


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    """Calls of 256 tokens count as long."""
    monkeypatch.setenv("ATTN8_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(candidates.CANDIDATES, DEVICE.type, ("triton",))
    monkeypatch.setattr(backend, "_FEWEST_TOKENS", 256)
    monkeypatch.setattr(backend, "_FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(race, "SIZES", ((256, 1),))
    forget()
    yield verdict.path_for(DEVICE)
    forget()


def clock(monkeypatch, speedup):
    """Returns the calls that were timed."""
    timed = []

    def seconds(call, device, repeats):
        timed.append(call)
        return speedup if call.func is race.exact else 1.0

    monkeypatch.setattr("attn8.timing.time_call", seconds)
    return timed


def attend(tokens=256, **options):
    tensors = inputs(tokens, tokens, heads=1)
    with attn8.record() as calls:
        out = attn8.attention(*moved(tensors, DEVICE), **options)
    error = head_error(out.cpu(), attention64(*tensors, **options)[0])
    assert error < (0.03 if calls[0].backend == "triton" else 2e-3)
    return calls[0]


@pytest.mark.parametrize(("speedup", "reason"), [(1.5, None), (1.02, LOST_THE_RACE)])
def test_the_kernel_runs_only_where_it_won_and_races_once(monkeypatch, speedup, reason):
    timed = clock(monkeypatch, speedup)
    assert attend().fallback == reason
    assert timed
    timed.clear()
    forget()
    assert attend(300).fallback == reason
    assert not timed
    attend(is_causal=True)
    assert timed


def test_version_1_steers_each_kind_of_call(file, monkeypatch):
    timed = clock(monkeypatch, 1.0)
    file.write_text(VERSION_1.replace("SOFTWARE", verdict._software()))
    assert attend().backend == "triton"
    assert attend(is_causal=True).fallback == LOST_THE_RACE
    assert not timed


@pytest.mark.parametrize(
    ("old", "new"),
    [("SOFTWARE", "older"), ("{", "["), ("1.5", '"fast"'), ('ups":', 'ups": 5, "":')],
)
def test_a_stale_or_damaged_verdict_is_raced_again(file, monkeypatch, old, new):
    clock(monkeypatch, 0.5)
    file.write_text(VERSION_1.replace(old, new).replace("SOFTWARE", verdict._software()))
    assert attend().fallback == LOST_THE_RACE
    stored = json.loads(file.read_text())["speedups"]
    assert stored[verdict._software()]["64,64 float32 auto 256"] == 0.5
    assert ("older" in stored) == (new == "older")


def test_proofs_are_stored_beside_what_another_process_found(file):
    verdict.load(DEVICE).proven.add("a digest")
    file.write_text(VERSION_1.replace("SOFTWARE", verdict._software()))
    verdict.save(DEVICE)
    forget()
    assert verdict.load(DEVICE).proven == {"a digest"}
    assert verdict.load(DEVICE).speedups["64,64 float32 auto 256"] == 1.5


def test_version_2_keeps_its_proofs_and_gains_failures(file):
    document = json.loads(VERSION_1.replace("SOFTWARE", verdict._software()))
    file.write_text(json.dumps(document | {"version": 2, "proven": {verdict._software(): ["old"]}}))
    verdict.load(DEVICE).failed["new"] = "it hung"
    verdict.save(DEVICE)
    forget()
    assert verdict.load(DEVICE)[1:] == ({"old"}, {"new": "it hung"})


def test_what_sdpa_cannot_serve_needs_no_race(monkeypatch):
    timed = clock(monkeypatch, 0.5)
    assert attend(softcap=9.0).backend == "triton"
    assert not timed


def test_short_calls_and_large_heads_are_left_to_torch():
    gpu = candidates.load_backend("triton")
    short, large = (describe(*moved(inputs(200, 200, width), DEVICE))[0] for width in (64, 257))
    assert gpu.unprofitable(short) == TOO_SMALL
    assert "257" in gpu.unsupported(large)


def test_a_kernel_that_is_wrong_in_its_race_warns_once(monkeypatch):
    monkeypatch.setattr(backend.TritonBackend, "run", lambda _, problem: (problem.value.data, None))
    with pytest.warns(RuntimeWarning, match="was off by") as caught:
        assert [attend().backend for _ in range(2)] == ["torch"] * 2
    assert len(caught) == 1


def decoding_step():
    q, k, v = inputs(1, 700, heads=2, key_heads=1)
    cache = attn8.KVCache()
    cache.append(*moved((k, v), DEVICE))
    with attn8.record() as calls:
        out = cache.attend(moved(q, DEVICE), return_lse=True)[0]
    assert head_error(out.cpu(), attention64(q, k, v, enable_gqa=True)[0]) < 0.02
    return calls[0]


def test_a_step_reads_the_pages_in_place(monkeypatch):
    decoding_step()  # Its self-check decodes some pages.
    monkeypatch.delattr("attn8.cache.store.Contents.floats")
    with warnings.catch_warnings(action="error"):
        assert decoding_step().backend == "triton"


def test_a_faulty_reader_of_pages_warns_once_and_is_not_used(monkeypatch):
    def fail(*_):
        raise KernelError("it failed its self-check")

    monkeypatch.setattr(pages, "attend", fail)
    with pytest.warns(RuntimeWarning, match="self-check") as caught:
        assert [decoding_step().backend for _ in range(2)] == ["torch"] * 2
    assert len(caught) == 1


def test_a_step_hears_of_noise_in_settled_pages_one_step_later(monkeypatch):
    q, k, v = moved(inputs(1, 200, heads=1), DEVICE)
    cache, waits, read = attn8.KVCache(), [], on_gpu.read

    def watched_read(*arguments):
        result, noise = read(*arguments)
        step = len(waits)
        waits.append(False)
        return result, lambda: waits.__setitem__(step, True) or noise()

    monkeypatch.setattr(on_gpu, "read", watched_read)
    cache.append(k, v)
    cache.attend(q, return_lse=True)
    with warnings.catch_warnings(action="error"):
        cache.attend(100 * q, return_lse=True)
    assert waits == [True, False]
    with pytest.warns(RuntimeWarning, match="queries are too long"):
        cache.attend(q, return_lse=True)

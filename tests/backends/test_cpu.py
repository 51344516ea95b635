import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.dlpack import to_dlpack

import attn8
from attn8.backends.cpu import _native, machine
from attn8.backends.cpu.precisions import native_precision
from oracle import attention64, head_error, inputs


@pytest.fixture
def restore_threads():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


@pytest.mark.parametrize("heads", [1, 24])
def test_same_bits_on_any_thread_count(isa, restore_threads, heads):
    q, k, v = inputs(300, 300, 32, heads)
    q[:, :, 100] *= 30
    outs = []
    for count in (1, 2, 3, 7):
        torch.set_num_threads(count)
        outs.append(attn8.attention(q, k, v, is_causal=True, backend="cpu"))
    assert all(torch.equal(out, outs[0]) for out in outs)


def test_same_bits_from_concurrent_threads(isa):
    calls = [inputs(100 + 20 * i, 200) for i in range(4)] * 3
    run = lambda tensors: attn8.attention(*tensors, backend="cpu")  # noqa: E731
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, calls), map(run, calls)))


def test_keys_that_no_query_sees_change_no_bit(isa):
    q, k, v = inputs()
    mask = (torch.rand(96, 160) > 0.3) & (torch.arange(160) % 3 > 0)
    before = attn8.attention(q, k, v, mask, backend="cpu")
    k[:, :, ::3], v[:, :, ::3] = 1e20, torch.nan
    assert torch.equal(attn8.attention(q, k, v, mask, backend="cpu"), before)


def test_a_loud_value_channel_does_not_drown_the_others(isa):
    q, k, v = inputs()
    v[..., 0] *= 50
    out = attn8.attention(q, k, v, backend="cpu")
    assert head_error(out[..., 1:], attention64(q, k, v)[0][..., 1:]) < 0.05


def test_auto_widens_only_where_it_must(isa):
    q, k, v = inputs()
    q[:, 1] *= 16
    auto, int8 = (attn8.attention(q, k, v, precision=p, backend="cpu") for p in ("auto", "int8"))
    want = attention64(q, k, v)[0]
    assert torch.equal(auto[:, 0], int8[:, 0])
    assert head_error(auto[:, 1], want[:, 1]) < head_error(int8[:, 1], want[:, 1]) / 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_output_rounds_as_torch_does_but_saturates(isa, dtype):
    q, k, v = inputs()
    v = v * torch.logspace(-9, 6, 64)
    wide, narrow = (attn8.attention(q, k, v, out_dtype=d, backend="cpu") for d in (None, dtype))
    assert torch.equal(narrow, wide.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype))


def test_the_threads_float_mode_is_restored(isa):
    attn8.attention(*inputs(), backend="cpu")
    assert torch.tensor(1e-30) * torch.tensor(1e-10) > 0


def test_block_scale_case_of_composable_kernel():
    q, k, v = (attn8.quantize(x) for x in inputs(256, 1024, 128, heads=16, key_heads=1, batch=16))
    assert (q.descale.shape, k.descale.shape) == ((16, 16, 2), (16, 1, 8))
    out = attn8.attention(q, k, v, enable_gqa=True, backend="cpu")
    last = attention64(*(x.dequantize()[-1:] for x in (q, k, v)), enable_gqa=True)[0]
    assert out.dtype == torch.bfloat16
    assert head_error(out[-1:], last) < 0.006


def test_prepared_holds_less_than_bfloat16():
    q, k, v = (x.bfloat16() for x in inputs(1024, 1024, 128))
    assert attn8.prepare(q, k, v, backend="cpu").nbytes < 0.6 * 3 * q.nbytes


def test_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("ATTN8_ISA", "avx9")
    with pytest.raises(ValueError, match=r"ATTN8_ISA=avx9.*scalar"):
        attn8.attention(*inputs())


def test_the_portable_kernel_is_never_chosen_for_speed(monkeypatch):
    monkeypatch.setenv("ATTN8_ISA", "scalar")
    with attn8.record() as calls:
        attn8.attention(*inputs(1024, 1024))
    assert calls[0].fallback == "this CPU has no tuned kernel"


def test_torch_threads_are_found():
    assert machine.threads() == torch.get_num_threads()


AUTO = native_precision("auto")


def capsule(*shape, dtype=torch.float32):
    return to_dlpack(torch.zeros(shape, dtype=dtype))


@pytest.mark.parametrize(
    "wrong",
    [
        lambda: {"isa": "none"},
        lambda: {"precision": "int4"},
        lambda: {"key": capsule(1, 2, 8, 5)},
        lambda: {"value": capsule(1, 2, 7, 4)},
        lambda: {"key": capsule(1, 0, 8, 4)},
        lambda: {"value": capsule(1, 2, 8, 513)},
        lambda: {"query": capsule(2, 8, 4)},
        lambda: {"query": capsule(1, 2, 8, 4, dtype=torch.float64)},
        lambda: {"query": capsule(1, 2, 8, 4, dtype=torch.uint8)},
        lambda: {"mask": capsule(1, 1, 8, 7)},
        lambda: {"sinks": capsule(1, 1, 1, 1)},
        lambda: {"cos": capsule(1, 1, 7, 4), "sin": capsule(1, 1, 7, 4)},
        lambda: {"cos": capsule(1, 1, 8, 4)},
        lambda: {"left": -1},
        lambda: {"scale": float("nan")},
        lambda: {"query_offsets": [0, 9], "key_offsets": [0, 8]},
        lambda: {"query_offsets": [0, 8]},
        lambda: {
            "key": capsule(1, 2, 8, 4, dtype=torch.uint8),
            "key_encoding": ("int8", capsule(1, 2, 2, 1), 2, 0.0),
        },
    ],
)
def test_native_code_checks_what_it_is_handed(wrong):
    arguments = {name: capsule(1, 2, 8, 4) for name in ("query", "key", "value")}
    with pytest.raises((ValueError, TypeError)):
        _native.AttentionCall(**{"isa": "scalar", "precision": AUTO, **arguments, **wrong()})


def test_native_code_checks_its_output():
    call = _native.AttentionCall("scalar", AUTO, *(capsule(1, 2, 8, 4) for _ in range(3)))
    with pytest.raises(ValueError, match="output has shape"):
        call.run(capsule(1, 2, 7, 4), None, 1)


def test_freed_storage_is_refused():
    q, k, v = inputs()
    k.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        attn8.attention(q, k, v, backend="cpu")


@pytest.mark.allocator
@pytest.mark.parametrize(("queries", "keys"), [(32, 2**42), (32, 2**50), (2**42, 32)])
def test_failed_allocation_is_a_memory_error(queries, keys):
    row = torch.randn(1, 1, 1, 64)
    q, k = row.expand(1, 1, queries, 64), row.expand(1, 1, keys, 64)
    with pytest.raises(MemoryError):
        attn8.attention(q, k, k, backend="cpu")


@pytest.mark.allocator
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_grows_linearly():
    script = """
import re, torch, attn8
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
q, k, v = torch.randn(3, 1, 1, 32768, 128)
before = peak()
attn8.attention(q, k, v, window=(512, 512), precision="int16", backend="cpu")
print(peak() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 100_000


def test_a_kernel_that_fails_its_self_check_is_passed_over_loudly(monkeypatch):
    monkeypatch.setattr(machine, "runnable", lambda: ("scalar", "good", "bad"))
    monkeypatch.setattr(machine, "self_check", {"good": None, "bad": "failed"}.get)
    with pytest.warns(RuntimeWarning, match="bad kernel failed"):
        assert machine._fastest.__wrapped__() == "good"


@pytest.mark.parametrize("damage", [0.9, math.nan])
@pytest.mark.parametrize("kernel", ["linear", "encode_weights"])
def test_the_self_check_finds_a_wrong_linear_kernel(monkeypatch, kernel, damage):
    own, isa = getattr(_native, kernel), machine.selected()
    if isa == "scalar":
        pytest.skip("the portable kernel is the reference")

    def wrong(name, x, *rest):
        return own(name, to_dlpack(torch.from_dlpack(x) * damage) if name == isa else x, *rest)

    monkeypatch.setattr(_native, kernel, wrong)
    assert "in a linear layer" in machine.self_check.__wrapped__(isa)

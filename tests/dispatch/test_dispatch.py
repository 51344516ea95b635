import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import TorchDispatchMode

import attn8
from attn8.backends.cpu import machine
from attn8.backends.cpu.profit import Sizes
from attn8.spec.describe import describe
from models import needs_tuned_kernel
from oracle import attention64, head_error, inputs


def only_call(*args, **options):
    with attn8.record() as calls:
        attn8.attention(*args, **options)
    (call,) = calls
    return call


@needs_tuned_kernel
def test_a_long_call_runs_on_the_kernel():
    call = only_call(*inputs(1024, 2048))
    assert (call.backend, call.precision, call.fallback) == ("cpu", "auto", None)
    assert (call.kernel, call.key_shape) == (machine.selected(), (1, 2, 2048, 64))


@needs_tuned_kernel
@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 32, "heads": 12, "queries": 17, "keys": 17},
        {"heads": 8, "queries": 16, "keys": 4096},
        {"heads": 1, "queries": 64, "keys": 64},
    ],
    ids=str,
)
def test_a_call_that_quantizing_would_slow_runs_exactly(sizes):
    assert only_call(*inputs(**sizes)).backend == "torch"


@pytest.mark.parametrize(
    ("tensors", "options", "reason"),
    [
        (inputs(width=513), {}, "head size 513"),
        ([x.double() for x in inputs()], {}, "float64"),
        ([x.requires_grad_() for x in inputs()], {}, "gradients"),
        (inputs(), {"dropout_p": 0.5}, "dropout"),
    ],
)
def test_unsupported_call_runs_exactly_unless_a_backend_is_named(tensors, options, reason):
    call = only_call(*tensors, **options)
    assert (call.backend, call.precision) == ("torch", "exact")
    assert reason in call.fallback
    with pytest.raises(ValueError, match=reason):
        attn8.attention(*tensors, **options, backend="cpu")


def test_decoding_runs_exactly_with_the_same_bits_recorded_or_not():
    tensors = inputs(1, 300, heads=4, key_heads=2)
    with attn8.record() as calls:
        recorded = attn8.attention(*tensors, enable_gqa=True)
    assert calls[0].backend == "torch"
    assert torch.equal(recorded, attn8.attention(*tensors, enable_gqa=True))
    torch.testing.assert_close(recorded, sdpa(*tensors, enable_gqa=True))


@pytest.mark.parametrize("options", [{"is_causal": True}, {"softcap": 2.0, "window": (3, 1)}])
def test_gradients_are_exact(options):
    tensors = [x.requires_grad_() for x in inputs(12, 20, 8)]
    got = torch.autograd.grad(attn8.attention(*tensors, **options).square().sum(), tensors)
    want = torch.autograd.grad(attention64(*tensors, **options)[0].square().sum(), tensors)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_dropout_draws_what_sdpa_draws():
    tensors = inputs()
    torch.manual_seed(1)
    want = sdpa(*tensors, dropout_p=0.3)
    torch.manual_seed(1)
    assert torch.equal(attn8.attention(*tensors, dropout_p=0.3), want)


@pytest.mark.parametrize("method", [{"backend": "cpu"}, {"precision": "exact"}])
def test_autocast(method):
    q, k, v = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        out = attn8.attention(q, k.half(), v, softcap=9.0, **method)
    assert out.dtype == torch.bfloat16
    assert head_error(out, attention64(q, k, v, softcap=9.0)[0]) < 0.05


def test_meta_tensors():
    assert attn8.attention(*(x.to("meta") for x in inputs())).shape == (1, 2, 96, 64)


def test_record_is_per_thread_nests_and_prints():
    tensors = inputs()
    with attn8.record() as outer, ThreadPoolExecutor(1) as pool:
        pool.submit(attn8.attention, *tensors).result()
        with attn8.record() as inner:
            attn8.attention(*tensors, backend="reference")
        attn8.attention(*tensors, dropout_p=0.1)
    assert (len(outer), len(inner)) == (2, 1)
    assert "1,2,96,160,64" in str(outer)
    assert "dropout is on" in str(outer)


def test_enabled_catches_this_threads_sdpa_once():
    q, k, v = inputs()
    with attn8.record() as calls, ThreadPoolExecutor(1) as pool:
        with attn8.enabled(), attn8.enabled("int16", backend="cpu"):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, key=k, value=v, is_causal=True
            )
            elsewhere = pool.submit(sdpa, q, k, v).result()
        assert torch.equal(sdpa(q, k, v), elsewhere)
    assert [(call.backend, call.precision) for call in calls] == [("cpu", "int16")]
    assert head_error(out, attention64(q, k, v, is_causal=True)[0]) < 0.006


def test_enabled_leaves_a_causal_bias_to_torch():
    from torch.nn.attention.bias import causal_lower_right

    q, k, v = inputs()
    with attn8.enabled():
        out = sdpa(q, k, v, causal_lower_right(96, 160))
    want = attention64(q, k, v, is_causal=True, causal_align="bottom_right")[0]
    assert head_error(out, want) < 1e-4


@pytest.mark.parametrize("method", [{"backend": "cpu"}, {}, {"precision": "exact"}])
def test_one_dynamic_graph_serves_all_lengths(method):
    def layer(q, k, v, mask):
        out, lse = attn8.attention(
            q,
            k,
            v,
            mask,
            scale=0.2,
            enable_gqa=True,
            window=(50, 9),
            softcap=9.0,
            return_lse=True,
            **method,
        )
        return out.transpose(1, 2).flatten(2), lse

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries, keys in ((70, 90), (5, 300), (700, 600)):
        tensors = (*inputs(queries, keys, heads=4, key_heads=2), torch.rand(queries, keys) > 0.1)
        with attn8.record() as calls, torch._dynamo.config.patch(error_on_recompile=True):
            got = compiled(*tensors)
        assert len(calls) == 1
        assert all(map(torch.equal, got, layer(*tensors)))


@needs_tuned_kernel
def test_the_cost_model_counts_what_causality_and_windows_save():
    def scores(**options):
        return Sizes.of(describe(*inputs(4096, 4096, 8), **options)[0]).amounts(False).score

    whole = scores()
    assert whole == 2 * 4096**2
    assert 0.5 < scores(is_causal=True) / whole < 0.52
    assert 0.06 < scores(window=(255, 0)) / whole < 0.08


def test_inductor_takes_quantized_packed_and_differentiated_calls():
    def layer(q, k, descale, offsets, trained):
        key = attn8.Quantized(k, descale)
        out = attn8.attention_varlen(q, key, key, offsets, offsets, backend="cpu")
        return out + attn8.attention(trained, trained, trained, is_causal=True)

    q = torch.randn(50, 2, 16)
    tensors = (
        q,
        q.to(torch.float8_e4m3fn),
        torch.rand(2, 2),
        torch.tensor([0, 20, 50]),
        q.clone().requires_grad_(),
    )
    torch.testing.assert_close(
        torch.compile(layer, fullgraph=True, dynamic=True)(*tensors), layer(*tensors)
    )


@pytest.mark.parametrize(
    "options", [{"backend": "cpu"}, {"backend": "cpu", "return_lse": True}, {}]
)
def test_opcheck(options):
    class Capture(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.attn8.attention.default:
                self.args = args
            return func(*args, **(kwargs or {}))

    with Capture() as capture:
        attn8.attention(
            *torch.randn(3, 2, 40, 3, 16).transpose(2, 3), torch.randn(40, 40), **options
        )
    assert set(torch.library.opcheck(torch.ops.attn8.attention.default, capture.args).values()) == {
        "SUCCESS"
    }


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * attn8.attention(x, x, x, backend="cpu")


def test_aot_inductor_gets_the_type_that_it_was_compiled_for(tmp_path):
    x = torch.randn(1, 2, 70, 32)
    program = torch.export.export(Doubled(), (x,))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "a.pt2"))
    assert torch.equal(torch._inductor.aoti_load_package(path)(x), Doubled()(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_program_that_names_its_output_type_as_a_dtype_still_runs(dtype):
    x = torch.randn(1, 2, 70, 32).to(dtype)
    settings = None, None, None, [1, 1, 1], [0, 0, 0], None, None, dtype, "exact", None
    out, _ = torch.ops.attn8.attention.default(x, x, x, *settings)
    torch.testing.assert_close(out, attn8.attention(x, x, x, precision="exact"))


def test_import_loads_no_optional_library():
    script = "import sys, attn8; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"transformers", "diffusers", "triton", "typer", "rich", "torch._dynamo"}

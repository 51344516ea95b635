"""The Triton kernels of linear layers, against float64."""

import pytest
import torch
from torch import nn

import attn8
from attn8.backends.protocol import LOST_THE_RACE, TOO_SMALL
from attn8.backends.triton import backend, compiled, linear, race, verdict
from attn8.backends.triton.tiles import Target, target_of
from attn8.numerics.metrics import relative_error
from attn8.weights import on_gpu
from engines import TRITON_DEVICE, moved

DEVICE = moved(torch.ones(1), TRITON_DEVICE).device


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def exactly(layer, x):
    bias = 0 if layer.bias is None else layer.bias.double().cpu()
    return x.double() @ layer.weight.double().cpu().T + bias


def run(layer, x, **options):
    """The output, the worst token's relative error, and the number of tokens widened."""
    want = exactly(layer, x)
    attn8.apply(layer.to(DEVICE), linear=True, backend="triton", **options)
    with attn8.record() as calls:
        got = layer(moved(x, DEVICE)).cpu()
    assert ([call.backend for call in calls], got.dtype) == (["triton"], x.dtype)
    attn8.remove(layer).cpu()
    errors = (got - want).norm(dim=-1) / want.norm(dim=-1)
    return got, errors.where(want.isfinite().all(-1) & want.any(-1), 0).max(), calls[0].widened


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(1, 64, 512), (5, 65, 97), (130, 1090, 130), (17, 4200, 64)]
)
@pytest.mark.parametrize("bias", [False, True])
def test_ragged_sizes(tokens, inputs, outputs, bias):
    _, error, widened = run(nn.Linear(inputs, outputs, bias), torch.randn(tokens, inputs))
    assert (0.005 < error < 0.017, widened) == (True, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    layer, x = nn.Linear(200, 260, dtype=dtype), torch.randn(2, 9, 200, dtype=dtype)
    x[1, 4, 0] = torch.inf
    got, error, widened = run(layer, x)
    assert (error < 0.015, widened) == (True, 1)
    assert torch.equal(got[1, 4], layer(x)[1, 4])


def test_the_output_has_no_bias_in_size():
    layer, x = nn.Linear(256, 256, bias=False), torch.randn(64, 256)
    want = layer(x)
    assert abs((run(layer, x)[0] * want).sum() / want.square().sum() - 1) < 1e-3


@pytest.mark.parametrize("x", [torch.randn(128, 9).T, torch.randn(4, 6, 256)[:, ::2, ::2]])
def test_strided_input_and_weights(x):
    layer = nn.Linear(128, 64)
    want = run(layer, x.contiguous())[0]
    layer.weight.data = layer.weight.data.T.contiguous().T
    assert torch.equal(run(layer, x)[0], want)


def test_a_token_depends_on_no_other():
    layer, x = nn.Linear(192, 128, False), torch.randn(150, 192)
    x *= torch.logspace(-25, 25, 150)[:, None]
    x[100] = 0
    whole, error, widened = run(layer, x)
    assert (error < 0.016, widened, whole[100].any()) == (True, 0, False)
    assert torch.equal(run(layer, x[70:])[0], whole[70:])


def test_tokens_that_8_bits_cannot_resolve_widen():
    layer, x = nn.Linear(128, 70, bias=False), torch.randn(1100, 128)
    unseen = torch.linalg.svd(layer.weight).Vh[-1]  # The weights map this to zero.
    x[[3, 1023, 1024, *range(200, 280)]] += 300 * unseen
    _, error, widened = run(layer, x)
    assert (error < 0.02, widened) == (True, 83)


def test_int8_widens_only_what_is_not_finite():
    layer, x = nn.Linear(128, 70, bias=False), torch.randn(9, 128)
    x[3] += 300 * torch.linalg.svd(layer.weight).Vh[-1]
    x[5, 5] = torch.nan
    model = nn.Sequential(layer)
    attn8.apply(model.to(DEVICE), plan=attn8.Plan({"0": "int8"}), backend="triton")
    with attn8.record() as calls:
        assert model(x.to(DEVICE)).isnan().any(1).nonzero().tolist() == [[5]]
    assert calls[0].widened == 1


def test_a_bias_that_cancels_an_offset_widens():
    layer, x = nn.Linear(256, 128), torch.randn(20, 256) + 30
    layer.bias.copy_(-30 * layer.weight.sum(1))
    assert run(layer, x)[1] < 0.001


def test_one_loud_output_does_not_hide_the_others():
    layer, x = nn.Linear(256, 128, bias=False), torch.randn(20, 256)
    layer.weight[5] *= 1000
    x += 300 * torch.linalg.svd(layer.weight).Vh[-1]
    assert run(layer, x)[2] == 20


def test_a_loud_input_with_quiet_weights_needs_no_widening():
    layer, x = nn.Linear(256, 256, bias=False), torch.randn(20, 256)
    layer.weight[:, 7] /= 50
    x[:, 7] = 50
    _, error, widened = run(layer, x)
    assert (error < 0.025, widened) == (True, 0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_numbers_that_are_not_finite_go_where_torch_puts_them(bad):
    layer, x = nn.Linear(128, 128), torch.randn(12, 128)
    x[4, 100] = bad
    got, _, widened = run(layer, x)
    torch.testing.assert_close(got[4], layer(x)[4], equal_nan=True)
    assert (got[5:].isfinite().all(), widened) == (True, 1)
    layer.weight[5, 5] = bad
    torch.testing.assert_close(layer(x[:4]), run(layer, x[:4])[0], equal_nan=True)


def test_any_write_to_the_weights_is_seen():
    layer, x = nn.Linear(64, 64).to(DEVICE), torch.randn(4, 64)
    view = torch.from_dlpack(layer.weight.detach())
    attn8.apply(layer, linear=True, backend="triton")(x.to(DEVICE))
    view *= -1
    torch.testing.assert_close(
        layer(x.to(DEVICE)).cpu().double(), exactly(layer, x), rtol=0, atol=0.04
    )


def test_a_bias_of_another_shape_is_added_afterwards():
    layer, x = nn.Linear(64, 64).to(DEVICE), torch.randn(4, 64, device=DEVICE)
    layer.bias.data = torch.randn(4, 64, device=DEVICE)
    want = layer(x)
    assert 0 < relative_error(attn8.apply(layer, linear=True, backend="triton")(x), want) < 0.03


def test_autocast_and_compile():
    layer, x = nn.Linear(128, 128).to(DEVICE), torch.randn(3, 5, 128)
    attn8.apply(layer, linear=True, backend="triton")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = layer(x.to(DEVICE))
        assert torch.equal(
            torch.compile(layer, fullgraph=True, backend="aot_eager")(x.to(DEVICE)), got
        )
    assert got.dtype == torch.bfloat16
    assert 0.005 < (got.cpu() - exactly(layer, x)).norm() / got.norm().cpu() < 0.015


@pytest.mark.skipif(TRITON_DEVICE != "cpu", reason="another chip's loads")
def test_without_the_copy_engine():
    product = linear.Product(torch.randn(9, 200), torch.randn(70, 200), None, torch.float32, 0.04)
    with backend.running_on(DEVICE):
        outs = [linear.run(product, Target(x, True, cores=2))[0] for x in ("sm_90", "sm_89")]
    assert torch.equal(*outs)


@pytest.mark.parametrize(("speedup", "reason"), [(1.5, None), (1.02, LOST_THE_RACE)])
def test_a_shape_runs_in_8_bits_only_where_it_won(monkeypatch, tmp_path, speedup, reason):
    monkeypatch.setenv("ATTN8_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(on_gpu, "_FEWEST_TOKENS", 16)
    monkeypatch.setattr(on_gpu, "_FEWEST_PRODUCTS", 0)
    races = []
    monkeypatch.setattr(
        race, "speedup", lambda *arms: races.append([x() for x in arms[:2]]) or speedup
    )

    def why_exact(tokens):
        verdict.load.cache_clear()
        x, weight = (torch.randn(n, 64, device=DEVICE) for n in (tokens, 64))
        return on_gpu.run(x, weight, None, x.dtype, "auto", None).reason

    assert [why_exact(n) for n in (15, 16, 31, 32)] == [TOO_SMALL, reason, reason, reason]
    assert len(races) == 2


def test_the_trial_shows_a_fault_in_any_kernel():
    x, weight = (torch.randn(n, 96, device=DEVICE) for n in (5, 64))
    product = linear.Product(x, weight, weight[:, 0].contiguous(), x.dtype, 0.04)
    plan = linear.LinearPlan(product, target_of(DEVICE))
    for left_out in (None, "multiply", "widen"):
        trial = plan.trial(product)
        assert compiled.can_stand_in(trial.launches, plan.launches(product)[2])
        trial.launches[2].arguments[4].data.zero_()
        with backend.running_on(DEVICE):
            for each in trial.launches:
                if each.kernel.__name__ != left_out:
                    each.kernel[(each.programs,)](*each.arguments, **each.options)
        assert (trial.fault() is None) == (left_out is None)

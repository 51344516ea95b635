"""The Triton kernels of converted layers, against the decoded weights in float64."""

import pytest
import torch
from torch import nn

import attn8
from attn8.backends import candidates, tuning
from attn8.backends.triton import backend, compiled, converted, linear, race, verdict
from attn8.backends.triton.tiles import Target, kernel_name, target_of
from attn8.spec.weight_format import Form
from attn8.weights import coding, on_gpu
from engines import TRITON_DEVICE, moved

DEVICE = moved(torch.ones(1), TRITON_DEVICE).device


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def run(layer, x):
    """The output, each token's relative error, and the number of tokens widened."""
    attn8.convert(layer.to(DEVICE), backend="triton")
    weight = coding.decode(layer.weight.codes, layer.weight.form, torch.float64).cpu()
    want = x.double() @ weight.T + (0 if layer.bias is None else layer.bias.double().cpu())
    with attn8.record() as calls, pytest.MonkeyPatch.context() as patch:
        patch.delattr(coding, "decode")  # The one pass over the weights is the product's.
        got = layer(moved(x, DEVICE)).cpu()
    assert ([call.backend for call in calls], got.dtype) == (["triton"], x.dtype)
    return got, (got - want).norm(dim=-1) / want.norm(dim=-1), calls[0].widened


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [(1, 64, 512), (5, 65, 97), (130, 1090, 130), (3, 3072, 64), (3, 71 * 64, 64), (2, 15360, 64)],
)
@pytest.mark.parametrize("bias", [False, True])
def test_every_kind_of_rotation_and_ragged_sizes(tokens, inputs, outputs, bias):
    _, errors, widened = run(nn.Linear(inputs, outputs, bias), torch.randn(tokens, inputs))
    assert (0.003 < errors.max() < 0.014, widened) == (True, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    assert (
        run(nn.Linear(200, 260, dtype=dtype), torch.randn(2, 9, 200, dtype=dtype))[1].max() < 0.012
    )


@pytest.mark.parametrize("inputs", [192, 4096])
def test_a_token_depends_on_no_other(inputs):
    layer, x = nn.Linear(inputs, 128, False), torch.randn(24, inputs)
    x *= torch.logspace(-25, 25, 24)[:, None]
    x[10], x[13, 5], x[18, 0] = 0, torch.nan, torch.inf
    whole, errors, _ = run(layer, x)
    assert (errors.nan_to_num().max() < 0.012, whole[10].any()) == (True, False)
    assert (
        whole.isnan().all(1).nonzero().tolist()
        == whole.isnan().any(1).nonzero().tolist()
        == [[13], [18]]
    )
    assert torch.equal(run(layer, x[19:])[0], whole[19:])


def test_tokens_that_8_bits_cannot_resolve_get_a_second_plane():
    layer, x = attn8.convert(nn.Linear(384, 70, bias=False)), torch.randn(1100, 384)
    loud = [3, 1023, 1024, *range(200, 280)]
    x[loud] += 600 * torch.linalg.svd(layer.weight + 0).Vh[-1]  # The weights map this to zero.
    _, errors, widened = run(layer, x)
    assert (errors.max() < 0.012, errors[loud].max() < 0.003, widened) == (True, True, 83)


def test_rows_of_zeros_hide_no_noise():
    layer, x = nn.Linear(256, 128), torch.randn(20, 256) + 30
    layer.weight[5] = 0
    layer.bias.copy_(-30 * (attn8.convert(layer).weight + 0).sum(1))
    assert run(layer, x)[1].max() < 0.003


def product(inputs=192, outputs=70):
    x, weight = (torch.randn(n, inputs, device=DEVICE) for n in (9, outputs))
    form = Form(outputs, inputs)
    return linear.Product(x, coding.encode(weight, form), None, x.dtype, 0.04, form)


@pytest.mark.skipif(TRITON_DEVICE != "cpu", reason="another chip's loads")
def test_without_the_copy_engine():
    own, targets = product(), [Target(x, True, cores=2) for x in ("sm_90", "sm_89")]
    with backend.running_on(DEVICE):
        assert torch.equal(*(linear.run(own, x, converted.ConvertedPlan)[0] for x in targets))


@pytest.mark.parametrize("inputs", [64, 100, 384])
def test_the_trial_shows_a_fault_in_any_kernel(inputs):
    plan = converted.ConvertedPlan(own := product(inputs), target_of(DEVICE))
    for left_out in (None, "multiply_codes", "widen_codes"):
        trial = plan.trial(own)
        assert compiled.can_stand_in(trial.launches, plan.launches(own)[2])
        trial.out.zero_()
        with backend.running_on(DEVICE):
            for each in trial.launches:
                if each.kernel.__name__ != left_out:
                    each.kernel[(each.programs,)](*each.arguments, **each.options)
        assert (trial.fault() is None) == (left_out is None)


@pytest.mark.parametrize("is_coded", [False, True])
@pytest.mark.parametrize(("speedup", "faster"), [(1.5, "exact"), (0.5, "kernel")])
def test_tuning_overrules_the_race(monkeypatch, tmp_path, is_coded, speedup, faster):
    monkeypatch.setenv("ATTN8_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(candidates.CANDIDATES, DEVICE.type, ("triton",))
    monkeypatch.setattr(on_gpu, "_FEWEST_TOKENS", 0)
    monkeypatch.setattr(on_gpu, "_FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(race, "speedup", lambda *arms: [x() for x in arms[:2]] and speedup)
    own = product()
    weight, form = (own.weight, own.form) if is_coded else (own.x.new_ones(70, 192), None)
    ran = []
    for entry in ({}, {"faster": faster}):
        verdict.load.cache_clear()
        name = on_gpu.class_of(8, weight, form, own.x.dtype)
        tuning.save(DEVICE, kernel_name(DEVICE), {name: entry})
        ran.append(on_gpu.run(own.x, weight, None, own.x.dtype, "auto", None, form).out is not None)
    tuning.load.cache_clear()
    assert ran == [speedup > 1, speedup < 1]


def test_the_race_gives_torch_the_callers_own_weight(monkeypatch):
    weight, seen = torch.ones(64, 70, device=DEVICE).T, []
    monkeypatch.setattr(on_gpu.functional, "linear", lambda *given: seen.extend(given[:2]))
    x = weight.new_ones(9, 64)
    on_gpu.arms(on_gpu.product_of(x, weight, None, x.dtype, "auto", None))[0]()
    assert (seen[0].is_contiguous(), seen[1].stride()) == (True, weight.stride())


def test_the_command_stores_a_finding_for_each_layout(monkeypatch, tmp_path, capsys):
    pytest.importorskip("typer")
    from commands import attn8_command

    monkeypatch.setenv("ATTN8_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("attn8.lab.bench.tune._ROUNDS", 3)
    assert attn8_command("tune", "--linear", "4,64", "--device", DEVICE) == 2
    assert attn8_command("tune", "--linear", "4,64,80", "--device", DEVICE) == 0
    names = tuning.load(DEVICE, kernel_name(DEVICE))
    tuning.load.cache_clear()
    assert [x.split()[3] for x in names] == ["rows", "columns", "codes"]

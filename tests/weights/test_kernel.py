"""The linear kernel of every instruction set, against float64."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.dlpack import to_dlpack

import attn8
import foreign
from attn8.backends.cpu import _native, machine
from attn8.calibration.rounding import rounded
from attn8.numerics.metrics import relative_error
from attn8.numerics.rotation import rotated
from attn8.spec.weight_format import Form
from attn8.weights import coding
from attn8.weights.coded import CodedWeight

# Each factor of the rotation, and counts that it mixes only in part.
SLICE_COUNTS = (5, 6, 9, 20, 40, 48, 77, 128, 262, 1029)


@pytest.fixture(params=foreign.FOREIGN_ISAS if foreign.BUILDS else machine.runnable(), autouse=True)
def kernel(request, monkeypatch):
    if foreign.BUILDS:
        foreign.use_for_weights(request.param, monkeypatch)
    else:
        monkeypatch.setenv("ATTN8_ISA", request.param)
    with torch.no_grad():
        yield request.param


def run(layer, x):
    """The output, the worst token's relative error, and the number of tokens widened."""
    want = x.double() @ layer.weight.double().T + (0 if layer.bias is None else layer.bias.double())
    with attn8.record() as calls:
        got = attn8.apply(layer, linear=True, backend="cpu")(x)
    assert ([call.backend for call in calls], got.dtype) == (["cpu"], x.dtype)
    errors = (got - want).norm(dim=-1) / want.norm(dim=-1)
    return got, errors.nan_to_num(0).max(), calls[0].widened


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [(1, 64, 512), (5, 65, 297), (63, 127, 257), (65, 513, 256), (130, 1090, 301), (17, 2048, 300)],
)
@pytest.mark.parametrize("bias", [False, True])
def test_ragged_sizes(kernel, tokens, inputs, outputs, bias):
    _, error, widened = run(nn.Linear(inputs, outputs, bias), torch.randn(tokens, inputs))
    assert (error < (0.018 if kernel in ("avx2", "avx512") else 0.015), widened) == (True, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    layer, x = nn.Linear(200, 260, dtype=dtype), torch.randn(2, 9, 200, dtype=dtype)
    assert run(layer, x)[1] < 0.019


@pytest.mark.parametrize("tokens", [2, 37])
def test_a_row_that_is_longer_than_the_cache_holds(tokens):
    _, error, widened = run(nn.Linear(4200, 270), torch.randn(tokens, 4200))
    assert (error < 0.018, widened) == (True, 0)


@pytest.mark.parametrize("loud", [slice(70, 71), slice(64, 128), slice(0, None, 4)])
@pytest.mark.parametrize("inputs", [576, 64 * 19, 1536])
def test_loud_channels_need_no_widening(loud, inputs):
    layer, x = nn.Linear(inputs, 512, bias=False), torch.randn(7, inputs)
    x[:, loud] *= 300
    _, error, widened = run(layer, x)
    assert (error < 0.018, widened) == (True, 0)


@pytest.mark.parametrize("size", [0, 1e-3, 1e2])
def test_a_slice_whose_weights_make_up_for_its_size_does_no_harm(size):
    layer, x = nn.Linear(768, 512, bias=False), torch.randn(7, 768)
    layer.weight[:, 64:128] *= size
    x[:, 64:128] /= size or 1e-2
    want = layer(x)
    assert relative_error(attn8.convert(layer, backend="cpu")(x), want) < 0.015


@pytest.mark.parametrize("row", [0, 1])  # The gains' sample has the first.
@pytest.mark.parametrize("kind", ["alone in its slice", "loud in one column"])
def test_one_odd_row_harms_neither_itself_nor_the_others(row, kind):
    layer, x = nn.Linear(768, 1024, bias=False), torch.randn(60, 768)
    if kind == "alone in its slice":
        layer.weight[:, :64], layer.weight[row] = 0, layer.weight[row] * (torch.arange(768) < 64)
    else:
        layer.weight[row, 5] = 10
    want = layer(x)
    errors = (attn8.convert(layer, backend="cpu")(x) - want).norm(dim=0) / want.norm(dim=0)
    assert errors.max() < 0.025


@pytest.mark.parametrize("inputs", [64, 4160, 1 << 19])
@pytest.mark.parametrize("kind", ["flat", "pairs", "gaussian"])
def test_no_sum_overflows_where_a_token_meets_its_own_row(inputs, kind):
    """After the rotation they have the same signs, and the largest codes or runs that there are."""
    rows = torch.randn(2, inputs)
    rows = rows if kind == "gaussian" else torch.ones(inputs) * torch.tensor([[1], [-1]])
    rows *= kind != "pairs" or torch.arange(inputs) % 8 == 0
    form = Form(2, inputs)
    codes = coding.encode(rows, form)
    form.parts(codes).gains.fill_(1)
    isa, x, out = machine.selected(), rotated(rows), torch.empty(2, 2)
    _native.encode_weights(isa, to_dlpack(x), to_dlpack(codes), 1.0, 1)
    _native.linear(isa, to_dlpack(x), to_dlpack(codes), None, None, to_dlpack(out), torch.inf, 1)
    assert relative_error(out, x @ x.T) < 0.02


def test_the_output_has_no_bias_in_size():
    layer, x = nn.Linear(256, 256, bias=False), torch.randn(64, 256)
    want = layer(x)
    assert abs((run(layer, x)[0] * want).sum() / want.square().sum() - 1) < 1e-3


@pytest.mark.parametrize("x", [torch.randn(128, 9).T, torch.randn(4, 6, 256)[:, ::2, ::2]])
def test_strided_input(x):
    layer = nn.Linear(128, 256)
    assert torch.equal(run(layer, x)[0], run(layer, x.contiguous())[0])


def test_a_token_depends_on_no_other_and_on_no_thread_count():
    layer, x = nn.Linear(192, 700), torch.randn(200, 192) * torch.logspace(-6, 6, 200)[:, None]
    whole, error, _ = run(layer, x)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert torch.equal(run(layer, x[70:])[0], whole[70:])
        assert torch.equal(run(layer, x[77])[0], whole[77])
    finally:
        torch.set_num_threads(threads)
    assert error < 0.018


def test_tokens_that_8_bits_cannot_resolve_widen():
    layer, x = nn.Linear(256, 128, bias=False), torch.randn(70, 256)
    unseen = torch.linalg.svd(layer.weight).Vh[-1]  # The weights map this to zero.
    x[[3, 66]] += 300 * unseen
    x[9] *= 1e-25
    _, error, widened = run(layer, x)
    assert (error < 0.02, widened) == (True, 3)


def test_a_loud_input_with_quiet_weights_needs_no_widening():
    layer, x = nn.Linear(256, 256, bias=False), torch.randn(20, 256)
    layer.weight[:, 7] /= 50
    x[:, 7] = 50
    _, error, widened = run(layer, x)
    assert (error < 0.025, widened) == (True, 0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_numbers_that_are_not_finite_go_where_torch_puts_them(bad):
    layer, x = nn.Linear(128, 128), torch.randn(12, 128)
    x[4, 100] = bad
    want = layer(x)
    got, _, widened = run(layer, x)
    torch.testing.assert_close(got[4], want[4], equal_nan=True)
    assert (got[5:].isfinite().all(), widened) == (True, 1)
    attn8.remove(layer).weight[5, 5] = bad
    torch.testing.assert_close(layer(x[:4]), run(layer, x[:4])[0], equal_nan=True)


def test_a_bias_that_cancels_an_offset_widens():
    layer, x = nn.Linear(256, 256), torch.randn(40, 256) + 30
    layer.bias.copy_(-30 * layer.weight.sum(1))
    _, error, widened = run(layer, x)
    assert (error < 1e-4, widened) == (True, 40)


@pytest.mark.parametrize("loud", ["weight", "bias"])
def test_a_loud_output_does_not_hide_the_noise_on_the_others(loud):
    layer, x = nn.Linear(256, 128), torch.randn(5, 256)
    x[3] += 1000 * torch.linalg.svd(layer.weight[1:]).Vh[-1]
    getattr(layer, loud)[0] = 1e5
    want = layer(x)[3, 1:]
    assert relative_error(run(layer, x)[0][3, 1:], want) < 1e-3


def test_rows_and_tokens_of_zeros_widen_nothing():
    layer, x = nn.Linear(128, 256, bias=False), torch.randn(4, 128)
    layer.weight[10:], x[2] = 0, 0
    got, error, widened = run(layer, x)
    assert (error < 0.04, widened, got[2].any(), got[:, 10:].any()) == (True, 0, False, False)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("shape", [(64, 64), (75, 130), *((17, 64 * x) for x in SLICE_COUNTS)])
def test_the_kernels_and_plain_torch_share_one_format(shape, centred, monkeypatch):
    weight = (
        torch.randn(shape) * torch.logspace(-2, 2, shape[0])[:, None] ** (not centred) + 9 * centred
    )
    form = Form.of(weight, False, centred)
    native = coding.encode(weight, form)
    got = coding.decode(native, form, torch.float32)
    monkeypatch.setattr(coding, "_is_native", lambda _: False)
    torch.testing.assert_close(
        coding.decode(native, form, torch.float32), got, atol=1e-4, rtol=1e-4
    )
    ours, theirs = form.parts(native), form.parts(coding.encode(weight, form))
    assert (ours.codes != theirs.codes).float().mean() < 1e-3
    for name in ("live_outputs", "noise"):
        torch.testing.assert_close(ours.field(name), theirs.field(name), atol=0, rtol=1e-3)
    for name in ("header", "gains", "centre", "inverse_sizes", "steps"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), atol=0, rtol=1e-3)
    spread = weight - 9 * centred
    assert ((got - weight).norm(dim=1) / spread.norm(dim=1)).max() < 0.015


@pytest.mark.parametrize("size", [1e-25, 1e30, "unseen"])
def test_codes_alone_widen_a_token_in_two_planes(size):
    layer, x = attn8.convert(nn.Linear(256, 128, bias=False), backend="cpu"), torch.randn(3, 256)
    plain = attn8.remove(copy.deepcopy(layer)).double()
    x[1] = x[1] + 300 * torch.linalg.svd(plain.weight).Vh[-1] if size == "unseen" else x[1] * size
    with attn8.record() as calls:
        got = layer(x)
    want = plain(x.double())
    assert ((got - want)[1].norm() / want[1].norm() < 0.004, calls[0].widened) == (True, 1)


def test_a_vocabulary_heads_highest_logits_are_exact():
    model = nn.ModuleDict({"lm_head": nn.Linear(64, 8200)})
    x = torch.randn(2, 64) + 3
    model["lm_head"].weight += 1
    want = model["lm_head"](x)
    got = attn8.apply(model, linear=True, backend="cpu")["lm_head"](x)
    top = want.topk(32).indices
    torch.testing.assert_close(got.gather(1, top), want.gather(1, top))
    assert 1e-3 < (got - want).norm() / (want - want.mean(1, keepdim=True)).norm() < 0.013


def in_4_bits(weight):
    form = Form.of(weight, False, False)
    return CodedWeight.around(rounded(weight, form, None).codes, form, weight.dtype)


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 6, 13, 40])
@pytest.mark.parametrize(("inputs", "outputs"), [(65, 297), (4200, 70)])
def test_codes_of_4_bits_multiply_as_their_values(tokens, inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    layer.weight = nn.Parameter(in_4_bits(layer.weight), False)
    _, error, widened = run(layer, torch.randn(tokens, inputs))
    assert (error < 0.018, widened) == (True, 0)


def test_the_largest_codes_of_4_bits_overflow_nothing():
    layer, form = nn.Linear(256, 64, bias=False), Form(64, 256)
    layer.weight = nn.Parameter(weight := in_4_bits(layer.weight), False)
    parts = form.parts(weight.codes)
    parts.codes[:2], parts.codes[2:] = 0xFF, 0
    parts.gains.fill_(1)
    assert run(layer, rotated(torch.ones(7, 256)))[1] < 0.001


def test_codes_of_4_bits_decode_as_in_torch(monkeypatch):
    weight = in_4_bits(floats := torch.randn(70, 200))
    got = weight.decoded()
    monkeypatch.setattr(coding, "NO_KERNELS", "none")
    assert relative_error(got, weight.decoded()) < 1e-6 < 0.07 < relative_error(got, floats) < 0.1

"""The linear kernel of every instruction set, against float64."""

import pytest
import torch
from torch import nn

import attn8
import foreign
from attn8.backends.cpu import _native, machine


@pytest.fixture(params=foreign.FOREIGN_ISAS if foreign.BUILDS else machine.runnable(), autouse=True)
def kernel(request, monkeypatch):
    if foreign.BUILDS:
        monkeypatch.setattr(_native, "Linear", lambda _, x, __: foreign.Linear(request.param, x))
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

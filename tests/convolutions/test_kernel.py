"""The native convolution, against torch's in float64."""

import copy
import functools

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import attn8

LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def run(layer, x, change=attn8.convert):
    """The output, each pixel's relative error, and the number of pixels widened."""
    want = copy.deepcopy(layer).double()(x.double())
    fast = change(copy.deepcopy(layer), convolutions=True, backend="cpu")
    with attn8.record() as calls:
        got = fast(x)
    assert [(call.kind, call.backend) for call in calls] == [("convolution", "cpu")]
    assert (got.shape, got.dtype, type(got)) == (want.shape, x.dtype, torch.Tensor)
    return got, (got - want).norm(dim=1) / want.norm(dim=1), calls[0].widened


@st.composite
def calls(draw):
    axes = draw(st.integers(1, 3))
    numbers = lambda *bounds: draw(st.tuples(*[st.integers(*bounds)] * axes))  # noqa: E731
    window, stride, dilation, padding = numbers(1, 4), numbers(1, 3), numbers(1, 3), numbers(0, 4)
    sizes = numbers(1, (300, 24, 9)[axes - 1])
    assume(
        all(
            n + 2 * p > d * (k - 1)
            for n, p, d, k in zip(sizes, padding, dilation, window, strict=True)
        )
    )
    inputs, filters = draw(st.sampled_from([(96, 96), (128, 130), (200, 100)]))
    layer = LAYERS[axes - 1](
        inputs, filters, window, stride, padding, dilation, bias=draw(st.booleans())
    )
    x = torch.randn(draw(st.integers(1, 3)), inputs, *sizes)
    order = draw(st.permutations(range(axes + 2)))
    return layer, x.permute(order).contiguous().permute([order.index(i) for i in range(axes + 2)])


@settings(max_examples=25)
@given(calls())
def test_any_window_and_layout(isa, call):
    _, errors, widened = run(*call)
    assert (errors.nan_to_num(0).max() < 0.02, widened) == (True, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_output_has_torchs_strides_and_no_bias_in_size(isa, dtype, layout):
    layer = nn.Conv2d(40, 70, 3, padding=1, dtype=dtype)
    x = torch.randn(2, 40, 19, 21, dtype=dtype).contiguous(memory_format=layout)
    (got, errors, _), want = run(layer, x), layer(x)
    assert (got.stride(), 0.003 < errors.max() < 0.016) == (want.stride(), True)
    assert abs((got.double() * want).sum() / want.double().square().sum() - 1) < 1e-3


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", "valid", (1, 2)])
def test_every_kind_of_padding(mode, padding):
    layer = nn.Conv2d(64, 32, (4, 3), padding=padding, dilation=(1, 2), padding_mode=mode)
    assert run(layer, torch.randn(2, 64, 9, 11))[1].max() < 0.02


def test_an_image_without_a_batch():
    layer, x = nn.Conv2d(64, 32, 3), torch.randn(64, 9, 9)
    fast = attn8.convert(copy.deepcopy(layer), convolutions=True)
    assert torch.equal(fast(x), fast(x[None])[0])


def test_a_dark_region_beside_a_bright_one_is_as_accurate(isa):
    x = torch.randn(1, 64, 12, 40) * torch.logspace(-10, 10, 40)
    x[..., 6:, :20] = 1e-3 * torch.randn(64, 1, 1)  # And a flat one.
    _, errors, widened = run(nn.Conv2d(64, 128, 3, padding=1, bias=False), x)
    assert (errors.max() < 0.02, widened) == (True, 0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_pixel_is_the_same_in_any_tile_and_on_any_threads(isa, layout, request):
    layer, x = nn.Conv2d(64, 80, 3), torch.randn(2, 64, 130, 70).contiguous(memory_format=layout)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    whole, errors, _ = run(layer, x)
    assert errors.max() < 0.02
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert torch.equal(run(layer, x)[0], whole)
        assert torch.equal(run(layer, x[1:, :, 100:109, 7:])[0], whole[1:, :, 100:107, 7:])


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_pixels_that_8_bits_cannot_resolve_are_multiplied_in_floats(axes):
    layer, x = LAYERS[axes - 1](128, 64, 3, 2, 1), torch.randn(2, 128, *(5, 7, 9)[:axes])
    unseen = torch.randn(128)
    layer.weight -= torch.einsum("oc...,c,d->od...", layer.weight, unseen, unseen) / unseen.dot(
        unseen
    )
    x[(1, slice(None), *(0, 3, 8)[:axes])] += 300 * unseen
    _, errors, widened = run(layer, x, attn8.apply)
    assert (errors.max() < 0.02, widened) == (True, min(axes, 2))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_numbers_that_are_not_finite_go_where_torch_puts_them(isa, bad):
    layer, x = nn.Conv2d(64, 32, 3, padding=1), torch.randn(1, 64, 9, 9)
    x[0, 5, 4, 0] = bad
    got, _, widened = run(layer, x, attn8.apply)
    torch.testing.assert_close(got, layer(x), rtol=0, atol=0.05, equal_nan=True)
    assert widened == 6


@pytest.mark.parametrize("change", [attn8.apply, attn8.convert])
def test_bad_input_gets_torchs_error(change):
    layer = change(nn.Conv2d(64, 32, 3), convolutions=True, backend="cpu")
    for x in (torch.ones(1, 63, 9, 9), torch.ones(1, 64, 2, 9), torch.ones(1, 64, 9, 9).half()):
        with pytest.raises(RuntimeError):
            layer(x)
    assert layer(torch.ones(0, 64, 9, 9)).shape == (0, 32, 7, 7)

import pytest
import torch

import attn8
from oracle import head_error, inputs


@pytest.mark.parametrize(
    ("dtype", "bound"),
    [
        (torch.float8_e4m3fn, 0.03),
        (torch.float8_e4m3fnuz, 0.03),
        (torch.float8_e5m2, 0.06),
        (torch.int8, 0.012),
        (torch.uint8, 0.012),
    ],
    ids=str,
)
def test_each_block_is_rounded_on_its_own_scale(dtype, bound):
    x = torch.randn(2, 3, 300, 32)
    x[:, :, 128:256] *= 1e6
    quantized = attn8.quantize(x, dtype)
    assert (quantized.data.dtype, quantized.descale.shape) == (dtype, (2, 3, 3))
    for got, want in zip(quantized.dequantize().split(128, 2), x.split(128, 2), strict=True):
        assert head_error(got, want.double()) < bound


@pytest.mark.parametrize("block", [None, 1, 10**9])
@pytest.mark.parametrize("tokens", [0, 5])
def test_zeros_stay_zeros(block, tokens):
    x = torch.zeros(1, 2, tokens, 4)
    assert torch.equal(attn8.quantize(x, block=block).dequantize(), x)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8], ids=str)
def test_nan_is_not_lost(dtype):
    x = torch.randn(1, 1, 8, 4)
    x[0, 0, 1, 1] = torch.inf
    values = attn8.quantize(x, dtype, block=4).dequantize()
    assert values[0, 0, 1, 1].isnan()
    assert values[0, 0, 4:].isfinite().all()


def test_fp8_on_the_cpu_has_the_error_of_its_emulation():
    q, k, v = inputs(256, 256)
    want = attn8.attention(q, k, v, precision="exact").double()
    cpu, reference = (
        head_error(attn8.attention(q, k, v, precision="fp8", backend=backend), want)
        for backend in ("cpu", "reference")
    )
    assert cpu == pytest.approx(reference, rel=0.15)

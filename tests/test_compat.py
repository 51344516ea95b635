import inspect

import pytest
import torch

import attn8
from attn8 import compat
from models import Stack
from oracle import attention64, head_error, inputs

MASK = torch.arange(160) % 3 > 0


@pytest.mark.parametrize(
    ("dtype", "zero_point"), [(torch.uint8, 120), (torch.float8_e4m3fn, 0)], ids=str
)
def test_qscaled_dot_product(dtype, zero_point):
    codes = [(25 * x).clamp(-100, 100).round().add(zero_point).to(dtype) for x in inputs()]
    scales = {"q_scale": 0.03, "k_scale": 0.04, "v_scale": 0.05}
    zero_points = dict.fromkeys(["q_zp", "k_zp", "v_zp", "o_zp"], zero_point)
    out = compat.qscaled_dot_product(
        *codes, MASK, scale=0.2, o_scale=0.005, a_scale=0.004, **scales, **zero_points
    )
    floats = (
        (x.float() - zero_point) * step for x, step in zip(codes, scales.values(), strict=True)
    )
    want = attention64(*floats, MASK, scale=0.2)[0] / 0.005
    assert out.dtype == dtype
    assert (
        head_error(out.float() - zero_point, want.clamp(-120, 135) if zero_point else want) < 0.04
    )


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_sageattn(layout):
    tensors = inputs(heads=4, key_heads=2)
    swap = (lambda x: x.transpose(1, 2)) if layout == "NHD" else (lambda x: x)
    out, lse = compat.sageattn(*map(swap, tensors), layout, True, 0.2, True, attn_mask=MASK)
    want, want_lse = attention64(*tensors, MASK, True, 0.2, True)
    assert head_error(swap(out), want) < 0.05
    torch.testing.assert_close(lse, want_lse.float(), rtol=0, atol=0.1)


def test_sageattn_varlen():
    q, k, v = torch.randn(3, 90, 2, 32)
    offsets = torch.tensor([0, 30, 90], dtype=torch.int32)
    out = compat.sageattn_varlen(q, k, v, offsets, offsets, 60, 60, is_causal=True, sm_scale=0.1)
    want = attention64(*(x[30:].transpose(0, 1) for x in (q, k, v)), is_causal=True, scale=0.1)[0]
    assert head_error(out[30:].transpose(0, 1), want) < 0.05


def test_comfy_kitchen():
    tensors, options = inputs(heads=4, key_heads=2), {"scale": 0.2, "attn_mask": MASK}
    out = compat.int8_attention(*tensors, **options)
    assert head_error(out, attention64(*tensors, enable_gqa=True, **options)[0]) < 0.05
    assert torch.equal(
        compat.int8_attention_from_prequantized(
            compat.prequantize_int8_attention(*tensors, **options)
        ),
        out,
    )


def test_apply_low_precision_attention():
    with attn8.record() as calls:
        compat.apply_low_precision_attention(Stack(), "FP8_FA3", hadamard="QKV")(
            torch.randn(1, 20, 64)
        )
    assert len(calls) == 2
    with pytest.raises(ValueError, match="FP8_FA3"):
        compat.apply_low_precision_attention(Stack(), "FP4")


@pytest.mark.parametrize("name", compat.__all__)
def test_no_adapter_swallows_unknown_keywords(name):
    with pytest.raises(TypeError, match="unexpected keyword"):
        inspect.signature(getattr(compat, name)).bind_partial(no_such_option=1)

import pytest
import torch

import attn8
from attn8 import compat
from models import Stack
from oracle import attention64, head_error, inputs

MASK = torch.arange(160) % 3 > 0
SAGE = [x for x in compat.__all__ if x.startswith("sageattn") and x != "sageattn_varlen"]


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
        compat.apply_low_precision_attention(
            Stack(), compat.AttentionBackend.FP8_FA3, hadamard="QKV"
        )(torch.randn(1, 20, 64))
    assert len(calls) == 2
    with pytest.raises(ValueError, match="FP8_FA3"):
        compat.apply_low_precision_attention(Stack(), "FP4")


@pytest.mark.parametrize("name", SAGE)
def test_sage_kernels_honour_the_keywords_of_sdpa(name):
    q, k, v = inputs(heads=4, key_heads=2)
    options = {"attn_mask": MASK, "scale": 0.2, "is_causal": True, "enable_gqa": True}
    out = getattr(compat, name)(query=q, key=k, value=v, dropout_p=0.0, **options)
    assert head_error(out, attention64(q, k, v, **options)[0]) < 0.05
    assert not getattr(compat, name)(q, k, v, dropout_p=1.0).any()
    with pytest.raises(TypeError, match="both q and query"):
        getattr(compat, name)(q=q, query=q, k=k, v=v)


@pytest.mark.parametrize(
    ("name", "middle"),
    [
        ("fp16_triton", ("cuda", True, None, 0.2, False)),
        ("fp16_cuda", (True, "per_warp", 0.2, "fp16+fp32", False, True)),
        ("fp8_cuda", (True, "per_warp", 0.2, "fp32+fp32", False, True)),
        ("fp8_cuda_sm90", (True, "per_warp", 0.2, "fp32", False)),
    ],
)
def test_sage_kernels_take_their_arguments_in_sage_order(name, middle):
    kernel, tensors = getattr(compat, f"sageattn_qk_int8_pv_{name}"), inputs()
    swapped = [x.transpose(1, 2) for x in tensors]
    out, lse = kernel(*swapped, "NHD", *middle, True)
    want, want_lse = attention64(*tensors, is_causal=True, scale=0.2)
    assert head_error(out.transpose(1, 2), want) < 0.05
    torch.testing.assert_close(lse, want_lse.float(), rtol=0, atol=0.1)
    for index in (i for i, x in enumerate(middle) if isinstance(x, str)):
        with pytest.raises(ValueError, match="int3"):
            kernel(*swapped, "NHD", *middle[:index], "int3")


def test_availability_is_that_of_the_kernels():
    assert compat.int8_attention_is_available() is True
    assert compat.int8_attention_is_available(torch.device("meta")) is False
    assert compat.int8_attention_is_available(torch.cuda.device_count()) is False
    packed = compat.prequantize_int8_attention(*inputs())
    assert isinstance(packed, compat.PrequantizedInt8Attention)


def test_fp8_fa3_sdpa():
    tensors = inputs(heads=4, key_heads=2)
    with attn8.record() as calls:
        out = compat.fp8_fa3_sdpa(*tensors, MASK, 0.0, True, 0.2, False, compat.HadamardMode.QKV)
    assert calls[0].precision == "fp8"
    assert head_error(out, attention64(*tensors, MASK, True, 0.2, True)[0]) < 0.1


@pytest.mark.parametrize("interleaved", [False, True])
def test_fp8_fa3_rope_sdpa_reads_the_first_angle_of_each_pair(interleaved):
    q, k, v = torch.randn(3, 2, 96, 4, 64)
    angles = 6 * torch.rand(96, 64)
    first, second = (
        (slice(0, 64, 2), slice(1, 64, 2)) if interleaved else (slice(32), slice(32, 64))
    )

    def turned(x):
        z = torch.complex(x[..., first], x[..., second]) * (1j * angles[:, None, first]).exp()
        return torch.cat([z.real, z.imag], dim=-1).transpose(1, 2)

    out = compat.fp8_fa3_rope_sdpa(
        q, k, v, angles.cos(), angles.sin(), is_causal=True, rope_interleaved=interleaved
    )
    want = attention64(turned(q), turned(k), v.transpose(1, 2), is_causal=True)[0]
    assert head_error(out, want) < 0.1
    with pytest.raises(ValueError, match="32 channels and query 64"):
        compat.fp8_fa3_rope_sdpa(q, k, v, angles[:, :32], angles[:, :32])


@pytest.mark.parametrize("name", [x for x in compat.__all__ if x.islower()])
def test_no_adapter_swallows_unknown_keywords(name):
    with pytest.raises(TypeError, match="unexpected keyword"):
        getattr(compat, name)(no_such_option=1)

"""Every shape and memory layout that SDPA takes."""

import pytest
import torch

from engines import moved
from oracle import attention64, inputs


@pytest.mark.parametrize("length", [1, 2, 17, 63, 64, 65, 129])
def test_ragged_lengths(engine, length):
    engine.check(*inputs(length, length), is_causal=True)
    q, k, v = inputs(19, length)
    engine.check(torch.full_like(q, 3), 0.1 * k - 5, v)  # Padding, at score 0, would dominate.


@pytest.mark.parametrize(
    ("width", "value_width"),
    [(1, 1), (3, 5), (40, 40), (72, 17), (192, 128), (256, 256), (511, 512)],
)
def test_head_sizes(engine, width, value_width):
    if engine.backend == "triton" and width > 256:
        pytest.skip("above the backend's limit")
    engine.check(*inputs(width=width, value_width=value_width))


@pytest.mark.parametrize("key_heads", [1, 2, 3])
def test_grouped_heads_of_unlike_sizes(engine, key_heads):
    q, k, v = inputs(70, 70, heads=6, key_heads=key_heads)
    q = q * torch.logspace(-1.5, 0.4, 6)[:, None, None]
    q[:, 1] += 2
    v[:, 0] *= 20
    engine.check(q, k - 2, v, enable_gqa=True, attn_mask=torch.rand(6, 1, 70) > 0.5)
    engine.check(q[:, :, :1], k, v, enable_gqa=True)


def test_keys_and_values_grouped_differently(engine):
    q, k, v = inputs(40, 40, heads=6)
    engine.check(q, k[:, :2], v[:, :3], enable_gqa=True)


@pytest.mark.parametrize(
    "leading",
    [
        [(), (), (), ()],
        [(3,), (3,), (3,), (3,)],
        [(2, 3), (), (3,), (2, 1)],
        [(2, 1), (1, 3), (2, 3), ()],
        [(1, 2), (1, 2), (3, 2), (2,)],
        [(2, 3, 2), (2, 1, 2), (3, 1), (3, 1)],
        [(2, 2, 1, 2), (2,), (2,), (2, 1, 1, 1)],
    ],
    ids=str,
)
def test_ranks_and_broadcasts(engine, leading):
    tails = (20, 16), (30, 16), (30, 8), (20, 30)
    q, k, v, mask = (torch.randn(*lead, *tail) for lead, tail in zip(leading, tails, strict=True))
    out = engine.check(q, k, v, attn_mask=mask)
    assert engine(q, k, v, mask, return_lse=True)[1].shape == out.shape[:-1]


def test_strides(engine):
    engine.check(*torch.randn(2, 70, 3, 3, 32).permute(2, 0, 3, 1, 4))
    q, k, v = inputs(batch=2, width=96)
    engine.check(q[..., ::3], k[:1, :, :, 1:33].expand(2, -1, -1, -1), v.mT.contiguous().mT)
    engine.check(k, k, k)


def test_output_is_laid_out_like_the_query(engine):
    q, k, v = inputs()
    assert engine(q, k, v).is_contiguous()
    assert (
        engine(q.transpose(1, 2).contiguous().transpose(1, 2), k, v).transpose(1, 2).is_contiguous()
    )


def test_offsets_past_32_bits(engine):
    untouched = torch.empty(70 * 2**25, dtype=torch.bfloat16)
    far_apart = untouched.as_strided((1, 1, 70, 32), (0, 0, 2**25, 1))
    far_apart.copy_(torch.randn(70, 32))
    assert moved(far_apart, "meta").stride(2) == 2**25  # As it would reach a GPU.
    engine.check(far_apart, far_apart, far_apart)


@pytest.mark.parametrize(
    "sizes",
    [{"batch": 0}, {"heads": 0}, {"queries": 0}, {"keys": 0}, {"width": 0, "value_width": 8}],
    ids=str,
)
def test_empty_tensors(engine, sizes):
    q, k, v = inputs(**sizes)
    out, lse = engine(q, k, v, is_causal=True, return_lse=True)
    torch.testing.assert_close((out, lse), attention64(q, k, v, is_causal=True), check_dtype=False)
    torch.testing.assert_close(engine(q, k, v), attention64(q, k, v)[0].float())

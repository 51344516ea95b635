"""Few queries on 8-bit keys and values."""

import pytest
import torch

import attn8
from engines import DECODING_OPTIONS
from oracle import attention64, inputs


@pytest.mark.parametrize("options", DECODING_OPTIONS, ids=lambda options: "-".join(options))
def test_few_queries(engine, options):
    q, k, v = inputs(3, 1100, 24, heads=4, key_heads=1, value_width=150)
    tensors = q, attn8.quantize(k, torch.int8, block=1), attn8.quantize(v, block=100)
    engine.check(*tensors, enable_gqa=True, **options)
    lse = engine(*tensors, enable_gqa=True, return_lse=True, **options)[1]
    want = attention64(*tensors, enable_gqa=True, **options)[1].float()
    torch.testing.assert_close(lse, want, rtol=1e-5, atol=engine.bound())


def test_few_queries_show_only_visible_nan(engine):
    q, k, v = inputs(3, 70)
    k[:, 0, 69], v[:, 1, 69] = torch.nan, torch.nan
    coded = (attn8.quantize(x, torch.int8, block=1) for x in (k, v))
    out = engine(q, *coded, is_causal=True, causal_align="bottom_right")
    assert out.isnan().any(-1).tolist() == [[[False, False, True]] * 2]

"""Few queries on 8-bit keys and values, and the cache that is built on them."""

import pytest
import torch

import attn8
from engines import moved
from oracle import attention64, head_error, inputs

LOWEST = torch.finfo(torch.float32).min
OPTIONS = [
    {},
    {"is_causal": True, "causal_align": "bottom_right", "window": (100, 0)},
    {"softcap": 2.0, "sinks": torch.tensor([8.0, 0, -3, -torch.inf])},
    {"attn_mask": torch.arange(1100) >= torch.tensor([[0], [1050], [1100]])},
    {"attn_mask": torch.linspace(-9, 9, 1100).masked_fill(torch.arange(1100) < 70, -torch.inf)},
    {"attn_mask": torch.full((3, 1), LOWEST)},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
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


def filled(k, v, cuts, device="cpu"):
    cache = attn8.KVCache()
    for part in zip(k.tensor_split(cuts, 2), v.tensor_split(cuts, 2), strict=True):
        cache.append(*moved(part, device))
    return cache


@pytest.mark.parametrize("queries", [1, 70])
def test_neither_chunking_nor_changes_of_scale_cost_accuracy(engine, queries):
    q, k, v = inputs(queries, 200, heads=4, key_heads=2)
    k[:, :, :50] /= 1000
    v[:, :, :100] /= 1000
    want = attention64(q, k, v, is_causal=True, causal_align="bottom_right", enable_gqa=True)[0]
    whole, pieces = (
        engine.call(filled(k, v, cuts, engine.device).attend, q)
        for cuts in ([], [0, 1, 2, 77, 199])
    )
    assert head_error(whole, want) < 0.02
    assert head_error(pieces, whole.double()) < 1e-3

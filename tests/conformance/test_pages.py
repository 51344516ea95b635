"""Attention on a cache's pages. The kernels are held to the numbers that the pages stand for."""

import pytest
import torch

import attn8
from engines import DECODING_OPTIONS, moved
from oracle import attention64, head_error, inputs

# Or a wrong kernel would pass, by failing its self-check.
pytestmark = pytest.mark.filterwarnings("error:attn8's cache cannot be read in place")

PLAIN = {"is_causal": False, "causal_align": "top_left", "enable_gqa": True}


def filled(engine, k, v, bits=8):
    cache = attn8.KVCache(bits)
    cache.append(*moved((k, v), engine.device))
    return cache


def held(cache):
    return [cache._store.contents.floats(is_key, torch.float32).cpu() for is_key in (True, False)]


def check(engine, cache, q, **options):
    options = PLAIN | options
    out, lse = engine.call(cache.attend, q, return_lse=True, **options)
    want, want_lse = attention64(q, *held(cache), **options)
    bound = 1e-4 if engine.backend == "cpu" else engine.bound()  # The CPU reads them in float32.
    assert head_error(out, want) <= bound
    torch.testing.assert_close(lse, want_lse.float(), rtol=1e-5, atol=bound)


@pytest.mark.parametrize("options", DECODING_OPTIONS, ids=lambda options: "-".join(options))
def test_options(engine, options):
    q, k, v = inputs(3, 1100, 24, heads=4, key_heads=1, value_width=150)
    check(engine, filled(engine, k, v), q, **options)


@pytest.mark.parametrize(("group", "width"), [(1, 208), (2, 80), (3, 64), (4, 7), (19, 48)])
def test_every_width_of_codes_beside_the_others(engine, group, width):
    q, k, v = inputs(1, 350, width, heads=2 * group, key_heads=2, batch=2)
    for page, size in enumerate((1, 1, 6, 80, 3000)):
        k[0, 1, 64 * page : 64 * page + 64] *= size
    cache = filled(engine, k, v, bits=4)
    assert set(cache._store.contents.keys.blocks_by_bits) == {4, 8, 16, 32}
    # Each page in turn, or the largest keys would take all the attention.
    for page, size in enumerate((1, 1, 6, 80, 3000, 1)):
        check(engine, cache, q / size, attn_mask=torch.arange(350) // 64 == page)


def test_values_that_a_crop_has_reopened(engine):
    q, k, v = inputs(1, 150, 40)
    cache = filled(engine, k, v)
    cache.crop(30)
    cache.append(*moved((k, v), engine.device))
    assert set(cache._store.contents.values.blocks_by_bits) == {8, 16}
    check(engine, cache, q)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_shows_only_where_it_is_seen(engine, bad):
    q, k, v = inputs(2, 200, 24)
    mask = torch.arange(200) != torch.tensor([[70], [71]])
    want = attention64(q, k, v, mask)[0]
    k[:, 0, 70], v[:, 1, 70] = torch.nan, bad
    out = engine.call(filled(engine, k, v).attend, q, attn_mask=mask, **PLAIN)
    assert head_error(out[:, :, :1], want[:, :, :1]) < 0.02
    assert not out[:, :, 1].isfinite().all(-1).any()


@pytest.mark.parametrize("queries", [1, 70])
def test_changes_of_scale_cost_no_accuracy(engine, queries):
    q, k, v = inputs(queries, 200, heads=4, key_heads=2)
    k[:, :, :50] /= 1000
    v[:, :, :100] /= 1000
    mask = torch.arange(200) < 100
    out = engine.call(filled(engine, k, v).attend, q, attn_mask=mask, **PLAIN)
    assert head_error(out, attention64(q, k, v, mask, enable_gqa=True)[0]) < 0.02


def test_long_queries_widen_the_keys_that_they_meet(engine):
    q, k, v = inputs(4, 300, 32)
    q, k, v = moved((40 * q, k, v), engine.device)
    cache = filled(engine, k, v)
    out = engine.call(cache.attend, q, **PLAIN)
    assert set(cache._store.contents.keys.blocks_by_bits) == {16}
    assert head_error(out, attention64(*moved((q, k, v), "cpu"))[0]) < 0.02

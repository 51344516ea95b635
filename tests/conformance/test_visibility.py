"""Masks, causality, windows, and the options that change the softmax."""

import pytest
import torch

import attn8
from oracle import attention64, head_error, inputs

LOWEST = torch.finfo(torch.float32).min


def additive(mask, hidden=-torch.inf):
    return torch.zeros(mask.shape).masked_fill(~mask, hidden)


@pytest.mark.parametrize(
    "shape", [(160,), (96, 160), (96, 1), (2, 96, 160), (2, 1, 1, 160), (2, 2, 96, 160)], ids=str
)
def test_masks_in_every_broadcast_form(engine, shape):
    q, k, v = inputs(batch=2)
    engine.check(q, k, v, attn_mask=torch.rand(shape) > 0.4)
    engine.check(q, k, v, attn_mask=3 * torch.randn(shape))


def test_masks_of_other_dtypes_and_strides(engine):
    q, k, v = inputs()
    engine.check(q, k, v, attn_mask=(torch.rand(160, 96) > 0.5).T)
    engine.check(q, k, v, attn_mask=torch.randn(96, 320)[:, ::2], is_causal=True)
    engine.check(q.half(), k.half(), v.half(), attn_mask=torch.randn(96, 160).half())
    engine.check(q.bfloat16(), k.bfloat16(), v.bfloat16(), attn_mask=torch.randn(96, 160))


def test_row_that_sees_nothing_gives_zeros(engine):
    q, k, v = inputs()
    mask = torch.rand(96, 160) > 0.2
    mask[11], mask[40, :140] = False, False
    for form in (mask, additive(mask)):
        assert engine.check(q, k, v + 3, attn_mask=form)[:, :, 11].abs().max() == 0
    assert engine(q, k, v, torch.zeros(160, dtype=torch.bool)).abs().max() == 0


def test_row_of_the_lowest_finite_bias_is_the_mean_of_the_values(engine):
    q, k, v = inputs()
    v = (v + 1) * torch.rand(160, 1)
    mask = torch.ones(96, 160, dtype=torch.bool)
    mask[:, 64:], mask[50] = False, False
    engine.check(q, k, v, attn_mask=additive(mask, LOWEST))
    engine.check(q, k, v, rows=slice(50, 51), attn_mask=additive(mask, LOWEST))


@pytest.mark.parametrize("hidden", [None, -torch.inf, LOWEST, -1e9])
@pytest.mark.parametrize("visible", [slice(0, 30), slice(101, 160)], ids=["right", "left"])
def test_masked_keys_do_not_widen_any_scale(engine, hidden, visible):
    q, k, v = inputs()
    mask = torch.zeros(96, 160, dtype=torch.bool)
    mask[:, visible] = True
    k[:, :, ~mask[0]] *= 3000
    v[:, :, ~mask[0]] = 1e6
    engine.check(q, k, v, attn_mask=mask if hidden is None else additive(mask, hidden))


@pytest.mark.parametrize("past", [20, 159])
def test_future_tokens_do_not_widen_any_scale(engine, past):
    q, k, v = inputs(160)
    k[:, :, past:] *= 500
    v[:, :, past:] = 1000
    engine.check(q, k, v, rows=slice(0, past), is_causal=True)


def test_hidden_nan_stays_hidden(engine):
    q, k, v = inputs(160)
    mask = torch.arange(160) < 90
    want = attention64(q, k, v, attn_mask=mask)[0], attention64(q, k, v, is_causal=True)[0]
    k[:, :, 90:120], v[:, :, 110:] = torch.nan, torch.nan
    for form in (mask, additive(mask)):
        assert head_error(engine(q, k, v, form), want[0]) <= engine.bound()
    causal = engine(q, k, v, is_causal=True)
    assert head_error(causal[:, :, :90], want[1][:, :, :90]) <= engine.bound()
    assert causal[:, :, 90:].isnan().any(-1).all()


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 140), (7, 140), (140, 7), (100, 100)])
def test_causal_alignment(engine, align, queries, keys):
    engine.check(*inputs(queries, keys), is_causal=True, causal_align=align)


@pytest.mark.parametrize("window", [(0, 0), (31, 0), (5, 70), (None, 3), (64, None), (10**30, 1)])
def test_window(engine, window):
    q, k, v = inputs(130, 200)
    want = tuple(None if side == 10**30 else side for side in window)
    for align in ("top_left", "bottom_right"):
        out = engine(q, k, v, window=window, causal_align=align)
        assert (
            head_error(out, attention64(q, k, v, window=want, causal_align=align)[0])
            <= engine.bound()
        )


@pytest.mark.parametrize("scale", [0.0, -0.1, 0.01])
@pytest.mark.parametrize("causal", [False, True])
def test_any_finite_scale(engine, scale, causal):
    engine.check(*inputs(70, 70), scale=scale, is_causal=causal)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"softcap": 2.5},
        {"softcap": 1e6},
        {"sinks": torch.tensor([7.0, -torch.inf])},
        {"softcap": 4.0, "sinks": torch.tensor([3.0, 6.0]), "window": (40, 0)},
        {"attn_mask": torch.linspace(-30, 30, 160)},
        {"attn_mask": torch.arange(96)[:, None] > 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_softmax_options_and_lse_survive_centring(engine, options):
    q, k, v = inputs()
    q, k, v = q + 0.2, k + 1.5, v + 1
    engine.check(q, k, v, **options)
    lse = engine(q, k, v, **options, return_lse=True)[1]
    want = attention64(q, k, v, **options)[1].float()
    torch.testing.assert_close(lse, want, rtol=1e-5, atol=engine.bound())


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("table", [(160, 64), (2, 160, 24), (2, 1, 170, 2)], ids=str)
def test_rope(engine, interleaved, table):
    angles = 6 * torch.rand(table)
    rope = attn8.Rope(angles.cos(), angles.sin(), interleaved)
    q, k, v = inputs(batch=2)
    engine.check(q, k, v, rope=rope)
    engine.check(q, k, v, rope=rope, is_causal=True, causal_align="bottom_right")

"""Inputs whose values defeat a plain 8-bit recipe."""

import pytest
import torch

from oracle import inputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_dtype(any_engine, dtype):
    any_engine.check(*(x.to(dtype) for x in inputs(70, 150)))


def test_zeros_and_constants(engine):
    q, k, v = inputs()
    engine.check(0 * q, 0 * k, 0 * v)
    engine.check(0 * q, k, v)
    engine.check(q, 0 * k, v)
    engine.check(q, k[:, :, 3:4].expand_as(k), v[:, :, 5:6].expand_as(v))
    v[..., 9] = 0
    assert engine.check(q, k, v)[..., 9].abs().max() == 0


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e12, 1e30])
def test_values_of_any_magnitude(engine, size):
    q, k, v = inputs()
    engine.check(q, k, v * size)
    engine.check(q * size, k / size, v)


def test_one_tiny_value_among_zeros(engine):
    q, k, v = inputs(keys=300)
    lone = torch.zeros_like(v)
    lone[:, :, 101] = 1e-30 * v[:, :, 101]
    engine.check(q, k, lone)


def test_sums_beyond_float16(engine):
    q, k, v = inputs()
    engine.check((0 * q).half(), k.half(), torch.full_like(v, 60000).half())
    engine.check(torch.full_like(q, 300), torch.full_like(k, -400), v)


@pytest.mark.parametrize("width", [16, 64, 200])
def test_codes_at_full_magnitude_do_not_overflow(engine, width):
    q, k, v = (x.sign() for x in inputs(64, 192, width))
    engine.check(q, k, v)
    engine.check(k[:, :, :64], k, v)
    engine.check(-k[:, :, :64], k, v)
    halves = torch.ones_like(v)
    halves[:, :, 128:] = -1
    engine.check(0 * q, k, halves)


@pytest.mark.parametrize("operand", [0, 1, 2])
def test_offset_shared_by_tokens(engine, operand):
    tensors = inputs()
    tensors[operand][..., 3:8] += 60 if operand == 0 else 200
    engine.check(*tensors)


def test_offset_rotated_by_position(engine):
    q, k, v = inputs()
    angle = torch.arange(160.0)[:, None] * torch.tensor([0.7, 0.05])
    k[..., 10:14] += 250 * torch.cat([angle.cos(), angle.sin()], -1)
    q[..., 10:14] /= 250
    engine.check(q, k, v)


@pytest.mark.parametrize("sharpness", [2, 3, 5, 8, 16, 64])
@pytest.mark.parametrize("width", [32, 128])
def test_sharp_scores(engine, sharpness, width):
    q, k, v = inputs(keys=320, width=width)
    engine.check(q * sharpness, k, v)


def test_a_few_outlier_tokens(engine):
    q, k, v = inputs(160, 320)
    q[:, :, 77] *= 40
    k[:, :, 201] *= 30
    v[:, :, 13] *= 100
    engine.check(q, k, v)


def test_small_tokens_beside_a_large_centre(engine):
    q, k, v = inputs()
    q[:, :, 10:] += 2
    k[:, :, 10:] += 20
    v[:, :, 10:] += 500
    engine.check(q, k, v, rows=slice(0, 10), is_causal=True)
    engine.check(q, k, v, is_causal=True, softcap=20.0)


@pytest.mark.parametrize("strong", [0, 1000, 2047])
def test_flat_tail_beside_one_strong_key_keeps_its_weight(engine, strong):
    q, k, v = torch.zeros(1, 1, 40, 32), torch.zeros(1, 1, 2048, 32), torch.ones(1, 1, 2048, 32)
    q[..., 1], k[:, :, strong, 1], v[:, :, strong] = 7, 6, 0
    engine.check(q, k, v)


def test_very_long_keys(engine):
    if engine.backend == "triton" and engine.device == "cpu":
        pytest.skip("too slow for the interpreter; make gpu-check has it")
    q, k, v = inputs(4, 200_000, width=8, heads=1)
    engine.check(0.1 * q, k, 2 + 0.1 * v)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", [0, 1, 2])
@pytest.mark.parametrize("keys", [5, 130])
def test_visible_nan_shows_and_stays_in_its_batch_item(engine, operand, poison, keys):
    tensors = inputs(40, keys, batch=2)
    clean = engine(*tensors)
    tensors[operand][1, 0, 2, 7] = poison
    out = engine(*tensors)
    assert not out[1, 0].isfinite().all()
    assert poison == torch.inf or out[1, 0, 2].isnan().any()
    torch.testing.assert_close(out[0], clean[0])
    torch.testing.assert_close(out[1, 1], clean[1, 1])


def test_nan_in_a_mask_shows(engine):
    mask = torch.full((96, 160), -torch.inf)
    mask[:, :10], mask[5, 150] = 0, torch.nan
    assert engine(*inputs(), mask).isnan().any(-1)[0, 0].nonzero().flatten().tolist() == [5]


@pytest.mark.parametrize("gap", [4.0, 5.5, 6.3, 7.0])
def test_tail_in_the_strong_keys_own_tile_keeps_its_values(engine, gap):
    q, k, v = (
        torch.zeros(1, 1, 32, 64),
        torch.zeros(1, 1, 256, 64),
        0.1 * torch.randn(1, 1, 256, 64),
    )
    q[..., 0], k[:, :, 9, 0] = 8, gap
    v[:, :, :64] += 3
    v[:, :, 9] = 1 - 2 * (torch.arange(64) % 2)
    engine.check(q, k, v)


@pytest.mark.parametrize("seed", range(4))
def test_values_of_few_levels_do_not_all_round_alike(engine, seed):
    torch.manual_seed(seed)
    q, k, v = inputs(40, 512, heads=1)
    engine.check(q.sign(), k.sign(), v.sign())
    engine.check(q, k, (v > 2).float())

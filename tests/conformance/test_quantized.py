"""8-bit inputs, prepare and packed sequences, against float64 on the dequantized values."""

import gc
import weakref
from itertools import accumulate, pairwise

import pytest
import torch

import attn8
from engines import moved
from oracle import attention64, head_error, inputs

FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]


@pytest.mark.parametrize("dtype", [*FP8, torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("block", [None, 1, 48])
def test_every_format_and_block(engine, dtype, block):
    engine.check(*(attn8.quantize(x, dtype, block=block) for x in inputs(width=40)))


@pytest.mark.parametrize("dtype", [*FP8, torch.int8, torch.uint8], ids=str)
def test_every_code_is_decoded(engine, dtype):
    if engine.backend == "triton":
        pytest.skip("one head for each code is too slow; test_triton.py decodes them directly")
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).view(1, 256, 1, 1)
    value = attn8.Quantized(codes, 0.5, zero_point=0 if dtype in FP8 else 7)
    zeros, want = torch.zeros(1, 256, 1, 1), value.dequantize()
    out = engine(zeros, zeros, value)
    assert torch.equal(out.isfinite(), want.isfinite())
    torch.testing.assert_close(out[want.isfinite()], want[want.isfinite()])


@pytest.mark.parametrize("operand", [0, 1, 2])
def test_any_operand_with_every_option(any_engine, operand):
    tensors = list(inputs(heads=4, key_heads=2))
    tensors[operand] = attn8.quantize(tensors[operand], block=32)
    angles = torch.rand(160, 32)
    any_engine.check(
        *tensors, enable_gqa=True, attn_mask=torch.randn(96, 160), window=(90, 20), softcap=9.0,
        sinks=torch.randn(4), rope=attn8.Rope(angles.cos(), angles.sin()),
        causal_align="bottom_right",
    )  # fmt: skip


def full_range(batch, heads, tokens, size):
    """Composable Kernel's layout, with neighbouring blocks sixteenfold apart."""
    data = torch.empty(batch, heads, tokens, 128).uniform_(-448, 448).to(torch.float8_e4m3fn)
    blocks = torch.arange(-(-tokens // 128))
    descale = size / 448 * 16.0 ** -(blocks % 2) * (1 + torch.rand(batch, heads, len(blocks)))
    return attn8.Quantized(data, descale, block=128)


@pytest.mark.parametrize(("queries", "keys"), [(256, 1024), (130, 300)])
def test_block_scales_over_the_full_range(engine, queries, keys):
    batch, heads = (1, 2) if engine.backend == "triton" else (2, 4)
    q, k, v = (
        full_range(batch, heads, queries, 2),
        full_range(batch, 1, keys, 2),
        full_range(batch, 1, keys, 9),
    )
    engine.check(q, k, v, enable_gqa=True)


def test_prepared_gives_the_same_bits_without_its_inputs(any_engine):
    q, k, v = inputs(heads=4, key_heads=2)
    q[:, 0] *= 8
    mask, sinks = torch.rand(96, 160) > 0.2, torch.randn(4)
    options = {"attn_mask": mask, "sinks": sinks, "enable_gqa": True, "return_lse": True}
    want = any_engine(q, k, v, **options)
    prepared = any_engine.call(attn8.prepare, q, k, v, **options)

    storages = [weakref.ref(x.untyped_storage()) for x in (q, k, v)]
    mask.logical_not_(), sinks.zero_()
    del q, k, v
    gc.collect()
    assert not any(storage() for storage in storages)
    for _ in range(2):
        assert all(map(torch.equal, moved(prepared.run(), "cpu"), want))


LENGTHS = [(70, 70), (0, 9), (5, 0), (1, 130), (0, 0), (67, 20)]


def packed(heads=4, key_heads=2):
    offsets = [
        torch.tensor([0, *accumulate(side)], dtype=torch.int32)
        for side in zip(*LENGTHS, strict=True)
    ]
    q = torch.randn(int(offsets[0][-1]), heads, 32)
    return (q, *torch.randn(2, int(offsets[1][-1]), key_heads, 32)), offsets


def check_packed(engine, tensors, floats, offsets, **options):
    out, lse = engine.call(
        attn8.attention_varlen, *tensors, *offsets, enable_gqa=True, return_lse=True,
        out_dtype=torch.float32, **options,
    )  # fmt: skip
    assert out.is_contiguous()
    for queries, keys in zip(*(pairwise(side.tolist()) for side in offsets), strict=True):
        rows, columns = slice(*queries), slice(*keys)
        parts = (
            x[span].transpose(0, 1)
            for x, span in zip(floats, (rows, columns, columns), strict=True)
        )
        want, want_lse = attention64(*parts, enable_gqa=True, **options)
        assert head_error(out[rows].transpose(0, 1), want) <= engine.bound()
        torch.testing.assert_close(lse[:, rows], want_lse.float(), rtol=0, atol=2 * engine.bound())


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"window": (9, 2), "causal_align": "bottom_right"}],
    ids=str,
)
def test_packed_sequences(engine, options):
    tensors, offsets = packed()
    check_packed(engine, tensors, tensors, offsets, **options)


def test_packed_blocks_count_from_each_sequence(engine):
    tensors, offsets = packed()
    quantized, floats = [], []
    for x, side in zip(tensors, (0, 1, 1), strict=True):
        descale = 0.25 + torch.rand(len(LENGTHS), x.shape[1], 9)
        per_token = [descale[s, :, torch.arange(n[side]) // 16].T for s, n in enumerate(LENGTHS)]
        quantized.append(attn8.Quantized(x.to(torch.float8_e4m3fn), descale, block=16))
        floats.append(quantized[-1].data.float() * torch.cat(per_token)[..., None])
    check_packed(engine, quantized, floats, offsets)


@pytest.mark.parametrize("block", [1, 128])
def test_packed_tensors_straight_from_quantize(engine, block):
    tensors, offsets = packed()
    quantized = [attn8.quantize(x, block=block) for x in tensors]
    check_packed(engine, quantized, [x.dequantize() for x in quantized], offsets)


@pytest.mark.parametrize("offsets", [[1, 10], [0, 9], [0, 11], [0, 7, 3, 10], [0, -2, 10]], ids=str)
def test_bad_offsets_are_refused(engine, offsets):
    if engine.device != "cpu":
        pytest.skip("a device assertion ends the process")
    x, offsets = torch.randn(10, 2, 8), torch.tensor(offsets)
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        engine.call(attn8.attention_varlen, x, x, x, offsets, offsets)

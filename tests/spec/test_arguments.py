import pytest
import torch

import attn8
from oracle import inputs

TABLE = torch.ones(160, 64)


@pytest.mark.parametrize("queries", [1, 96])
@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"query": [1.0]}, TypeError, "query must be a tensor, not list"),
        ({"query": torch.ones(64)}, ValueError, r"shape \(64,\)"),
        ({"key": torch.ones(1, 2, 160, 64).half()}, TypeError, "key is torch.float16"),
        ({"key": torch.ones(1, 2, 160, 64).char()}, TypeError, "attn8.Quantized"),
        ({"key": torch.ones(1, 2, 160, 32)}, ValueError, "head size 64.*32"),
        ({"value": torch.ones(1, 2, 150, 64)}, ValueError, "160 tokens.*150"),
        ({"value": torch.ones(1, 2, 160, 64, device="meta")}, ValueError, "one device"),
        ({"query": torch.ones(1, 4, 9, 64)}, ValueError, "4 heads and key has 2; pass enable_gqa"),
        ({"query": torch.ones(1, 3, 9, 64), "enable_gqa": True}, ValueError, "divide"),
        ({"attn_mask": torch.ones(7, 160)}, ValueError, r"\(7, 160\).*broadcast"),
        ({"attn_mask": torch.ones(3, 1, 1, 160)}, ValueError, "broadcast"),
        ({"attn_mask": torch.ones(160).long()}, TypeError, "boolean"),
        ({"dropout_p": 1.5}, ValueError, "between 0 and 1"),
        ({"is_causal": "yes"}, TypeError, "True or False"),
        ({"scale": float("inf")}, ValueError, "finite"),
        ({"scale": "1"}, TypeError, "number"),
        ({"precision": "int4"}, ValueError, "int4.*auto, int8"),
        ({"backend": "cuda"}, ValueError, "cuda.*cpu"),
        ({"causal_align": "left"}, ValueError, "bottom_right"),
        ({"window": 5}, TypeError, "pair"),
        ({"window": (-1, 0)}, ValueError, "None"),
        ({"window": (1.5, 0)}, TypeError, "integers"),
        ({"softcap": 0.0}, ValueError, "positive"),
        ({"sinks": torch.ones(3)}, ValueError, r"expected \(2,\)"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype"),
        ({"rope": (TABLE, TABLE)}, TypeError, "attn8.Rope"),
        ({"rope": attn8.Rope(TABLE[:100], TABLE[:100])}, ValueError, "100 positions"),
    ],
)
def test_bad_argument_is_named(queries, wrong, error, message):
    arguments = dict(zip(("query", "key", "value"), inputs(queries), strict=True)) | wrong
    for function in (attn8.attention, attn8.prepare):
        with pytest.raises(error, match=message):
            function(**arguments)


@pytest.mark.parametrize(
    ("descale", "options", "message"),
    [
        (torch.ones(2, 3, 2), {"block": 128}, r"expected \(2, 3, 3\)"),
        (torch.ones(2, 3), {"block": 128}, r"expected \(2, 3, 3\)"),
        (torch.ones(2, 3, 3), {}, r"\(2, 3\), or pass block="),
        (1.0, {"block": 0}, "at least 1"),
        (1.0, {"zero_point": 3}, "only 0"),
    ],
)
def test_bad_descale_gives_the_shape_expected(descale, options, message):
    with pytest.raises(ValueError, match=message):
        attn8.Quantized(torch.zeros(2, 3, 300, 8, dtype=torch.float8_e5m2), descale, **options)


def test_too_few_packed_blocks_are_refused():
    x = attn8.Quantized(torch.zeros(40, 2, 8, dtype=torch.int8), torch.ones(2, 2, 1), block=16)
    offsets = torch.tensor([0, 7, 40])
    with pytest.raises(ValueError, match=r"expected \(2, 2, 3\)"):
        attn8.attention_varlen(x, x, x, offsets, offsets)


def test_rope_needs_an_even_width():
    with pytest.raises(ValueError, match="even"):
        attn8.Rope(TABLE[:, :5], TABLE[:, :5])

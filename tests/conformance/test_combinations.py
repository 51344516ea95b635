"""Shapes, strides and options drawn at random."""

import pytest
import torch

from oracle import inputs

hypothesis = pytest.importorskip("hypothesis")  # A bare GPU machine lacks it.
st = hypothesis.strategies


@st.composite
def calls(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    key_heads, group, batch = (draw(st.integers(1, 2)) for _ in range(3))
    queries, keys = draw(st.integers(8, 150)), draw(st.integers(1, 200))
    tensors = inputs(
        queries,
        keys,
        draw(st.integers(1, 80)),
        key_heads * group,
        key_heads,
        batch,
        draw(st.integers(8, 80)),
    )
    order = draw(st.permutations(range(4)))
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    tensors = [torch.empty_permuted(x.shape, order, dtype=dtype).copy_(x) for x in tensors]
    mask_shape = [
        draw(st.sampled_from([1, size])) for size in (batch, key_heads * group, queries, keys)
    ]
    sides = st.none() | st.integers(0, 100)
    return tensors, {
        "enable_gqa": True,
        "attn_mask": draw(
            st.sampled_from([None, torch.rand(mask_shape) > 0.3, torch.randn(mask_shape)])
        ),
        "is_causal": draw(st.booleans()),
        "causal_align": draw(st.sampled_from(["top_left", "bottom_right"])),
        "window": draw(st.none() | st.tuples(sides, sides)),
        "scale": draw(st.none() | st.floats(-0.5, 0.5)),
        "softcap": draw(st.none() | st.floats(0.5, 50)),
        "sinks": draw(st.sampled_from([None, torch.randn(key_heads * group)])),
    }


def test_any_combination_of_shapes_strides_and_options(engine):
    @hypothesis.settings(max_examples=12 if engine.backend == "triton" else 60)
    @hypothesis.given(calls())
    def check(call):
        engine.check(*call[0], **call[1])

    check()

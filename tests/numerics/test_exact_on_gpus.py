"""The exact path keeps clear of what torch's GPU kernels get wrong.

With no GPU, a stand-in has the faults that their sources show. make gpu-check runs the real ones.
"""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import attn8
from attn8.numerics import blocks, exact, sdpa
from attn8.spec.describe import describe
from engines import TRITON_DEVICE, Engine
from oracle import attention64, head_error, inputs

DEVICE = TRITON_DEVICE or "cpu"
EXACT = Engine(None, None, "exact", DEVICE)


@pytest.fixture(autouse=True)
def shapes(monkeypatch):
    """Of the queries that SDPA was given."""
    seen, real = [], sdpa._aten_sdpa

    def like_cudnn(query, key, value, mask, *options, **keywords):
        seen.append(query.shape)
        if DEVICE == "cpu" and query.dtype == torch.float32:
            assert not keywords.get("enable_gqa"), "it would hold all the scores"
        if DEVICE == "cpu" and mask is not None:
            assert mask.dtype in (torch.bool, query.dtype), "it would misread the mask"
            bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
            mask = bias.clamp_min(-65504).to(query.dtype)
        return real(query, key, value, mask, *options, **keywords)

    monkeypatch.setattr(sdpa, "_aten_sdpa", like_cudnn)
    for module in (blocks, exact, sdpa):
        monkeypatch.setattr(module, "is_on_gpu", lambda _: True)
    return seen


@pytest.mark.parametrize("mask_dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mask_of_any_dtype_keeps_its_precision(dtype, mask_dtype):
    tensors = [x.to(dtype) for x in inputs(heads=4, key_heads=2)]
    mask = (torch.randn(96, 160) + 300 * (mask_dtype == torch.float32)).to(mask_dtype)
    EXACT.check(*tensors, attn_mask=mask, enable_gqa=True)


@pytest.mark.parametrize("queries", [1, 96])
@pytest.mark.parametrize("hidden", [False, -torch.inf])
def test_a_row_that_sees_no_key_is_zero(queries, hidden):
    tensors = [x.bfloat16() for x in inputs(queries, batch=2)]
    shown = torch.rand(2, 1, queries, 160) > 0.5
    shown[1, :, 0] = False
    mask = shown if hidden is False else torch.zeros(()).where(shown, hidden).bfloat16()
    out = (
        Engine(None, None, "auto", DEVICE)(*tensors, mask)
        if queries == 1
        else EXACT(*tensors, mask)
    )
    assert not out[1, :, 0].any()
    assert head_error(out[0], attention64(*tensors, mask)[0][0]) < 0.01


def test_a_cached_prefill_is_one_call(shapes):
    tensors = [x.bfloat16() for x in inputs(1024, 4096, 8, heads=32)]
    EXACT(*tensors, is_causal=True, causal_align="bottom_right")
    assert shapes == [(1, 32, 1024, 8)]
    problem = describe(*tensors, softcap=9.0)[0]
    assert blocks.blocks(problem, blocks.scores_per_block(problem))[0][0] == slice(0, 512)


def test_a_call_that_reads_its_result_stays_out_of_cuda_graphs():
    def is_kept_out(device, **options):
        x = torch.empty(1, 2, 64, 64, device=device)
        graph = make_fx(lambda x: attn8.attention(x, x, x, **options), tracing_mode="fake")(x).graph
        (operator,) = (node.target for node in graph.nodes if "attn8" in str(node.target))
        return torch.Tag.cudagraph_unsafe in operator.tags

    assert [is_kept_out("meta"), is_kept_out("meta", tolerance=0.03)] == [False, True]

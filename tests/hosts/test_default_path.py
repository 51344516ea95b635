"""Every way in reaches a kernel, in the precision asked for, with no backend named."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attn8
from attn8 import compat
from attn8.numerics.metrics import relative_error
from models import Attend, needs_tuned_kernel, tiny_causal_lm
from oracle import inputs

pytestmark = needs_tuned_kernel


def by_enabled(tensors, precision):
    with attn8.enabled(precision):
        return sdpa(*tensors)


WAYS_IN = {
    "apply": lambda tensors, precision: attn8.apply(Attend(), precision=precision)(*tensors),
    "plan": lambda tensors, precision: attn8.apply(Attend(), plan=attn8.Plan({"": precision}))(
        *tensors
    ),
    "enabled": by_enabled,
    "attention": lambda tensors, precision: attn8.attention(*tensors, precision=precision),
    "prepare": lambda tensors, precision: attn8.prepare(*tensors, precision=precision).run(),
}


@pytest.mark.parametrize("precision", ["auto", "int8", "int16", "fp8", "exact"])
@pytest.mark.parametrize("way", WAYS_IN)
def test_the_bits_are_those_of_the_kernel(way, precision):
    if precision == "int16" and "neon" in attn8.backends.cpu.machine.selected():
        pytest.skip("Arm's 16-bit products do not pay")
    tensors = inputs(2048, 2048)
    want = attn8.attention(*tensors, precision=precision, backend="cpu")
    assert torch.equal(want, sdpa(*tensors)) == (precision == "exact")
    assert torch.equal(WAYS_IN[way](tensors, precision), want)


def sage_packed(*tensors):
    offsets = torch.tensor([0, 1024])
    packed = (x[0].transpose(0, 1) for x in tensors)
    return compat.sageattn_varlen(*packed, offsets, offsets, 1024, 1024).transpose(0, 1)[None]


ADAPTERS = [
    (compat.sageattn, "auto"),
    (sage_packed, "auto"),
    (compat.int8_attention, "auto"),
    (lambda *x: compat.prequantize_int8_attention(*x).run(), "auto"),
    (lambda *x: compat.apply_low_precision_attention(Attend())(*x), "auto"),
    (lambda *x: compat.apply_low_precision_attention(Attend(), "FP8_FA3")(*x), "fp8"),
]


@pytest.mark.parametrize(("adapter", "precision"), ADAPTERS)
def test_an_adapter_runs_the_precision_that_it_stands_for(adapter, precision):
    tensors = inputs(1024, 1024)
    want = attn8.attention(*tensors, precision=precision, backend="cpu")
    assert torch.equal(adapter(*tensors), want)


@pytest.mark.parametrize("route", ["sdpa", "eager", "attn8"])
@torch.no_grad()
def test_a_transformers_model(route):
    import attn8.integrations.transformers

    model, tokens = tiny_causal_lm("llama"), torch.randint(3, 100, (1, 2000))
    want = model(tokens).logits
    model.set_attn_implementation(route)
    if route != "attn8":
        attn8.apply(model)
    unwatched = model(tokens).logits
    with attn8.record() as calls:
        assert torch.equal(model(tokens).logits, unwatched)
    assert [(call.backend, call.precision) for call in calls] == [("cpu", "auto")] * 2
    assert 1e-3 < relative_error(unwatched, want) < 0.05

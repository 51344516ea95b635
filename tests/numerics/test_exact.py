"""The costs of the exact path, counted in the operators that it calls."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attn8
from attn8.numerics import blocks
from attn8.numerics.exact import exact
from attn8.spec.describe import describe
from oracle import BOUNDS, attention64, head_error, inputs

TOKENS = 2048


class Ledger(TorchDispatchMode):
    largest = scores = 0

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if "scaled_dot_product" in func.__name__:
            self.scores += args[0].shape[2] * args[1].shape[2]
        elif func is torch.ops.aten.bmm.default:
            self.scores += max(out.numel(), args[0].numel())
        if isinstance(out, torch.Tensor):
            self.largest = max(self.largest, out.untyped_storage().nbytes())
        return out


PADDING = (torch.arange(TOKENS) < TOKENS - 5).expand(1, 1, TOKENS, TOKENS)


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda q, k, v: (q, k, v.repeat(1, 1, 1, 2)), {"is_causal": True}),
        (lambda *x: [y.mT.contiguous().mT for y in x], {}),
        (lambda *x: x, {"attn_mask": PADDING}),
        (lambda *x: x, {"attn_mask": PADDING, "is_causal": True}),
        (lambda *x: x, {"softcap": 3.0}),
        (lambda *x: x, {"window": (900, None)}),
    ],
)
def test_linear_inputs_take_linear_memory(change, options, monkeypatch):
    monkeypatch.setattr(blocks, "SCORES_PER_CPU_BLOCK", 2**17)
    tensors = change(*inputs(TOKENS, TOKENS, 16, heads=1))
    with Ledger() as ledger:
        out = exact(describe(*tensors, **options)[0])[0]
    assert 0 < ledger.largest < TOKENS**2 // 2
    assert head_error(out, attention64(*tensors, **options)[0]) < BOUNDS["exact"]


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_a_window_takes_linear_time(softcap):
    def scores(tokens):
        problem = describe(*inputs(tokens, tokens, 8, heads=1), window=(50, 0), softcap=softcap)[0]
        with Ledger() as ledger:
            exact(problem)
        return ledger.scores

    assert 3.9 < scores(8192) / scores(2048) < 4.3


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("precision", ["auto", "fp8", "exact"])
def test_float16_output_saturates(backend, precision):
    q, k, v = inputs()
    large = (v * 1e5).clamp(-65504, 65504)
    options = {"scale": 1.0, "precision": precision, "backend": backend}
    assert attn8.attention(q.half(), k.half(), large.half(), **options).isfinite().all()
    assert attn8.attention(q, k, large * 9, out_dtype=torch.float16, **options).max() == 65504


def test_a_failed_allocation_is_a_memory_error():
    q, k, v = inputs()
    with pytest.raises(MemoryError):
        attn8.attention(q[:, :, :1].expand(1, 2, 2**50, 64), k, v, precision="exact")

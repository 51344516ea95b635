"""Where applied modules and `enabled` blocks nest, the innermost has the say."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import attn8
import written_forms as forms
from architectures.routes import always_int16
from models import needs_tuned_kernel

pytestmark = needs_tuned_kernel


@pytest.fixture(autouse=True)
def _every_call_pays():
    torch.compiler.reset()
    with always_int16(), torch.no_grad():
        yield


class Passing(TorchFunctionMode):
    def __torch_function__(self, func, _, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class WrittenOut(nn.Module):
    def forward(self, q, k, v):
        return (q @ k.mT * forms.SCALE).softmax(-1) @ v


class Fused(nn.Module):
    def forward(self, q, k, v):
        return functional.scaled_dot_product_attention(q, k, v)


def in_blocks(kind, precision):
    module = kind()

    def run(*given):
        with attn8.enabled("int8"), attn8.enabled(), attn8.enabled(precision):
            return module(*given)

    return run


def in_a_block_and_another_mode(kind, precision):
    model = attn8.apply(kind(), precision=precision)

    def run(*given):
        with attn8.enabled(), Passing():
            return model(*given)

    return run


def in_a_watched_module(kind, precision):
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = kind()

        def forward(self, *given):
            (child,) = self.children()  # Whose call the source does not explain.
            return child(*given)

    return attn8.apply(Parent(), skip="child" if precision == "exact" else ())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("precision", ["exact", "auto"])
@pytest.mark.parametrize("kind", [WrittenOut, Fused])
@pytest.mark.parametrize("nest", [in_blocks, in_a_block_and_another_mode, in_a_watched_module])
def test_a_call_runs_once_and_as_the_innermost_asks(nest, kind, precision, compiled):
    given, run = torch.randn(3, 1, 2, 200, 32).unbind(), nest(kind, precision)
    with attn8.record() as calls:
        got = (torch.compile(run, backend="eager", fullgraph=True) if compiled else run)(*given)
    assert torch.equal(got, kind()(*given)) == (precision == "exact")
    assert [call.backend for call in calls].count("cpu") == (precision != "exact")
    assert len(calls) <= 1


@pytest.mark.parametrize("kind", [WrittenOut, Fused])
def test_the_outer_block_goes_on_after_an_inner_failure(kind):
    q, k, v = torch.randn(3, 1, 2, 200, 32)
    model = attn8.apply(kind(), precision="exact")
    with attn8.enabled(), Passing():
        with pytest.raises(RuntimeError):
            model(q, k[..., :5], v)
        with pytest.raises(RuntimeError), attn8.enabled("exact"):
            kind()(q, k[..., :5], v)
        with attn8.record() as calls:
            kind()(q, k, v)
    assert [call.backend for call in calls] == ["cpu"]

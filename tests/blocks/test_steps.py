"""The native activations, each against float64 and to the error that it really has."""

import pytest
import torch
from torch.nn import functional
from torch.utils.dlpack import to_dlpack

from attn8.backends.cpu import _native, machine
from attn8.blocks.steps import Op

# With the most error, as a share of the larger of 1 and the result.
ACTIVATIONS = {
    Op.GELU: (functional.gelu, 1e-6),
    Op.GELU_TANH: (lambda x: functional.gelu(x, approximate="tanh"), 4e-7),
    Op.SILU: (functional.silu, 4e-7),
    Op.SIGMOID: (torch.sigmoid, 2e-7),
    Op.TANH: (torch.tanh, 3e-7),
    Op.RELU: (torch.relu, 0),
}


def activated(isa, op, x):
    """Of [tokens, width], with the result in the input's place."""
    tokens, width = x.shape
    places, no_attention = [(0, 0, 0, 1)] * 4, (0, 0, False, False, False)
    steps = [
        ((each, 1, width, tensor), 0.0, places, no_attention, False)
        for each, tensor in [(Op.LOAD, 0), (op, 0), (Op.STORE, 1)]
    ]
    out = torch.empty_like(x)
    stage = _native.Stage(isa, steps, (width, 0), [], [])
    stage.run([to_dlpack(x[None]), to_dlpack(out[None])], 1, tokens, machine.threads())
    return out


@pytest.mark.parametrize("op", ACTIVATIONS, ids=lambda op: op.name)
@pytest.mark.parametrize("width", [5, 601])
def test_an_activation_is_right_at_every_size(isa, op, width):
    sizes = torch.cat([torch.linspace(0, 12, 2505), torch.logspace(-30, 30, 500)])
    x = torch.cat([sizes, -sizes]).view(-1, width)
    function, bound = ACTIVATIONS[op]
    want = function(x.double())
    assert ((activated(isa, op, x) - want).abs() / want.abs().clamp_min(1)).max() <= bound


@pytest.mark.parametrize("op", ACTIVATIONS, ids=lambda op: op.name)
def test_a_nan_stays_in_its_place(isa, op):
    x = torch.tensor([[1.0, torch.nan, -1.0]])
    assert activated(isa, op, x).isnan().tolist() == [[False, True, False]]

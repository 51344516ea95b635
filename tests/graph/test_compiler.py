import pytest
import torch
import torch._inductor.config
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attn8
from attn8.graph.compiler import rewrite
from attn8.numerics.metrics import relative_error
from models import flux_inputs, tiny_causal_lm, tiny_flux


@torch.no_grad()
def folds(function, *args, dynamic=False, **kwargs):
    """How many calls took in their rotation. Also checks the output."""
    counts = []

    def backend(graph, _):
        counts.append(rewrite(graph))
        return graph

    torch.compiler.reset()
    want = function(*args, **kwargs)[0]
    got = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(
        *args, **kwargs
    )[0]
    assert relative_error(got, want) < 0.01
    return sum(counts)


@pytest.mark.parametrize("applied", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_llama_form(applied, dynamic):
    model, tokens = tiny_causal_lm("llama"), torch.randint(3, 100, (2, 40))
    if applied:
        attn8.apply(model, precision="int16", backend="cpu")
    mask = (torch.arange(40) < torch.tensor([[40], [30]])).long()
    assert folds(model, tokens, attention_mask=mask, use_cache=False, dynamic=dynamic) == 2


def test_keys_that_also_go_to_a_cache_are_left_alone():
    assert folds(tiny_causal_lm("llama"), torch.randint(3, 100, (1, 40)), use_cache=True) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_flux_form(dtype):
    model = attn8.apply(tiny_flux().to(dtype), precision="int16", backend="cpu")
    assert folds(model, **{name: x.to(dtype) for name, x in flux_inputs().items()}) == 2


def rope(x, cos, sin, sign=-1):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second if sign < 0 else second, first], -1) * sin


def changed_afterwards(q, k, v, cos, sin):
    q = q.clone()
    rotated = rope(q, cos, sin)
    q.zero_()
    return sdpa(rotated, rope(k, cos, sin), v)


@pytest.mark.parametrize(
    ("layer", "count"),
    [
        (lambda q, k, v, c, s: sdpa(rope(q, c, s), rope(k, c, s), v), 1),
        (lambda q, k, v, c, s: sdpa(rope(q, c, s, 1), rope(k, c, s, 1), v), 0),
        (lambda q, k, v, c, s: sdpa(rope(q, c, s), rope(k, s, c), v), 0),
        (lambda q, k, v, c, s: sdpa(rope(q, c, s), k, v), 0),
        (lambda q, k, v, c, s: sdpa(rope(q, v, v), rope(k, v, v), v), 0),
        (lambda q, k, v, c, s: sdpa(rope(q, c, s), (r := rope(k, c, s)), r), 0),
        (changed_afterwards, 0),
    ],
)
def test_only_true_rotations_fold(layer, count):
    assert folds(layer, *torch.randn(3, 1, 2, 24, 16), *torch.rand(2, 24, 16)) == count


@torch.no_grad()
def test_the_named_backend_hands_on_to_inductor_and_changes_no_setting():
    torch.compiler.reset()
    layer = lambda q, k, v, c, s: sdpa(rope(q, c, s), rope(k, c, s), v).relu()  # noqa: E731
    tensors = (*torch.randn(3, 1, 2, 24, 16), *torch.rand(2, 24, 16))
    settings = torch._inductor.config.get_config_copy()
    with attn8.record() as calls:
        got = torch.compile(layer, backend="attn8")(*tensors)
    assert len(calls) == 1
    assert relative_error(got, layer(*tensors)) < 0.05
    assert torch._inductor.config.get_config_copy() == settings

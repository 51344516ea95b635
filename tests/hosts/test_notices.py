"""attn8 is never idle without saying why."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import attn8
from models import Stack, idle_warnings, needs_tuned_kernel, tiny_causal_lm

pytestmark = needs_tuned_kernel

LONG = torch.randn(1, 1500, 64, generator=torch.Generator().manual_seed(0))
TOKENS = torch.arange(3, 100).repeat(1, 2)


class WrittenOutAttention(nn.Module):
    def forward(self, x):
        return (x @ x.mT).exp().softmax(-1) @ x


def export(model):
    torch.export.export(model, (LONG,))


CAUSES = {
    "gradients are needed": (Stack, lambda model: model(LONG)),
    "torch.export under torch.no_grad": (Stack, export),
    "float64": (lambda: Stack().double(), torch.no_grad()(lambda model: model(LONG.double()))),
    "written-out attention uses exp": (WrittenOutAttention, lambda model: model(LONG)),
    "met no attention": (lambda: nn.Linear(64, 1), lambda model: model(LONG)),
    "output_attentions": (
        lambda: tiny_causal_lm("gpt_oss", num_local_experts=2, num_experts_per_tok=2),
        torch.no_grad()(lambda model: model(TOKENS, output_attentions=True)),
    ),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_one_warning_for_each_model_and_cause(cause):
    build, run = CAUSES[cause]
    for _ in range(2):
        model = attn8.apply(build())
        with idle_warnings() as said:
            run(model)
            run(model)
        assert len(said) == 1
        assert cause in said[0]


@pytest.mark.parametrize("cause", CAUSES)
def test_strict_raises_every_time(cause):
    build, run = CAUSES[cause]
    model = attn8.apply(build(), strict=True)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=cause):
            run(model)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_call_that_is_too_small_or_skipped_needs_no_warning(tokens):
    with warnings.catch_warnings(action="error"):
        attn8.apply(Stack(), strict=True)(LONG[:, :tokens])
        attn8.apply(Stack(), strict=True, skip="layers")(LONG)


@pytest.mark.parametrize("compiled", [False, True])
def test_stats_count_over_all_threads(compiled):
    torch.compiler.reset()
    model = attn8.apply(Stack(), skip="layers.1")
    run = torch.no_grad()(torch.compile(model, backend="aot_eager") if compiled else model)
    run(LONG)
    run(LONG[:, :2])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, [LONG] * 5))
    stats = attn8.stats(model)
    assert (stats.low_precision, stats.exact) == (6, 8)
    assert stats.reasons == {"exact by choice": 7, "too few queries to repay quantizing": 1}
    assert attn8.stats(model.layers[1]).low_precision == 0
    with pytest.raises(ValueError, match="not applied"):
        attn8.stats(attn8.remove(model))

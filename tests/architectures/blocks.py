"""Compares a model's fused blocks with its own code around the same 8-bit layers."""

from contextlib import ExitStack
from unittest import mock

import torch

import attn8
from architectures import routes, tiny
from attn8.spec.recipe import LINEAR_NOISE_LIMITS


def always_wide():
    """Tiny layers run in 8 bits too, on 16-bit tokens, whose rounding can hide no fault."""
    patches = ExitStack()
    patches.enter_context(mock.patch("attn8.weights.decide._FEWEST_PRODUCTS", 0))
    patches.enter_context(mock.patch("attn8.weights.layers._NARROWEST", 16))
    patches.enter_context(mock.patch.dict(LINEAR_NOISE_LIMITS, auto=0.0))
    return patches


def unfused():
    return mock.patch("attn8.hosts.fusing.call._why_not_now", return_value="for comparison")


@torch.no_grad()
def verdict(kind, found):
    """Fused, partly or unfused, with the reasons. Raises if fusing changes a result."""
    name, changes, inputs = found
    model = tiny.build(kind, name, changes)
    uses = routes.uses_of(model, inputs)
    use = uses.get("generate", uses["plain"])
    with always_wide():
        try:
            routes.run(use, model)
        except Exception:
            return None  # The model fails so without attn8.
        with unfused():
            wanted = routes.run(use, attn8.apply(model, linear=True))
        got = routes.run(use, attn8.apply(model, linear=True))
    assert routes.error(got, wanted) <= routes.BOUND
    stats = attn8.stats(model)
    if not stats.blocks:
        return "unfused", sorted(stats.unfused)
    return "partly" if stats.unfused else "fused", sorted(stats.unfused)

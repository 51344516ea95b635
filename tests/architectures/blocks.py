"""Compares a model's fused blocks with its own code around the same 8-bit layers."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

import attn8
from architectures import routes, tiny
from attn8.blocks.counts import Counts
from attn8.spec.recipe import LINEAR_NOISE_LIMITS


def in_8_bits(noise_limit=math.inf):
    """Tiny layers run in 8 bits too. By default no token is widened."""
    patches = ExitStack()
    patches.enter_context(mock.patch("attn8.weights.decide._FEWEST_PRODUCTS", 0))
    patches.enter_context(mock.patch("attn8.weights.layers._NARROWEST", 16))
    patches.enter_context(mock.patch.dict(LINEAR_NOISE_LIMITS, auto=noise_limit))
    return patches


def always_wide():
    """Every token is multiplied with the floats, so that rounding can hide no fault of a step."""
    return in_8_bits(0.0)


def unfused():
    return mock.patch("attn8.hosts.fusing.call.NO_KERNELS", "for comparison")


def joined(at_once=True):
    """Blocks join from the first call on, or never."""
    return mock.patch("attn8.hosts.fusing.turns.CALLS_BEFORE", 0 if at_once else math.inf)


@contextmanager
def native_calls():
    """Lists those of fused blocks."""
    calls, add = [], Counts.add
    with mock.patch.object(Counts, "add", lambda *x: calls.append(x) or add(*x)):
        yield calls


def _unfused_and_fused(use, model):
    with unfused():
        wanted = routes.run(use, attn8.apply(model, linear=True))
    with joined(False):
        alone = routes.run(use, attn8.apply(model, linear=True))
    with joined():
        got = routes.run(use, attn8.apply(model, linear=True))
    assert routes.error(got, alone) == 0
    return wanted, got


@torch.no_grad()
def verdict(kind, found):
    """Fused, partly or unfused, with the reasons. Raises if fusing changes a result."""
    name, changes, inputs = found
    model = tiny.build(kind, name, changes)
    uses = routes.uses_of(model, inputs)
    use = uses.get("generate", uses["plain"])
    try:
        routes.run(use, model)
    except Exception:
        return None  # The model fails so without attn8.
    with always_wide():
        exact, got = _unfused_and_fused(use, model)
    assert routes.error(got, exact) <= routes.BOUND
    with in_8_bits():
        rounded, got = _unfused_and_fused(use, model)
    # Both round the same numbers, so they are far closer to each other than to the floats.
    if [x.shape for x in rounded] == [x.shape for x in exact]:  # Some models predict a length.
        assert routes.error(got, rounded) <= routes.error(rounded, exact)
    stats = attn8.stats(model)
    if not stats.blocks:
        return "unfused", sorted(stats.unfused)
    return "partly" if stats.unfused else "fused", sorted(stats.unfused)

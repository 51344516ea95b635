"""Compares generation on an Attn8Cache with generation on the model's own cache."""

import inspect
import warnings
from unittest import mock

import torch
from transformers import EncoderDecoderCache

import attn8
from architectures import routes, tiny
from attn8.cache.reading import FLOAT_COPY
from attn8.cache.widths import Widths
from attn8.integrations.transformers import Attn8Cache


def _wide_pages(bits):
    """Pages close early, and in so many bits that their error can hide no fault."""
    patches = routes.always_int16()
    patches.enter_context(mock.patch("attn8.cache.store._OPEN_TOKENS", 0))
    wide = mock.patch.object(Widths, "_with_rounded_tokens", lambda _, x, *__: x.clamp_min(bits))
    patches.enter_context(wide)
    if bits == 32:
        patches.enter_context(routes.floats_for_the_kernel())
    return patches


def _try(model, generate, want, config, bits=16):
    with _wide_pages(bits), warnings.catch_warnings(record=True, action="always") as caught:
        try:
            cache = Attn8Cache(config)
            if model.config.is_encoder_decoder:
                cache = EncoderDecoderCache(cache, Attn8Cache(config))
            with attn8.record() as calls:
                error = routes.error(routes.run(lambda m: generate(m, cache=cache), model), want)
        except (TypeError, ValueError) as refusal:
            if "Attn8Cache" not in str(refusal):
                raise
            return "refused"
    if error > routes.BOUND and bits < 32:
        return _try(model, generate, want, config, 32)  # A few random models magnify any rounding.
    assert error <= routes.BOUND, error
    if any("quantizes nothing" in str(x.message) for x in caught):
        return "no full attention"
    assert calls, "silently idle"
    return "float copy" if any(x.fallback == FLOAT_COPY for x in calls) else "in place"


@torch.no_grad()
def verdict(kind, found):
    """How the pages are read with a config, and whether one is needed. Raises if it goes wrong."""
    name, changes, inputs = found
    model = tiny.build(kind, name, changes)
    if not model.can_generate() or not model._supports_default_dynamic_cache():
        return None
    if not {"cache", "past_key_values"} & inspect.signature(model.forward).parameters.keys():
        return None
    inputs = routes.inputs_to_generate(model, inputs)
    steps = 67 if model.config.is_encoder_decoder else 67 - tiny.TOKENS

    def generate(model, **options):
        return routes.generated(model, inputs, steps, use_cache=True, **options)

    try:
        want = routes.run(generate, model)
    except Exception:
        return None  # The model fails so without attn8.
    with_config, without = (_try(model, generate, want, x) for x in (model.config, None))
    return with_config, "needs the config" if without == "refused" else ""

"""A part of `make architectures`: the types that have gone wrong, and a seeded sample."""

import random

import pytest

from architectures import caches, routes, tiny
from models import needs_tuned_kernel

pytestmark = [needs_tuned_kernel, pytest.mark.filterwarnings("ignore")]

ACCELERATED = ["llama", "gemma2", "gemma4_text", "gpt_oss", "t5", "bert", "vit", "wav2vec2"]
WRITTEN_OUT = ["mpnet", "deberta", "deberta-v2", "bloom", "mpt", "gpt_neo"]
OTHERS = ["longformer", "xlm", "deepseek_v32"]


def verdicts(kind):
    """Raises if a route is wrong, or idle without a word."""
    found = tiny.find(kind)
    return {x[0] for route in routes.ROUTES if found and (x := routes.verdict(kind, found, route))}


@pytest.mark.parametrize("kind", ACCELERATED)
def test_every_route_reaches_the_kernel(kind):
    assert verdicts(kind) == {"accelerated"}


@pytest.mark.parametrize("kind", WRITTEN_OUT)
def test_written_out_attention_reaches_the_kernel(kind):
    assert routes.verdict(kind, tiny.find(kind), "eager") == ("accelerated", [])


@pytest.mark.parametrize("kind", OTHERS)
def test_unusual_attention_stays_right(kind):
    assert verdicts(kind) - {"refused"}


def test_a_seeded_sample():
    assert sum(bool(verdicts(kind)) for kind in random.Random(0).sample(tiny.kinds(), 16)) >= 8


@pytest.mark.parametrize(
    ("kind", "verdict"),
    [
        ("gpt_neox", ("in place", "")),
        ("whisper", ("in place", "")),
        ("qwen3_next", ("in place", "needs the config")),
        ("recurrent_gemma", ("no full attention", "needs the config")),
        ("moshi", ("no full attention", "needs the config")),
        ("t5gemma", ("float copy", "")),
        ("bloom", ("float copy", "")),
    ],
)
def test_the_cache(kind, verdict):
    assert caches.verdict(kind, tiny.find(kind)) == verdict

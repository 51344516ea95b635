"""Attention in low precision, inside a block's one native call."""

from unittest import mock

import pytest
import torch
import transformers

import attn8
from architectures import blocks
from attn8.backends.cpu import _native
from attn8.numerics.metrics import relative_error
from models import needs_tuned_kernel

pytestmark = needs_tuned_kernel

# Heads are of 64, whose scale is the same in a step's float as in Python's.
SIZES = {"vocab_size": 99, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}
MODELS = {
    "bert": lambda: transformers.BertModel(
        transformers.BertConfig(**SIZES, num_attention_heads=2, initializer_range=0.1), False
    ),
    "llama": lambda key_heads=4: transformers.LlamaModel(
        transformers.LlamaConfig(
            **SIZES,
            num_attention_heads=4,
            num_key_value_heads=key_heads,
            head_dim=64,
            use_cache=False,
        )
    ),
}


@pytest.fixture(autouse=True)
def inference():
    threads = torch.get_num_threads()
    with torch.no_grad(), blocks.in_8_bits():
        yield
    torch.set_num_threads(threads)


def run(model, *inputs):
    """The output, the record, and whether Python has called attention."""
    with mock.patch.object(_native, "AttentionCall", wraps=_native.AttentionCall) as call:
        with attn8.record() as calls:
            out = model(*inputs)[0]
        return out, [x for x in calls if x.kind == "attention"], call.called


def staged():
    return mock.patch("attn8.hosts.fusing.variant.decisions", return_value=[])


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("batch", "tokens"), [(1, 301), (3, 130), (12, 70), (16, 17)])
def test_it_gives_the_bits_and_the_record_of_a_call_from_python(kind, padded, batch, tokens):
    model = attn8.apply(MODELS[kind]().eval(), linear=True, backend="cpu")
    ids = torch.randint(99, (batch, tokens))
    mask = torch.arange(tokens) < tokens - padded * (1 + torch.arange(batch)[:, None])
    with staged():
        want, calls, was_python = run(model, ids, mask)
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        got, *rest = run(model, ids, mask)
        assert (torch.equal(got, want), was_python, *rest) == (True, True, calls, False)
    assert attn8.stats(model).low_precision == 4


def test_a_position_bias_meets_padding():
    config = transformers.MPNetConfig(**SIZES, num_attention_heads=2, initializer_range=0.1)
    model, ids = transformers.MPNetModel(config, False).eval(), torch.randint(2, 99, (3, 150))
    model.encoder.relative_attention_bias.weight.normal_()
    mask = torch.arange(150) < torch.tensor([[150], [20], [99]])
    want = model(ids, mask)[0]
    got, (call,), was_python = run(attn8.apply(model, linear=True, backend="cpu"), ids, mask)
    assert (relative_error(got, want) < 0.04, call.backend, was_python) == (True, "cpu", False)


def test_heads_share_their_keys():
    model = attn8.apply(MODELS["llama"](2).eval(), linear=True, backend="cpu")
    ids = torch.randint(99, (2, 70))
    with staged():
        want, calls, _ = run(model, ids)
    got, *rest = run(model, ids)
    assert (torch.equal(got, want), *rest) == (True, calls, False)


def test_a_mask_whose_last_row_differs_is_read_whole():
    model = attn8.apply(MODELS["llama"]().eval(), linear=True, backend="cpu")
    ids, mask = torch.randint(99, (2, 70)), torch.ones(2, 1, 70, 70, dtype=torch.bool)
    mask[1, 0, -1, 2:] = False
    with staged():
        want = model(ids, mask)[0]
    assert torch.equal(model(ids, mask)[0], want)


@pytest.mark.parametrize(
    ("options", "precision"),
    [({"precision": "int16"}, "int16"), ({"tolerance": 0.02}, None), ({"backend": None}, "exact")],
)
def test_the_options_of_attention_hold(options, precision):
    plain, ids = MODELS["bert"]().eval(), torch.randint(99, (2, 40))
    want = plain(ids)[0]
    got, (call,), was_python = run(
        attn8.apply(plain, linear=True, **{"backend": "cpu"} | options), ids
    )
    assert was_python == ("tolerance" in options)
    assert call.precision == precision or call.estimated_error <= options["tolerance"]
    assert (relative_error(got, want) < 0.04, attn8.stats(plain).blocks) == (True, 1)
    with staged():  # Exact attention is then torch's, which rounds otherwise.
        assert relative_error(plain(ids)[0], got) <= (0.002 if precision == "exact" else 0)

"""Runs under make oldest-hosts, with a transformers that is too old loaded."""

import pytest
import torch
import transformers

import attn8


@pytest.fixture(autouse=True)
def bert():
    assert transformers.__version__.startswith("4.")
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=1)
    return transformers.BertModel(config)


@torch.no_grad()
def test_other_models_work():
    model = torch.nn.TransformerEncoderLayer(64, 2, batch_first=True).eval()
    attn8.apply(model, backend="cpu")(torch.randn(1, 90, 64))
    assert attn8.stats(model).low_precision == 1


def test_its_own_models_are_refused_with_the_version_needed(bert):
    with pytest.raises(ImportError, match=r"5\.17 or later, and this is 4\.57"):
        attn8.apply(torch.nn.Sequential(bert))
    with pytest.raises(ImportError, match=r"5\.17 or later"):
        import attn8.integrations.transformers as _  # noqa: F401

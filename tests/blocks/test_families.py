"""Fused blocks give what their own code gives around the same 8-bit layers."""

import copy

import pytest
import torch
import transformers
from torch import nn

import attn8
from architectures import blocks, routes, tiny
from attn8.integrations.transformers import Attn8Cache
from attn8.numerics.metrics import relative_error
from models import holding, needs_tuned_kernel

pytestmark = needs_tuned_kernel

BOUND = 2e-3
IDS = torch.randint(3, 200, (2, 20), generator=torch.Generator().manual_seed(0))
PADDED = (torch.arange(20) >= torch.tensor([[0], [6]])).long()


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad(), blocks.always_wide():
        yield


@pytest.fixture(scope="module")
def mistral():
    config = transformers.MistralConfig(
        vocab_size=200, hidden_size=128, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, sliding_window=None, initializer_range=0.1,
    )  # fmt: skip
    torch.manual_seed(0)
    return attn8.apply(transformers.MistralForCausalLM(config).eval(), linear=True)


def fused_and_not(model, use):
    before = attn8.stats(model).blocks
    got = use()
    assert attn8.stats(model).blocks > before, attn8.stats(model)
    with blocks.unfused():
        return got, use()


@pytest.mark.parametrize(
    "kind", ["bert", "mpnet", "vit", "dinov2", "gpt2", "qwen3", "gemma2", "whisper", "t5"]
)
def test_a_family_fuses(kind):
    # T5's first blocks compute the position bias for the others.
    assert blocks.verdict(kind, tiny.find(kind))[0] == ("partly" if kind == "t5" else "fused")


@pytest.mark.parametrize(
    "options",
    [dict, lambda: {"num_beams": 3}, lambda: {"cache_implementation": "static"}],
    ids=["default", "beams", "static"],
)
def test_generation(mistral, options):
    def generate():
        out = mistral.generate(
            IDS, attention_mask=PADDED, max_new_tokens=4, do_sample=False, pad_token_id=0,
            output_logits=True, return_dict_in_generate=True, **options(),
        )  # fmt: skip
        return list(out.logits)

    assert routes.error(*fused_and_not(mistral, generate)) < BOUND


@pytest.mark.parametrize("kind", ["default", "sliding", "attn8"])
def test_decoding_past_the_room_of_a_cache(mistral, kind):
    config = copy.deepcopy(mistral.config)
    config.sliding_window = 8 if kind == "sliding" else None
    model = mistral
    if kind == "sliding":
        model = attn8.apply(transformers.MistralForCausalLM(config).eval(), linear=True)

    def decode():
        cache = (Attn8Cache if kind == "attn8" else transformers.DynamicCache)(config=config)
        steps = [IDS[:, :3], *[IDS[:, :14]] * 5, IDS[:, :1], IDS, IDS[:, 1:2]]
        return [model(x, **holding(cache)).logits for x in steps]

    assert routes.error(*fused_and_not(model, decode)) < (0.01 if kind == "attn8" else BOUND)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_converted_models_of_16_bits(mistral, dtype):
    model = attn8.convert(copy.deepcopy(mistral).to(dtype))
    got, want = fused_and_not(model, lambda: model(IDS[:, :4]).logits)
    assert got.dtype == dtype
    assert relative_error(got, want) < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("tokens", [5, 40])
@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_encoder_layer(tokens, norm_first):
    layer = nn.TransformerEncoderLayer(128, 4, 192, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, tokens, 128), torch.arange(tokens) >= torch.tensor([[99], [3]])
    masks = torch.ones(tokens, tokens, dtype=torch.bool).triu(1), padding
    wanted = [layer(x), layer(x, *masks)]
    attn8.apply(layer, linear=True)
    assert routes.error([layer(x), layer(x, *masks)], wanted) < 0.01
    assert (attn8.stats(layer).blocks, attn8.stats(layer).linear) == (2, 8)

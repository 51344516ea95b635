import pytest
import torch
import transformers
import transformers.models.bert.modeling_bert

import attn8
import attn8.integrations.transformers
from attn8.numerics.metrics import relative_error
from models import check_apply, tiny_causal_lm
from oracle import BOUNDS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.randint(3, 100, (2, 70), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(70) >= torch.tensor([[0], [25]])).long()


def pretrained(name, kind=transformers.AutoModel, **options):
    return kind.from_pretrained(name, dtype=torch.float32, **options).eval()


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "facebook/dinov2-small"])
def test_vision_models(name):
    model, pixels = pretrained(name), torch.randn(1, 3, 224, 224)
    assert len(check_apply(model, lambda: model(pixels).last_hidden_state)) == 12


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "openai-community/gpt2", SMOL])
def test_text_models_keep_their_padding_masks(name):
    model = pretrained(name)
    check_apply(model, lambda: model(TOKENS + 2000, attention_mask=LEFT_PADDED)[0][LEFT_PADDED > 0])


@pytest.mark.pretrained
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_t5_keeps_its_position_bias(implementation):
    model = pretrained("google-t5/t5-small", attn_implementation=implementation)
    run = lambda: model(TOKENS, LEFT_PADDED, decoder_input_ids=TOKENS[:, :20])[0]  # noqa: E731
    assert len(check_apply(model, run)) == 18


@pytest.mark.pretrained
def test_whisper_with_its_encoder_called_by_generate():
    model, audio = (
        pretrained("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq),
        torch.randn(1, 80, 3000),
    )
    check_apply(model, lambda: model(audio, decoder_input_ids=TOKENS[:1, :8]).logits)
    calls = check_apply(
        model, lambda: model.generate(audio, max_new_tokens=2, language="en"), bound=0
    )
    assert calls[0].module == "model.encoder.layers.0.self_attn"


@pytest.mark.pretrained
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_left_padding(cache):
    model = pretrained(SMOL, transformers.AutoModelForCausalLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    prompts = tokenizer(
        ["One, two, three, four, five,", "The capital of France"], padding=True, return_tensors="pt"
    )
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": cache}
    check_apply(model, lambda: model.generate(**prompts, **options), bound=0)


ODD_MODELS = {
    "gemma2": {"attn_logit_softcapping": 1.0, "sliding_window": 16},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 16},
}


def logits(model):
    return model(TOKENS, attention_mask=LEFT_PADDED).logits[LEFT_PADDED > 0]


@pytest.mark.parametrize("kind", ODD_MODELS)
def test_soft_cap_and_sinks_reach_the_kernel(kind):
    model = tiny_causal_lm(kind, **ODD_MODELS[kind])
    model.set_attn_implementation("eager")
    config = model.config
    assert len(check_apply(model, lambda: logits(model))) == 2
    check_apply(
        model, lambda: model.generate(TOKENS, attention_mask=LEFT_PADDED, max_new_tokens=3), bound=0
    )
    attn8.apply(model)
    assert config._attn_implementation == "eager"  # Another model may share it.
    assert model(TOKENS, output_attentions=True).attentions[0].shape == (2, 4, 70, 70)
    model.config.use_cache = False
    assert attn8.remove(model).config is config
    assert config.use_cache is False


@pytest.mark.parametrize("kind", [*ODD_MODELS, "llama"])
@torch.no_grad()
def test_attn_implementation(kind):
    model = tiny_causal_lm(kind, **ODD_MODELS.get(kind, {}))
    want = logits(model), model(TOKENS).logits
    model.set_attn_implementation("attn8")
    with attn8.record() as calls:
        got = logits(model), model(TOKENS).logits
    assert len(calls) == 4
    assert max(map(relative_error, got, want)) < BOUNDS["auto"]


@torch.no_grad()
def test_a_config_that_holds_the_name_means_eager_attention():
    """The first release's pickles have such a config."""
    model = tiny_causal_lm("gemma2", **ODD_MODELS["gemma2"])
    model.set_attn_implementation("eager")
    want = logits(model)
    model.config._attn_implementation = "attn8"
    with attn8.record() as calls:
        assert relative_error(logits(model), want) < BOUNDS["auto"]
    assert len(calls) == 2
    with pytest.raises(ValueError, match="does not know the keyword 'gate'"):
        model(TOKENS, gate=torch.ones(2))


@torch.no_grad()
def test_a_switched_model_compiles_whole():
    torch.compiler.reset()
    model = attn8.apply(tiny_causal_lm("gemma2", **ODD_MODELS["gemma2"]), backend="cpu")
    model.set_attn_implementation("eager")
    with attn8.record() as calls:
        got = torch.compile(model, fullgraph=True, backend="eager")(TOKENS, use_cache=False).logits
    assert [call.backend for call in calls] == ["cpu", "cpu"]
    torch.testing.assert_close(got, model(TOKENS).logits)


@pytest.mark.pretrained
@pytest.mark.filterwarnings("ignore:attn8 is idle")
@torch.no_grad()
def test_whisper_goes_on_after_word_timestamps_switch_it_to_eager():
    model = pretrained("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq)
    audio, options = torch.randn(1, 80, 3000), {"max_new_tokens": 2, "language": "en"}
    attn8.apply(model, backend="cpu").generate(audio, return_token_timestamps=True, **options)
    with attn8.record() as calls:
        model.generate(audio, **options)
    assert [call.backend for call in calls[:4]] == ["cpu"] * 4


@pytest.mark.filterwarnings("ignore:attn8 is idle")
def test_generate_batch_on_an_eager_model():
    def generated(model):
        out = model.generate_batch(
            TOKENS.tolist(),
            transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1, pad_token_id=0),
            continuous_batching_config=transformers.ContinuousBatchingConfig(
                num_blocks=16, max_batch_tokens=256
            ),
            progress_bar=False,
        )
        return sorted(x.generated_tokens for x in out.values())

    model = tiny_causal_lm("gemma2")
    want = generated(model)
    assert (generated(attn8.apply(model)), len(want[0])) == (want, 3)


def eager_with_a_window(module, query, key, value, attention_mask, scaling, **kwargs):
    scores = (query @ key.mT * scaling + attention_mask).triu(-30)
    return (scores.softmax(-1) @ value).transpose(1, 2), None


def eager_with_a_temperature(module, query, key, value, attention_mask, scaling, **kwargs):
    scores = query @ key.mT * scaling * 1.05 + attention_mask
    return (scores.softmax(-1) @ value).transpose(1, 2), None


@pytest.mark.parametrize("function", [eager_with_a_window, eager_with_a_temperature])
@torch.no_grad()
def test_an_eager_function_that_differs_runs_itself(function, monkeypatch):
    monkeypatch.setattr(transformers.models.bert.modeling_bert, "eager_attention_forward", function)
    config = transformers.BertConfig(hidden_size=48, num_hidden_layers=1, intermediate_size=8)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    want = model(TOKENS, LEFT_PADDED)[0]
    with pytest.warns(UserWarning, match="computes something that attn8 does not"):
        assert torch.equal(attn8.apply(model)(TOKENS, LEFT_PADDED)[0], want)


@torch.no_grad()
def test_a_hook_can_read_weights_that_nobody_asked_for():
    model, seen = tiny_causal_lm("gemma2"), []
    model.set_attn_implementation("eager")
    model.model.layers[0].self_attn.register_forward_hook(lambda *x: seen.append(x[2][1] + 0))
    model(TOKENS)
    attn8.apply(model, backend="cpu")(TOKENS)
    assert attn8.stats(model).low_precision == 2
    assert torch.equal(*seen)

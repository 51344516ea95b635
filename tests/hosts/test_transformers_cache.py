import copy
import pickle
import re
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from transformers import DynamicCache, EncoderDecoderCache

import attn8
from architectures import tiny
from attn8.cache.reading import FLOAT_COPY
from attn8.integrations.transformers import Attn8Cache
from attn8.numerics.metrics import relative_error
from models import holding, tiny_causal_lm

TOKENS = torch.randint(3, 100, (2, 220), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(220) >= torch.tensor([[0], [70]])).long()
BOUND = 0.04
LAYER_TYPES = {
    "llama": {},
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 3.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": {
        "mamba_d_ssm": 32,
        "mamba_n_heads": 2,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
    },
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def stepped(model, cache, cuts=(150, 151, 152, 157, 200), tokens=TOKENS, mask=None):
    """The logits after the first cut."""
    outs, end = [], 0
    for part in tokens.tensor_split(list(cuts), 1):
        end += part.shape[1]
        own = None if mask is None else mask[:, :end]
        outs.append(model(part, attention_mask=own, **holding(cache)).logits)
    return torch.cat(outs[1:], 1)


@pytest.mark.parametrize("kind", LAYER_TYPES)
@pytest.mark.parametrize("applied", [False, True])
def test_each_kind_of_layer_follows_the_float_cache(kind, applied):
    model = tiny_causal_lm(kind, **LAYER_TYPES[kind])
    floats, cache = DynamicCache(config=model.config), Attn8Cache(config=model.config)
    want = stepped(model, floats, mask=LEFT_PADDED)
    with attn8.record() as calls:
        got = stepped(attn8.apply(model) if applied else model, cache, mask=LEFT_PADDED)
    assert relative_error(got, want) < BOUND
    assert "int8" in calls[-1].precision
    if kind != "gemma2" or applied:  # Its soft cap needs transformers' eager function.
        assert FLOAT_COPY not in {call.fallback for call in calls}


@pytest.mark.pretrained
@pytest.mark.parametrize(("bits", "most_kl"), [(8, 0.0002), (4, 0.005)])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_pythias_huge_scores_widen_its_keys(bits, most_kl, implementation):
    name = "EleutherAI/pythia-70m"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation=implementation
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(topics["specialnames"][:9000], return_tensors="pt").input_ids[:, :600]
    want = model(tokens, logits_to_keep=20).logits.log_softmax(-1)
    with attn8.record() as calls:
        got = stepped(model, Attn8Cache(model.config, bits), range(580, 600), tokens)
    assert (want.exp() * (want - got.log_softmax(-1))).sum(-1).mean() < most_kl
    assert any("int16" in call.precision and call.widened for call in calls)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_queries_far_longer_than_their_keys_are_seen_in_time(implementation):
    model = tiny_causal_lm("llama")
    model.set_attn_implementation(implementation)
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight *= 30
        layer.self_attn.k_proj.weight /= 3
    with attn8.record() as calls:
        stepped(model, Attn8Cache(model.config))
    assert {call.precision for call in calls[2:]} == {"int16"}


def test_code_that_hides_its_queries_gets_no_4_bit_keys_and_is_recorded():
    config = transformers.BloomConfig(vocab_size=100, hidden_size=64, n_head=2, n_layer=1)
    model = transformers.BloomForCausalLM(config).eval()
    with attn8.record() as calls:
        got = stepped(model, Attn8Cache(config, bits=4))
    assert relative_error(got, stepped(model, DynamicCache())) < BOUND
    assert {(call.precision, call.fallback) for call in calls} == {("int8", FLOAT_COPY)}


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 20}])
def test_beams_and_drafts_cross_page_boundaries(options):
    model, prompt = tiny_causal_lm("llama"), TOKENS[:1, :35].repeat(1, 4)
    options = options | {"max_new_tokens": 12, "output_logits": True, "do_sample": False}
    out = model.generate(prompt, **holding(Attn8Cache()), return_dict_in_generate=True, **options)
    beams = out.get("beam_indices", torch.zeros(1, len(out.logits), dtype=torch.int64))[0]
    got = torch.stack([step[beam] for step, beam in zip(out.logits, beams, strict=True)])
    assert relative_error(got, model(out.sequences).logits[0, 139:-1]) < BOUND


def test_a_sliding_layer_holds_only_its_window():
    model = tiny_causal_lm("gemma2", **LAYER_TYPES["gemma2"])
    model(TOKENS, **holding(cache := Attn8Cache(model.config)))
    keys = cache.layers[0].keys
    assert (keys.shape[2], keys.untyped_storage().nbytes()) == (19, keys.nbytes)
    assert 0 <= cache.nbytes - cache.layers[1].store.nbytes - 2 * keys.nbytes <= 8


def test_a_model_with_nothing_to_quantize_is_warned_of():
    with pytest.warns(UserWarning, match="quantizes nothing"):
        Attn8Cache(transformers.MistralConfig(sliding_window=64))


@pytest.mark.parametrize("kind", ["lfm2", "falcon_h1", "recurrent_gemma"])
def test_without_a_config_other_layers_are_refused(kind):
    options = LAYER_TYPES.get(kind, {"block_types": ["recurrent", "attention"], "lru_width": 64})
    with pytest.raises(ValueError, match=r"config=model\.config"):
        tiny_causal_lm(kind, **options)(TOKENS, **holding(Attn8Cache()))


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_both_sides_of_an_encoder_decoder(kind):
    sizes = {"bart": {"encoder_layers": 1, "decoder_layers": 2}, "t5": {"num_layers": 2}}[kind]
    config = transformers.AutoConfig.for_model(kind, vocab_size=100, d_model=64, **sizes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()

    def logits(cache):
        parts = TOKENS[:, :103].tensor_split([100, 101, 102], 1)
        return torch.cat(
            [model(TOKENS, decoder_input_ids=x, **holding(cache)).logits for x in parts], 1
        )

    both = EncoderDecoderCache(Attn8Cache(config), Attn8Cache(config))
    want = model(TOKENS, decoder_input_ids=TOKENS[:, :103]).logits
    with attn8.record() as calls:
        assert relative_error(logits(both), want) < BOUND
    assert [(x.backend, x.key_shape[2]) for x in calls[-2:]] == [("cpu", 103), ("cpu", 220)]
    both.batch_repeat_interleave(2)
    assert len(both.cross_attention_cache.layers[0].keys) == 4
    with pytest.raises(ValueError, match="EncoderDecoderCache"):
        logits(Attn8Cache(config))


def test_cross_attention_keeps_the_tokens_outside_the_decoders_window():
    name, changes, inputs = tiny.find("t5gemma")
    model = tiny.build("t5gemma", name, changes)
    assert model.config.decoder.sliding_window < tiny.TOKENS
    cache = EncoderDecoderCache(Attn8Cache(model.config), Attn8Cache(model.config))
    parts = inputs["decoder_input_ids"].tensor_split([-1], 1)
    *_, got = (model(**inputs | {"decoder_input_ids": x}, **holding(cache)).logits for x in parts)
    assert relative_error(got, model(**inputs).logits[:, -1:]) < 1e-3


def twins(tokens=100):
    key, value = torch.randn(2, 3, 2, tokens, 16)
    caches = Attn8Cache(), DynamicCache()
    return caches, [cache.update(key, value, 0) for cache in caches]


def assert_alike(caches):
    ((*got, _),), ((*want, _),) = caches
    for x, y in zip(got, want, strict=True):
        torch.testing.assert_close(x + 0, y, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("method", "argument"),
    [
        ("batch_select_indices", [2, 0]),
        ("batch_select_indices", slice(1, None)),
        ("batch_select_indices", torch.tensor([-1, 0])),
        ("batch_select_indices", torch.tensor([True, False, True])),
        ("reorder_cache", torch.tensor([1, 1, 0], dtype=torch.int32)),
        ("batch_repeat_interleave", 2),
        ("crop", -50),
        ("crop", 0),
    ],
)
def test_it_takes_what_a_dynamic_cache_takes(method, argument):
    caches, _ = twins()
    for cache in caches:
        getattr(cache, method)(argument)
    assert_alike(caches)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_neither_a_copy_nor_returned_keys_change_with_the_cache(duplicate):
    (cache, floats), ((keys, _), (want, _)) = twins()
    twin, held = duplicate(cache), cache.layers[0].keys
    cache.crop(-90)
    cache.update(*torch.randn(2, 3, 2, 99, 16), 0)
    assert_alike((twin, floats))
    assert max(relative_error(x + 0, want) for x in (keys, held, duplicate(held))) < 0.01


def test_code_that_takes_the_memory_of_keys_gets_their_values_or_an_error():
    (cache, floats), _ = twins()
    keys, want = cache.layers[0].keys, floats.layers[0].keys
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.zeros_like(want).data = keys
    with pytest.raises((RuntimeError, BufferError)):
        torch.utils.dlpack.to_dlpack(keys)
    assert relative_error(torch.from_dlpack(keys), want) < 0.01
    assert want.double().type_as(keys).device == keys.device == want.device


def test_a_pickle_names_only_the_loader_and_public_classes():
    (cache, _), _ = twins()
    names = set(re.findall(rb"attn8[\w.]+\n\w+", pickle.dumps(cache, protocol=2)))
    assert names == {b"attn8.stored\nload", b"attn8.cache.kv_cache\nKVCache"}


def test_keys_can_be_assigned_but_not_written_in_place():
    caches, _ = twins()
    for (layer,) in (cache.layers for cache in caches):
        layer.keys, layer.values = layer.keys[:, :, 5:], 0.5 * layer.values[:, :, 5:]
    assert_alike(caches)
    layer = caches[0].layers[0]
    for write in (
        torch.Tensor.zero_,
        lambda x: x.__setitem__(0, 1.0),
        lambda x: x.__imul__(2),
        lambda x: torch.nn.functional.relu(x, inplace=True),
        lambda x: torch.ones(x.shape, out=x),
        lambda x: setattr(x, "data", x + 1),
    ):
        with pytest.raises(TypeError, match="in place"):
            write(layer.keys)
    layer.keys = layer.keys + 0
    with pytest.raises(ValueError, match="assign both"):
        layer.update(*torch.randn(2, 3, 2, 1, 16))


def test_a_compiled_model():
    model = tiny_causal_lm("llama")
    got = stepped(torch.compile(model, backend="eager"), Attn8Cache(), [150])
    assert relative_error(got, model(TOKENS).logits[:, 150:]) < BOUND


@pytest.mark.parametrize("options", [{"bits": 3}, {"config": 4}, {"offloading": True}])
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Attn8Cache(**options)

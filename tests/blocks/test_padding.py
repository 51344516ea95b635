"""Padding is skipped only where nobody can see it."""

import copy
from functools import partial

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules as parts
from torch import nn

import attn8
from architectures import blocks, routes
from models import holding, needs_tuned_kernel

pytestmark = [needs_tuned_kernel, pytest.mark.filterwarnings("ignore:attn8 is idle")]

BOUND = 1e-4
SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.1, "pad_token_id": 1}
LENGTHS = torch.tensor([30, 3, 3, 17, 1, 22])
MASK = (torch.arange(30) < LENGTHS[:, None]).long()
IDS = torch.randint(3, 99, MASK.shape, generator=torch.Generator().manual_seed(0)).where(
    MASK > 0, 1
)


@pytest.fixture(autouse=True)
def exact_products():
    """Each token that a layer multiplies is then counted as widened."""
    with torch.no_grad(), blocks.always_wide():
        yield


def pair(name, **settings):
    kind = getattr(transformers, name)
    plain = kind(kind.config_class(**SIZES, **settings)).eval()
    plain.get_input_embeddings().weight[1].normal_()  # Zeros would pass for skipped tokens.
    return attn8.apply(copy.deepcopy(plain), linear=True), plain


def tokens_of(run):
    """The result, and the tokens of each call of the first linear layer."""
    with attn8.record() as calls:
        result = run()
    layers = [x for x in calls if x.kind == "linear"]
    return result, [x.widened for x in layers if x.module == layers[0].module]


def compared(model, plain, ids=IDS, mask=MASK, **options):
    got, tokens = tokens_of(lambda: model(ids, attention_mask=mask, **options))
    want = plain(ids, attention_mask=mask, **options)
    assert routes.error(got.logits, want.logits) < BOUND
    return got, want, tokens


@pytest.mark.parametrize("family", ["Bert", "MPNet", "Roberta"])
@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_classifier_skips_it(family, joined, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    with blocks.joined(joined):
        assert compared(*pair(f"{family}ForSequenceClassification"))[2] == [LENGTHS.sum()]


def test_long_items_skip_it_in_low_precision():
    model, plain = pair("BertForSequenceClassification", num_labels=32)
    mask = (torch.arange(300) < torch.tensor([[300], [70], [129], [5]])).long()
    ids = torch.randint(3, 99, mask.shape)
    attn8.apply(model, linear=True, backend="cpu")
    got, tokens = tokens_of(lambda: model(ids, mask).logits)
    assert (tokens, attn8.stats(model).low_precision) == ([504], 2)
    assert routes.error(got, plain(ids, mask).logits) < 0.01


def test_holes_and_an_empty_item_are_computed():
    mask = MASK.clone()
    mask[0, 4:9] = mask[4] = 0
    model, plain = pair("BertForSequenceClassification")
    got, tokens = tokens_of(lambda: model(IDS, mask).logits)
    assert tokens == [LENGTHS.sum() + 29]
    assert routes.error(got[mask.any(1)], plain(IDS, mask).logits[mask.any(1)]) < BOUND


def test_a_head_that_reads_padding_gets_it_and_then_skips_no_more():
    model, plain = pair("BertForSequenceClassification")
    assert compared(model, plain, IDS.flip(1), MASK.flip(1))[2] == [LENGTHS.sum(), MASK.numel()]
    assert compared(model, plain, IDS.flip(1), MASK.flip(1))[2] == [MASK.numel()]


def test_hidden_states_keep_the_hosts_values():
    model, plain = pair("BertForSequenceClassification")
    got, want, tokens = compared(model, plain, output_hidden_states=True)
    assert (routes.error(got.hidden_states, want.hidden_states) < BOUND, tokens) == (True, [180])
    assert routes.error(*(x.bert(IDS, MASK)[0] for x in (model, plain))) < BOUND


class Keeping(nn.Module):
    def __init__(self, inner, seen):
        super().__init__()
        self.inner, self.seen = inner, seen

    def forward(self, x):
        self.seen.append(x)
        return self.inner(x)


WATCHERS = {
    "hook": lambda x, seen: x.pooler.register_forward_pre_hook(lambda _, y: seen.append(y[0])),
    "module": lambda x, seen: setattr(x, "pooler", Keeping(x.pooler, seen)),
    "forward": lambda x, seen: setattr(x.pooler, "forward", lambda y: seen.append(y) or y[:, 0]),
}


@pytest.mark.parametrize("way", WATCHERS)
def test_the_users_own_code_sees_the_hosts_values(way):
    models, seen = pair("BertForSequenceClassification"), []
    for model in models:
        WATCHERS[way](model.bert, seen)
        model(IDS, MASK)
    assert (len(seen), routes.error(*seen) < BOUND) == (2, True)


def test_a_head_that_trains_gets_its_gradient():
    models = pair("LlamaForSequenceClassification", use_cache=False)
    for model in models:
        model.model.requires_grad_(False)
        with torch.enable_grad():
            model(IDS, MASK).logits.sum().backward()
    assert routes.error(*(x.score.weight.grad for x in models)) < BOUND


def test_a_cache_that_a_classifier_returns_is_the_hosts():
    got, want, _ = compared(*pair("LlamaForSequenceClassification"))
    assert routes.error(*(x[1].layers[1].values for x in (got, want))) < BOUND


def generated(model, **options):
    mask = MASK.flip(1)
    return model.generate(IDS.flip(1), attention_mask=mask, max_new_tokens=5, **options)


@pytest.mark.parametrize("beams", [1, 2])
def test_generation_skips_it(beams):
    model, plain = pair("LlamaForCausalLM")
    got, tokens = tokens_of(lambda: generated(model, num_beams=beams))
    assert torch.equal(got, generated(plain, num_beams=beams))
    assert tokens[0] == beams * LENGTHS.sum()


def test_generation_from_the_wrong_side_starts_again_with_an_empty_cache():
    def scores(model):
        seen = []
        processors = [lambda _, x: seen.append(x) or x]
        model.generate(IDS, attention_mask=MASK, max_new_tokens=5, logits_processor=processors)
        return seen

    assert routes.error(*map(scores, pair("LlamaForCausalLM"))) < BOUND


@pytest.mark.parametrize("is_given", [False, True])
def test_a_cache_that_the_caller_gets_is_the_hosts(is_given):
    def values(model):
        if is_given:
            generated(model, **holding(cache := transformers.DynamicCache(config=model.config)))
        else:
            cache = generated(model, return_dict_in_generate=True)[-1]
        return cache.layers[0].values

    assert routes.error(*map(values, pair("LlamaForCausalLM"))) < BOUND


TEXTS = ["a b " * n for n in (1, 14, 3, 2)]


def encoders(folder, mode):
    pair("BertModel")[1].save_pretrained(folder)
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer({x: i for i, x in enumerate(words)}).save_pretrained(folder)
    plain = SentenceTransformer(modules=[parts.Transformer(str(folder)), parts.Pooling(64, mode)])
    return attn8.apply(copy.deepcopy(plain), linear=True), plain


@pytest.mark.parametrize("mode", ["mean", "max", "cls", "lasttoken"])
def test_pooled_sentences_skip_it(mode, tmp_path):
    model, plain = encoders(tmp_path, mode)
    got, tokens = tokens_of(lambda: model.encode(TEXTS, convert_to_tensor=True))
    assert (tokens, routes.error(got, plain.encode(TEXTS, convert_to_tensor=True)) < BOUND) == (
        [48],
        True,
    )


def test_embeddings_of_padded_tokens_keep_the_hosts_values(tmp_path):
    def tokens(model):
        listed = [x["token_embeddings"] for x in model.encode(TEXTS, output_value=None)]
        return [*listed, model(model.preprocess(TEXTS))["token_embeddings"]]

    assert routes.error(*map(tokens, encoders(tmp_path, "mean"))) < BOUND

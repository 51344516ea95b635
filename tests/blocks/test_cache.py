"""What a fused block leaves in the user's cache is what the host would have left."""

import copy
import io
import pickle
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer

import attn8
from architectures import blocks, routes
from attn8.dispatch.decide import GRADIENTS
from attn8.hosts.transformers import growing
from attn8.numerics.metrics import relative_error
from models import holding, needs_tuned_kernel

pytestmark = [needs_tuned_kernel, pytest.mark.filterwarnings("ignore:attn8 is idle")]

BOUND = 1e-4
IDS = torch.randint(3, 200, (2, 20), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def exact_products():
    with torch.no_grad(), blocks.always_wide():
        yield


def pair(window=None):
    config = transformers.MistralConfig(
        vocab_size=200, hidden_size=128, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, sliding_window=window, initializer_range=0.1,
    )  # fmt: skip
    plain = transformers.MistralForCausalLM(config).eval().requires_grad_(False)
    return attn8.apply(copy.deepcopy(plain), linear=True), plain


def filled(model, steps=2):
    model(IDS[:, :5], **holding(cache := DynamicCache(config=model.config)))
    for step in range(steps):
        model(IDS[:, 5 + step : 6 + step], **holding(cache))
    return cache


def tensors(cache):
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def through_torch_save(cache):
    torch.save(cache, file := io.BytesIO())
    assert b"attn8" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_vars(cache):
    for layer in cache.layers:
        assert vars(layer)["keys"].is_contiguous()
    return cache


WAYS = {
    "attributes": lambda x: x,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "torch.save": through_torch_save,
    "vars": through_vars,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("steps", [0, 3])
def test_a_cache_is_as_the_hosts(way, steps):
    model, plain = pair()
    got, want = (WAYS[way](filled(x, steps)) for x in (model, plain))
    assert attn8.stats(model).blocks == 2 * (1 + steps)
    assert routes.error(tensors(got), tensors(want)) < BOUND
    layouts = [
        [(x.stride(), x.untyped_storage().nbytes(), vars(x)) for x in tensors(cache)]
        + [(type(layer), [*vars(layer)]) for layer in cache.layers]
        for cache in (got, want)
    ]
    assert layouts[0] == layouts[1]
    assert safetensors.torch.save({str(i): x for i, x in enumerate(tensors(got))})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("window", "beams"), [(None, 1), (None, 3), (8, 1), (8, 3)])
def test_generation_copies_each_layer_once(mode, window, beams):
    model, plain = pair(window)
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "num_beams": beams, "pad_token_id": 0}
    with mode(), mock.patch.object(growing, "Held", wraps=growing.Held) as buffers:
        got, want = (
            x.generate(IDS[:, :6], **options, return_dict_in_generate=True) for x in (model, plain)
        )
    assert (buffers.call_count, got.sequences.tolist()) == (2, want.sequences.tolist())
    own, hosts = tensors(got.past_key_values), tensors(want.past_key_values)
    assert routes.error(own, hosts) < BOUND
    assert own[0].is_inference() == hosts[0].is_inference()


@pytest.mark.parametrize("keep", [lambda x: x, copy.copy, lambda x: x[:]])
def test_tokens_that_someone_keeps_see_no_later_write(keep):
    def branch(model):
        cache = filled(model)
        other = copy.deepcopy(cache)
        for own, kept in zip(cache.layers, other.layers, strict=True):
            kept.keys, kept.values = keep(own.keys), keep(own.values)
        model(IDS[:, 5:6], **holding(cache))
        cache.layers[0].values.mul_(2)
        cache.layers[1].keys.data = cache.layers[1].keys.flip(2)
        model(IDS[:, 6:7], **holding(other))
        model(IDS[:, 7:9], **holding(cache))
        cache.crop(-1)
        return [model(IDS[:, 9:10], **holding(x)).logits for x in (cache, other)]

    assert routes.error(*map(branch, pair())) < BOUND


def test_a_mask_of_another_length_gets_the_hosts_error_and_costs_no_other_request():
    model, _ = pair()
    for length in (3, 12):
        mask = torch.zeros(2, 1, 4, length)
        with pytest.raises(RuntimeError, match="size"):
            model(IDS[:, :4], attention_mask=mask, **holding(filled(model)))
    before = attn8.stats(model).blocks
    model(IDS[:, :4], attention_mask=torch.zeros(2, 1, 4, 11), **holding(filled(model)))
    assert attn8.stats(model).blocks == before + 8


class Prefixed(DynamicLayer):
    def update(self, key, value, *args, **kwargs):
        return super().update(key, value + self.shift[0], *args, **kwargs)


@pytest.mark.parametrize("kind", ["in its tensors", "in its code"])
def test_a_cache_that_trains_gets_its_gradient(kind):
    def gradient(model):
        cache, prefix = filled(model, 0), torch.full((), 0.5, requires_grad=True)
        with torch.enable_grad():
            if kind == "in its code":
                cache.layers[1].__class__, cache.layers[1].shift = Prefixed, [prefix]
            else:
                cache.layers[1].values = cache.layers[1].values * prefix
            model(IDS[:, 5:8], **holding(cache)).logits.square().sum().backward()
        return prefix.grad

    model, plain = pair()
    assert relative_error(gradient(model), gradient(plain)) < 0.01
    ((reason, calls),) = attn8.stats(model).unfused.items()
    assert (attn8.stats(model).blocks, calls) == (3, 1)
    assert reason == GRADIENTS or (kind == "in its code" and reason.startswith("its cache may"))


@pytest.mark.parametrize("name", ["repeat_kv", "scaled_dot_product_attention", "update"])
def test_a_patch_of_the_hosts_attention_or_cache_takes_effect(name, monkeypatch):
    model, plain = pair()
    mask = (torch.arange(5) > 0).long().repeat(2, 1)
    before = model(IDS[:, :5], attention_mask=mask).logits
    home = {"update": DynamicLayer, "repeat_kv": transformers.integrations.sdpa_attention}.get(
        name, torch.nn.functional
    )
    stock = getattr(home, name)
    if name == "update":
        monkeypatch.setattr(home, name, lambda x, k, v, *args, **_: stock(x, k, 2 * v, *args))
    else:
        monkeypatch.setattr(home, name, lambda *args, **kwargs: 2 * stock(*args, **kwargs))
    got, want = (x(IDS[:, :5], attention_mask=mask).logits[:, 1:] for x in (model, plain))
    assert relative_error(got, want) < BOUND < 0.1 < relative_error(got, before[:, 1:])


def test_no_probe_reaches_a_registered_attention_function(monkeypatch):
    (model, _), seen = pair(), []
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    stock = functions["sdpa"]

    def logging(module, query, *args, **kwargs):
        seen.append(query.shape[2])
        return stock(module, query, *args, **kwargs)

    monkeypatch.setitem(functions._local_mapping, "sdpa", logging)
    model(IDS[:, :9])
    assert (seen, attn8.stats(model).blocks) == ([9, 9], 2)

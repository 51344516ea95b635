"""Beams, suppressed tokens, paged batches and attention weights, beside the host's own results."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from blocks.test_cache import IDS, pair, tensors
from torch.utils.dlpack import to_dlpack
from transformers.generation import logits_process as stock

import attn8
from architectures import blocks, routes
from attn8.backends.cpu import _native
from attn8.hosts.transformers import growing
from attn8.hosts.transformers.processors import Processors
from models import holding, needs_tuned_kernel

pytestmark = needs_tuned_kernel

BOUND = 1e-4


@pytest.fixture(autouse=True)
def exact_products():
    with torch.no_grad(), blocks.always_wide(), blocks.joined():
        yield


def translators():
    config = transformers.BartConfig(
        vocab_size=200, d_model=64, encoder_layers=1, decoder_layers=2, encoder_attention_heads=2,
        decoder_attention_heads=2, encoder_ffn_dim=64, decoder_ffn_dim=64, init_std=0.2,
    )  # fmt: skip
    plain = transformers.BartForConditionalGeneration(config).eval()
    return attn8.apply(copy.deepcopy(plain), linear=True), plain


@pytest.mark.parametrize("kind", ["decoder", "sliding", "encoder and decoder"])
def test_beams_give_the_hosts_scores_and_cache_and_move_no_key(kind):
    model, plain = translators() if "and" in kind else pair(8 if kind == "sliding" else None)
    mask = (torch.arange(9) > torch.tensor([[-1], [2]])).long()
    options = {"num_beams": 3, "min_new_tokens": 80, "max_new_tokens": 80, "pad_token_id": 0}
    options |= {"attention_mask": mask, "return_dict_in_generate": True, "output_logits": True}
    with mock.patch.object(growing, "_settled", wraps=growing._settled) as copies:
        got = model.generate(IDS[:, :9], **options)
    want = plain.generate(IDS[:, :9], **options)
    assert torch.equal(got.sequences, want.sequences)
    assert routes.error(got.logits, want.logits) < BOUND
    assert not copies.called
    for part in ("self_attention_cache", "cross_attention_cache") if "and" in kind else ("",):
        own, hosts = (getattr(x[-1], part, x[-1]) for x in (got, want))
        assert all(map(growing.held_by, own.layers))
        assert routes.error(tensors(own), tensors(hosts)) < BOUND
        assert own.get_seq_length() == hosts.get_seq_length()


@pytest.mark.parametrize("order", [[1, 1], [1, 0, 1], [1]])
def test_any_order_of_items_is_the_hosts(order):
    def continued(model):
        model(IDS[:, :5], **holding(cache := transformers.DynamicCache(config=model.config)))
        cache.reorder_cache(torch.tensor(order))
        for ids in (IDS[:, 5:8], IDS.repeat(1, 9)):  # The second is too long for exact attention.
            out = model(ids.repeat(2, 1)[: len(order)], **holding(cache)).logits
        return [out, *tensors(cache)]

    assert routes.error(*map(continued, pair())) < 0.02


def test_an_item_that_does_not_exist_gets_the_hosts_error():
    model, _ = pair()
    with pytest.raises(IndexError):
        model(IDS[:, :5])[1].reorder_cache(torch.tensor([0, 2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_buffer_shares_only_items_that_are_equal_throughout(dtype):
    both = torch.randn(2, 1, 3, 70, 24).to(dtype).repeat(1, 5, 1, 1, 1)
    both[1, 2, 2, 69, 23] += 1
    both[0, 4, 0, 0, 0] += 1
    buffer, copied = _native.KvBuffer(*map(to_dlpack, both), 100, 2), torch.empty_like(both)
    assert buffer.reorder(order := [4, 2, 2, 1, 3])
    buffer.copy_to(*map(to_dlpack, copied), 2)
    assert torch.equal(copied, both[:, order])
    with pytest.raises(ValueError, match="one shape"):
        buffer.copy_to(*map(to_dlpack, copied[:, :, :, 1:]), 2)


@pytest.mark.parametrize("tokens", [[3, 7], [3, 50], [-1], []])
@pytest.mark.parametrize("length", [2, 3, 4])
def test_suppressed_tokens_are_the_hosts(tokens, length):
    ids, scores = torch.zeros(2, length), torch.randn(2, 10)
    given = scores.clone()
    for processor in [
        stock.SuppressTokensLogitsProcessor(tokens),
        stock.SuppressTokensAtBeginLogitsProcessor(tokens, 3),
        stock.MinLengthLogitsProcessor(3, tokens),
        stock.MinNewTokensLengthLogitsProcessor(1, 2, tokens),
        stock.TemperatureLogitsWarper(0.5),
    ]:
        assert torch.equal(Processors([processor])(ids, given), processor(ids, scores))
    assert torch.equal(given, scores)


def test_only_an_applied_model_gets_other_processors():
    for model, searches in zip(pair(), (False, True), strict=True):
        with mock.patch.object(torch, "isin", wraps=torch.isin) as isin:
            model.generate(IDS[:, :3], max_new_tokens=2, suppress_tokens=[5], pad_token_id=0)
        assert any(x.args[0].numel() == 200 for x in isin.call_args_list) == searches


def test_generate_batch_fuses_with_few_captures():
    settings = transformers.GenerationConfig(max_new_tokens=40, do_sample=False, eos_token_id=-1)
    pages = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)
    prompts, (model, _) = [IDS[0, :n].tolist() for n in (3, 9, 20)], (models := pair())
    got, want = (
        [y.generated_tokens for y in x.generate_batch(prompts, settings, pages).values()]
        for x in models
    )
    assert (got, len(got[0])) == (want, 40)
    assert attn8.stats(model).blocks == 80


@pytest.mark.filterwarnings("error:attn8 is idle")
def test_attention_weights_come_from_fused_blocks_without_a_warning():
    def weights(model):
        model.set_attn_implementation("eager")
        out = model.generate(
            IDS, max_new_tokens=3, output_attentions=True, return_dict_in_generate=True
        )
        return [y for x in (*out.cross_attentions, *out.decoder_attentions) for y in x]

    model, plain = translators()
    assert routes.error(weights(model), weights(plain)) < BOUND
    assert (attn8.stats(model).blocks, attn8.stats(model).unfused) == (7, {})


def test_a_cache_that_changes_the_arguments_of_attention_is_obeyed():
    class Unmasking(transformers.DynamicCache):
        def update(self, key, value, number, kwargs=None):
            if kwargs is not None:
                kwargs["is_causal"] = False
            return super().update(key, value, number)

    got, want = (x(IDS[:, :6], **holding(Unmasking(config=x.config))).logits for x in pair())
    assert routes.error(got, want) < BOUND

"""Converting to 4 bits: what calibration gains, and that such weights do all that others do."""

import copy
import pickle
import re

import peft
import pytest
import torch
import transformers
from torch import nn

import attn8
import attn8.integrations.diffusers
from architectures import blocks
from attn8.calibration import layers, text
from attn8.calibration.replay import blocks_of
from attn8.calibration.rounding import rounded
from attn8.hosts import four_bits
from attn8.integrations.transformers import Attn8Config
from attn8.numerics.metrics import relative_error
from attn8.spec.weight_format import Form
from attn8.weights import coding
from attn8.weights.coded import CodedWeight
from commands import attn8_command
from models import needs_tuned_kernel, tiny_flux

pytestmark = needs_tuned_kernel

IDS = torch.randint(3, 200, (2, 20), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def short_texts(monkeypatch):
    monkeypatch.setattr(text, "_TOKENS", 24)
    monkeypatch.setattr(text, "_BATCHES", 2)
    with torch.no_grad():
        yield


def inputs(count, seed=1):
    """A few directions have most of their energy, and one channel is loud."""
    mixing = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    x = torch.randn(count, 128, generator=torch.Generator().manual_seed(seed))
    x = (x * 0.9 ** torch.arange(128)) @ mixing + 0.1 * x
    x[:, 5] *= 10
    return x


def bits(model):
    return {name: x.bits for name, x in model.named_parameters() if type(x) is CodedWeight}


def test_feedback_cuts_the_error_on_other_inputs_and_reports_it():
    weight, seen, form = torch.randn(100, 128), inputs(2000), Form(100, 128)
    errors = []
    for moments in (None, (seen.T @ seen).diagonal().diag(), seen.T @ seen):
        codes, error, size = rounded(weight, form, moments)
        decoded, x = coding.decode(codes, form, torch.float32), inputs(500, 2)
        errors.append(relative_error(x @ decoded.T, x @ weight.T))
    assert errors[2] < 0.5 * errors[1] < 0.5 * errors[0]
    assert (error / size) ** 0.5 == pytest.approx(errors[2], rel=0.2)


def test_the_trellis_beats_any_16_fixed_levels():
    weight, form = torch.randn(64, 1000), Form(64, 1000)
    decoded = coding.decode(rounded(weight, form, None).codes, form, torch.float32)
    assert relative_error(decoded, weight) ** 2 < 0.0071  # Lloyd and Max's leave 0.0095.


def test_codes_of_fixed_levels_are_not_taken_for_a_trellis():
    weight, form = torch.randn(64, 64), Form(64, 64)
    form.parts(codes := rounded(weight, form, None).codes).field("states").zero_()
    with pytest.raises(ValueError, match="in the header"):
        CodedWeight.stored(codes, weight, "weight")


def test_rows_of_zeros_and_inputs_that_never_came_stay_whole():
    weight, x, form = torch.randn(70, 130), torch.randn(9, 130), Form(70, 130)
    weight[3], x[:, 10:90] = 0, 0
    coded = CodedWeight.stored(rounded(weight, form, x.T @ x).codes, weight, "weight")
    assert (coded[3].any(), relative_error(coded + 0, weight) < 0.6) == (False, True)


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(128, 128) for _ in range(10)))


def converted():
    return attn8.convert(network(), bits=4, example=lambda model: model(inputs(600)))


def test_an_example_calibrates_and_its_drift_is_told(capsys):
    plain, x = network(), inputs(99, 2)
    with pytest.warns(UserWarning, match=r"no example.* off by 8\.\d%"):
        blind = attn8.convert(network(), bits=4)
    model = converted()
    assert relative_error(model(x), plain(x)) < 0.5 * relative_error(blind(x), plain(x))
    assert re.search(r"5\.\d\d bits for each weight.* drift of \d\.\d%", capsys.readouterr().err)
    assert (sorted(bits(model).values()), attn8.stats(model).linear) == ([4] * 9 + [8], 10)


def test_the_layer_that_suffers_most_keeps_8_bits_and_so_does_one_that_never_runs():
    def example(model):
        return [
            x(torch.randn(600, 128) if i == 6 else inputs(600)) for i, x in enumerate(model[:9])
        ]

    model = attn8.convert(network(), bits=4, example=example)
    assert [name for name, x in bits(model).items() if x == 8] == ["6.weight", "9.weight"]


def test_groups_hold_few_moments_at_once(monkeypatch):
    monkeypatch.setattr(layers, "_LEAST_BYTES", 3 * 4 * 128**2)
    runs = []
    model = attn8.convert(network(), bits=4, example=lambda x: runs.append(x(inputs(600))))
    assert (len(runs), sorted(bits(model).values())) == (1 + 4 + 1, [4] * 9 + [8])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 5}, "8 or 4"),
        ({"bits": "4"}, "8 or 4"),
        ({"example": print}, "pass bits=4"),
        ({"bits": 4, "example": torch.ones(1)}, "takes a function"),
    ],
)
def test_bad_options_change_nothing(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attn8.convert(model := network(), **options)
    assert not bits(model)


def test_an_example_that_raises_or_runs_nothing_leaves_a_right_model_in_8_bits():
    for example, message in [(lambda _: 1 / 0, "zero"), (lambda _: 1, "too few")]:
        with pytest.raises((ZeroDivisionError, ValueError), match=message):
            attn8.convert(model := network().train(), bits=4, example=example)
        assert relative_error(model(inputs(9)), network()(inputs(9))) < 0.03
        assert all(x.requires_grad and x.bits == 8 for x in model.parameters() if x.ndim == 2)
        assert model[3].training


def test_it_is_copied_stored_exported_and_removed():
    model, x = converted(), inputs(9)
    want, other = model(x), attn8.convert(network())
    other(x)
    other.load_state_dict(model.state_dict())
    for own in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert (torch.equal(own(x), want), bits(own)) == (True, bits(model))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), want)
    assert relative_error(attn8.remove(model)(x), want) < 0.02


def test_damaged_codes_are_refused():
    state = converted().state_dict()
    name = min(state, key=lambda x: len(state[x]) if "weight" in x else 1e9)
    with pytest.raises(ValueError, match="truncated"):
        attn8.convert(network()).load_state_dict(state | {name: state[name][:-4]})
    state[name][-500:] = 0
    with pytest.raises(ValueError, match="damaged, in the codes"):
        attn8.convert(network()).load_state_dict(state)


def test_a_merged_adapter_takes_effect_and_unmerging_gives_the_codes_back():
    model, x = converted(), inputs(9)
    before = copy.deepcopy(model.state_dict())
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=[*map(str, range(10))]))
    want = model(x)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.04)
    adapted = model(x)
    model.merge_adapter()
    assert relative_error(model(x) - want, adapted - want) < 0.3
    model.unmerge_adapter()
    after = model.unload().state_dict()
    assert all(torch.equal(after[name], x) for name, x in before.items())


def language_model(kind=transformers.LlamaConfig, **more):
    torch.manual_seed(0)
    config = kind(
        vocab_size=200, hidden_size=64, intermediate_size=128, num_hidden_layers=3,
        num_attention_heads=2, num_key_value_heads=2, **{"initializer_range": 0.05} | more,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.filterwarnings("error")
def test_a_language_model_calibrates_itself_the_same_each_time(monkeypatch, capsys):
    monkeypatch.setattr(layers, "_KL_THAT_WILL_DO", 0)  # So that the choice of layers counts too.
    plain, state = language_model(), torch.get_rng_state()
    first = attn8.convert(copy.deepcopy(plain), bits=4, strict=True)
    assert torch.equal(torch.get_rng_state(), state)
    second = copy.deepcopy(plain)
    with torch.inference_mode():
        attn8.convert(second, bits=4)
    assert all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))
    assert re.search(r"a KL of 0\.00\d", capsys.readouterr().err)
    assert bits(first)["lm_head.weight"] == bits(first)["model.embed_tokens.weight"] == 8
    assert 0.02 < relative_error(first(IDS).logits, plain(IDS).logits) < 0.15
    assert bits(attn8.convert(first, bits=4)) == bits(second)


def test_no_layer_keeps_8_bits_where_the_kl_is_small_without():
    model = attn8.convert(language_model(), bits=4)
    assert {own for name, own in bits(model).items() if "proj" in name} == {4}


def test_the_kl_is_predicted(monkeypatch, capsys):
    harms, round_with = [], layers.Layer.round_with

    def watched(layer, moments):
        harms.append((found := round_with(layer, moments)).error * layer.importance)
        return found

    monkeypatch.setattr(layers.Layer, "round_with", watched)
    monkeypatch.setattr(text, "_TOKENS", 128)
    attn8.convert(language_model(initializer_range=0.1), bits=4)
    told = float(re.search(r"a KL of ([\d.]+)", capsys.readouterr().err)[1])
    assert 0.4 * told < sum(harms) < 2.5 * told


def test_the_layer_that_the_loss_depends_on_most_keeps_8_bits(monkeypatch):
    monkeypatch.setattr(layers, "_KL_THAT_WILL_DO", 0)
    model = language_model()
    for block in model.model.layers[::2]:
        block.mlp.down_proj.weight.mul_(1e-3), block.self_attn.o_proj.weight.mul_(1e-3)
    kept = [x for x, own in bits(attn8.convert(model, bits=4)).items() if own == 8 and "proj" in x]
    assert {x.split(".")[2] for x in kept} == {"1"}


def test_groups_start_at_their_own_block_and_see_the_same_inputs(monkeypatch):
    monkeypatch.setattr(layers, "_LEAST_BYTES", 1)
    monkeypatch.setattr(four_bits, "SHARE_IN_8_BITS", 0)  # No layer is rounded later, then.
    models, calls = [language_model(), language_model()], [[], []]
    for model, own in zip(models, calls, strict=True):
        model.model.layers[0].mlp.register_forward_hook(lambda *_, own=own: own.append(0))
        attn8.convert(model, bits=4)
        monkeypatch.setattr(four_bits, "blocks_of", lambda *_: [])
    assert len(calls[0]) < len(calls[1]) - 10
    assert all(map(torch.equal, *(x.state_dict().values() for x in models)))


@pytest.mark.parametrize("leave", [list.append, lambda x, y: x.__setitem__(0, y)])
def test_blocks_that_hand_on_more_than_their_output_are_not_skipped(leave):
    class Block(nn.Linear):
        def forward(self, x, left):
            out = super().forward(x) + (left[0] if self is model[2] else 0)
            leave(left, out) if self is model[0] else None
            return out

    def job():
        x, left = torch.ones(4), [] if leave is list.append else [0]
        for block in model:
            x = block(x, left)
        return x

    model = nn.ModuleList(Block(4, 4) for _ in range(3))
    assert blocks_of(model, job) == []


def test_its_blocks_fuse_and_notice_a_write():
    model = attn8.convert(language_model(), bits=4)
    name = next(x for x, own in bits(model).items() if own == 4)
    for _ in range(2):
        with blocks.joined():
            got = model(IDS).logits
        with blocks.unfused():
            assert relative_error(got, model(IDS).logits) < 0.02
        model.get_parameter(name).mul_(-3)
    assert (attn8.stats(model).blocks, bits(model)[name]) == (6, 8)


def test_experts_are_calibrated_one_by_one():
    plain = language_model(transformers.MixtralConfig, num_local_experts=4)
    model = attn8.convert(copy.deepcopy(plain), bits=4)
    assert {x for name, x in bits(model).items() if "experts" in name} == {4}
    assert relative_error(model(IDS).logits, plain(IDS).logits) < 0.25


def test_a_checkpoint_is_the_same_by_every_way(tmp_path):
    language_model().save_pretrained(source := tmp_path / "float")
    load = transformers.AutoModelForCausalLM.from_pretrained
    want = attn8.convert(load(source), bits=4)
    want.save_pretrained(tmp_path / "saved")
    assert attn8_command("convert", source, tmp_path / "converted", "--bits", "4") == 0
    models = [load(tmp_path / "saved"), load(tmp_path / "converted")]
    for model in (*models, load(source, quantization_config=Attn8Config(bits=4))):
        assert (bits(model), model.config.quantization_config["bits"]) == (bits(want), 4)
        assert torch.equal(model(IDS).logits, want(IDS).logits)


def test_diffusers_rounds_while_loading_and_opens_the_result(tmp_path):
    (plain := tiny_flux()).save_pretrained(tmp_path / "float")
    with blocks.in_8_bits():
        settings = attn8.integrations.diffusers.Attn8Config(bits=4)
        with pytest.warns(UserWarning, match="no example"):
            model = type(plain).from_pretrained(tmp_path / "float", quantization_config=settings)
        model.save_pretrained(tmp_path / "coded")
        again = type(plain).from_pretrained(tmp_path / "coded")
    assert {*bits(again).values()} == {4}
    assert all(map(torch.equal, model.state_dict().values(), again.state_dict().values()))


@pytest.mark.parametrize("prepare", [lambda x: x, attn8.convert])
def test_check_tries_it_and_leaves_the_model_as_it_was(prepare):
    model, x = prepare(network()), inputs(600)
    weights = [*model.parameters()]
    found = attn8.check(model, lambda model: model(x), bits=4)
    assert ("bits=4" in str(found), 0.005 < found.drift < 0.1) == (True, True)
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))

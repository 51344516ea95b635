"""Writes to a converted model gather no noise, and what trains is float."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn

import attn8
from attn8.numerics.metrics import relative_error
from attn8.spec.weight_format import Form
from attn8.weights import coding
from attn8.weights.coded import CodedWeight
from models import TiedModel, needs_tuned_kernel

pytestmark = [needs_tuned_kernel, pytest.mark.filterwarnings("ignore")]

IDS = torch.randint(200, (2, 9), generator=torch.Generator().manual_seed(0))
ROUNDING = 0.015
FORMS = {
    "plain": Form(100, 130),
    "transposed": Form(100, 128, transposed=True),
    "centred": Form(100, 128, centred=True),
    "experts": Form(200, 128, experts=3),
}


def coded(form=FORMS["plain"], dtype=torch.float32):
    """With some rows that are faint or dead, as pretrained weights have."""
    floats = torch.randn(form.shape)
    coding.matrices(floats, form)[:, 3:5] *= torch.tensor([[0], [0.001]])
    return nn.Parameter(CodedWeight.of(floats.to(dtype), form), False)


def assign(weight, values):
    weight.data = values


def after_moving(weight, change):
    weight.data += change
    weight.data = weight.to("cpu", copy=True)


# A write, and another that cancels it.
PAIRS = {
    "in place": (lambda w, x: w.data.add_(x), lambda w, x: w.data.sub_(x)),
    "assigned": (lambda w, x: assign(w, w + x), lambda w, x: assign(w, w - x)),
    "mixed": (lambda w, x: assign(w, w.clone().add_(x)), lambda w, x: w.sub_(x)),
    "scaled": (lambda w, x: w.copy_((w + x) * 1.1), lambda w, x: w.copy_(w / 1.1 - x)),
    "moved": (after_moving, lambda w, x: w.sub_(x)),
}


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("size", [0.003, 0.1, 1.0, 3.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_that_is_cancelled_gives_the_same_codes_back(pair, size, dtype):
    weight = coded(dtype=dtype)
    codes, change = weight.codes.clone(), (size * torch.randn(weight.shape)).to(dtype)
    for _ in range(5):
        for write in PAIRS[pair]:
            write(weight, change)
    assert torch.equal(weight.codes, codes)
    assert weight.held_bytes == codes.nbytes


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [1, 3, 6])
@pytest.mark.parametrize("is_native", [True, False])
def test_several_writes_are_cancelled_in_any_order(form, count, is_native, monkeypatch):
    monkeypatch.setattr(coding, "NO_KERNELS", None if is_native else "they were not built")
    weight = coded(FORMS[form])
    codes, changes = weight.codes.clone(), 0.1 * torch.randn(count, *weight.shape)
    want = weight + changes.sum(0)
    for order in (changes.flip(0), changes)[: 1 + (count < 3)]:
        for change in changes:
            weight += change
        assert relative_error(weight.clone(), want) < 2 * ROUNDING
        assert count > 3 or form == "plain" or weight.held_bytes < (1 + 0.45 * count) * codes.nbytes
        for change in order:
            weight -= change
        assert torch.equal(weight.codes, codes)


@pytest.mark.parametrize("write", [torch.Tensor.zero_, lambda w: w[:50].mul_(0.5)])
def test_a_copy_that_is_put_back_gives_the_same_codes_back(write):
    weight = coded()
    codes = weight.codes.clone()
    for _ in range(5):
        kept = weight.clone()
        write(weight)
        weight.copy_(kept)
    assert torch.equal(weight.codes, codes)


@pytest.mark.parametrize("size", [0.0005, 0.003])
def test_a_small_change_takes_effect_and_outlasts_a_large_one_that_is_cancelled(size):
    weight = coded(Form(1024, 1024))
    before, (large, small) = weight.clone(), torch.randn(2, 1024, 1024)
    for change in (0.1 * large, size * small, -0.1 * large):
        weight += change
    assert 0.85 < ((weight - before) * small).sum() / (size * small.square().sum()) < 1.15


def by_columns(weight, step):
    weight[:, step] *= 1.01


@pytest.mark.parametrize("write", [lambda w, _: w.lerp_(w.roll(1, 0), 0.001), by_columns])
def test_many_writes_gather_no_more_than_a_few_roundings(write):
    weight = coded()
    want = weight.clone()
    for step in range(100):
        write(weight, step), write(want, step)
    for own in (weight, copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert relative_error(own.clone(), want) < 2 * ROUNDING
        assert torch.equal(own.clone(), weight.clone())


def test_reloading_floats_keeps_no_history():
    model, floats = attn8.convert(TiedModel()), TiedModel().state_dict()
    size = model.up.weight.held_bytes
    for step in range(6):
        state = {name: x * (1 + step / 10) for name, x in floats.items()}
        model.load_state_dict(state, assign=step == 5)
    assert (type(model.up.weight), model.up.weight.held_bytes) == (CodedWeight, size)
    assert relative_error(model.up.weight.clone(), state["up.weight"]) < ROUNDING


def by_hand(parameters, rate):
    """A step that no optimizer sees."""

    def step():
        for x in parameters:
            x.data -= rate * x.grad
            x.grad = None

    return step


def by_optimizer(kind, **options):
    def make(parameters, rate):
        optimizer = kind(parameters, rate, **options)
        return lambda: (optimizer.step(), optimizer.zero_grad())

    return make


OPTIMIZERS = {
    "adam": by_optimizer(torch.optim.AdamW, foreach=False),
    "foreach": by_optimizer(torch.optim.AdamW, foreach=True),
    "fused": by_optimizer(torch.optim.AdamW, fused=True),
    "sgd": by_optimizer(torch.optim.SGD, momentum=0.9),
    "by hand": by_hand,
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_converted_model_trains_as_its_floats_do(optimizer):
    model = attn8.convert(TiedModel())
    plain = attn8.remove(copy.deepcopy(model))
    start = plain.up.weight.clone()
    for each in (model, plain):
        step = OPTIMIZERS[optimizer]([*each.parameters()], 1e-3)
        for _ in range(20):
            nn.functional.cross_entropy(each(IDS)[0], IDS[1]).backward()
            step()
    state = model.state_dict()
    assert relative_error(state["up.weight"], plain.up.weight) < 1e-4
    assert relative_error(plain.up.weight, start) > 0.005
    with torch.no_grad():
        assert relative_error(model(IDS), plain(IDS)) < 0.04
        again = attn8.convert(TiedModel())
        again.load_state_dict(state)
        assert relative_error(again(IDS), model(IDS)) < 0.03


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_get_their_gradients(kind, implementation):
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=200, hidden_size=128, intermediate_size=128, num_hidden_layers=1,
        num_attention_heads=8, num_local_experts=2, num_experts_per_tok=2, pad_token_id=0,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )
    plain = attn8.remove(copy.deepcopy(attn8.convert(model)))
    for each in (model, plain):
        each(IDS, labels=IDS).loss.backward()
    for name, weight in plain.model.layers[0].mlp.experts.named_parameters("experts"):
        own = model.model.layers[0].mlp.get_parameter(name)
        assert own.grad is not None
        assert relative_error(own.grad, weight.grad) < 0.05


def test_remove_gives_each_requires_grad_back():
    model = TiedModel()
    model.down.weight.requires_grad_(False)
    wanted = [x.requires_grad for x in model.parameters()]
    assert [x.requires_grad for x in attn8.remove(attn8.convert(model)).parameters()] == wanted


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "up_proj"]},
        {"target_modules": ["q_proj"], "use_dora": True},
    ],
)
@pytest.mark.parametrize("steps", [0, 3])
def test_an_adapter_holds_floats_and_loads_on_either_model(options, steps, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=200, num_hidden_layers=1, **sizes)
    plain = transformers.LlamaForCausalLM(config)
    model = peft.get_peft_model(attn8.convert(copy.deepcopy(plain)), peft.LoraConfig(**options))
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 3e-3)
    for _ in range(steps):
        model(IDS, labels=IDS).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    assert all(x.is_floating_point() for x in peft.get_peft_model_state_dict(model).values())
    model.save_pretrained(tmp_path)
    for base in (attn8.convert(copy.deepcopy(plain)), plain):
        got = peft.PeftModel.from_pretrained(base, tmp_path)(IDS).logits
        assert relative_error(got, model(IDS).logits) < 0.04

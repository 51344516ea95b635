import copy
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import attn8
from attn8.backends.cpu import _native
from attn8.linear import weights
from attn8.numerics.metrics import relative_error
from models import idle_warnings, needs_tuned_kernel

pytestmark = needs_tuned_kernel

X = torch.randn(40, 512, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def packings(monkeypatch):
    count, pack = [], _native.Linear
    monkeypatch.setattr(_native, "Linear", lambda *x: count.append(1) or pack(*x))
    return count


def mlp():
    return nn.Sequential(nn.Linear(512, 512), nn.GELU(), transformers.Conv1D(384, 512))


def in_8_bits(model, *args):
    with attn8.record() as calls:
        model(*(args or (X,)))
    return [call.module for call in calls if call.kind == "linear" and call.backend == "cpu"]


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.filterwarnings("error")
def test_the_default_path_packs_once_and_remove_undoes_it(tokens, packings):
    model, x = mlp(), X[:tokens]
    want, state = model(x), copy.deepcopy(model.state_dict())
    attn8.apply(model, linear=True)
    assert 0.005 < relative_error(model(x), want) < 0.03
    assert (in_8_bits(model, x), len(packings), attn8.stats(model).linear) == (["0", "2"], 2, 4)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(attn8.remove(model)(x), want)
    assert not weights._packs[model[0].weight.untyped_storage()].by_view


@pytest.mark.filterwarnings("ignore:attn8 is idle")
def test_it_is_off_by_default():
    assert in_8_bits(attn8.apply(mlp())) == []


def through_numpy(layer):
    view = layer.weight.detach().numpy()
    layer(X)
    view *= -1


CHANGES = {
    "in place": lambda x: x.weight.neg_(),
    "one element through data": lambda x: x.weight.data[7, 300].fill_(9),
    "new data": lambda x: setattr(x.weight, "data", -x.weight.data),
    "another view": lambda x: setattr(x.weight, "data", x.weight.data.T),
    "new parameter": lambda x: setattr(x, "weight", nn.Parameter(-x.weight)),
    "state dict": lambda x: x.load_state_dict(nn.Linear(512, 512).state_dict()),
    "there and back": lambda x: x.to(torch.float8_e5m2).float(),
    "bias": lambda x: x.bias.data.add_(1),
    "numpy": through_numpy,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("origin", ["usual", "mapped", "inference"])
def test_stale_weights_are_never_used(change, origin, tmp_path):
    with torch.inference_mode(origin == "inference"), torch.no_grad():
        layer = nn.Linear(512, 512)
        if origin == "mapped":
            torch.save(layer, tmp_path / "layer.pt")
            layer = torch.load(tmp_path / "layer.pt", mmap=True, weights_only=False)
        attn8.apply(layer, linear=True)(X)
        CHANGES[change](layer)
        assert relative_error(layer(X), X @ layer.weight.T + layer.bias) < 0.02
        assert in_8_bits(layer) == [""]


def test_layers_that_share_memory(packings):
    model, flat = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)), torch.randn(1025, 512)
    model[0].weight.data, model[1].weight.data = flat[:512], flat[512:1024]
    model[0].bias.data = flat[1024]
    attn8.apply(model, linear=True)
    assert (torch.equal(model(X), model(X)), len(packings)) == (True, 2)
    flat[600, 3] = 900
    assert relative_error(model(X), attn8.remove(model)(X)) < 0.03


def test_packs_go_with_their_model():
    gc.collect()
    before, model = len(weights._packs), attn8.apply(mlp(), linear=True)
    model(X)
    assert len(weights._packs) == before + 2
    del model
    assert len(weights._packs) == before


def with_gradients(model):
    with torch.enable_grad():
        return model(X)


@pytest.mark.parametrize(
    ("cause", "run"),
    [
        ("gradients", with_gradients),
        ("shared", lambda model: model.share_memory()(X)),
        ("float64", lambda model: model.double()(X.double())),
        ("on meta", lambda model: model.to("meta")(X.to("meta")).new_zeros(1, device="cpu")),
        ("jit.trace", lambda model: torch.jit.trace(model, X, check_trace=False)(X)),
    ],
)
def test_what_stays_exact_says_so_once(cause, run):
    model = mlp()
    applied = attn8.apply(copy.deepcopy(model), linear=True)
    with idle_warnings() as said:
        assert torch.equal(run(applied), run(model))
    assert [cause in text for text in said] == [True]


def test_heads_routers_small_and_skipped_layers_stay_exact():
    class Model(nn.ModuleDict):
        def forward(self, x):
            return [layer(x) for name, layer in self.items() if name != "embed"]

    sizes = {"up": 512, "skipped": 512, "lm_head": 512, "tied": 512, "router": 128, "narrow": 32}
    model = Model({name: nn.Linear(512, size) for name, size in (sizes | {"gate": 128}).items()})
    model["embed"] = nn.Embedding(512, 512)
    model["tied"].weight = model["embed"].weight
    assert in_8_bits(attn8.apply(model, linear=True, skip="skipped")) == ["up"]
    small = attn8.apply(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8192)), linear=True)
    assert in_8_bits(small, X[:1, :64]) == ["1"]


@pytest.mark.parametrize("how", [{"skip": "0"}, {"plan": attn8.Plan({"0": "exact", "1": "auto"})}])
def test_an_exact_layer_stays_so_when_the_model_changes(how):
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    attn8.apply(model, linear=True, **how).append(nn.Linear(512, 512))
    assert in_8_bits(model) == ["1", "2"]
    model[0] = nn.Linear(512, 512)
    assert in_8_bits(copy.deepcopy(model)) == in_8_bits(model) == ["1", "2"]
    attn8.calibrate(model, lambda: model(X), linear=True)
    model[0] = nn.Linear(512, 512)
    assert in_8_bits(model) == ["1", "2"]


def test_wrong_inputs_get_torchs_errors():
    model = attn8.apply(mlp(), linear=True)
    for x in (X[:, :100], X.half(), X.long()):
        with pytest.raises(RuntimeError, match="mat1"):
            model(x)
    assert model(X[:0]).shape == (0, 384)


def test_autocast():
    model = mlp()
    want = model(X)
    with torch.autocast("cpu"):
        got = attn8.apply(model, linear=True, backend="cpu")(X)
    assert (got.dtype, attn8.stats(model).linear) == (torch.bfloat16, 2)
    assert relative_error(got, want) < 0.03


def test_a_layer_that_joins_or_is_patched_later(monkeypatch):
    model = attn8.apply(mlp(), linear=True)
    model[0] = nn.Sequential(model[0], nn.Linear(512, 512))
    assert len(in_8_bits(model)) == 3
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x)
    assert in_8_bits(model) == ["2"]


@pytest.mark.parametrize("way", ["inductor", "export", "pickle", "threads"])
def test_the_same_bits_by_other_ways(way, packings):
    torch.compiler.reset()
    model = attn8.apply(nn.Sequential(mlp()[0], mlp()[2]), linear=True)
    want, file = model(X), io.BytesIO()
    if way == "inductor":
        other = torch.compile(model, fullgraph=True, dynamic=True)
    elif way == "export":
        other = torch.export.export(model, (X,)).module()
    elif way == "pickle":
        torch.save(model, file)
        other = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        other = torch.no_grad()(model)
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(other, [X] * 6)) if way == "threads" else [other(X)]
    assert all(torch.equal(out, want) for out in outputs)
    packed = len(packings)
    assert (len(in_8_bits(other)), len(packings)) == (2, packed)


def test_plans(tmp_path):
    model = mlp()
    plan = attn8.calibrate(model, lambda: model(X), budget=0.001, linear=True)
    assert plan.precisions == {"0": "exact", "2": "exact"}
    assert 0.005 < plan.measurements["2"]["auto"]["error"] < 0.02
    plan.precisions["2"] = "int8"
    plan.save(tmp_path / "plan.json")
    assert in_8_bits(attn8.apply(model, plan=tmp_path / "plan.json")) == ["2"]
    with pytest.raises(ValueError, match="linear layer '0'"):
        attn8.apply(model, plan=attn8.Plan({"0": "int16"}))
    with pytest.raises(ValueError, match="must be exact"):
        attn8.apply(nn.Linear(8, 8), plan=attn8.Plan({"": "auto"}))


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "layers"),
    [("openai-community/gpt2", 48), ("HuggingFaceTB/SmolLM2-135M-Instruct", 210)],
)
def test_a_language_model_keeps_its_perplexity(name, layers):
    from attn8.measure.samples import default_text

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(default_text()[:3000], return_tensors="pt").input_ids[:, :512]
    want = model(tokens, labels=tokens).loss
    assert abs(attn8.apply(model, linear=True)(tokens, labels=tokens).loss - want) < 0.015
    assert attn8.stats(model).linear == layers

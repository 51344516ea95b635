import copy
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import attn8
from attn8.backends.cpu import _native
from attn8.numerics.metrics import relative_error
from attn8.torch_private import is_unwritten, storage_address
from attn8.weights import mirror
from models import idle_warnings, needs_jit_trace, needs_new_torch, needs_tuned_kernel

pytestmark = needs_tuned_kernel

X = torch.randn(40, 512, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def packings(monkeypatch):
    count, pack = [], _native.encode_weights
    monkeypatch.setattr(_native, "encode_weights", lambda *x: count.append(1) or pack(*x))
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
    assert model[0].weight.untyped_storage() not in mirror._mirrors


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


def borrowed(layer):
    array = layer.weight.detach().numpy().copy()
    layer.weight.data = torch.from_numpy(array)
    return array


VIEWS = {
    "numpy": lambda layer: layer.weight.detach().numpy(),
    "dlpack": lambda layer: np.from_dlpack(layer.weight.detach()),
    "borrowed": borrowed,
    "shared": lambda layer: np.ctypeslib.as_array(
        (np.ctypeslib.ctypes.c_float * 512 * 512).from_address(
            layer.share_memory().weight.data_ptr()
        )
    ),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.filterwarnings("ignore:attn8 is idle")
def test_one_weight_that_another_library_writes_is_noticed(view, tokens):
    layer, x = nn.Linear(512, 512), X[:tokens]
    array = VIEWS[view](layer)
    attn8.apply(layer, linear=True)(x)
    array[301, 77] = 3
    assert relative_error(layer(x), x @ torch.tensor(array).T + layer.bias) < 0.02
    assert bool(in_8_bits(layer, x)) == (tokens == 40)


def test_views_that_are_torchs_own_or_gone_cost_nothing():
    model = mlp()
    kept, _ = model.state_dict(), model[0].weight.detach().numpy().sum()
    del kept["0.weight"]
    assert in_8_bits(attn8.apply(model, linear=True, strict=True), X[:1]) == ["0", "2"]


def mapped_bytes(path):
    return sum(x.rss for x in psutil.Process().memory_maps() if x.path == str(path))


@pytest.mark.parametrize("is_mapped", [False, pytest.param(True, marks=needs_new_torch)])
def test_remove_clears_the_mark_and_moves_no_memory(is_mapped, tmp_path):
    layer, path = nn.Linear(512, 4096), tmp_path / "layer.safetensors"
    if is_mapped:
        safetensors.torch.save_file(layer.state_dict(), path)
        layer.load_state_dict(safetensors.torch.load_file(path), assign=True)
    storage = layer.weight.untyped_storage()
    assert in_8_bits(attn8.apply(layer, linear=True), X[:1]) == [""]
    assert mapped_bytes(path) < storage.nbytes() / 3
    layer.weight.data[5] = 7
    layer(X)
    address = storage_address(layer.weight)
    assert not is_unwritten(attn8.remove(layer).weight)
    assert (storage.data_ptr(), "resize_" in vars(storage)) == (address, False)
    assert (layer.weight[5] == 7).all()


def test_a_storage_may_be_freed_and_filled_again():
    layer = attn8.apply(nn.Linear(512, 512, bias=False), linear=True)
    layer(X)
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        layer(X)
    layer.weight.untyped_storage().resize_(4 * 512 * 512)
    layer.weight.copy_(new := torch.randn(512, 512))
    assert relative_error(layer(X), X @ new.T) < 0.02


@pytest.mark.parametrize("then", [lambda layer: layer(X), attn8.remove], ids=["call", "remove"])
def test_a_weight_that_has_grown_in_place_is_repaired(then):
    layer = attn8.apply(nn.Linear(512, 512, bias=False).requires_grad_(False), linear=True)
    layer(X)
    layer.weight.resize_(600, 512)
    then(layer)
    layer.weight.copy_(new := torch.randn(600, 512))
    assert relative_error(layer(X), X @ new.T) < 0.02


class Casting(nn.Linear):
    def forward(self, x):
        return 2 * nn.functional.linear(x, self.weight.to(x.dtype), self.bias)


class Multiplying(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Normalising(nn.Linear):
    def forward(self, x):
        return x @ nn.functional.normalize(self.weight).T


@pytest.mark.parametrize("how", [lambda x: attn8.apply(x, linear=True), attn8.convert])
@pytest.mark.parametrize("kind", [Casting, Multiplying, Normalising])
def test_a_linear_layer_with_a_forward_of_its_own(kind, how):
    model = nn.Sequential(kind(512, 512))
    want = model(X)
    with idle_warnings() as said:
        assert relative_error(how(model)(X), want) < 0.02
    assert attn8.stats(model).linear == (kind is not Normalising)
    assert any("Normalising uses its weights" in x for x in said) == (kind is Normalising)


@pytest.mark.parametrize("how", [lambda x: attn8.apply(x, linear=True), attn8.convert])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts(kind, implementation, how):
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=9, hidden_size=512, intermediate_size=512, num_hidden_layers=1, head_dim=8,
        num_attention_heads=8, num_local_experts=3, num_experts_per_tok=2, pad_token_id=0,
    )  # fmt: skip
    model = transformers.AutoModel.from_config(config, experts_implementation=implementation)
    block = model.eval().layers[0].mlp
    want = block(X[None])[0]
    assert 0.005 < relative_error(how(block)(X[None])[0], want) < 0.04
    stats = attn8.stats(block)
    assert (stats.linear, sum(stats.float_weights.values()) < 0.01) == (6, True)


@pytest.mark.parametrize("shape", [(), (1,), (1, 512), (40, 1)])
def test_any_bias_that_torch_takes(shape):
    layer = nn.Linear(512, 512)
    layer.bias = nn.Parameter(torch.randn(shape))
    want = layer(X)
    assert 0 < relative_error(attn8.apply(layer, linear=True)(X), want) < 0.02


def test_stats_say_what_stayed_float_and_why():
    sizes = {"up": 256, "skipped": 128, "router": 64, "classifier": 64}
    model = nn.ModuleDict({name: nn.Linear(512, size) for name, size in sizes.items()})
    stats = attn8.stats(attn8.apply(model, linear=True, skip="skipped"))
    assert stats.float_weights == {"skipped": 0.25, "a router": 0.125, "a task's head": 0.125}
    assert "50.0% of the weights stayed float" in str(stats)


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
    before, model = len(mirror._mirrors), attn8.apply(mlp(), linear=True)
    model(X)
    assert len(mirror._mirrors) == before + 2
    del model
    assert len(mirror._mirrors) == before


def with_gradients(model):
    with torch.enable_grad():
        return model(X)


@pytest.mark.parametrize(
    ("cause", "run"),
    [
        ("gradients", with_gradients),
        ("can write", lambda model: model.share_memory()(X[:4])),
        ("float64", lambda model: model.double()(X.double())),
        ("on meta", lambda model: model.to("meta")(X.to("meta")).new_zeros(1, device="cpu")),
        pytest.param(
            "jit.trace",
            lambda model: torch.jit.trace(model, X, check_trace=False)(X),
            marks=needs_jit_trace,
        ),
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
    from attn8.lab.measure.samples import default_text

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(default_text()[:3000], return_tensors="pt").input_ids[:, :512]
    want = model(tokens, labels=tokens).loss
    assert abs(attn8.apply(model, linear=True)(tokens, labels=tokens).loss - want) < 0.015
    assert attn8.stats(model).linear == layers


@pytest.mark.parametrize("how", [attn8.convert, lambda x: attn8.apply(x, linear=True)])
def test_a_patch_of_torchs_linear_function_takes_effect(how, monkeypatch):
    plain, stock = mlp(), nn.functional.linear
    model = how(copy.deepcopy(plain))
    before = model(X)
    monkeypatch.setattr(nn.functional, "linear", lambda *args: stock(*args) / 2)
    assert relative_error(model(X), plain(X)) < 0.03 < 0.3 < relative_error(model(X), before)


@torch.no_grad()
def test_the_pixels_of_an_image_give_the_bits_of_dense_tokens():
    layer, x = attn8.convert(torch.nn.Linear(70, 64), backend="cpu"), torch.randn(2, 70, 37).mT
    assert torch.equal(layer(x), layer(x.contiguous()))

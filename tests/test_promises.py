"""Programs and files of each release keep working."""

import importlib
import inspect
import io
import json
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
import transformers

import attn8
import attn8.integrations.transformers
import tabular
from attn8.numerics.metrics import relative_error

DATA = Path(__file__).with_name("data")
RELEASED = json.loads((DATA / "interface-v1.json").read_text())


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_call_still_binds(name):
    """The file has each public callable's parameters: name, kind and default."""
    module, path = name.split(":")
    target = importlib.import_module(module)
    for step in path.split("."):
        target = getattr(target, step)
    now = [
        [x.name, x.kind.name, repr(x.default)]
        for x in inspect.signature(target).parameters.values()
    ]
    positional = [x for x in RELEASED[name] if "POSITIONAL" in x[1]]
    assert now[: len(positional)] == positional
    assert [x for x in RELEASED[name] if x not in now] == []
    added = [x for x in now if x not in RELEASED[name]]
    assert all(x[2] != repr(inspect.Parameter.empty) or "VAR" in x[1] for x in added)


@pytest.mark.parametrize("path", sorted(DATA.glob("pickles-v*.pt")), ids=lambda path: path.stem)
@pytest.mark.parametrize("again", [False, True])
@torch.no_grad()
def test_stored_models_plans_and_caches_open_whole(path, again):
    stored = torch.load(path, weights_only=False)
    if again:
        torch.save(stored, file := io.BytesIO())
        stored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model = stored["model"]
    with attn8.record() as calls:
        assert relative_error(model(stored["input"]), stored["output"]) < 1e-3
    assert [(x.module, x.precision) for x in calls] == [
        ("layers.0.self_attn", "int16"),
        ("layers.1.self_attn", "exact"),
    ]
    assert attn8.stats(model).low_precision == 1
    assert str(stored["calls"]).count("self_attn") == 2
    assert relative_error(stored["cache"].attend(stored["query"]), stored["attended"]) < 0.02
    assert "a" in stored["plan"].precisions
    assert not any("forward" in vars(module) for module in attn8.remove(model).modules())
    assert b"attn8" not in pickle.dumps(model)


def test_a_pickled_model_names_nothing_of_attn8_but_its_loader():
    layer = torch.nn.TransformerEncoderLayer(64, 2, 64)
    stream = pickle.dumps(attn8.apply(layer, linear=True, skip="linear1"), protocol=2)
    names = {x for op, x, _ in pickletools.genops(stream) if op.name == "GLOBAL"}
    assert {name for name in names if "attn8" in name} == {"attn8.stored load"}


def test_state_of_a_later_release_is_refused():
    with pytest.raises(ValueError, match="upgrade attn8"):
        attn8.stored.load({"kind": "patch", "version": 99})


@torch.no_grad()
def test_a_stored_model_keeps_its_8_bit_linear_layers():
    model, x, output = torch.load(DATA / "pickles-v2.pt", weights_only=False)["linear"]
    assert relative_error(model(x), output) < 0.03
    assert attn8.stats(model).linear == 1


@torch.no_grad()
def test_a_stored_model_keeps_following_its_written_out_attention():
    model, x, output = torch.load(DATA / "pickles-v3.pt", weights_only=False)["written"]
    assert relative_error(model(x), output) < 0.03
    assert attn8.stats(model).low_precision == 1


@torch.no_grad()
def test_a_stored_model_keeps_what_it_skips():
    model, x = torch.load(DATA / "pickles-v4.pt", weights_only=False)["skipping"]
    model[0] = torch.nn.Linear(64, 64)
    with attn8.record() as calls:
        model(x)
    assert [call.module for call in calls] == ["1"]


@torch.no_grad()
def test_a_stored_8_bit_checkpoint_opens():
    folder = DATA / "checkpoint-v1"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids, logits, weights = torch.load(folder / "expected.pt")
    for name, weight in weights.items():
        assert relative_error(model.get_parameter(name) + 0, weight.float()) < 0.02
    assert relative_error(model(ids).logits, logits) < 0.03
    assert attn8.stats(model).linear == 5


@torch.no_grad()
def test_a_stored_weight_in_4_bits_opens():
    layer, values = torch.load(DATA / "weights-4-bits-v2.pt", weights_only=False)
    assert (layer.weight.bits, relative_error(layer.weight + 0, values) < 1e-5) == (4, True)
    assert relative_error(layer(values), values @ values.T) < 0.02


@torch.no_grad()
def test_a_stored_convolution_opens():
    model, x, out = torch.load(DATA / "convolutions-v2.pt", weights_only=False)
    assert (model[0].weight.form.filters, relative_error(model(x), out) < 0.02) == (20, True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_stored_estimator_keeps_its_options(tmp_path):
    estimator = pickle.loads((DATA / "estimator-v1.pickle").read_bytes())
    estimator.model_path = tabular.tabicl(tmp_path, tabular.TINY["tabicl"]).model_path
    estimator.fit(*tabular.table(300, 4))
    with attn8.record() as calls:
        estimator.predict(tabular.table(40, 4)[0])
    ran = {(x.module.partition(".")[0], x.precision) for x in calls if x.backend == "cpu"}
    assert ran == {("col_embedder", "int16"), ("icl_predictor", "int16")}


@pytest.mark.parametrize(
    "path", sorted(DATA.glob("transformers-cache-v*.pt")), ids=lambda x: x.stem
)
def test_a_stored_transformers_cache_opens_and_goes_on(path):
    stored = torch.load(path, weights_only=False)
    cache, key, value = stored["cache"], stored["key"], stored["value"]
    for got, want in zip(cache.update(key, value, 0), (key, value), strict=True):
        assert relative_error(got + 0, want.repeat(1, 1, 2, 1)) < 0.01
    cache.update(key, value, 1)
    assert [cache.get_seq_length(layer) for layer in (0, 1)] == [180, 90]

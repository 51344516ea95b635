import json
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import attn8
from attn8.hosts.calibrate import plan_from
from models import Stack, needs_tuned_kernel

X = torch.randn(1, 200, 64, generator=torch.Generator().manual_seed(0))
STORED = Path(__file__).parents[1] / "data" / "plan-v1.json"


@torch.no_grad()
def test_calibration_measures_each_layer_and_leaves_the_model_as_it_was():
    model = attn8.apply(Stack(1.0, 60.0), precision="int16", backend="cpu", skip="layers.0")
    before = model(X)
    plan = attn8.calibrate(model, lambda m: m(X), budget=0.01, backend="cpu")
    mild, sharp = (
        {p: figures["error"] for p, figures in layer.items()}
        for layer in plan.measurements.values()
    )
    assert mild["int16"] < mild["int8"] < sharp["int8"]
    assert all(plan.measurements[name][p]["error"] <= 0.01 for name, p in plan.precisions.items())
    assert torch.equal(model(X), before)
    assert set(attn8.calibrate(model, lambda: model(X), budget=0).precisions.values()) == {"exact"}


@pytest.mark.parametrize(
    ("budget", "want"), [(0.1, "int8"), (0.02, "auto"), (0.005, "int16"), (1e-5, "exact")]
)
def test_the_fastest_precision_within_budget_wins(budget, want):
    figures = {"exact": (0, 9), "auto": (0.01, 4), "int8": (0.07, 3), "int16": (0.001, 6)}
    layer = {p: {"error": error, "seconds": seconds} for p, (error, seconds) in figures.items()}
    assert plan_from(Stack(), {"layers.0": layer}, budget).precisions == {
        "layers.0": want,
        "layers.1": "exact",
    }


def test_a_run_without_attention_is_refused():
    with pytest.raises(ValueError, match="met no attention"):
        attn8.calibrate(Stack(), lambda: None)


@torch.no_grad()
def test_version_1_opens_applies_and_saves_whole(tmp_path):
    model = attn8.apply(Stack(), plan=STORED, backend="cpu")
    with attn8.record() as calls:
        model(X)
    assert [call.precision for call in calls] == ["int8", "exact"]
    attn8.Plan.load(STORED).save(tmp_path / "plan.json")
    migrated = json.loads(STORED.read_text()) | {"version": 3, "tolerances": {}, "weights": {}}
    assert json.loads((tmp_path / "plan.json").read_text()) == migrated


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows_opens(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert attn8.Plan.load(tmp_path / "plan.json") == attn8.Plan.load(STORED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 4', "upgrade"),
        ('"layers.0": "int8"', '"layers.0": "int4"', "int4"),
        ('"layers.0": "int8"', '"layers.1": "int8"', "twice"),
        ('"budget"', '"budgte"', "budgte"),
        ("{", "", "not valid JSON"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, old, new, message):
    (tmp_path / "plan.json").write_text(STORED.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=message):
        attn8.Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("layers", "message"), [(1, "not in the model: 'layers.1'"), (3, "not in the plan: 'layers.2'")]
)
def test_a_plan_that_does_not_fit_names_the_difference(layers, message):
    with pytest.raises(ValueError, match=message):
        attn8.apply(Stack(*[1.0] * layers), plan=STORED)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("disk full")

    (tmp_path / "plan.json").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="disk full"):
        attn8.Plan.load(STORED).save(tmp_path / "plan.json")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_precisions_are_read_in_any_letter_case(tmp_path):
    (tmp_path / "plan.json").write_text(STORED.read_text().replace('0": "int8"', '0": "INT8"'))
    assert attn8.Plan.load(tmp_path / "plan.json") == attn8.Plan.load(STORED)


@needs_tuned_kernel
@torch.no_grad()
def test_a_short_example_pins_no_layer_to_exact_and_hides_no_error():
    model = nn.Sequential(nn.Linear(64, 64), Stack())
    plan = attn8.calibrate(model, lambda m: m(X[:, :12]), linear=True)
    assert set(plan.precisions.values()) == {"auto"}
    attn8.apply(model, plan=plan)(X.repeat(1, 5, 1))
    assert attn8.stats(model).low_precision == 2
    tight = attn8.calibrate(model, lambda m: m(X[:, :12]), budget=0.001)
    assert set(tight.precisions.values()) == {"int16"}


@needs_tuned_kernel
def test_short_calls_beside_a_long_one_do_not_count():
    model, long = Stack(), X.repeat(1, 5, 1)
    plans = [
        attn8.calibrate(model, lambda xs=xs: [model(x) for x in xs])
        for xs in ([long], [30 * X[:, :2], long, 30 * X[:, :2]])
    ]
    alone, mixed = (plan.measurements["layers.0"]["int8"]["error"] for plan in plans)
    assert alone == mixed


class Adapted(nn.Module):
    """Laid out as PEFT's LoRA layer is."""

    def __init__(self, layer):
        super().__init__()
        self.base_layer = layer
        self.lora_A = nn.ModuleDict({"default": nn.Linear(64, 192)})

    def forward(self, x):
        return self.base_layer(x)


def wrapped(stack):
    for layer in stack.layers:
        layer.project = Adapted(layer.project)
    return nn.Sequential(nn.Sequential(nn.Identity(), stack), nn.Linear(64, 64))


@pytest.mark.parametrize("calibrated_inside", [False, True])
@torch.no_grad()
def test_a_plan_fits_the_same_model_inside_a_wrapper(calibrated_inside):
    bare, other = Stack(), Stack()
    other.load_state_dict(bare.state_dict())
    first, second = (bare, wrapped(other))[:: -1 if calibrated_inside else 1]
    plan = attn8.calibrate(first, lambda m: m(X), linear=True)
    if calibrated_inside:
        del plan.precisions["1"]  # The wrapper's own.
    plan.precisions[next(x for x in plan.precisions if x.endswith("layers.1"))] = "int16"
    with warnings.catch_warnings(action="error"), attn8.record() as calls:
        attn8.apply(second, plan=plan, backend="cpu")(X)
    assert [(x.kind, x.precision) for x in calls] == [
        *[("linear", "auto"), ("attention", "auto")],
        *[("linear", "auto"), ("attention", "int16")],
    ]


def test_a_plan_for_one_tower_does_not_fit_two():
    with pytest.raises(ValueError, match=r"not in the plan: '1\.layers\.0'"):
        attn8.apply(nn.Sequential(Stack(), Stack()), plan=STORED)


def test_other_weights_get_a_warning_and_another_dtype_none(tmp_path):
    model = Stack()
    attn8.calibrate(model, lambda m: m(X)).save(tmp_path / "plan.json")
    with warnings.catch_warnings(action="error"):
        attn8.apply(model.bfloat16(), plan=tmp_path / "plan.json")
    for path in (tmp_path / "plan.json", STORED.with_name("plan-v3.json")):
        with pytest.warns(UserWarning, match="other weights"):
            attn8.apply(Stack(), plan=path)

import json
from pathlib import Path

import pytest
import torch

import attn8
from attn8.hosts.calibrate import plan_from
from models import Stack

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
    migrated = json.loads(STORED.read_text()) | {"version": 2, "tolerances": {}}
    assert json.loads((tmp_path / "plan.json").read_text()) == migrated


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows_opens(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert attn8.Plan.load(tmp_path / "plan.json") == attn8.Plan.load(STORED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "upgrade"),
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

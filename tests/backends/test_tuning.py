import json

import pytest
import torch

import attn8
from attn8.backends import tuning
from attn8.backends.cpu import machine
from attn8.backends.cpu.backend import SCHEDULES
from attn8.lab.bench import tune
from attn8.lab.measure.statistics import Ratio
from commands import attn8_command
from oracle import inputs

CPU = torch.device("cpu")
VERSION_1 = """{"format": "attn8-tuning", "version": 1, "hardware": "HARDWARE", "classes":
  {"2,1,1024,1024,64,64 float32 auto": {"schedule": [4, 4, 2], "faster": "exact"}}}"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN8_CACHE_DIR", str(tmp_path))
    tuning.load.cache_clear()
    yield tuning.path_for(CPU, machine.selected())
    tuning.load.cache_clear()


def fallback(length):
    with attn8.record() as calls:
        attn8.attention(*inputs(length, length))
    return calls[0].fallback or ""


def test_no_schedule_changes_a_byte(isa):
    tensors, outs = inputs(600, 700, 32, heads=3), []
    for schedule in SCHEDULES:
        with tuning.trying({"schedule": list(schedule)}):
            outs.append(attn8.attention(*tensors, is_causal=True, backend="cpu"))
    assert all(torch.equal(out, outs[0]) for out in outs)


def test_version_1_steers_its_class_and_no_other(file):
    file.write_text(VERSION_1.replace("HARDWARE", tuning._hardware(CPU, machine.selected())))
    assert "attn8 tune" in fallback(1500)
    assert "attn8 tune" not in fallback(2048)


@pytest.mark.parametrize(
    ("old", "new"),
    [("HARDWARE", "another"), ("{", "["), ('"version": 1', '"version": 9'),
     ('"classes":', '"classes": 5, "x":'),
     ('[4, 4, 2], "faster": "exact"', '[-1, 1e99], "faster": []')],
)  # fmt: skip
def test_a_stale_or_damaged_file_breaks_no_call(file, old, new):
    file.write_text(
        VERSION_1.replace(old, new).replace("HARDWARE", tuning._hardware(CPU, machine.selected()))
    )
    assert "attn8 tune" not in fallback(1024)


@pytest.mark.parametrize(
    ("ratio", "adopted"), [(Ratio(1.2, 0.9, 1.5), []), (Ratio(2, 1.5, 3), ["schedule", "faster"])]
)
def test_only_a_clear_gain_is_adopted(file, monkeypatch, ratio, adopted):
    monkeypatch.setattr(tune, "_race", lambda *_: ratio)
    assert attn8_command("tune", "--shape", "1,2,64,64,16") == 0
    assert list(json.loads(file.read_text())["classes"]["2,1,64,64,16,16 float32 auto"]) == [
        *adopted,
        "over_exact",
    ]

"""What is timed once for a machine. The clock is a stand-in, since speed is no subject of tests."""

import itertools

import pytest
import torch
from torch import nn

import attn8
from attn8.backends import tuning
from attn8.backends.cpu import leads, machine, profit

FILE = torch.device("cpu"), "machine"


@pytest.fixture
def clock(tmp_path, monkeypatch, real_timing):
    """The seconds that the rival and the kernel take in turn, and a count of the timings."""
    if machine.selected() == "scalar":
        pytest.skip("the portable kernel never replaces torch")
    clock = {"rival": [2.0], "own": [1.0], "timings": 0}

    def alternate(arms, _):
        clock["timings"] += 1
        assert all(arm() is not None for arm in arms.values())
        return {x: [*itertools.islice(itertools.cycle(clock[x]), 3)] for x in ("rival", "own")}

    monkeypatch.setattr(leads, "alternate", alternate)
    monkeypatch.setattr(leads, "_stored_or_timed", real_timing)
    monkeypatch.setenv("ATTN8_CACHE_DIR", str(tmp_path))
    new_process()
    yield clock
    new_process()


def new_process():
    leads._known.clear()
    tuning.load.cache_clear()
    profit._why_slower.cache_clear()


def lead():
    return leads.of_linear(machine.selected(), torch.bfloat16, 1)


def test_a_lead_is_timed_once_for_a_machine_and_a_torch(clock, monkeypatch):
    assert (lead(), lead(), new_process(), lead(), clock["timings"]) == (2, 2, None, 2, 1)
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert (new_process(), lead(), clock["timings"]) == (None, 2, 2)
    assert (leads.forget(), lead(), clock["timings"]) == (None, 2, 3)


def test_a_timing_on_a_busy_machine_serves_only_its_process(clock):
    clock["own"] = [4.0, 9.0, 30.0]
    assert (lead(), lead(), clock["timings"]) == (0.5, 0.5, 1)
    clock["own"] = [1.0]
    assert (new_process(), lead()) == (None, 2)


@pytest.mark.parametrize("damage", ["text", "value", "folder"])
def test_nothing_about_the_file_breaks_a_call(clock, damage, monkeypatch):
    lead()
    path = tuning.path_for(*FILE)
    path.write_text("{" if damage == "text" else path.read_text().replace(": 2.0", ": NaN"))
    if damage == "folder":
        monkeypatch.setenv("ATTN8_CACHE_DIR", str(path / "below"))
    assert (new_process(), lead(), clock["timings"]) == (None, 2, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rival", "reason"), [(2.5, None), (0.8, profit.TORCH_IS_FASTER)])
@torch.no_grad()
def test_the_timing_decides_whether_a_long_call_runs_in_8_bits(clock, dtype, rival, reason):
    clock["rival"] = [rival]
    layer = attn8.apply(nn.Linear(256, 256, dtype=dtype), linear=True)
    with attn8.record() as calls:
        attn8.attention(*torch.randn(3, 1, 4, 1024, 64, dtype=dtype))
        layer(torch.randn(100, 256, dtype=dtype))
        layer(torch.randn(16, 256, dtype=dtype))  # It is bound by memory.
    assert [x.fallback for x in calls] == [reason, reason, None]


@pytest.mark.parametrize(("found", "chosen"), [(0.5, "older"), (0.95, "newer"), (3, "newer")])
def test_the_newest_instruction_set_gives_way_if_it_is_clearly_slower(found, chosen, monkeypatch):
    monkeypatch.setattr(machine, "runnable", lambda: ("scalar", "oldest", "older", "newer"))
    monkeypatch.setattr(machine, "self_check", lambda _: None)
    monkeypatch.setattr(leads, "of_instruction_set", lambda *x: {("newer", "older"): found}[x])
    assert machine._fastest.__wrapped__() == chosen


def test_two_instruction_sets_can_be_timed(clock):
    assert leads.of_instruction_set(machine.selected(), machine.runnable()[1]) == 2

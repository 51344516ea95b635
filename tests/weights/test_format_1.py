"""Weights that a release stored with a step for each slice."""

import io
from pathlib import Path

import pytest
import torch
from torch import nn

import attn8
from attn8.numerics.metrics import relative_error
from attn8.spec.dtypes import DTYPE_NUMBERS
from attn8.weights import coding
from attn8.weights.coded import CodedWeight

FLOAT32 = DTYPE_NUMBERS[torch.float32]
KINDS = ("plain", "transposed", "centred", "experts")


@pytest.fixture
def stored():
    with torch.no_grad():
        yield torch.load(Path(__file__).parents[1] / "data" / "weights-v1.pt", weights_only=False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["pickle", "state dict", "program", "without kernels"])
def test_each_row_keeps_its_values_within_one_rounding(stored, kind, way, monkeypatch):
    weight, codes, form, values = stored["weights"][kind].values()
    if way == "without kernels":
        monkeypatch.setattr(coding, "NO_KERNELS", "they were not built")
    if way == "program":
        got = torch.ops.attn8.decode(codes, form, FLOAT32, None)
    else:
        got = (weight if way == "pickle" else CodedWeight.stored(codes, values, kind)).decoded()
    axis, spread = -1 - (kind == "transposed"), values - 3 * (kind == "centred")
    assert ((got - values).norm(dim=axis) <= 0.01 * spread.norm(dim=axis)).all()


def test_a_model_and_its_state_dict_give_their_output(stored):
    again = attn8.convert(nn.Sequential(nn.Linear(100, 128), nn.GELU(), nn.Linear(128, 100)))
    again.load_state_dict(stored["state"])
    for model in (stored["model"], again):
        assert relative_error(model(stored["input"]), stored["output"]) < 0.025
        assert attn8.stats(model).linear == 2


def test_a_pickle_opens_whose_bytes_come_after_it(stored):
    weight = torch.load(io.BytesIO(stored["without_zip"]), weights_only=False)
    assert relative_error(weight + 0, stored["weights"]["plain"]["values"]) < 0.01


def test_a_view_still_shares_its_weights_codes(stored):
    stored["weights"]["plain"]["weight"].zero_()
    assert not stored["view"].any()


def test_an_exported_program_is_upgraded_once_and_again_after_a_write(stored, monkeypatch):
    _, codes, form, values = stored["weights"]["experts"].values()
    codes, x, encode, coded = codes.view(2, -1), torch.randn(3, 64), coding.encode_matrix, []
    own = codes[0].clone()
    monkeypatch.setattr(coding, "encode_matrix", lambda *args: coded.append(encode(*args)))
    for expert, count in ((0, 1), (0, 1), (1, 2)):
        own.copy_(codes[expert])
        got = torch.ops.attn8.coded_linear(x, own, None, form, FLOAT32, "auto", None, None)
        assert (relative_error(got, x @ values[expert].T) < 0.02, len(coded)) == (True, count)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x[:-4], "truncated"),
        (lambda x: x.index_fill(0, torch.tensor(len(x) - 1), 200), "damaged"),
        (lambda x: x.index_fill(0, torch.arange(len(x) - 2000, len(x)), 0), "damaged"),
        (lambda x: x.index_fill(0, torch.arange(64, 68), 255), "damaged"),
    ],
)
def test_damage_is_not_coded_again(stored, damage, message):
    _, codes, _, values = stored["weights"]["plain"].values()
    with pytest.raises(ValueError, match=f"^up .*{message}"):
        CodedWeight.stored(damage(codes), values, "up")

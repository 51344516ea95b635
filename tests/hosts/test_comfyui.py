"""The node, called as comfy/ldm/modules/attention.py's wrap_attn calls an override."""

import copy
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attn8
from models import needs_tuned_kernel
from oracle import attention64, clustered, head_error, inputs

REPOSITORY = Path(__file__).parents[2]


class Patcher:
    def __init__(self):
        self.model_options = {"transformer_options": {"patches": {}}}

    def clone(self):
        return copy.deepcopy(self)


@pytest.fixture
def precision():
    return "int16"


@pytest.fixture
def optional():
    return {}


@pytest.fixture
def optimized_attention(precision, optional):
    exported = runpy.run_path(str(REPOSITORY / "__init__.py"))
    ((name, node),) = exported["NODE_CLASS_MAPPINGS"].items()
    assert exported["NODE_DISPLAY_NAME_MAPPINGS"][name] == "attn8 attention"
    assert "int16" in node.INPUT_TYPES()["required"]["precision"][0]
    model = Patcher()
    (patched,) = getattr(node(), node.FUNCTION)(model=model, precision=precision, **optional)
    assert set(optional) <= set(node.INPUT_TYPES()["optional"])
    assert model.model_options == Patcher().model_options
    options = patched.model_options["transformer_options"]

    def call(*args, **kwargs):
        kwargs |= {"transformer_options": options, "_inside_attn_wrapper": True}
        return options["optimized_attention_override"](lambda *a, **k: (a, k), *args, **kwargs)

    return call


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
def test_layouts_masks_scale_and_groups(optimized_attention, skip_reshape, skip_output_reshape):
    tensors, mask = inputs(heads=4, key_heads=2, batch=4), torch.randn(4, 96, 160)
    given = tensors if skip_reshape else [x.transpose(1, 2).flatten(2) for x in tensors]
    with attn8.record() as calls:
        out = optimized_attention(
            *given, 4, mask, skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape,
            scale=0.2, enable_gqa=True,
        )  # fmt: skip
    want = attention64(*tensors, mask[:, None], scale=0.2, enable_gqa=True)[0]
    assert len(calls) == 1
    assert head_error(out, want if skip_output_reshape else want.transpose(1, 2).flatten(2)) < 0.006


@needs_tuned_kernel
@pytest.mark.parametrize("precision", ["auto", "int8", "fp8", "exact"])
def test_the_chosen_precision_runs(optimized_attention, precision):
    q, k, v = inputs(1024, 1024)
    q[:, 0] *= 16  # Here auto differs from int8.
    out = optimized_attention(q, k, v, 2, skip_reshape=True, skip_output_reshape=True)
    assert torch.equal(out, attn8.attention(q, k, v, precision=precision, backend="cpu"))


@needs_tuned_kernel
@pytest.mark.parametrize("optional", [{"tolerance": 0.0}, {"tolerance": 0.03}])
def test_a_tolerance_of_zero_stands_for_none(optimized_attention, optional):
    with attn8.record() as calls:
        optimized_attention(*clustered(heads=4), 4, skip_reshape=True)
    assert (calls[0].density < 0.5) == bool(optional["tolerance"])


@pytest.mark.parametrize(
    "extra", [{"low_precision_attention": False}, {"attn_precision": torch.float32}, {"new": 1}]
)
def test_declines_with_everything_received(optimized_attention, extra):
    args, kwargs = optimized_attention("q", "k", "v", heads=2, **extra)
    assert args == ("q", "k", "v")
    assert set(kwargs) == {"heads", "transformer_options", "_inside_attn_wrapper", *extra}


def test_a_clone_named_attn8_does_not_shadow_the_package(tmp_path):
    (tmp_path / "attn8").mkdir()
    (tmp_path / "attn8" / "__init__.py").write_text((REPOSITORY / "__init__.py").read_text())
    script = "import attn8; print(attn8.attention.__name__)"
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
        == "attention\n"
    )

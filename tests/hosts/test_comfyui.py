"""The node, called as comfy/ldm/modules/attention.py's wrap_attn calls an override."""

import copy
import runpy
import subprocess
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import attn8
from attn8.hosts.comfyui import Attn8Attention
from attn8.hosts.comfyui.override import ATTENTION_MODULE, OVERRIDE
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


@needs_tuned_kernel
@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
def test_layouts_masks_scale_and_groups(optimized_attention, skip_reshape, skip_output_reshape):
    tensors, mask = inputs(900, 1100, heads=4, key_heads=2, batch=4), torch.randn(4, 900, 1100)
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
@pytest.mark.parametrize("precision", ["auto", "int8", "fp8"])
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


@pytest.mark.filterwarnings("ignore:attn8 is idle")
@pytest.mark.parametrize(
    "extra", [{"low_precision_attention": False}, {"attn_precision": torch.float32}, {"new": 1}]
)
def test_declines_with_everything_received(optimized_attention, extra):
    args, kwargs = optimized_attention("q", "k", "v", heads=2, **extra)
    assert args == ("q", "k", "v")
    assert set(kwargs) == {"heads", "transformer_options", "_inside_attn_wrapper", *extra}


@pytest.mark.parametrize(("precision", "tokens"), [("auto", 20), ("auto", 200), ("exact", 1024)])
def test_a_call_that_no_kernel_takes_goes_to_comfyui(optimized_attention, tokens):
    tensors = inputs(tokens, tokens)
    args, _ = optimized_attention(*tensors, 2, skip_reshape=True)
    assert args[0] is tensors[0]


def options_after_the_node(earlier=None):
    model = Patcher()
    if earlier:
        model.model_options["transformer_options"][OVERRIDE] = earlier
    for precision in ("exact", "fp8"):  # The last node counts. It takes calls of any size.
        (model,) = Attn8Attention().patch(model, precision)
    return model.model_options["transformer_options"]


def test_an_earlier_override_runs_with_attn8_as_its_backend():
    override = options_after_the_node(lambda own, *a, **k: 2 * own(*a, **k))[OVERRIDE]
    tensors, layout = inputs(), {"skip_reshape": True, "skip_output_reshape": True}
    want = 2 * attn8.attention(*tensors, precision="fp8")
    assert torch.equal(override(None, *tensors, 2, **layout), want)
    assert override(lambda *a, **k: "own", *tensors, 2, low_precision_attention=False) == "ownown"
    assert not hasattr(override, "container_function")


@pytest.fixture
def comfy(monkeypatch):
    """Stands for ComfyUI's attention module."""

    def optimized_attention(*args, **kwargs):
        override = kwargs.get("transformer_options", {}).get(OVERRIDE)
        return override(None, *args, **kwargs) if override else "own"

    optimized_attention.container_function = None
    module = types.ModuleType(ATTENTION_MODULE)
    module.optimized_attention = optimized_attention
    monkeypatch.setitem(sys.modules, ATTENTION_MODULE, module)
    return module


class Container(list):
    take = list.pop

    def peek(self):
        return self[0]


def test_containers_are_emptied_before_attention_unless_it_is_declined(comfy, monkeypatch):
    consume = options_after_the_node()[OVERRIDE].container_function
    containers = [Container([x.clone()]) for x in inputs()]
    want = attn8.attention(*(x[0] for x in containers), precision="fp8").transpose(1, 2).flatten(2)
    assert consume(*containers, 2, skip_reshape=True, attn_precision=torch.float32) == "own"
    references, run = [weakref.ref(x[0]) for x in containers], attn8.Prepared.run
    monkeypatch.setattr(
        attn8.Prepared, "run", lambda self: run(self) * all(x() is None for x in references)
    )
    assert torch.equal(consume(*containers, 2, skip_reshape=True), want)


def apply_model(forward):
    options = options_after_the_node()
    forward.class_obj = types.SimpleNamespace(diffusion_model=torch.nn.Identity())
    (wrapper,) = options["wrappers"]["apply_model"]["attn8"]
    return wrapper(forward, "x", "t", None, None, None, options)


@pytest.mark.filterwarnings("error:attn8")
def test_a_model_that_passes_no_options_is_reached_in_its_own_thread_alone(comfy):
    own = comfy.optimized_attention

    def forward(*_):
        with ThreadPoolExecutor() as pool:
            assert pool.submit(comfy.optimized_attention).result() == "own"
        return comfy.optimized_attention(*inputs(), 2, skip_reshape=True)

    assert torch.is_tensor(apply_model(forward))
    with pytest.raises(ZeroDivisionError):
        apply_model(lambda *_: 1 / 0)
    assert comfy.optimized_attention is own


def test_a_model_that_offers_no_attention_is_warned_of(comfy):
    with pytest.warns(UserWarning, match="no attention reached it"):
        assert apply_model(lambda *_: "out") == "out"


@pytest.mark.parametrize(
    ("version", "installs"), [("2.7.1+cu128", False), (None, False), ("2.10.0a0+rocm", True)]
)
def test_installing_never_hands_torch_to_pip(monkeypatch, version, installs):
    installer, commands = runpy.run_path(str(REPOSITORY / "install.py"))["main"], []
    found = {"torch": version, "typer": None}
    monkeypatch.setitem(installer.__globals__, "installed_version", lambda x: found.get(x, "1"))
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command[4:]))
    with nullcontext() if installs else pytest.raises(SystemExit, match=r"needs torch 2\.10"):
        installer()
    assert commands == [["typer"], ["--no-deps", str(REPOSITORY)]] * installs


def test_a_clone_named_attn8_does_not_shadow_the_package(tmp_path):
    (tmp_path / "attn8").mkdir()
    (tmp_path / "attn8" / "__init__.py").write_text((REPOSITORY / "__init__.py").read_text())
    script = "import attn8; print(attn8.attention.__name__)"
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
        == "attention\n"
    )

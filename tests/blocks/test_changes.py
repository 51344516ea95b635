"""Whatever is done to a fused block takes effect at the next call."""

import copy
import gc
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import attn8
from architectures import blocks
from attn8.blocks.passes.lower import Lowering
from attn8.hosts.patch import patch_of
from attn8.numerics.metrics import relative_error
from models import needs_tuned_kernel

pytestmark = needs_tuned_kernel

X = torch.randn(2, 6, 64, generator=torch.Generator().manual_seed(0))
GAIN, SEEN = 1.0, []


def squash(x):
    return functional.gelu(x) * GAIN


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.scale = nn.Linear(64, 192), nn.Linear(64, 64), 1.0

    def forward(self, x):
        heads = [y.unflatten(-1, (2, 32)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1)]
        out = functional.scaled_dot_product_attention(*heads, scale=self.scale)
        return self.out(out.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention, self.drop = nn.LayerNorm(64), Attention(), nn.Dropout(0.5)
        self.up, self.down = nn.Linear(64, 96), nn.Linear(96, 64)
        self.options = {"gain": 2.0}

    def forward(self, x):
        x = x + self.drop(self.attention(self.norm(x))) * self.options["gain"]
        return x + self.down(squash(self.up(x)))


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    """Tokens are not widened here, which would read the floats and hide stale codes."""
    monkeypatch.setattr("attn8.weights.decide._FEWEST_PRODUCTS", 0)
    with torch.no_grad():
        yield


def stack(last=Block):
    torch.manual_seed(0)
    return nn.Sequential(Block(), last()).eval()


def fused():
    model = attn8.apply(stack(), linear=True)
    model(X)
    assert attn8.stats(model).blocks == 2, attn8.stats(model)
    return model


def double(_, __, out):
    return out * 2


def adapt(block, _):
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=4, target_modules=["up"], init_lora_weights=False), block
    )


CHANGES = {
    "hook": lambda b, _: b.up.register_forward_hook(double),
    "pre-hook": lambda b, _: b.norm.register_forward_pre_hook(lambda _, x: x[0].flip(1)),
    "hook of the block": lambda b, _: b.register_forward_hook(double),
    "weight": lambda b, _: b.up.weight.mul_(3),
    "weight's data": lambda b, _: b.up.weight.data.mul_(3),
    "new data": lambda b, _: setattr(b.up.weight, "data", b.up.weight * 3),
    "new weight": lambda b, _: setattr(b.up, "weight", nn.Parameter(b.up.weight * 3)),
    "through NumPy": lambda b, _: b.up.weight.detach().numpy().__imul__(3),
    "bias": lambda b, _: b.up.bias.add_(1),
    "no bias": lambda b, _: setattr(b.down, "bias", None),
    "norm's weight": lambda b, _: b.norm.weight.data.mul_(0.3),
    "attribute": lambda b, _: setattr(b.attention, "scale", 0.01),
    "epsilon": lambda b, _: setattr(b.norm, "eps", 3.0),
    "item of an attribute": lambda b, _: b.options.update(gain=0.5),
    "child": lambda b, _: setattr(b, "norm", nn.Tanh()),
    "forward": lambda b, _: setattr(b.attention, "forward", torch.sin),
    "class's forward": lambda _, patch: patch.setattr(Attention, "forward", lambda _, x: x),
    "global": lambda _, patch: patch.setattr(sys.modules[__name__], "GAIN", 0.2),
    "torch's function": lambda _, patch: patch.setattr(functional, "gelu", torch.tanh),
    "adapter": adapt,
    "training": lambda b, _: b.train(),
}


@pytest.mark.filterwarnings("ignore:attn8 is idle")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change, monkeypatch):
    model, plain, outputs = fused(), stack(), []
    before = plain(X)
    for each in (model, plain):
        torch.manual_seed(1)
        CHANGES[change](each[1], monkeypatch)
        outputs.append(each(X))
    assert relative_error(*outputs) < 0.02 < 0.04 < relative_error(outputs[1], before)


def test_a_global_hook_sees_every_part_and_fusing_resumes():
    model, seen = fused(), []
    with nn.modules.module.register_module_forward_hook(lambda x, *_: seen.append(x)):
        model(X)
    model(X)
    assert {*seen} == {*model.modules()}
    assert (attn8.stats(model).blocks, attn8.stats(model).unfused) == (4, {"it has a hook": 2})


@pytest.mark.filterwarnings("ignore:attn8 is idle")
def test_autocast_and_gradients_run_the_blocks_own_code():
    model = fused()
    with torch.autocast("cpu"):
        model(X)
    with torch.enable_grad():
        model(X).sum().backward()
    assert attn8.stats(model).blocks == 2
    assert all(x.grad is not None for x in model.parameters())


def test_a_skipped_layer_stays_exact():
    model = attn8.apply(stack(), linear=True, skip="1.up")
    with attn8.record() as calls:
        model(X)
    assert {"0.up", "1.down"} <= {x.module for x in calls if x.backend == "cpu"} - {"1.up"}
    assert "1.up" not in {x.module for x in calls if x.backend == "cpu"}
    assert attn8.stats(model).blocks == 1


@pytest.mark.parametrize("tokens", [6, 40])
def test_a_record_lists_every_layer(tokens):
    model, x = fused(), torch.randn(2, tokens, 64)
    with attn8.record() as calls:
        model(x)
    with blocks.unfused(), attn8.record() as wanted:
        model(x)
    assert len(calls) == 10
    assert list(calls) == list(wanted)


class Appends(Block):
    def forward(self, x):
        SEEN.append(1)
        return super().forward(x)


class Keeps(Block):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


class Branches(Block):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -x


class Sums(Block):
    def forward(self, x):
        return super().forward(x).cumsum(1)


@pytest.mark.parametrize("kind", [Appends, Keeps, Branches, Sums])
def test_code_that_a_trace_would_miss_stays_unfused(kind):
    model, plain = attn8.apply(stack(kind), linear=True), stack(kind)
    SEEN.clear()
    for x in (X + 1, X - 1):
        assert relative_error(model(x), plain(x)) < 0.02
    stats = attn8.stats(model)
    assert (stats.blocks, sum(stats.unfused.values()), len(SEEN)) == (2, 2, 4 * (kind is Appends))


class BySize(Block):
    def forward(self, x):
        return super().forward(x) * (2.0 if x.shape[1] > 8 else 1.0)


def test_code_that_branches_on_a_size_is_traced_again():
    model, plain = attn8.apply(stack(BySize), linear=True), stack(BySize)
    for x in (torch.randn(2, tokens, 64) for tokens in (6, 7, 9, 1)):
        assert relative_error(model(x), plain(x)) < 0.02
    assert attn8.stats(model).blocks == 8


@pytest.mark.parametrize("zero", [None, "down.weight", "up.weight"])
def test_wrong_steps_are_never_used(monkeypatch, zero):
    def relu_for_gelu(self, node, x):
        return self._each("relu", node.shape, self._value(x))

    monkeypatch.setattr(Lowering, "_lower_gelu", relu_for_gelu, raising=False)
    model, plain = stack(), stack()
    for block in (*model, *plain) if zero else ():
        block.get_parameter(zero).zero_()
    assert relative_error(attn8.apply(model, linear=True)(X), plain(X)) < 0.02
    assert attn8.stats(model).unfused == {"its native steps disagreed with its own code": 2}


@pytest.mark.parametrize("part", ["norm", "attention", "attention.qkv", "drop"])
def test_a_hook_unfuses_only_its_block_and_only_for_as_long(part):
    model, seen = fused(), []
    with model[0].get_submodule(part).register_forward_hook(lambda *x: seen.append(x[2].shape)):
        model(X)
    assert (attn8.stats(model).blocks, attn8.stats(model).unfused) == (3, {"it has a hook": 1})
    model(X)
    assert (attn8.stats(model).blocks, [x[:2] for x in seen]) == (5, [(2, 6)])


def test_blocks_that_compute_alike_share_their_programs():
    (text,) = patch_of(fused()).installation.programs
    assert text.startswith("%0: float32[batch, tokens, 64] = input(0)\n")
    assert "float32[batch, 2, tokens, 32] = sdpa(" in text


@pytest.mark.filterwarnings("ignore:attn8 is idle")
def test_hidden_states_and_attentions_are_returned():
    config = transformers.BertConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2,
        vocab_size=20, attn_implementation="eager",
    )  # fmt: skip
    plain, ids = transformers.BertModel(config).eval(), torch.arange(8)[None]
    model = attn8.apply(copy.deepcopy(plain), linear=True)
    model(ids)
    for name in ("hidden_states", "attentions"):
        got, want = (torch.stack(x(ids, **{f"output_{name}": True})[name]) for x in (model, plain))
        assert relative_error(got, want) < 0.01
    before = attn8.stats(model).blocks
    model(ids)
    assert attn8.stats(model).blocks == before + 2


def test_threads_share_a_model():
    model, inputs = attn8.apply(stack(), linear=True), torch.randn(40, 1, 20, 64)
    inputs = [x[:, : 2 + index // 2] for index, x in enumerate(inputs)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.no_grad()(model), inputs))
    assert all(torch.equal(out, model(x)) for out, x in zip(outputs, inputs, strict=True))
    assert not attn8.stats(model).unfused


def test_threads_see_a_change_once_it_is_made():
    """Each has the model to itself in turn, while the others serve and capture."""
    model, plain, turn = attn8.apply(stack(), linear=True), stack(), threading.Lock()

    @torch.no_grad()
    def serve(number):
        model(torch.randn(1 + number % 3, 1 + number, 64))
        with turn:
            for each in (model, plain):
                each[1].options["gain"] = 1.0 + number % 3
                each[0].norm.weight.fill_(1.0 + number % 2)
                each[0].down.bias = nn.Parameter(torch.full((64,), number / 20))
            return relative_error(model(X), plain(X))

    with blocks.always_wide(), ThreadPoolExecutor(4) as pool:
        assert max(pool.map(serve, range(20))) < 1e-4
    assert not attn8.stats(model).unfused


def test_a_copy_runs_on_its_own_weights_and_a_deleted_model_is_freed():
    model = fused()
    copies, want = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], model(X)
    weight = weakref.ref(model[0].up.weight.zero_())
    gc.collect()
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
    assert all(torch.equal(x(X), want) and attn8.stats(x).blocks for x in copies)


def test_a_module_that_is_made_elsewhere_starts_no_search(monkeypatch):
    model = fused()
    nn.ModuleList(model)
    monkeypatch.setattr(nn.Module, "named_modules", pytest.fail)
    model(X)
    monkeypatch.undo()
    assert attn8.stats(model).blocks == 4


@pytest.mark.filterwarnings("ignore:attn8 is idle")
def test_a_coded_weight_of_another_dtype_raises_as_a_float_one_does():
    model = attn8.convert(stack())
    model(X)
    assert attn8.stats(model).blocks
    weight = model[1].up.weight
    weight.data = weight.data.double()
    with pytest.raises(RuntimeError, match="dtype"):
        model(X)

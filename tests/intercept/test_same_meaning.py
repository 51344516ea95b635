"""attn8 changes rounding and nothing else: not strides, not how tensors act, not torch's paths."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers.models.llama import modeling_llama

import attn8
from architectures.routes import always_int16
from attn8.hosts import torch_nn
from attn8.numerics.metrics import relative_error
from models import needs_tuned_kernel

pytestmark = [needs_tuned_kernel, pytest.mark.filterwarnings("ignore:attn8 is idle")]


@pytest.fixture(autouse=True)
def _every_call_pays():
    torch.compiler.reset()
    with always_int16(), torch.no_grad():
        yield


class Function(nn.Module):
    def __init__(self, equation=None):
        super().__init__()
        self.equation = equation

    def forward(self, q, k, v):
        if self.equation is None:
            return sdpa(q, k, v)
        return torch.einsum(self.equation, (q @ k.mT / 8).softmax(-1), v)


def check_strides(model, tensors, compiled):
    want = model(*tensors)
    attn8.apply(model)
    with attn8.record() as calls:
        got = (torch.compile(model, backend="aot_eager") if compiled else model)(*tensors)
    assert (got.stride(), calls[0].backend) == (want.stride(), "cpu")
    assert relative_error(got, want) < 0.002


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("result", ["bhid", "bihd", "bdhi", "ibhd"])
def test_einsum_keeps_its_strides(result, compiled):
    check_strides(Function(f"bhij,bhjd->{result}"), torch.randn(3, 2, 3, 90, 32), compiled)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("order", "value_width"),
    [
        ((0, 2, 1, 3), 32),
        ((0, 2, 1, 3), 16),
        ((2, 0, 1, 3), 32),
        ((1, 0, 2, 3), 32),
        ((1, 0, 2), 32),
    ],
)
def test_sdpa_keeps_its_strides(order, value_width, compiled):
    x = torch.empty_permuted((2, 3, 90, 32)[-len(order) :], order).normal_()
    check_strides(Function(), (x, x, x[..., :value_width]), compiled)


def stand_in_and_truth():
    model, x = nn.MultiheadAttention(64, 2, batch_first=True).eval(), torch.randn(2, 90, 64)
    truth, weights = model(x, x, x)[1], attn8.apply(model)(x, x, x)[1]
    assert (type(weights) is not torch.Tensor, weights.device, weights.is_cpu) == (1, x.device, 1)
    return weights, truth


def as_data(weights):
    kept = torch.zeros(1)
    kept.data = weights
    return kept


def as_capsule(weights):
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(weights))


@pytest.mark.parametrize(
    "use", [nn.Parameter, torch.from_dlpack, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_stand_in_behaves_as_a_tensor(use):
    weights, truth = stand_in_and_truth()
    torch.testing.assert_close(use(weights), truth)
    assert (type(weights), vars(weights)) == (torch.Tensor, {})


@pytest.mark.parametrize("use", [as_data, as_capsule])
def test_its_memory_is_refused_until_it_has_been_read(use):
    weights, truth = stand_in_and_truth()
    with pytest.raises((RuntimeError, BufferError)):
        use(weights)
    weights.sum()
    torch.testing.assert_close(use(weights), truth)


def test_threads_may_read_one_stand_in():
    with ThreadPoolExecutor(6) as pool:
        for _ in range(20):
            weights, truth = stand_in_and_truth()
            for got in pool.map(torch.clone, [weights] * 6):
                torch.testing.assert_close(got, truth)


def llama():
    config = transformers.LlamaConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2,
        vocab_size=50, initializer_range=0.2, attn_implementation="eager",
    )  # fmt: skip
    return transformers.LlamaModel(config).eval(), torch.randint(50, (1, 90))


def test_kept_weights_ignore_later_writes():
    (model, ids), kept = llama(), []
    model.layers[0].self_attn.register_forward_hook(lambda _, __, out: kept.append(out[1]))
    for each in (model, attn8.apply(copy.deepcopy(model))):
        cache = transformers.StaticCache(config=model.config, max_cache_len=90)
        each(ids, past_key_values=cache)
        cache.reset()
        each.train()
    assert attn8.stats(each).low_precision == 1
    torch.testing.assert_close(kept[1] + 0, kept[0])


EAGER = """
def make(limit):
    def eager(module, query, key, value, attention_mask, scaling, **kwargs):
        scores = torch.matmul(query, key.transpose(2, 3)) * scaling
        {}
        weights = torch.softmax(scores + attention_mask, dim=-1)
        return torch.matmul(weights, value).transpose(1, 2).contiguous(), weights
    return eager
"""


@pytest.mark.parametrize(
    "line",
    [
        'scores = scores * getattr(module, "gain", 1)',
        'scores = scores * (2 if hasattr(module, "gain") else 1)',
        "scores = scores * (2 if key.shape[2] > 3 ** 3 else 1)",
        "scores[..., 40:] = 0",
        "scores[..., limit:] = 0",
    ],
)
def test_an_eager_function_that_may_depend_on_more_runs_itself(monkeypatch, line):
    exec(EAGER.format(line), names := {"torch": torch})
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", names["make"](40))
    model, ids = llama()
    model.layers[0].self_attn.gain = 2
    want = model(ids)[0]
    assert torch.equal(attn8.apply(model)(ids)[0], want)


class OwnBlock(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return 2 * self.linear2(nn.functional.silu(self.linear1(x)))


class OwnForward(OwnBlock):
    def forward(self, x, **options):
        return super().forward(x, **options) + sdpa(x, x, x)


def layer(kind=nn.TransformerEncoderLayer, heads=2, **options):
    return kind(64, heads, 64, **{"batch_first": True} | options).eval()


def edited(name, part):
    model = layer()
    setattr(model, name, part)
    return model


POSITIONS = torch.arange(90)
SLOPE = {"src_mask": -0.05 * (POSITIONS[:, None] - POSITIONS).abs()}
PADDED = {"src_key_padding_mask": torch.tensor([[90], [50]]) <= POSITIONS}
# The model, its options, and whether attention still reaches the kernel.
ENCODERS = {
    "float mask": (layer, SLOPE, True),
    "float mask, never fused": (lambda: layer(heads=1), SLOPE, True),
    "causal hint alone": (layer, {"is_causal": True}, True),
    "method": (lambda: layer(OwnBlock), {}, False),
    "method, never fused": (lambda: layer(OwnBlock, heads=1), {}, True),
    "forward": (lambda: layer(OwnForward), SLOPE, False),
    "activation": (lambda: edited("activation", torch.tanh), {}, False),
    "approximation": (lambda: layer(activation=nn.GELU("tanh")), {}, False),
    "part": (lambda: edited("dropout2", nn.Tanh()), {}, False),
    "padding": (lambda: nn.TransformerEncoder(layer(), 2).eval(), PADDED, True),
    "padding and method": (lambda: nn.TransformerEncoder(layer(OwnBlock), 2).eval(), PADDED, False),
    "no padding": (lambda: nn.TransformerEncoder(layer(), 2).eval(), {}, True),
}


@pytest.mark.parametrize("way", ["apply", "enabled", "both"])
@pytest.mark.parametrize("case", ENCODERS)
def test_an_encoder_gives_what_it_gave(case, way):
    make, options, gains = ENCODERS[case]
    model, x = make(), torch.randn(2, 90, 64)
    want = model(x, **options)
    if way != "enabled":
        attn8.apply(model)
    with attn8.record() as calls, contextlib.nullcontext() if way == "apply" else attn8.enabled():
        assert relative_error(model(x, **options), want) < 0.002
    assert any(call.backend == "cpu" for call in calls) == gains
    assert "__call__" not in vars(nn.TransformerEncoderLayer)


@pytest.mark.parametrize("case", ["float mask", "method"])
def test_a_compiled_layer_gives_what_it_gave(case):
    make, options, _ = ENCODERS[case]
    model, x = make(), torch.randn(2, 90, 64)
    want = model(x, **options)
    compiled = torch.compile(attn8.apply(model), backend="eager", fullgraph=True)
    assert relative_error(compiled(x, **options), want) < 0.002


def hooked():
    model = layer()
    model.norm1.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    "make",
    [
        layer, hooked, lambda: layer().train(), lambda: layer(heads=1), lambda: layer(bias=False),
        lambda: layer(batch_first=False), lambda: layer(activation=torch.tanh),
        lambda: edited("norm2", nn.LayerNorm(64, 0.1)),
    ],
)  # fmt: skip
@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.enable_grad])
@pytest.mark.parametrize("shape", [(2, 9, 64), (9, 64)])
def test_attn8_knows_when_torch_fuses(make, context, shape):
    model, x = make(), torch.randn(shape)
    with context(), mock.patch("torch._transformer_encoder_layer_fwd") as fused:
        model(x)
        assert torch_nn.would_fuse(model, x) == fused.called

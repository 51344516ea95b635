"""Calls that are too short to gain keep their own path, unwatched, and are still counted."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.profiler import profile

import attn8
import written_forms as forms
from attn8.backends.protocol import TOO_SMALL
from attn8.numerics.metrics import relative_error
from attn8.torch_private import mode_count
from models import needs_tuned_kernel

pytestmark = [needs_tuned_kernel, pytest.mark.filterwarnings("ignore:The PyTorch API of nested")]

FUSED_ATTENTION = "aten::_native_multi_head_attention"
FUSED_LAYER = "aten::_transformer_encoder_layer_fwd"
SHORT, LONG = 40, 1100


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def observed(run):
    """The result, the names of torch's operators, and the calls."""
    with profile() as profiler, attn8.record() as calls:
        result = run()
    return result, [event.name for event in profiler.events()], calls


def twins(model, **options):
    return model.eval(), attn8.apply(copy.deepcopy(model), strict=True, **options)


def encoder(kind=nn.TransformerEncoderLayer, **options):
    return nn.TransformerEncoder(kind(128, 2, 128, batch_first=True), 2, **options)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("by_name", [False, True])
def test_multi_head_attention_is_fused_until_it_gains(need_weights, by_name):
    plain, model = twins(nn.MultiheadAttention(128, 2, batch_first=True))

    def attend(module, x):
        if by_name:
            return module(query=x, key=x, value=x, need_weights=need_weights)[0]
        return module(x, x, x, None, need_weights)[0]

    x = torch.randn(3, SHORT, 128)
    got, operators, (call,) = observed(lambda: attend(model, x))
    assert FUSED_ATTENTION in operators
    assert torch.equal(got, attend(plain, x))
    assert (call.fallback, call.query_shape) == (TOO_SMALL, (3, 2, SHORT, 64))
    x = torch.randn(1, LONG, 128)
    assert relative_error(attend(model, x), attend(plain, x)) < 0.03
    assert (attn8.stats(model).low_precision, attn8.stats(model).exact) == (1, 1)


@pytest.mark.parametrize(
    ("query", "key", "gains"),
    [
        ((LONG, 1), (LONG, 1), True),
        ((LONG,), (LONG,), True),
        ((200, 1), (8000, 1), True),
        ((SHORT, LONG), (SHORT, LONG), False),
        ((LONG, 1), (SHORT, 1), False),
    ],
)
def test_tokens_are_found_where_the_batch_is_not_first(query, key, gains):
    model = attn8.apply(nn.MultiheadAttention(128, 2, kdim=8, vdim=8).eval())
    keys = torch.randn(*key, 8)
    with attn8.record() as calls:
        model(torch.randn(*query, 128), keys, keys, need_weights=False)
    assert [(call.backend != "torch", call.key_shape[2:]) for call in calls] == [
        (gains, (key[0], 64))
    ]


@pytest.mark.parametrize("nested", [False, True])
def test_an_encoder_is_fused_until_it_gains(nested):
    plain, model = twins(encoder(enable_nested_tensor=nested))
    for tokens in (SHORT, LONG, SHORT):
        x = torch.randn(2, tokens, 128)
        options = {"src_key_padding_mask": torch.arange(tokens) >= torch.tensor([[tokens], [30]])}
        got, operators, calls = observed(lambda: model(x, **options))  # noqa: B023
        assert {call.module for call in calls} == {"layers.0.self_attn", "layers.1.self_attn"}
        if tokens == SHORT:
            assert (operators.count(FUSED_LAYER), len(calls)) == (2, 2)
            assert torch.equal(got, plain(x, **options))
        else:
            assert sum(call.backend != "torch" for call in calls) == 2
            assert relative_error(got, plain(x, **options)) < 0.01


def test_a_skipped_layer_stays_fused():
    _, model = twins(encoder(), skip=["layers.0"])
    _, operators, calls = observed(lambda: model(torch.randn(1, LONG, 128)))
    assert operators.count(FUSED_LAYER) == 1
    assert [call.precision == "exact" for call in calls] == [True, False]


def test_short_calls_still_reach_8_bit_linear_layers():
    layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    _, model = twins(layer, linear=True)
    model(torch.randn(1, SHORT, 512))
    assert (attn8.stats(model).linear, attn8.stats(model).exact) == (4, 1)


def test_a_hooked_layer_runs_on_the_users_own_object_and_counts_once():
    class Keeping(nn.TransformerEncoderLayer):
        def _sa_block(self, x, *args, **kwargs):
            self.kept = x
            return super()._sa_block(x, *args, **kwargs)

    _, model = twins(encoder(Keeping))
    layer, x = model.layers[0], torch.randn(1, SHORT, 128)
    layer.register_forward_pre_hook(lambda *_: None)
    model(x)
    assert layer.kept is x
    assert attn8.stats(model).exact == 2


def test_a_layer_may_do_without_torchs_linear_layers():
    class Gated(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return x * x.sigmoid()

    layer, x = Gated(128, 2), torch.randn(SHORT, 1, 128)
    del layer.linear1, layer.linear2
    plain, model = twins(layer)
    assert torch.equal(model(x), plain(x))


def test_a_short_call_measures_a_layer_for_its_plan():
    model = encoder().eval()
    plan = attn8.calibrate(model, lambda: model(torch.randn(1, SHORT, 128)))
    assert plan.precisions["layers.0.self_attn"] != "exact"


@pytest.mark.parametrize("tokens", [SHORT, LONG])
def test_multi_head_attention_takes_a_nested_tensor(tokens, recwarn):
    plain = nn.MultiheadAttention(128, 2, batch_first=True).eval()
    model = attn8.apply(copy.deepcopy(plain))
    x = torch.nested.nested_tensor([torch.randn(tokens, 128), torch.randn(9, 128)])
    got, want = (module(x, x, x, need_weights=False)[0] for module in (model, plain))
    assert all(map(torch.equal, got.unbind(), want.unbind()))
    assert attn8.stats(model).exact == 1
    assert any("no nested tensor" in str(x.message) for x in recwarn) == (tokens == LONG)


class Attention(nn.Module):
    def forward(self, q, k, v):
        self.was_watched = mode_count() > 0
        return (q @ k.mT / 8).softmax(-1) @ v


class ProjectedAttention(Attention):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(256, 768)

    def forward(self, x):
        return super().forward(*self.project(x).unflatten(-1, (3, 2, 128)).permute(2, 0, 3, 1, 4))


class ChannelsFirstAttention(Attention):
    def forward(self, x):
        return super().forward(*x.mT.chunk(3, -1))


class PictureAttention(Attention):
    def forward(self, *pictures):
        return super().forward(*(x.flatten(1, 2) for x in pictures))


class PointAttention(Attention):
    def forward(self, x):
        points = x.flatten(0, 1) @ torch.randn(x.shape[-1], 64) / x.shape[-1] ** 0.5
        return super().forward(points, points, points)


def test_a_module_is_watched_if_its_keys_may_be_in_another_object():
    class Remembering(Attention):
        def forward(self, x, memory):
            return super().forward(x, memory["keys"], memory["keys"])

    model = attn8.apply(Remembering(), strict=True)
    model(torch.randn(1, 200, 64), {"keys": torch.randn(1, 8192, 64)})
    assert attn8.stats(model).low_precision == 1


@pytest.mark.parametrize(
    ("kind", "shapes", "gains"),
    [
        (Attention, [(1, 4, 20, 64)] * 3, False),
        (Attention, [(1, 4, LONG, 64)] * 3, True),
        (ProjectedAttention, [(1, SHORT, 256)], False),
        (ProjectedAttention, [(1, 130, 256)], False),
        (ProjectedAttention, [(1, LONG, 256)], True),
        (PointAttention, [(1, 2048, 3)], True),
        (PointAttention, [(1, 2048, 1)], True),
        (PointAttention, [(32, 64, 64)], True),
        (ChannelsFirstAttention, [(1, 192, 2048)], True),
        (PictureAttention, [(1, 32, 64, 64)] * 3, True),
    ],
)
def test_a_module_is_not_watched_on_a_few_tokens(kind, shapes, gains):
    model = attn8.apply(kind(), strict=True)
    model(*map(torch.randn, shapes))
    stats = attn8.stats(model)
    assert (model.was_watched, stats.low_precision, stats.exact) == (gains, gains, not gains)


@pytest.mark.parametrize("form", forms.CAUGHT, ids=lambda x: x.__name__)
def test_a_block_counts_each_short_form_once_and_keeps_its_bits(form):
    operands = torch.randn(3, 2, 3, 90, 32).unbind()
    with attn8.enabled(), attn8.record() as calls:
        got = form(*operands)
    assert [call.fallback for call in calls] == [TOO_SMALL]
    assert torch.equal(got, form(*operands))


def test_a_block_counts_a_short_functional_multi_head_call_once_and_keeps_its_bits():
    x, weights = torch.randn(SHORT, 1, 64), torch.randn(256, 64).split(192)
    given = x, x, x, 64, 2, weights[0], None, None, None, False, 0.0, weights[1], None
    with attn8.enabled(), attn8.record() as calls:
        got = nn.functional.multi_head_attention_forward(*given)
    assert [call.fallback for call in calls] == [TOO_SMALL]
    assert all(map(torch.equal, got, nn.functional.multi_head_attention_forward(*given)))


def test_a_model_that_outlives_attn8_ends_quietly():
    program = """
import sys, attn8, torch
model = attn8.apply(torch.nn.MultiheadAttention(8, 2))
forward, names = model.forward, vars(sys.modules["attn8.hosts.patch"])
names.update(dict.fromkeys(names))  # As the interpreter does on its way out.
del model
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")

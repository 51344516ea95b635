"""Attention that is written out reaches the kernel, and is right whatever else the code does."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import attn8
import written_forms as forms
from architectures.routes import always_int16
from attn8.graph.compiler import rewrite
from attn8.numerics.metrics import relative_error
from models import idle_warnings, needs_tuned_kernel

pytestmark = [needs_tuned_kernel, pytest.mark.filterwarnings("ignore:attn8 is idle")]

BOUND = 0.002


@pytest.fixture(autouse=True)
def _every_call_pays():
    torch.compiler.reset()
    with always_int16():
        yield


def operands(tokens=90, heads=3, dtype=torch.float32):
    return [torch.randn(2, heads, tokens, 32).to(dtype) for _ in range(3)]


def each(functions):
    return pytest.mark.parametrize("form", functions, ids=lambda x: x.__name__)


def enabled(form, *given, **options):
    with attn8.enabled(**options), attn8.record() as calls:
        return form(*given), calls


class Attention(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.project, self.dropout = nn.Linear(64, 192), nn.Dropout(dropout)
        self.softmax = nn.Softmax(-1)

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return self.dropout(self.softmax(q @ k.mT * forms.SCALE + forms.bias(q))) @ v


@each(forms.CAUGHT)
def test_each_form_reaches_the_kernel(form):
    given = operands()
    got, calls = enabled(form, *given)
    assert [call.backend for call in calls] == ["cpu"]
    assert type(got) is torch.Tensor
    assert relative_error(got, form(*given)) < BOUND


@each(forms.NOT_CAUGHT)
def test_what_is_not_attention_keeps_its_bits(form):
    given = operands()
    got, calls = enabled(form, *given)
    assert torch.equal(got, form(*given))
    assert not any(call.backend == "cpu" for call in calls)


@each(forms.CAUGHT + forms.NOT_CAUGHT)
def test_the_compiler_backend_follows_the_same_forms(form):
    given = operands()

    def backend(module, _):
        rewrite(module)
        return module

    with attn8.record() as calls:
        got = torch.compile(form, backend=backend, fullgraph=True)(*given)
    assert relative_error(got, form(*given)) < BOUND
    assert [x.backend for x in calls].count("cpu") == (form in forms.CAUGHT)


@each([forms.biased, forms.filled_in_place, forms.operands_overwritten, forms.weights_edited])
def test_inductor_runs_the_backends_graph(form):
    given = operands()
    with attn8.record() as calls:
        got = torch.compile(form, backend="attn8", fullgraph=True)(*given)
    assert relative_error(got, form(*given)) < BOUND
    assert len(calls) == (form in forms.CAUGHT)


@each(forms.CAUGHT + forms.NOT_CAUGHT)
def test_a_compiled_block_follows_the_same_forms(form):
    def block(*given):
        with attn8.enabled():
            return form(*given)

    given = operands()
    with attn8.record() as calls:
        got = torch.compile(block, backend="eager", fullgraph=True)(*given)
    assert relative_error(got, form(*given)) < BOUND
    assert [x.backend for x in calls].count("cpu") == (form in forms.CAUGHT)


@pytest.mark.parametrize("dynamic", [None, False, True])
@torch.no_grad()
def test_an_applied_model_reaches_the_kernel(dynamic):
    plain = nn.Sequential(Attention(0.1)).eval()
    model = attn8.apply(copy.deepcopy(plain), strict=True)
    if dynamic is not None:
        model = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for tokens in (70, 90):
        x = torch.randn(2, tokens, 64)
        with attn8.record() as calls:
            assert relative_error(model(x), plain(x)) < BOUND
        assert [(call.module, call.backend) for call in calls] == [("0", "cpu")]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@each([forms.plain, forms.cast, forms.filled_in_place])
def test_half_precision_keeps_its_dtype(form, dtype):
    given = operands(dtype=dtype)
    got, calls = enabled(form, *given)
    assert (got.dtype, calls[0].backend) == (dtype, "cpu")
    assert relative_error(got, form(*(x.float() for x in given))) < 0.01


@each([forms.biased, forms.weights_edited])
def test_autocast_sets_the_dtype(form):
    given = operands()
    with torch.autocast("cpu"):
        got, want = enabled(form, *given)[0], form(*given)
    assert got.dtype == want.dtype == torch.bfloat16
    assert relative_error(got, want) < 0.02


@pytest.mark.parametrize("learned", range(4))
def test_gradients_reach_every_operand(learned):
    def gradient():
        out = (q @ k.mT + bias).softmax(-1) @ v
        return torch.autograd.grad(out.square().sum(), given[learned])[0]

    q, k, v, bias = given = [*operands(), torch.randn(90, 90)]
    given[learned].requires_grad_()
    with idle_warnings() as said:
        assert torch.equal(enabled(gradient)[0], gradient())
    assert "gradients" in said[0]


@torch.no_grad()
def test_active_dropout_draws_the_same_numbers():
    plain, x = Attention(0.5), torch.randn(2, 90, 64)
    model = attn8.apply(copy.deepcopy(plain))
    torch.manual_seed(1)
    want = plain(x)
    torch.manual_seed(1)
    with idle_warnings() as said:
        assert torch.equal(model(x), want)
    assert "dropout" in said[0]


def test_a_warning_names_what_was_not_followed():
    with idle_warnings() as said:
        enabled(forms.weights_edited, *operands())
    assert "__setitem__" in said[0]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: torch.stack([x, x]),
        lambda x: torch.tensor(x.stride()),
        lambda x: torch.compile(lambda y: y + 1, backend="aot_eager")(x),
        lambda x: torch.empty(x.shape).copy_(x),
        lambda x: x.data,
        lambda x: x.to(torch.float64),
        copy.deepcopy,
        torch.from_dlpack,
    ],
)
def test_weights_that_leave_the_model_are_the_true_ones(read):
    def weights(q, k, _):
        return (q @ k.mT).softmax(-1)

    given = operands()
    want, got = weights(*given), enabled(weights, *given)[0]
    given[0].zero_()
    assert torch.equal(read(got), read(want))


def test_shapes_that_do_not_fit_raise_torchs_error():
    q, k, _ = operands()
    with attn8.enabled(), pytest.raises(RuntimeError, match="must match the size"):
        q @ k.mT + torch.ones(91)


def test_nan_spreads_as_it_does_written_out():
    def hides_a_row(q, k, v):
        return (q @ k.mT).masked_fill(torch.arange(90)[:, None] == 7, -math.inf).softmax(-1) @ v

    given = operands()
    given[0][0, 0, 3, 1] = math.nan
    assert torch.equal(enabled(hides_a_row, *given)[0].isnan(), hides_a_row(*given).isnan())


@each([forms.plain, forms.token_major, forms.keys_first, forms.filled])
def test_no_tensor_holds_all_the_scores(form):
    heads, tokens = 4, 300
    given = operands(tokens, heads)
    with torch.profiler.profile(profile_memory=True) as profile:
        enabled(form, *given)
    most_bytes = max(event.self_cpu_memory_usage for event in profile.events())
    assert given[0].nbytes <= most_bytes <= 4 * heads * tokens**2


@pytest.mark.parametrize("average", [True, False])
@pytest.mark.parametrize("masked", [True, False])
@torch.no_grad()
def test_multi_head_attention_gains_and_still_gives_its_weights(average, masked):
    plain, x = nn.MultiheadAttention(64, 2, batch_first=True).eval(), torch.randn(2, 90, 64)
    options = {"average_attn_weights": average}
    if masked:
        options["key_padding_mask"] = torch.arange(90) >= torch.tensor([[90], [60]])
    model = attn8.apply(copy.deepcopy(plain), strict=True)
    (got, weights), (want, true_weights) = model(x, x, x, **options), plain(x, x, x, **options)
    assert attn8.stats(model).low_precision == 1
    assert type(weights) is not torch.Tensor
    assert relative_error(got, want) < BOUND
    torch.testing.assert_close(weights + 0, true_weights)


@torch.no_grad()
def test_a_plan_covers_written_out_layers():
    model, x = nn.Sequential(Attention()).eval(), torch.randn(2, 90, 64)
    want = model(x)
    plan = attn8.calibrate(model, lambda: model(x))
    assert list(plan.precisions) == ["0"]
    assert relative_error(attn8.apply(model, plan=plan)(x), want) < 0.02


def test_a_tolerance_is_honoured():
    given = operands(600)
    got, (call,) = enabled(forms.biased, *given, tolerance=0.02)
    assert call.estimated_error <= 0.02
    assert relative_error(got, forms.biased(*given)) < 0.02


def test_masks_are_joined_a_few_heads_at_a_time(monkeypatch):
    monkeypatch.setattr("attn8.intercept.written.run._MOST_ON_CPU", 2 * 90 * 90)
    given = operands()
    for form in (forms.biased, forms.padded_queries, forms.filled_then_biased):
        got, calls = enabled(form, *given)
        assert len(calls) == 1
        assert relative_error(got, form(*given)) < BOUND


_STEPS = [
    lambda x, _: x * 0.5,
    lambda x, _: x / -2,
    lambda x, _: x.mul_(0.7),
    lambda x, _: x + 3,
    lambda x, _: 1 - x,
    lambda x, _: x.tanh(),
    lambda x, _: x.mT,
    lambda x, _: x.transpose(0, 1),
    lambda x, _: x.contiguous(),
    lambda x, _: x.clone(),
    lambda x, _: x.flatten(0, 1).unflatten(0, (2, 2)),
    lambda x, _: x.clamp(min=-1),
    lambda x, _: x.softmax(-1),
    lambda x, _: functional.dropout(x, 0.0),
    lambda x, noise: x + noise,
    lambda x, noise: x.sub_(noise[0, :, :1], alpha=2),
    lambda x, noise: x * noise[..., :1],
    lambda x, noise: x * noise,
    lambda x, noise: x.masked_fill(noise > 1, -1e4),
    lambda x, noise: x.masked_fill_(noise[0, 0, :, :1] > 1, -1e9),
    lambda x, noise: x.masked_fill(noise[:, :1] < 0, -3.0),
    lambda x, noise: torch.where(noise[0, 0, 0] < 1, x, -600.0),
    lambda x, noise: x + (noise[1, 0].mul_(-1) > 0) * -1e4,
]


@given(
    before=st.lists(st.sampled_from(_STEPS), max_size=5),
    after=st.lists(st.sampled_from(_STEPS), max_size=1),
    axis=st.sampled_from([-1, -1, -2]),
)
def test_any_program_between_the_products_gives_its_own_result(before, after, axis):
    def program():
        generator = torch.Generator().manual_seed(0)
        q, k, v = torch.randn(3, 2, 2, 40, 32, generator=generator)
        x, noise = q @ k.mT * forms.SCALE, torch.randn(2, 2, 40, 40, generator=generator)
        for step in (*before, lambda x, _: x.softmax(axis), *after):
            x = step(x, noise)
        return x @ v, x

    (got, weights), (want, true_weights) = enabled(program)[0], program()
    assert relative_error(got, want) < 2 * BOUND
    assert torch.equal(weights, true_weights)

"""Code between two convolutions sees what it would see of plain tensors."""

import copy
import pickle
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import attn8
from attn8.images import memory, pending
from attn8.images.pending import Pending
from attn8.numerics.metrics import relative_error
from models import needs_jit_trace

C = 32


class Between(nn.Module):
    def __init__(self, code, kind=nn.Conv2d):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.code = (
            kind(C, C, 3, padding=1),
            kind(C, C, 3, padding=1),
            code,
        )
        self.norm = nn.GroupNorm(4, C)

    def forward(self, x):
        return self.code(self, self.first(x), x.clone())


def both(code, x=None, context=torch.no_grad, kind=nn.Conv2d):
    """What the code gives with pending images, and with the same convolutions alone."""
    model = attn8.convert(Between(code, kind), convolutions=True, backend="cpu")
    x = torch.randn(2, C, 6, 20) if x is None else x
    model.to(x.dtype)
    with context():
        got = model(x)
        return got, Between.forward(model, x)


def assert_alike(got, want, bound=1e-5):
    got, want = (x if isinstance(x, list | tuple) else [x] for x in (got, want))
    for a, b in zip(got, want, strict=True):
        assert (type(a), a.shape, a.dtype) == (torch.Tensor, b.shape, b.dtype)
        strides = [
            [step for n, step in zip(x.shape, x.stride(), strict=True) if n > 1] for x in (a, b)
        ]
        assert (strides[0], a.is_inference()) == (strides[1], b.is_inference())
        assert relative_error(a, b) <= bound


VECTOR = torch.linspace(0.5, 2, C)
WAIT = {
    "relu": lambda m, h, x: F.relu(h),
    "relu in place": lambda m, h, x: F.relu(h, inplace=True),
    "silu": lambda m, h, x: F.silu(h),
    "gelu": lambda m, h, x: F.gelu(h),
    "group norm": lambda m, h, x: F.group_norm(h, 4, VECTOR, -VECTOR),
    "bare group norm": lambda m, h, x: F.group_norm(h, C),
    "batch norm": lambda m, h, x: F.batch_norm(h, VECTOR, VECTOR, -VECTOR, VECTOR),
    "bare batch norm": lambda m, h, x: F.batch_norm(h, VECTOR, VECTOR),
    "normalize": lambda m, h, x: F.normalize(h, dim=1),
    "dropout": lambda m, h, x: F.dropout(h, 0.5, False),
    "numbers": lambda m, h, x: (2 * h + 3) / 4 / 1.0,
    "in place": lambda m, h, x: h.mul_(2).add_(1).div_(3),
    "by channel": lambda m, h, x: h * VECTOR[:, None, None] + x[:, :, :1, :1],
    "residual": lambda m, h, x: h + F.silu(h),
    "twice": lambda m, h, x: h + h,
    "residual in place": lambda m, h, x: h.add_(h * 2).relu_(),
    "cast": lambda m, h, x: h.float().to(x.dtype).type_as(x).to(x.device),
    "contiguous": lambda m, h, x: h.contiguous(),
    "clone": lambda m, h, x: h.clone(),
    "cat": lambda m, h, x: torch.cat([h, F.relu(h)], dim=3),
    "slice": lambda m, h, x: h[:, :, 1:, ::2].clone() if h.shape[2] > 2 else h,
    "pad": lambda m, h, x: F.pad(h, (0, 1, 2, 0)),
    "replicate": lambda m, h, x: F.pad(h, (1, 1, 1, 1), "replicate"),
    "doubled": lambda m, h, x: F.interpolate(h, scale_factor=2.0),
    "bilinear": lambda m, h, x: F.interpolate(h, size=(5, 9), mode="bilinear"),
    "pool": lambda m, h, x: F.max_pool2d(h, 3, 1, 1),
}
OF_THE_FIRST_SHAPE = {
    "plain residual": lambda m, h, x: h + x,
    "plain first": lambda m, h, x: x.contiguous(memory_format=torch.channels_last) + h,
    "plain cat": lambda m, h, x: F.group_norm(torch.cat([x, h], 1), 4),
    "plain norm": lambda m, h, x: m.norm(x),
}
FORCE = {
    "tanh gelu": lambda m, h, x: F.gelu(h, approximate="tanh"),
    "alpha": lambda m, h, x: torch.add(h, x, alpha=2),
    "floor": lambda m, h, x: torch.div(h, 0.5, rounding_mode="floor"),
    "inverse": lambda m, h, x: torch.div(x, h),
    "by pixel": lambda m, h, x: h * x[:, :1],
    "by column": lambda m, h, x: h + x[0, 0, 0],
    "promoted": lambda m, h, x: h * VECTOR[:, None, None].double(),
    "training norm": lambda m, h, x: F.batch_norm(h, None, None, training=True),
    "other norm": lambda m, h, x: F.normalize(h, dim=2),
    "into plain": lambda m, h, x: x.add_(h),
    "out": lambda m, h, x: torch.add(h, h, out=x),
    "keywords": lambda m, h, x: torch.relu(input=h),
    "numpy": lambda m, h, x: torch.tensor(h.numpy()),
    "copied": lambda m, h, x: copy.deepcopy(h) + pickle.loads(pickle.dumps(h * 2)),
    "shared": lambda m, h, x: torch.from_dlpack(h),
    "view": lambda m, h, x: h.permute(0, 2, 3, 1).unsqueeze_(0),
    "half": lambda m, h, x: h.to(torch.float16),
}
LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("name", WAIT | OF_THE_FIRST_SHAPE | FORCE)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_step_gives_torchs_numbers_and_strides(name, layout):
    kinds, step = [], (WAIT | OF_THE_FIRST_SHAPE | FORCE)[name]

    def code(*given):
        kinds.append(type(out := step(*given)))
        return out

    assert_alike(*both(code, torch.randn(2, C, 6, 20).contiguous(memory_format=layout)))
    assert kinds == [torch.Tensor if name in FORCE else Pending, torch.Tensor]


@settings(max_examples=120)
@given(
    st.lists(st.tuples(st.sampled_from([*WAIT]), st.integers(0, 5)), min_size=2, max_size=6),
    st.sampled_from([torch.no_grad, torch.inference_mode]),
)
def test_any_steps_on_any_earlier_results(steps, context):
    def code(m, h, x):
        found = [h]
        for name, back in steps:
            found.append(WAIT[name](m, found[-1 - back % len(found)], x))
        return found

    assert_alike(*both(code, context=context), 1e-4)


@pytest.mark.parametrize("name", WAIT)
def test_the_next_convolution_applies_each_step(isa, name):
    assert_alike(*both(lambda m, h, x: m.second(WAIT[name](m, h, x))), 2e-3)


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.Conv3d])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2), (3, 2)])
def test_a_doubled_image_is_never_written(monkeypatch, kind, stride, dilation):
    def code(m, h, x):
        m.second.stride, m.second.dilation = ((n,) * (x.ndim - 2) for n in (stride, dilation))
        return m.second(F.interpolate(F.silu(h), scale_factor=(1, 2, 2)[5 - x.ndim :]))

    monkeypatch.delattr(pending, "interpolate")
    x = torch.randn(2, C, *(3, 13, 21)[kind is nn.Conv2d :])
    assert_alike(*both(code, x, kind=kind), 2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    code = lambda m, h, x: m.second(F.silu(m.norm(h))) + h  # noqa: E731
    assert_alike(*both(code, torch.randn(1, C, 8, 8, dtype=dtype)), 0.012)


def test_a_large_mean_costs_a_norm_no_more_than_in_torch():
    code = lambda m, h, x: m.norm(h + (x + 1000))  # noqa: E731
    assert_alike(*both(code, torch.randn(1, C, 50, 50)), 2e-4)


def test_later_writes_to_operands_change_nothing():
    def code(m, h, x):
        gain = VECTOR.clone()
        found = [h + x, h * gain[:, None, None], F.batch_norm(h, gain, gain), m.norm(x), F.relu(h)]
        x.zero_(), gain.zero_(), h.zero_()
        return found

    assert_alike(*both(code))


@pytest.mark.parametrize("write", [lambda x: x.mul_(2), lambda x: x.data.fill_(3), F.relu_])
@pytest.mark.parametrize("which", [0, 1, 2])
def test_a_slice_shares_its_bases_memory(write, which):
    def code(m, h, x):
        found = [h, part := h[:, :, 1:], part[:, :, :, 3:], part.clone()]
        write(found[which])
        return [*found, h + 1, part + 1]

    assert_alike(*both(code))


def test_what_a_hook_keeps_is_plain_and_stays_so():
    model, kept = attn8.convert(Between(lambda m, h, x: m.second(h)), convolutions=True), []
    model.first.register_forward_hook(lambda *given: kept.append(given[2]))
    with torch.no_grad():
        for x in (xs := torch.randn(2, 1, C, 64, 64)):
            model(x)
        assert_alike(kept[:2], [model.first(x) for x in xs], 0)


def test_an_error_leaves_no_scope():
    with pytest.raises(ZeroDivisionError):
        both(lambda *_: 1 / 0)
    assert pending.this_thread.scope is None


def test_gradients_that_are_turned_on_meanwhile_flow():
    def code(m, h, x):
        with torch.enable_grad():
            return torch.autograd.grad(m.norm(h).square().sum(), m.norm.weight)

    assert_alike(*both(code))


def test_another_thread_reads_it():
    def code(m, h, x):
        found = []
        (thread := threading.Thread(target=lambda: found.append(F.silu(h)))).start()
        thread.join()
        return found

    assert_alike(*both(code))


def test_a_branch_on_another_thread_overwrites_nothing():
    branch = attn8.convert(Between(None), convolutions=True)
    branch.code = lambda m, own, x: [(total := F.silu(shared[0]) + own), m.norm(total), own]
    shared = []

    def code(m, h, x):
        shared[:], found = [h], []
        run = torch.no_grad()(lambda: found.extend(branch(x)))
        (thread := threading.Thread(target=run)).start()
        thread.join()
        assert {*map(type, found)} == {torch.Tensor}
        return [*found, h]

    assert_alike(*both(code), 1e-4)


def helper(x):
    return torch.relu(x) + x * x.size(1)


@pytest.mark.parametrize(
    "compile_it",
    [
        lambda x: torch.compile(x, backend="aot_eager"),
        pytest.param(torch.jit.script, marks=needs_jit_trace),
    ],
)
def test_compiled_code_reads_it(compile_it):
    own = compile_it(helper)
    assert_alike(*both(lambda m, h, x: [own(F.silu(h)) for _ in range(4)]))


def test_little_memory_stays_after_a_call(monkeypatch):
    monkeypatch.setattr(memory, "_MOST_IDLE_BYTES", 1 << 20)
    both(lambda m, h, x: [m.second(h) for _ in range(5)], torch.randn(1, C, 64, 64))
    assert 0 < sum(x.nbytes for x in memory._own.blocks) <= 1 << 20

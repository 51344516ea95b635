"""Whatever a block's code reads is watched or leaves it unfused, and its effects all happen."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import attn8
from architectures import blocks
from attn8.blocks import check
from attn8.numerics.metrics import relative_error
from models import needs_tuned_kernel
from toy_blocks import EFFECTS, SETTINGS, UNWATCHABLE, WIDTH, Block, stack

pytestmark = [needs_tuned_kernel, pytest.mark.filterwarnings("ignore:attn8 is idle")]

X = torch.randn(2, 6, WIDTH, generator=torch.Generator().manual_seed(0))
BOUND = 1e-4


@pytest.fixture(autouse=True)
def exact_products():
    with torch.no_grad(), blocks.always_wide():
        yield


def built(kind):
    """Two blocks, each with a state of this kind, and what the kind gives for each."""
    pair = Block(), Block()
    given = [kind(block) for block in pair]
    for block, (read, _) in zip(pair, given, strict=True):
        block.gain = read if kind.__name__ not in EFFECTS else functools.partial(after, read)
    return stack(*pair), [x[1] for x in given]


def after(effect, block):
    effect(block)
    return 1.0


def with_gains(*gains):
    return stack(*(Block(lambda _, gain=gain: gain) for gain in gains))


@pytest.mark.parametrize("kind", SETTINGS | UNWATCHABLE)
def test_each_block_follows_its_own_setting(kind):
    model, changes = built((SETTINGS | UNWATCHABLE)[kind])
    changes[1](2.0)
    attn8.apply(model, linear=True)
    assert relative_error(model(X), with_gains(1.0, 2.0)(X)) < BOUND
    changes[0](3.0)
    assert relative_error(model(X), with_gains(3.0, 2.0)(X)) < BOUND
    stats = attn8.stats(model)
    assert (stats.blocks, sum(stats.unfused.values())) == ((4, 0) if kind in SETTINGS else (0, 4))


@pytest.mark.parametrize("kind", EFFECTS)
def test_an_effect_happens_once_for_each_call(kind):
    model, counts = built(EFFECTS[kind])
    attn8.apply(model, linear=True)
    for _ in range(3):
        assert relative_error(model(X), with_gains(1.0, 1.0)(X)) < BOUND
    assert [count() for count in counts] == [3, 3]
    assert (attn8.stats(model).blocks, sum(attn8.stats(model).unfused.values())) == (0, 6)


STEPS = {
    "gelu": functional.gelu,
    "norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
    "rms": lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(),
    "rotate": lambda x: torch.cat([-x[..., 32:], x[..., :32]], -1),
    "heads": lambda x: functional.rms_norm(x.unflatten(-1, (4, -1)), (16,)).flatten(2),
    "powers": lambda x: (
        (x.square() + 1) ** 0.5 + (x.sigmoid() ** 3 + 1).pow(-0.5) + 2 / x.sigmoid().clone().add(1)
    ),
    "gate": lambda x: x * (1 - x.sigmoid()),
    "in place": lambda x: (x * 2).add_(x).tanh_(),
    "rows": lambda x: x.reshape(-1, WIDTH).relu().view(x.shape),
    "swap": lambda x: torch.cat(x.unflatten(-1, (4, 2, 8)).unbind(3), -1).flatten(2),
    "by length": lambda x: x * 0.5 if x.shape[1] > 8 else x,
    "by root of length": lambda x: x / x.shape[1] ** 0.5,
    "unknown": lambda x: x.cumsum(1) / 4,
}


class Random(Block):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.reads = [STEPS[name] for name in steps], []

    def forward(self, x):
        y = self.attend(x)
        for step in self.steps:
            y = step(y)
        for read in self.reads:
            y = y * read(self)
        return x + y


KINDS = SETTINGS | UNWATCHABLE | EFFECTS
KINDS_OF_A_BLOCK = st.lists(st.sampled_from([*SETTINGS] * 4 + [*KINDS]), max_size=3, unique=True)
BLOCK = st.tuples(st.lists(st.sampled_from([*STEPS]), max_size=3), KINDS_OF_A_BLOCK)
CALL = st.tuples(
    st.integers(1, 3), st.sampled_from([1, 2, 7, 9, 20]), st.integers(0, 8), st.integers(1, 4)
)


def random_model(described):
    made, changes, counts = [], [], []
    for steps, kinds in described:
        made.append(block := Random(steps))
        for name in kinds:
            read, other = KINDS[name](block)
            block.reads.append(functools.partial(after, read) if name in EFFECTS else read)
            (counts if name in EFFECTS else changes).append(other)
    return stack(*made), changes, counts


@settings(max_examples=80)
@given(st.lists(BLOCK, min_size=1, max_size=3), st.lists(CALL, min_size=2, max_size=5))
def test_random_blocks_give_what_their_code_gives(described, calls):
    (model, *own), (plain, *of_plain) = random_model(described), random_model(described)
    attn8.apply(model, linear=True)
    for batch, tokens, which, value in calls:
        for changes in (own[0], of_plain[0]):
            for change in changes[which : which + 1]:
                change(value / 2)
        x = torch.randn(batch, tokens, WIDTH)
        assert relative_error(model(x), plain(x)) < 10 * BOUND
        assert [count() for count in own[1]] == [count() for count in of_plain[1]]
    fusing = sum("unknown" not in x and SETTINGS.keys() >= {*y} for x, y in described)
    assert attn8.stats(model).blocks == fusing * len(calls), attn8.stats(model)


class Writes(Block):
    def forward(self, x, seen):
        seen.append(len(seen))
        return super().forward(x)


class Overwrites(Block):
    def forward(self, x, _):
        return x.add_(self.attend(x))


class ThroughAView(Block):
    def forward(self, x, _):
        out = self.attend(x)
        out[..., :8].mul_(3)
        return x + out


@pytest.mark.parametrize("kind", [Writes, Overwrites, ThroughAView])
def test_writes_to_arguments_and_through_views_take_effect(kind):
    results = []
    for model in (attn8.apply(stack(kind()), linear=True), stack(kind())):
        x, seen = X.clone(), []
        results.append((model[0](x, seen), x, seen))
    (got, *own), (want, *of_plain) = results
    assert max(relative_error(got, want), relative_error(own[0], of_plain[0])) < BOUND
    assert own[1] == of_plain[1]


class SameOrNot(Block):
    def forward(self, x, other):
        return super().forward(x) * (1 if other is x else 2)


def test_one_tensor_twice_is_another_call_than_two():
    model = attn8.apply(stack(SameOrNot()), linear=True)
    assert relative_error(model[0](X, X.clone()), 2 * model[0](X, X)) < BOUND
    assert attn8.stats(model).blocks == 2


class WithHelpers(Block):
    def forward(self, x):
        with contextlib.nullcontext(2.0) as gain:
            return x + gain * nn.Tanh()(self.attend(x))


def test_code_may_make_plain_objects_of_its_own():
    model = attn8.apply(stack(WithHelpers()), linear=True)
    assert relative_error(model(X), stack(WithHelpers())(X)) < BOUND
    assert attn8.stats(model).blocks == 1


def test_torchs_own_state_is_watched():
    model = stack(Block(lambda _: 2.0 if torch.is_inference_mode_enabled() else 1.0))
    attn8.apply(model, linear=True)(X)
    with torch.inference_mode():
        assert relative_error(model(X), with_gains(2.0)(X)) < BOUND
    assert attn8.stats(model).blocks == 2


class Sees(Block):
    """A size says that it is an int, but int's own method knows better."""

    def __init__(self, is_odd):
        super().__init__()
        self.is_odd, self.gate = is_odd, nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        differs = self.is_odd and int.__add__(0, x.shape[1]) is not NotImplemented
        return x + self.gate * (4.0 if differs else 1.0) * self.attend(x)


@pytest.mark.parametrize("zeros", [["gate"], ["out.weight", "out.bias"]])
def test_no_zero_weight_and_no_earlier_block_hides_a_wrong_capture(zeros):
    model = stack(Sees(False), Sees(True))
    for name in zeros:
        model[1].get_parameter(name).zero_()
    attn8.apply(model, linear=True)(X)
    assert (attn8.stats(model).blocks, attn8.stats(model).unfused) == (1, {check.OTHER_CALLS: 1})


def test_checking_moves_no_count_and_draws_no_random_number():
    model, state = attn8.apply(with_gains(1.0, 2.0), linear=True), torch.get_rng_state()
    with attn8.record() as calls:
        model(X)
    stats = attn8.stats(model)
    assert (stats.blocks, stats.linear, stats.exact, len(calls)) == (2, 4, 2, 6)
    assert torch.equal(state, torch.get_rng_state())


def test_a_setting_that_comes_back_or_is_set_again_needs_no_capture(monkeypatch):
    model, (change, _) = built(SETTINGS["attribute"])
    attn8.apply(model, linear=True)
    for value in (1.0, 2.0):
        change(value)
        model(X)
    monkeypatch.setattr("attn8.hosts.fusing.call.of_block", pytest.fail)
    for value in (1, 2, 1):
        change(float(value))
        assert relative_error(model(X), with_gains(value, 1.0)(X)) < BOUND


def test_a_setting_that_always_changes_stops_the_captures_for_a_while():
    model, (change, _) = built(SETTINGS["attribute"])
    attn8.apply(model, linear=True)
    for step in range(60):
        change(1 + step / 10)
        assert relative_error(model(X), with_gains(1 + step / 10, 1.0)(X)) < BOUND
    assert 20 < sum(attn8.stats(model).unfused.values()) < 30
    for _ in range(32):
        model(X)
    before = attn8.stats(model).blocks
    model(X)
    assert attn8.stats(model).blocks == before + 2


def test_guards_do_not_keep_a_replaced_weight():
    model = attn8.apply(with_gains(1.0), linear=True)
    model(X), model(X.double().float()[:, :1])
    old = weakref.ref(model[0].out.weight)
    model[0].out.weight = nn.Parameter(model[0].out.weight * 2)
    model(X)
    gc.collect()
    assert old() is None


class Validates(Block):
    def forward(self, x, other):
        if other.shape[1] != x.shape[1]:
            raise ValueError(f"{other.shape[1]} tokens")
        return super().forward(x) + other


def test_bad_requests_cost_only_themselves():
    model = attn8.apply(stack(Validates()), linear=True)
    for tokens in range(7, 60):
        with pytest.raises(ValueError, match=f"{tokens} tokens"):
            model[0](X, torch.zeros(2, tokens, WIDTH))
    with pytest.raises(RuntimeError):
        model[0](X, torch.zeros(3, 6, WIDTH))
    model[0](X, X + 1)
    assert attn8.stats(model).blocks == 1


def test_a_tensor_in_a_closure_gets_its_gradient():
    vector = torch.ones(WIDTH, requires_grad=True)
    model = attn8.apply(with_gains(vector).requires_grad_(False), linear=True)
    model(X)
    with torch.enable_grad():
        model(X).sum().backward()
    assert vector.grad.abs().min() > 0
    assert attn8.stats(model).blocks == 1

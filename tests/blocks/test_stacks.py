"""A loop over fused blocks runs as one native call, and means what its code says."""

import copy
import gc
import pickle
import signal
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from blocks.test_changes import CHANGES, Block, X
from torch import nn
from torch.utils.dlpack import to_dlpack

import attn8
from architectures import blocks, routes
from attn8.backends.cpu import _native, machine
from attn8.hosts.fusing import turns
from models import holding, needs_tuned_kernel

pytestmark = [needs_tuned_kernel, pytest.mark.filterwarnings("ignore:attn8 is idle")]

LOG = []


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad(), blocks.in_8_bits(), blocks.joined():
        yield


def passing_through(function):
    def wrapper(self, x):
        return function(self, x)

    wrapper.__wrapped__ = function
    return wrapper


class Loops(nn.Module):
    """Each method is the forward of one model. Its name ends in the native calls that it takes."""

    def __init__(self):
        super().__init__()
        self.layers, self.depth, self.skipped = nn.ModuleList(Block() for _ in range(4)), 4, {9}
        self.__private = 3

    def plain_1(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    @passing_through
    def decorated_1(self, x):
        for layer in self.layers[: self.depth]:
            x = layer(x)
        return x

    def by_index_1(self, x):
        for i in range(self.depth):
            x = self.layers[3 - i](x)
        return x, i

    def keeps_states_1(self, x):
        states, count = (), 0
        for i, layer in enumerate(self.layers):  # noqa: B007
            states += (x,)
            x, count = layer(x), count + 2
        return *states, x, count, i, layer is self.layers[3]

    def one_block_again_1(self, x):
        for _ in range(5):
            x = self.layers[0](x)
        return x

    def side_by_side_1(self, x):
        y = x
        for first, second in zip(self.layers[:2], self.layers[2:], strict=True):
            x, y = second(y), first(x)
        return x, y

    def skips_1(self, x):
        for i, layer in enumerate(self.layers):
            if i == 1 or i in self.skipped:
                continue
            x = layer(x)
        else:
            x = -x
        return x

    def stops_2(self, x):
        for i, layer in enumerate(self.layers):
            x = layer(x)
            if i == 2:
                break
        else:
            x = -x
        return x

    def works_once_3(self, x):
        for i, layer in enumerate([*self.layers, self.layers[0]]):
            x = layer(x)
            if i == 2:
                x = x * 2
        return x

    def writes_in_place_4(self, x):
        for layer in self.layers:
            x = layer(x)
            x[:, 0] = 0
        return x

    def appends_4(self, x):
        states = same = []
        for layer in self.layers:
            states.append(x := layer(x))
        return same

    def adds_to_a_list_4(self, x):
        states = same = []
        for layer in self.layers:
            states += [x := layer(x)]
        return same

    def logs_4(self, x):
        for layer in self.layers:
            x = layer(x)
            LOG.append(x)
        return [LOG.pop() for _ in range(4)]

    def reads_values_4(self, x):
        for layer in self.layers:
            if x.sum() > -1e9:
                x = layer(x)
        return x

    def from_a_generator_4(self, x):
        seen = []
        for layer in (seen.append(x) or y for y in self.layers):
            x = layer(x)
        return seen

    def returns_3(self, x):
        for i, layer in enumerate(self.layers):
            x = layer(x)
            if i == 2:
                return x

    def matches_4(self, x):
        for layer in self.layers:
            match (layer(x),):
                case (x,):
                    pass
        return x

    def private_3(self, x):
        for i, layer in enumerate(self.layers):
            x = layer(x) if i < self.__private else x
        return x

    def shows_a_variable_4(self, x):
        class Gain:
            def __getitem__(self, _):
                return i + 1.0

        for block in self.layers:
            block.options = Gain()
        for i, layer in enumerate(self.layers):  # noqa: B007
            x = layer(x)
        return x

    def tells_real_tensors_4(self, x):
        for layer in self.layers:
            y = layer(x)
            x = y if ().__class__.__class__(y) is torch.Tensor else layer(y)
        return x


def built(name):
    torch.manual_seed(0)
    kind = type("Model", (Loops,), {"forward": getattr(Loops, name)})
    return attn8.apply(kind().eval(), linear=True)


def are_equal(got, want):
    if isinstance(want, tuple | list):
        return len(got) == len(want) and all(map(are_equal, got, want))
    return torch.equal(got, want) if isinstance(want, torch.Tensor) else got == want


def alone(model, *args, **kwargs):
    with blocks.joined(False):
        return model(*args, **kwargs)


def checked_calls(model, x=X):
    """The native calls of a run, whose result must be that of each block alone."""
    for _ in range(2):
        torch.manual_seed(0)
        with blocks.native_calls() as calls:
            got = model(x)
        torch.manual_seed(0)
        assert are_equal(got, alone(model, x))
    return len(calls)


@pytest.mark.parametrize("name", [x for x in vars(Loops) if x[-1].isdigit()])
def test_a_loop_means_what_it_says(name):
    assert checked_calls(built(name)) == int(name[-1])


def test_blocks_join_only_once_a_kind_of_call_has_come_several_times(monkeypatch):
    monkeypatch.setattr(turns, "CALLS_BEFORE", 2)
    model, counts = built("plain_1"), []
    for _ in range(6):
        with blocks.native_calls() as calls:
            model(X)
        counts.append(len(calls))
    assert (counts[1:], attn8.stats(model).blocks) == ([4, 4, 4, 1, 1], 24)
    assert (attn8.stats(model).linear, attn8.stats(model).exact) == (96, 24)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_block_takes_effect(change, monkeypatch):
    model = built("plain_1")
    assert checked_calls(model) == 1
    before = model(X)
    monkeypatch.setattr("blocks.test_changes.GAIN", 1.0)
    CHANGES[change](model.layers[2], monkeypatch)
    checked_calls(model)
    assert not torch.equal(model(X), before)


LOOP_CHANGES = {
    "attribute": lambda x: setattr(x, "depth", 3),
    "replaced block": lambda x: x.layers.__setitem__(1, x.layers[0]),
    "removed block": lambda x: x.layers.__delitem__(1),
    "class of a block": lambda x: setattr(x.layers[1], "__class__", Negated),
    "forward of a block": lambda x: setattr(x.layers[1], "forward", torch.sin),
    "forward": lambda x: setattr(type(x), "forward", Loops.skips_1),
    "removed part": lambda x: attn8.remove(x.layers[1]),
}


class Negated(Block):
    def forward(self, x):
        return -super().forward(x)


@pytest.mark.parametrize("change", LOOP_CHANGES)
def test_a_change_to_the_loop_takes_effect(change):
    model = built("decorated_1")
    before = model(X)
    LOOP_CHANGES[change](model)
    checked_calls(model)
    assert not torch.equal(model(X), before)


def test_a_set_that_the_loop_reads_is_watched():
    model = built("skips_1")
    before = model(X)
    model.skipped.add(2)
    assert (checked_calls(model), torch.equal(model(X), before)) == (1, False)


def test_code_that_differs_from_its_file_is_left_alone():
    model = built("plain_1")
    code = Loops.by_index_1.__code__
    edited = code.replace(co_consts=tuple(2 if x == 3 else x for x in code.co_consts))
    type(model).forward = type(Loops.by_index_1)(edited, globals())
    assert checked_calls(model) == 4


def test_a_hook_splits_the_program_there_and_no_more():
    model, seen = attn8.apply(nn.Sequential(*(Block() for _ in range(7))).eval(), linear=True), []
    assert checked_calls(model) == 1
    model[3].register_forward_hook(lambda *x: seen.append(x))
    assert (checked_calls(model), len(seen)) == (3, 4)


def test_one_capture_serves_other_sizes_and_lists_every_layer(monkeypatch):
    model = built("plain_1")
    model(X), model(torch.randn(2, 20, 64))
    monkeypatch.setattr(turns, "Stack", pytest.fail)
    for shape in [(3, 2), (5, 14), (2, 40)]:
        x = torch.randn(*shape, 64)
        with attn8.record() as got:
            model(x)
        with attn8.record() as want:
            alone(model, x)
        assert (checked_calls(model, x), len(got), got) == (1, 20, want)


class ByLength(Block):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[1] > 8 else 1)


def test_a_later_block_that_looks_at_sizes_is_obeyed():
    model = attn8.apply(nn.Sequential(Block(), ByLength()).eval(), linear=True)
    assert [checked_calls(model, torch.randn(2, n, 64)) for n in (6, 12)] == [1, 1]


def test_gradients_and_autocast_reach_the_blocks_own_code():
    model = built("plain_1")
    model(X)
    with torch.enable_grad():
        model(X).sum().backward()
    with torch.autocast("cpu"):
        assert checked_calls(model) == 0
    assert all(x.grad is not None for x in model.parameters())


def test_an_error_shows_the_line_of_the_loop():
    model = built("plain_1")
    model(X)
    with pytest.raises(RuntimeError) as caught:
        model(X[..., :5])
    assert "x = layer(x)" in [x.line for x in traceback.extract_tb(caught.tb)]


def test_threads_share_a_stack():
    model, inputs = built("plain_1"), [torch.randn(2, n % 9 + 2, 64) for n in range(40)]
    with ThreadPoolExecutor(4) as threads:
        got = [*threads.map(torch.no_grad()(model), inputs)]
    assert attn8.stats(model).blocks == 160
    assert are_equal(got, [alone(model, x) for x in inputs])


def decoder():
    config = transformers.LlamaConfig(
        vocab_size=99, hidden_size=64, intermediate_size=96, num_hidden_layers=3,
        num_attention_heads=2,
    )  # fmt: skip
    return attn8.apply(transformers.LlamaForCausalLM(config).eval(), linear=True)


IDS = torch.arange(3, 13).view(2, 5)


def test_a_stack_keeps_nothing_alive_and_is_not_stored():
    model = decoder()
    cache = transformers.DynamicCache(config=model.config)
    want = model(IDS, **holding(cache)).logits
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other(IDS)
        with blocks.native_calls() as calls:
            assert (torch.equal(other(IDS).logits, want), len(calls)) == (True, 1)
    gc.collect()
    gc.disable()
    try:
        watched = [
            *map(weakref.ref, (cache, model.model, model.model.layers[1].mlp.up_proj.weight))
        ]
        del model, cache
        assert [x() for x in watched] == [None] * 3
    finally:
        gc.enable()


def test_blocks_that_share_a_layer_of_the_cache_see_each_others_tokens():
    model = decoder()
    model.model.layers[2].self_attn.layer_idx = 1
    model(IDS[:, :1])
    with blocks.unfused():
        want = model(IDS[:, :1]).logits
    assert routes.error(model(IDS[:, :1]).logits, want) < 1e-3


def test_hidden_states_are_collected_from_fused_blocks():
    model = decoder()
    model(IDS)
    got = model(IDS, output_hidden_states=True).hidden_states
    assert (attn8.stats(model).blocks, attn8.stats(model).unfused) == (6, {})
    with blocks.unfused():
        assert routes.error(got, model(IDS, output_hidden_states=True).hidden_states) < 1e-3
    with blocks.native_calls() as calls:
        model(IDS)
    assert len(calls) == 1


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer")
def test_a_signal_stops_a_program_between_its_stages():
    places, no_attention = [(2, 0, 0, 1)] * 4, (0, 0, False, 0, False)

    def stage(ops, tensor):
        steps = [(op, (1, 4096, 0), 1.0, places, no_attention, False) for op in ops]
        return steps, (0, 0, 4096), [], [], [tensor]

    idle, last = stage(["load", "tanh"], 0), stage(["fill", "store"], 1)
    program = _native.Program(machine.selected(), [idle] * 5000 + [last], 2)
    x, out = torch.zeros(2, 1, 1024, 4096)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            program.run([to_dlpack(x), to_dlpack(out)], 1, 1024, [], False, machine.threads())
    finally:
        signal.signal(signal.SIGALRM, before)
    assert not out.any()

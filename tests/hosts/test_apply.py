import copy
import inspect
import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import attn8
from models import Stack, check_apply

X = torch.randn(2, 80, 64, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def calls_of(model, *args, **kwargs):
    with attn8.record() as calls:
        model(*(args or (X,)), **kwargs)
    return [(call.module, call.precision) for call in calls]


def test_apply_changes_nothing_else_and_remove_undoes_it():
    model = Stack()
    before = [dict(vars(module)) for module in model.modules()]
    signature, keys = inspect.signature(model.forward), list(model.state_dict())
    assert attn8.apply(attn8.apply(model), precision="int8", backend="cpu") is model
    assert (type(model), inspect.signature(model.forward), list(model.state_dict())) == (
        Stack,
        signature,
        keys,
    )
    assert calls_of(model) == [("layers.0", "int8"), ("layers.1", "int8")]
    attn8.remove(model)
    assert [vars(module) for module in model.modules()] == before
    check_apply(model, lambda: model(X, causal=True))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@torch.no_grad()
def test_a_copy_is_applied_and_independent(duplicate):
    model = attn8.apply(Stack(), backend="cpu")
    twin, want = duplicate(model), model(X)
    for parameter in model.parameters():
        parameter.zero_()
    assert torch.equal(twin(X), want)
    attn8.remove(twin)
    assert (len(calls_of(model)), calls_of(twin)) == (2, [])


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_other_models_and_threads_are_untouched_even_after_a_failure(failure):
    model, other, elsewhere = attn8.apply(Stack()), Stack(), []

    def interrupt(*_):
        with ThreadPoolExecutor(1) as pool:
            elsewhere.extend(pool.submit(calls_of, other).result())
        raise failure

    with model.layers[1].project.register_forward_hook(interrupt), pytest.raises(failure):
        model(X)
    assert elsewhere == calls_of(other) == []
    assert len(calls_of(model)) == 2


def test_wrappers_of_other_libraries_survive():
    model = Stack()
    own = model.forward = lambda x: Stack.forward(model, x)
    attn8.remove(attn8.apply(model))
    assert model.forward is own
    inner = attn8.apply(model).forward
    outer = model.forward = lambda x: inner(x)
    attn8.remove(model)
    assert (model.forward, calls_of(model)) == (outer, [])


def test_skip():
    model = attn8.apply(nn.Sequential(Stack(), Stack()), backend="cpu", skip=["0", "*.layers.1"])
    assert [precision for _, precision in calls_of(model)] == ["exact", "exact", "auto", "exact"]
    with pytest.raises(ValueError, match="'decoder' matches no module"):
        attn8.apply(model, skip="decoder")
    assert len(calls_of(model)) == 4


def test_a_module_that_joins_follows_the_policy_and_counts_go_on():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), Stack())
    attn8.apply(model, backend="cpu", precision="int16", linear=True, skip=["0", "*.layers.1"])
    before = calls_of(model)
    model[0] = nn.Linear(64, 64)
    model.append(Stack())
    later = [(name.replace("2", "3", 1), precision) for name, precision in before[1:]]
    assert calls_of(model) == before + later
    assert attn8.stats(model[2]).low_precision == 2


def test_a_part_that_was_removed_or_applied_by_itself_stays_so():
    model = attn8.apply(nn.Sequential(Stack(), Stack(), Stack()), backend="cpu")
    attn8.remove(model[0])
    attn8.apply(model[1], backend="cpu", precision="int16")
    model.append(nn.Identity())
    assert [precision for _, precision in calls_of(model)] == ["int16"] * 2 + ["auto"] * 2


def test_warns_once_without_attention():
    model = attn8.apply(nn.Sequential(nn.Linear(64, 4)))
    with pytest.warns(UserWarning, match="met no attention"):
        model(X)
    with warnings.catch_warnings(action="error"):
        model(X)
        attn8.apply(Stack())(X)


@torch.no_grad()
def test_short_steps_do_not_switch_off_longer_ones():
    model, long = attn8.apply(Stack()), torch.randn(1, 2048, 64)
    want = model(long)
    assert torch.equal(model(X[:, :1]), model(X[:, :1]))
    assert torch.equal(model(long), want)
    assert len(calls_of(model, X[:, :1])) == 2


@pytest.mark.parametrize("apply_first", [True, False])
def test_before_or_after_compile(apply_first):
    torch.compiler.reset()
    model = attn8.apply(Stack(), backend="cpu") if apply_first else Stack()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    if not apply_first:
        assert calls_of(compiled) == []
        attn8.apply(compiled, backend="cpu")
    assert calls_of(compiled) == [("layers.0", "auto"), ("layers.1", "auto")]
    attn8.remove(compiled)
    assert calls_of(compiled) == []


def test_repeated_blocks_compile_once():
    torch.compiler.reset()
    model, graphs = attn8.apply(Stack(*[1.0] * 12), backend="cpu"), []

    def count(graph, _):
        graphs.append(graph)
        return graph

    for layer in model.layers:
        layer.compile(fullgraph=True, backend=count)
    assert [name for name, _ in calls_of(model)] == [f"layers.{i}" for i in range(12)]
    assert len(graphs) == 1


PADDING = torch.arange(80) >= torch.tensor([[80], [33]])


def test_multihead_attention():
    model = nn.MultiheadAttention(64, 2, batch_first=True).eval()
    check_apply(model, lambda: model(X, X, X, PADDING, need_weights=False)[0])
    check_apply(model, lambda: model(X, X, X, PADDING)[0])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_transformer_encoder_with_its_fused_path_and_zeroed_padding(nested):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested)

        def forward(self, x):
            return self.encoder(x, src_key_padding_mask=PADDING)

    model = Outer().eval()
    assert check_apply(model, lambda: model(X))[0].module == "encoder.layers.0.self_attn"
    check_apply(model.encoder, lambda: model(X))
    check_apply(model.encoder.layers[0], lambda: model.encoder.layers[0](X))


def test_transformer_encoder_layer_compiled():
    model = attn8.apply(
        nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval(), backend="cpu"
    )
    assert calls_of(torch.compile(model, fullgraph=True, backend="aot_eager")) == [
        ("self_attn", "auto")
    ]

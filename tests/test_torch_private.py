"""When a new torch changes one of its private names, the test of that name says so."""

import importlib

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from attn8 import torch_private as private
from models import needs_jit_trace, needs_new_torch

X = torch.ones(1, 1, 2, 4)


class Spy(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, _, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def answer_under(run, question):
    answers = []
    run(lambda x: answers.append(question()) or x + 1)
    return answers[0]


def test_a_mode_is_shown_builtin_sdpa():
    with Spy() as spy:
        nn.functional.scaled_dot_product_attention(X, X, X)
    assert spy.seen == [private.builtin_sdpa]


def test_the_stack_of_modes():
    private.push_mode(spy := Spy())
    state = private.mode_count(), private.mode_at(0), X.neg()
    assert private.pop_mode() is spy
    assert (*state[:2], private.mode_count(), spy.seen) == (1, spy, 0, [torch.Tensor.neg])


def test_without_dispatch_modes():
    with FakeTensorMode(), private.without_dispatch_modes():
        assert not private.is_fake(torch.ones(1))


def test_functions_disabled_hides_ops_from_modes():
    with Spy() as spy, private.functions_disabled():
        X.neg()
    assert spy.seen == []


def test_view_base():
    assert private.view_base(X.mT) is X
    assert private.view_base(X) is None


def test_multi_head_body_shows_its_sdpa():
    layer, x = nn.MultiheadAttention(4, 1), torch.randn(3, 1, 4)
    weights = (layer.in_proj_weight, layer.in_proj_bias, None, None, False, 0.0)
    with Spy() as spy:
        out, _ = private.multi_head_body(
            x, x, x, 4, 1, *weights, *layer.out_proj.parameters(), need_weights=False
        )
    assert private.builtin_sdpa in spy.seen
    torch.testing.assert_close(out, layer(x, x, x)[0])


def test_children_by_name():
    layer = nn.MultiheadAttention(4, 1)
    assert private.children_by_name(layer) == {"out_proj": layer.out_proj}


@pytest.mark.parametrize("norm_first", [False, True])
def test_unfused_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(4, 2, 4, norm_first=norm_first).eval()
    given = torch.randn(3, 2, 4), torch.eye(3, dtype=torch.bool), torch.tensor([[0, 0, 1]] * 2) > 0
    assert torch.equal(private.unfused_encoder_layer(layer, *given), layer(*given))


def test_assert_on_device():
    with pytest.raises(RuntimeError, match="wrong"):
        private.assert_on_device(torch.tensor(False), "wrong")


def test_run_while_tracing():
    runs = []

    @private.run_while_tracing
    def count():
        runs.append(1)
        return 2

    compiled = torch.compile(lambda x: x * count(), fullgraph=True, backend="eager")
    assert (compiled(X).sum(), compiled(X).sum(), runs) == (16, 16, [1])


@pytest.mark.filterwarnings("ignore:.*jit.trace")
@pytest.mark.parametrize(
    ("question", "run"),
    [
        (private.is_transformed, lambda f: torch.vmap(f)(X)),
        (private.is_traced, lambda f: torch.vmap(f)(X)),
        (private.is_traced, lambda f: torch.fx.experimental.proxy_tensor.make_fx(f)(X)),
        pytest.param(private.is_traced, lambda f: torch.jit.trace(f, X), marks=needs_jit_trace),
        pytest.param(
            private.is_jit_tracing, lambda f: torch.jit.trace(f, X), marks=needs_jit_trace
        ),
        (private.in_forward_differentiation, lambda f: torch.func.jvp(f, (X,), (X,))),
        (
            private.in_differentiated_function,
            lambda f: checkpoint(f, X.clone().requires_grad_(), use_reentrant=True),
        ),
    ],
)
def test_what_is_at_work(question, run):
    with torch.no_grad():
        assert not question()
    assert answer_under(run, question)


class WithContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.detach()
        return x + private.in_differentiated_function()


class WithOtherNames(torch.autograd.Function):
    forward = staticmethod(lambda self, x: x + private.in_differentiated_function())


class WithoutContext(torch.autograd.Function):
    @staticmethod
    def forward(*xs):
        return xs[0] + private.in_differentiated_function()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


@pytest.mark.parametrize("function", [WithContext, WithOtherNames, WithoutContext])
@pytest.mark.parametrize("learns", [False, True])
def test_a_function_is_differentiated_if_its_own_input_learns(function, learns):
    class Outer(nn.Module):
        def forward(self, weight):
            return function.apply(torch.zeros((), requires_grad=learns))

    assert Outer()(nn.Parameter(X)) == learns


def test_fused_ranks():
    kernels = {rank: private.sdpa_kernel_for(*torch.zeros(3, *[8] * rank)) for rank in range(2, 6)}
    assert tuple(rank for rank, x in kernels.items() if x.name != "MATH") == private.FUSED_RANKS


@pytest.mark.parametrize(
    ("between", "is_used"),
    [(lambda x, y: y.mT, False), (lambda x, y: x.shape[0], False), (lambda x, y: x.mT, True)],
)
def test_a_use_of_traced_memory_is_found(between, is_used):
    def traced(y):
        x = y + 1
        name, memory = private.last_traced()
        between(x, y)
        return private.may_have_used(memory, name), private.may_have_used(memory, "another graph's")

    torch.compiler.reset()
    compiled = torch.compile(traced, backend="eager", fullgraph=True, dynamic=True)
    assert compiled(torch.ones(3, 4)) == (is_used, True)


@pytest.mark.parametrize("mapped", [False, pytest.param(True, marks=needs_new_torch)])
def test_a_write_clears_the_mark_without_a_copy(mapped):
    x = torch.frombuffer(bytearray(16), dtype=torch.float32) if mapped else torch.zeros(4)
    alias = x.view(2, 2)
    assert (private.mark_unwritten(x) is None) == mapped
    assert not mapped or private.swap_memory(x.untyped_storage(), x.clone().untyped_storage())
    address = x.data_ptr()
    assert private.storage_address(private.mark_unwritten(x)) == address
    assert (x + 1).sum() == 4
    assert private.is_unwritten(x)
    alias.data[0, 0] = 1
    assert (private.is_unwritten(x), x[0], x.data_ptr()) == (False, 1, address)


def test_is_fake():
    assert private.is_fake(FakeTensorMode().from_tensor(X))
    assert not private.is_fake(X)


def test_a_tensor_without_data():
    class Hollow(torch.Tensor):
        __torch_function__ = __torch_dispatch__ = classmethod(lambda *_: "caught")

    hollow = private.tensor_without_data(Hollow, (2**20, 2**20), X.dtype, X.device)
    with private.subclasses_disabled():
        assert hollow.shape == (2**20, 2**20)
    assert hollow.shape == "caught"
    assert private.tree_map(str, {"a": [1]}) == {"a": ["1"]}


def test_refuse_as_data():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: None)

    one, other = (private.tensor_without_data(Hollow, (n,), X.dtype, X.device) for n in (1, 2))
    private.refuse_as_data(Hollow, "it has none")
    with pytest.raises(TypeError, match="it has none"):
        torch.ones(1).data = one
    one.data = other
    assert one.shape == (2,)


def test_take_over():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: None)

    x, result = private.tensor_without_data(Hollow, (3,), X.dtype, "meta"), torch.ones(3)
    private.take_over(x, result)
    assert (type(x), x.data_ptr(), x.sum()) == (torch.Tensor, result.data_ptr(), 3)


def test_sdpa_kernel_for():
    kernels = [private.sdpa_kernel_for(x, x, x).name for x in (X, X[0, 0])]
    assert kernels == ["FLASH_ATTENTION", "MATH"]


def test_compiled_modules():
    model = nn.Sequential(nn.Linear(1, 1))
    shell = torch.compile(model)
    assert (private.is_compile_shell(shell), private.is_compiled(model)) == (True, False)
    assert [private.without_compile_shells(name) for name, _ in shell.named_modules()][1:] == [
        "",
        "0",
    ]
    model.compile()
    assert (private.is_compile_shell(model), private.is_compiled(model)) == (False, True)


def test_hooks_and_replicas():
    layer = nn.Identity()
    layer.register_forward_pre_hook(pytest.fail)
    assert private.forward_hooks(layer) == [pytest.fail]
    private.remove_pre_hook(layer, pytest.fail)
    assert not private.forward_hooks(layer)
    assert layer(X) is X
    assert not private.has_forward_hooks(layer)
    layer.register_forward_hook(print)
    replica = getattr(layer, private.REPLICATE)()
    assert private.has_forward_hooks(replica)
    assert (private.is_replica(replica), private.is_replica(layer)) == (True, False)


def test_users_of_a_storage():
    x = torch.zeros(3)
    assert private.users_of(x) == (1, 1)
    view = x[1:]
    assert private.users_of(x) == (2, 2)
    assert (private.is_alias(view, x), private.is_alias(X, x)) == (True, False)
    assert private.storage_address(view) == x.data_ptr()


def test_the_tables_of_a_module():
    norm = nn.BatchNorm1d(1)
    parameters, buffers, children = (vars(norm)[name] for name in private.MODULE_TABLES)
    assert ([*parameters], "running_mean" in buffers, children) == (["weight", "bias"], True, {})
    norm.register_forward_hook(print), norm.register_forward_pre_hook(print)
    assert [len(vars(norm)[name]) for name in private.FORWARD_HOOKS] == [1, 1]
    assert not any(private.global_forward_hooks)
    with nn.modules.module.register_module_forward_hook(print):
        assert any(private.global_forward_hooks)


def test_the_calls_of_a_module():
    layer = nn.Identity()
    assert nn.Module.__call__ is private.module_calls["_wrapped_call_impl"]
    assert private.module_calls["_call_impl"](layer, X) is X
    vars(layer)[private.COMPILED_CALL] = torch.neg
    assert torch.equal(layer(X), -X)


def test_subclass_unwrapping():
    home, name = private.SUBCLASS_UNWRAPPING
    layer = nn.Linear(1, 1)
    assert getattr(importlib.import_module(home), name)(layer) is layer


def test_jit_tracing_state():
    assert private.jit_tracing_state() is None


def test_state_hooks():
    layer, seen = nn.Linear(1, 1), []
    private.add_state_hooks(layer, hook := lambda *x: seen.append(x[2]))
    layer.load_state_dict(layer.state_dict())
    private.remove_state_hooks(layer, type(hook))
    layer.load_state_dict(layer.state_dict())
    assert seen == ["", ""]


def test_operator_name():
    assert private.operator_name(torch.ops.aten.add_.Tensor) == "add_"


def test_argument_names():
    assert private.argument_names(torch.ops.aten.mm.default) == ["self", "mat2"]


def test_written_arguments():
    aten, (x, y, z) = torch.ops.aten, "xyz"
    assert private.written_arguments(aten.add_.Tensor, (x, y), {}) == [x]
    assert private.written_arguments(aten.add.out, (x, y), {"out": z}) == [z]
    assert private.written_arguments(aten.view.default, (x, y), {}) == []


@pytest.mark.parametrize("fullgraph", [False, True])
def test_may_break_graph(fullgraph):
    torch.compiler.reset()
    traced = torch.compile(
        lambda x: x + private.may_break_graph(), backend="eager", fullgraph=fullgraph
    )
    assert traced(torch.zeros(())) == (not fullgraph)


def test_outside_graphs():
    is_compiling = private.outside_graphs(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + is_compiling(), backend="eager")(torch.zeros(())) == 0


def test_only_inlined():
    @private.only_inlined
    def is_traced(x):
        return x + torch.compiler.is_compiling()

    compiled = torch.compile(lambda x: is_traced(x), backend="eager", fullgraph=True)
    assert (compiled(torch.zeros(())), torch.compile(is_traced)(torch.zeros(()))) == (1, 0)


def test_more_graphs():
    torch.compiler.reset()
    scaled = torch.compile(lambda x, name: x * len(name), backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=1), private.more_graphs(2):
        assert [scaled(torch.ones(()), name) for name in ("a", "bb")] == [1, 2]

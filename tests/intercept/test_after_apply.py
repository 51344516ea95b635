"""What worked before apply works after it."""

import gc
import io
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import attn8
from attn8.torch_private import REPLICATE, mode_count
from models import Attend, Attention, Stack, idle_warnings, needs_jit_trace, needs_tuned_kernel

pytestmark = [needs_tuned_kernel, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

LONG = torch.randn(1, 1500, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def kernel_calls(run):
    with attn8.record() as calls:
        run()
    return sum(call.backend == "cpu" for call in calls)


def test_the_answer_depends_neither_on_earlier_calls_nor_on_record():
    class TakesDict(Stack):
        def forward(self, features):
            return super().forward(features["x"])

    model = TakesDict()
    exact, want = model({"x": LONG}), attn8.apply(model)({"x": LONG})
    model({"x": LONG[:, :3]})
    assert torch.equal(model({"x": LONG}), want)
    with attn8.record():
        assert torch.equal(model({"x": LONG}), want)
    assert not torch.equal(want, exact)


@needs_jit_trace
def test_jit_trace_gives_exact_attention_and_a_warning():
    model = Stack()
    want = model(LONG)
    with idle_warnings() as said:
        traced = torch.jit.trace(attn8.apply(model), LONG, check_trace=False)
    assert torch.equal(traced(LONG), want)
    assert ["jit.trace" in text for text in said] == [True]


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_gives_exact_attention_and_a_warning(dynamo):
    import onnxruntime

    model, file = nn.Sequential(Stack()).eval(), io.BytesIO()
    want = model(LONG)
    with idle_warnings() as said:
        program = torch.onnx.export(
            attn8.apply(model), (LONG,), None if dynamo else file, input_names=["x"], dynamo=dynamo
        )
    stored = program.model_proto.SerializeToString() if dynamo else file.getvalue()
    (got,) = onnxruntime.InferenceSession(stored).run(None, {"x": LONG.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), want, atol=1e-4, rtol=1e-4)
    assert ["ONNX" in text for text in said] == [True]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_kernel(strict):
    model = attn8.apply(Stack())
    program = torch.export.export(model, (LONG,), strict=strict).module()
    assert torch.equal(program(LONG), model(LONG))
    assert kernel_calls(lambda: program(LONG)) == 2


def test_a_watched_module_that_dynamo_gives_up_on_keeps_its_meaning():
    class Breaking(nn.Module):
        def forward(self, x):
            for _ in range(2):
                torch._dynamo.graph_break()  # In a loop, so the whole frame is left to Python.
                x = x + torch.zeros(x.shape, dtype=x.dtype, device=x.device)
            return functional.scaled_dot_product_attention(x, x, x)

    torch.compiler.reset()
    model = attn8.apply(Breaking())
    assert torch.equal(torch.compile(model, backend="eager")(LONG), model(LONG))


def test_symbolic_tracing():
    model = nn.Sequential(nn.Linear(64, 64), Twice())
    want = model(LONG)
    with idle_warnings() as said:
        traced = torch.fx.symbolic_trace(attn8.apply(model))
    assert torch.equal(traced(LONG), want)
    assert len(said) == 1


class Twice(nn.Module):
    def forward(self, x):
        return 2 * functional.scaled_dot_product_attention(x, x, x)


def test_a_forward_patched_on_the_class_takes_effect(monkeypatch):
    model = attn8.apply(Stack())
    monkeypatch.setattr(Attention, "forward", lambda self, x, causal: Twice().forward(x))
    assert kernel_calls(lambda: model(LONG)) == 2
    monkeypatch.setattr(Stack, "forward", lambda self, x: "patched")
    assert model(LONG) == "patched"


def test_a_class_patched_to_call_attention_is_caught(monkeypatch):
    class Plain(nn.Module):
        def forward(self, x):
            return x

    model = attn8.apply(nn.Sequential(Plain(), Twice()))
    monkeypatch.setattr(Plain, "forward", Twice.forward)
    assert kernel_calls(lambda: model(LONG)) == 2


def test_attention_added_after_apply_is_caught():
    model = attn8.apply(Stack())
    model(LONG)
    model.layers.append(Attention())
    model.layers[0] = Attention()
    assert kernel_calls(lambda: model(LONG)) == 3


@pytest.mark.parametrize("first", [True, False])
def test_a_wrapper_around_sdpa_hides_nothing(first, monkeypatch):
    sdpa, model, seen = functional.scaled_dot_product_attention, Stack(), []
    if not first:
        attn8.apply(model)
    monkeypatch.setattr(
        functional, "scaled_dot_product_attention", lambda *x, **y: seen.append(1) or sdpa(*x, **y)
    )
    if first:
        attn8.apply(model)
    assert (kernel_calls(lambda: model(LONG)), len(seen)) == (2, 2)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.filterwarnings("ignore:attn8 is idle")
def test_checkpointed_training_stays_exact(reentrant):
    def train(model):
        x = LONG.clone().requires_grad_()
        with torch.enable_grad():
            out = checkpoint(model, x, use_reentrant=reentrant)
            out.square().sum().backward()
        return torch.stack([out, x.grad])

    model = Stack()
    assert torch.equal(train(model), train(attn8.apply(model)))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_anywhere_leaves_no_mode_behind():
    model = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval()
    attn8.apply(model, backend="cpu")(x := torch.randn(1, 16, 32))
    for stop in range(10_000):
        chances = iter(range(stop))

        def interrupt(frame, event, _, chances=chances):
            """Python looks for signals as a function begins, and after a call into C."""
            if event in ("call", "c_return") and next(chances, None) is None:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            model(x)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
            torch.set_grad_enabled(False)
        assert mode_count() == 0
        if len(list(chances)) > 1:
            break
    assert 100 < stop < 9_999


def test_del_frees_the_model_and_a_kept_forward_still_runs():
    gc.disable()
    try:
        model = attn8.apply(Stack())
        want, weight = model(LONG), weakref.ref(model.layers[0].project.weight)
        forward = model.forward
        del model
        assert torch.equal(forward(LONG), want)
        del forward
        assert weight() is None
    finally:
        gc.enable()


def test_a_replica_runs_its_own_weights():
    model = attn8.apply(Attention())
    replica = getattr(model, REPLICATE)()
    replica.sharpness = 0.0
    assert not torch.equal(replica(LONG), model(LONG))
    assert kernel_calls(lambda: replica(LONG)) == 1


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, x, x)


class Processor:
    def __call__(self, *x):
        return getattr(functional, "_".join(["scaled", "dot", "product", "attention"]))(*x)


class Hidden(torch.autograd.Function):
    @staticmethod
    def forward(_, *x):
        return functional.scaled_dot_product_attention(*x)


@pytest.mark.parametrize(
    "function",
    [
        functional.scaled_dot_product_attention,
        Processor(),
        Processor().__call__,
        Hidden.apply,
        Attend().forward,
        lambda *x: [functional.scaled_dot_product_attention][0](*x),
        eval("lambda *x: Attend()(*x)"),
    ],
)
def test_attention_is_found_however_it_is_called(function):
    model = attn8.apply(nn.Sequential(Calls(function)))
    assert kernel_calls(lambda: model(LONG)) == 1

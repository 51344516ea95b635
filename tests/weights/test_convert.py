"""A converted model is the same model, in a quarter of the memory."""

import copy
import io
import pickle
import weakref

import accelerate
import peft
import pytest
import torch
from torch import nn

import attn8
from attn8.numerics.metrics import relative_error
from attn8.spec.weight_format import Form
from attn8.weights import coding, multiply
from attn8.weights.coded import CodedWeight
from models import TiedModel as Model
from models import answer, needs_jit_trace, needs_tuned_kernel

pytestmark = needs_tuned_kernel

IDS = torch.randint(200, (2, 9), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def pair():
    plain = Model().eval()
    return plain, attn8.convert(copy.deepcopy(plain))


def test_the_floats_are_dropped_and_tied_weights_stay_one():
    model = Model()
    want, floats = model(IDS), weakref.ref(model.up.weight.untyped_storage())
    size = sum(x.nbytes for x in model.parameters())
    assert attn8.convert(model) is model
    assert (floats(), model.out.weight is model.embed.weight) == (None, True)
    state = model.state_dict()
    assert {type(x) for x in state.values()} == {torch.Tensor}
    assert sum({x.data_ptr(): x.nbytes for x in state.values()}.values()) < 0.3 * size
    assert 0.005 < relative_error(model(IDS), want) < 0.03
    assert (attn8.stats(model).linear, attn8.stats(model).float_weights) == (3, {})


READS = {
    "itself": lambda w: w + 0,
    "transposed": lambda w: w.T.contiguous(),
    "slice": lambda w: w[3:9, ::2] * 1,
    "rows": lambda w: w[torch.tensor([[5, -1]])],
    "selected": lambda w: w.index_select(0, torch.tensor([7, 2])),
    "flat": lambda w: w.data.view(-1)[100:].clone(),
    "chunks": lambda w: torch.cat(w.chunk(2)[::-1]),
    "double": lambda w: w.double() + 0,
    "numpy": lambda w: torch.tensor(w.detach().numpy()),
    "list": lambda w: torch.tensor(w.tolist()),
    "from the left": lambda w: w @ torch.linspace(0, 1, w.shape[1]),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("name", ["up", "down", "embed"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_reads_as_floats(pair, name, read, mode):
    with mode():
        want, got = (READS[read](getattr(x, name).weight) for x in pair)
    assert (type(got), got.shape, got.dtype) == (torch.Tensor, want.shape, want.dtype)
    assert relative_error(got, want) < 0.016


WRITES = {
    "in place": lambda w: w.neg_(),
    "data": lambda w: w.data.mul_(3),
    "a row": lambda w: w[3].fill_(0.1),
    "a column": lambda w: w.T.data[3].fill_(0.1),
    "items": lambda w: w.__setitem__(torch.arange(50), 0),
    "out": lambda w: torch.neg(w, out=w),
    "several": lambda w: torch._foreach_mul_([w], 2),
    "new data": lambda w: setattr(w, "data", w.flip(0)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", ["up", "down"])
def test_a_write_is_coded_again(pair, name, write):
    for model in pair:
        WRITES[write](getattr(model, name).weight)
    assert type(getattr(pair[1], name).weight) is CodedWeight
    assert relative_error(pair[1](IDS), pair[0](IDS)) < 0.035


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.t_(),
        lambda w: w[0].fill_(torch.nan),
        lambda w: w.numpy().fill(0),
        lambda w: setattr(w, "data", torch.zeros(3)),
        torch.from_dlpack,
    ],
)
def test_any_other_write_raises_and_changes_nothing(pair, write):
    want = pair[1](IDS)
    with pytest.raises((RuntimeError, ValueError, BufferError)):
        write(pair[1].up.weight)
    assert torch.equal(pair[1](IDS), want)


def test_a_change_of_under_half_a_step_is_not_rounded_away(pair):
    weight = pair[1].up.weight
    before, change = weight.clone(), 0.003 * weight.std() * torch.randn(weight.shape)
    weight.data += change
    assert 0.9 < ((weight - before) * change).sum() / change.square().sum() < 1.1


def test_writing_row_by_row_leaves_the_other_rows_alone(pair):
    weight = pair[1].up.weight
    for row in range(40):
        weight[row] = weight[row].flip(0)
    assert relative_error(weight[40:].clone(), pair[0].up.weight[40:]) < 0.016


def test_remove_leaves_a_plain_float_model(pair):
    want, model = pair[1](IDS), attn8.remove(pair[1])
    assert {type(x) for x in model.parameters()} == {nn.Parameter}
    assert (model.out.weight is model.embed.weight, b"attn8" in pickle.dumps(model)) == (
        True,
        False,
    )
    assert relative_error(model(IDS), want) < 0.02


def test_it_runs_without_the_kernels(pair, monkeypatch):
    for module in (coding, multiply):
        monkeypatch.setattr(module, "NO_KERNELS", "they were not built")
    with pytest.warns(UserWarning, match="not built"):
        assert relative_error(attn8.convert(copy.deepcopy(pair[0]))(IDS), pair[0](IDS)) < 0.025


def loaded(model, assign=False):
    torch.save(model.state_dict(), file := io.BytesIO())
    other = attn8.convert(Model())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    return other


def offloaded(model, folder=None):
    cpu = torch.device("cpu")
    model = (
        accelerate.disk_offload(model, folder, cpu)
        if folder
        else accelerate.cpu_offload(model, cpu)
    )
    assert model.up.weight.is_meta
    return model


def ahead_of_time(model, folder):
    program = torch.export.export(model, (IDS,))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "a.pt2"))
    return torch._inductor.aoti_load_package(path)


def exported(model, folder):
    torch.export.save(torch.export.export(model, (IDS,)).run_decompositions({}), folder / "a.pt2")
    return torch.export.load(folder / "a.pt2").module()


WAYS = {
    "deepcopy": lambda x, _: copy.deepcopy(x),
    "pickle": lambda x, _: pickle.loads(pickle.dumps(x)),
    "state dict": lambda x, _: loaded(x),
    "assigned state dict": lambda x, _: loaded(x, True),
    "shared": lambda x, _: x.share_memory(),
    "inference mode": lambda x, _: torch.inference_mode()(x),
    "offloaded": lambda x, _: offloaded(x),
    "on disk": offloaded,
    "compiled": lambda x, _: torch.compile(x, fullgraph=True, dynamic=True),
    "export": lambda x, _: torch.export.export(x, (IDS,)).module(),
    "strict export": lambda x, _: torch.export.export(x, (IDS,), strict=True).module(),
    "saved export": exported,
    "aot inductor": ahead_of_time,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_same_bits_by_other_ways(pair, way, tmp_path):
    torch.compiler.reset()
    want, other = pair[1](IDS), WAYS[way](pair[1], tmp_path)
    for _ in range(2):
        with attn8.record() as calls:
            assert torch.equal(other(IDS), want)
        assert [call.backend for call in calls] == ["cpu"] * 3


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers(pair, method):
    context, threads = torch.multiprocessing.get_context(method), torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP does not survive a fork.
    queue = context.Queue()
    worker = context.Process(target=answer, args=(pair[1].share_memory(), IDS, queue))
    worker.start()
    torch.set_num_threads(threads)
    assert queue.get(timeout=60) == (pair[1](IDS).tolist(), True, 3)
    worker.join()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.filterwarnings("ignore:attn8 is idle")
def test_another_float_type(pair, dtype):
    model = pair[1].to(dtype)
    assert (type(model.up.weight), model.up.weight.dtype) == (CodedWeight, dtype)
    assert (model(IDS).dtype, model.out.weight is model.embed.weight) == (dtype, True)
    assert relative_error(model(IDS), pair[0](IDS)) < 0.03


def test_gradients_pass_through(pair):
    with torch.enable_grad():
        pair[0](IDS).square().sum().backward()
        with pytest.warns(UserWarning, match="gradients"):
            pair[1](IDS).square().sum().backward()
    assert relative_error(pair[1].up.bias.grad, pair[0].up.bias.grad) < 0.04


def test_loras_are_loaded_switched_and_merged(pair):
    config = peft.LoraConfig(target_modules=["up"], init_lora_weights=False)
    models = []
    for model in pair:
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, config))
        models[-1].add_adapter("other", config)
    first = models[0](IDS)
    for change in (id, lambda x: x.set_adapter("other"), lambda x: x.merge_and_unload()):
        for model in models:
            change(model)
        assert relative_error(models[1](IDS), models[0](IDS)) < 0.03
    assert relative_error(models[0](IDS), first) > 0.2
    assert type(pair[1].up.weight) is CodedWeight


def test_what_is_skipped_or_not_finite_stays_float():
    model = Model()
    model.down.weight[3, 3] = torch.inf
    attn8.convert(model, skip="out")
    assert [name for name, x in model.named_parameters() if type(x) is CodedWeight] == ["up.weight"]


@pytest.mark.parametrize("options", [{"skip": "nothing"}, {"linear": False}, {"precision": "x"}])
def test_bad_options_convert_nothing(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        attn8.convert(model := Model(), **options)
    assert {type(x) for x in model.parameters()} == {nn.Parameter}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x[:-64], "truncated"),
        (lambda x: x[4:], "damaged"),
        (lambda x: x.index_fill(0, torch.tensor(8), 99), "upgrade attn8"),
        (lambda x: attn8.convert(nn.Linear(256, 128)).state_dict()["weight"], "has shape"),
    ],
)
def test_bad_bytes_get_a_clear_error(pair, damage, message):
    state = pair[1].state_dict()
    with pytest.raises(ValueError, match=rf"^up\.weight .*{message}"):
        pair[1].load_state_dict(state | {"up.weight": damage(state["up.weight"])})


def sort_by_size(row):
    codes = row.flatten()
    row.copy_(codes[(codes.int() - 128).abs().argsort()].view(row.shape))


DAMAGE = {
    "header": lambda x: x.header[3].add_(1),
    "gains": lambda x: x.gains[5].zero_(),
    "centre": lambda x: x.centre[0].fill_(torch.nan),
    "noise": lambda x: x.field("noise").zero_(),
    "sizes of its rows": lambda x: x.inverse_sizes[3].neg_(),
    "steps": lambda x: x.steps[18].fill_(torch.inf),
    "codes": lambda x: x.codes[2, 1, 3, 4, 0].zero_(),
    "codes, beyond a run's norm": lambda x: sort_by_size(x.codes[2, :, :, 4]),
    "codes, zeroed": lambda x: x.codes[2, 1].zero_(),
    "codes, and a step's exponent": lambda x: x.steps[48].mul_(4),
}


@pytest.mark.parametrize("part", DAMAGE)
@pytest.mark.parametrize("centred", [False, True])
def test_damage_to_any_part_of_any_expert_is_named(part, centred):
    form, like = Form(64, 128, centred=centred, experts=3), torch.randn(3, 64, 128)
    codes = coding.encode(like, form)
    CodedWeight.stored(codes, like, "experts.up")
    DAMAGE[part](form.parts(codes.view(3, -1)[2]))
    message = f"^experts.up is damaged, in the {part.partition(',')[0]} of expert 2"
    with pytest.raises(ValueError, match=message):
        CodedWeight.stored(codes, like, "experts.up")


ODD_WEIGHTS = {
    "zeros": torch.zeros_like,
    "identity": lambda x: torch.eye(*x.shape),
    "constant": torch.ones_like,
    "sparse": lambda x: x * (x > 3),
    "all sizes of row": lambda x: x * torch.logspace(-40, 15, len(x))[:, None],
    "all sizes of column": lambda x: x * torch.logspace(-30, 10, x.shape[1]),
}


@pytest.mark.parametrize("kind", ODD_WEIGHTS)
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("is_native", [True, False])
def test_no_whole_weight_is_taken_for_damaged(kind, centred, is_native, monkeypatch):
    monkeypatch.setattr(coding, "NO_KERNELS", None if is_native else "they were not built")
    like = ODD_WEIGHTS[kind](torch.randn(333, 150))
    weight = CodedWeight.of(like, Form(333, 150, centred=centred))
    for rows in (slice(0, 0), slice(5, 6), slice(100, 300)):
        weight[rows] *= 0.9
        assert CodedWeight.stored(weight.codes, like, "weight").form == weight.form


def test_a_float_model_refuses_the_bytes(pair):
    with pytest.raises(RuntimeError, match="size mismatch"):
        pair[0].load_state_dict(pair[1].state_dict(), strict=False)


@pytest.mark.filterwarnings("ignore:.*jit.trace")
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: setattr(nn.Linear(1, 1).weight, "data", x.up.weight.data), "float tensor's"),
        (lambda x: torch.utils.dlpack.to_dlpack(x.up.weight.data), "data pointer"),
        pytest.param(lambda x: torch.jit.trace(x, IDS), "torch.export", marks=needs_jit_trace),
    ],
)
def test_what_would_read_floats_from_its_memory_raises(use, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        use(attn8.convert(Model()))

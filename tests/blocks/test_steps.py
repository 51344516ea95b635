"""Each native step, on every instruction set, against float64 and to the error that it has."""

import pytest
import torch
from torch.nn import functional
from torch.utils.dlpack import to_dlpack

import foreign
from attn8.backends.cpu import _native, machine
from attn8.numerics.metrics import relative_error
from attn8.spec.weight_format import Form
from attn8.weights import coding

# With the most error, as a share of the larger of 1 and the result.
UNARY = {
    "copy": (torch.clone, 0),
    "gelu": (functional.gelu, 1e-6),
    "gelu_tanh": (lambda x: functional.gelu(x, approximate="tanh"), 4e-7),
    "silu": (functional.silu, 4e-7),
    "sigmoid": (torch.sigmoid, 2e-7),
    "tanh": (torch.tanh, 3e-7),
    "relu": (torch.relu, 0),
    "sqrt": (torch.sqrt, 1e-7),
    "rsqrt": (torch.rsqrt, 2e-7),
}
BINARY = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div}
OTHERS = ["mean", "normalize", "fill", "load", "load_weight", "store", "append", "linear", "attend"]
OF_SEQUENCE = 2
NO_ATTENTION = (0, 0, False, 0, False)


@pytest.fixture(params=foreign.FOREIGN_ISAS or machine.runnable())
def run(request):
    """Runs steps on rows of so many floats. The first tensor is [batch, tokens, width]."""

    def run(steps, floats, tensors, layers=(), weights=()):
        if foreign.FOREIGN_ISAS:
            return foreign.run_stage(request.param, steps, floats, tensors, layers, weights)
        own = [(to_dlpack(codes), None, to_dlpack(bias), torch.inf) for codes, bias in layers]
        stage = steps, (0, 0, floats), own, [*map(to_dlpack, weights)], [*range(len(tensors))]
        program = _native.Program(request.param, [stage], len(tensors))
        size = tensors[0].shape[:2]
        if program.run([*map(to_dlpack, tensors)], *size, [], False, machine.threads()) is None:
            raise ValueError("a tensor does not fit")

    return run


def at(offset, group_stride=0, stride=1):
    return OF_SEQUENCE, offset, group_stride, stride


def step(op, width, *places, groups=1, index=0, number=0.0, attention=NO_ATTENTION):
    return op, (groups, width, index), number, [*places, *[at(0)] * 4][:4], attention, False


def computed(run, x, width, *steps, more=(), **operands):
    """x is loaded at the start of each row, and the result is stored from right behind it."""
    inputs, out = x.shape[2], x.new_empty((*x.shape[:2], width))
    all_steps = [
        step("load", inputs, at(0)),
        *steps,
        step("store", width, at(0), at(inputs), index=1),
    ]
    run(all_steps, inputs + width, [x, out, *more], **operands)
    return out


def worst(got, want):
    return ((got - want).abs() / want.abs().clamp_min(1)).max()


def test_every_operation_is_tested():
    assert sorted(_native.OPS) == sorted([*UNARY, *BINARY, *OTHERS])


@pytest.mark.parametrize("op", UNARY)
@pytest.mark.parametrize("width", [5, 601])
def test_a_function_is_right_at_every_size(run, op, width):
    sizes = torch.cat([torch.linspace(1e-9, 12, 2505), torch.logspace(-30, 30, 500)])
    x = torch.cat([sizes, sizes if "sqrt" in op else -sizes]).view(1, -1, width)
    function, bound = UNARY[op]
    got = computed(run, x, width, step(op, width, at(width), at(0)))
    assert worst(got, function(x.double())) <= bound


@pytest.mark.parametrize("op", UNARY)
def test_a_nan_stays_in_its_place(run, op):
    got = computed(run, torch.tensor([[[1.0, torch.nan, 2.0]]]), 3, step(op, 3, at(3), at(0)))
    assert got.isnan().tolist() == [[[False, True, False]]]


@pytest.mark.parametrize("op", BINARY)
@pytest.mark.parametrize("repeats", ["neither", "first", "second", "groups"])
def test_arithmetic_is_exact_and_broadcasts(run, op, repeats):
    x = torch.randn(2, 3, 2 * 3 * 21)
    first, second = x.unflatten(2, (2, 3, 21)).unbind(2)
    places = [
        at(0, 21, repeats != "first"),
        at(63, 21 * (repeats != "groups"), repeats != "second"),
    ]
    first = first[..., :1] if repeats == "first" else first
    second = {"second": second[..., :1], "groups": second[:, :, :1]}.get(repeats, second)
    own = step(op, 21, at(126, 21), *[tuple(map(int, x)) for x in places], groups=3)
    assert torch.equal(computed(run, x, 63, own), BINARY[op](first, second).flatten(2))


@pytest.mark.parametrize("width", [3, 16, 77])
def test_a_mean_and_a_norm_keep_to_their_group(run, width):
    x = torch.randn(1, 4, 3, width) * torch.tensor([1e-3, 1, 1e3])[:, None] + 1e-3
    rows, groups = x.flatten(2), at(0, width)
    mean = computed(run, rows, 3, step("mean", width, at(3 * width, 1), groups, groups=3))
    assert ((mean - x.double().mean(3)).abs() <= 2e-7 * x.abs().amax(3)).all()
    own = step("normalize", width, at(3 * width, width), groups, groups=3, number=1e-6)
    want = functional.layer_norm(x.double(), (width,), eps=1e-6).flatten(2)
    assert worst(computed(run, rows, 3 * width, own), want) < 1e-6


def test_a_copy_takes_channels_that_lie_apart(run):
    x = torch.randn(1, 3, 2 * 42)
    copies = [step("copy", 21, at(84 + i, 42, 2), at(1 - i, 42, 2), groups=2) for i in (0, 1)]
    assert torch.equal(computed(run, x, 84, *copies), x.view(1, 3, 42, 2).flip(3).flatten(2))


def test_a_fill_writes_only_its_own_numbers(run):
    fills = step("fill", 9, at(1), number=1.0), step("fill", 3, at(3), number=-2.5)
    got = computed(run, torch.zeros(1, 1, 1), 9, *fills)
    assert got.flatten().tolist() == [1, 1, -2.5, -2.5, -2.5, 1, 1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rows_and_weights_are_read_and_written_in_their_type(run, dtype):
    x, weight = torch.randn(2, 3, 37).to(dtype), torch.randn(37).to(dtype)
    steps = step("load_weight", 37, at(37)), step("mul", 37, at(37), at(37), at(0))
    want = (x.float() * weight.float()).to(dtype)
    assert torch.equal(computed(run, x, 37, *steps, weights=[weight]), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_new_tokens_go_to_the_end_of_each_head(run, dtype):
    x, cache = torch.randn(2, 3, 40), torch.ones(2, 2, 7, 18, dtype=dtype)
    run(
        [step("load", 40, at(0)), step("append", 18, at(0), at(1, 20), groups=2, index=1)],
        40,
        [x, cache],
    )
    new = x.unflatten(2, (2, 20))[..., 1:19].transpose(1, 2).to(dtype)
    assert torch.equal(cache, torch.cat([torch.ones_like(cache[:, :, :4]), new], 2))


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_linear_layer_multiplies_in_8_bits(run, tokens):
    x, weight, bias = torch.randn(1, tokens, 100), torch.randn(50, 100), torch.randn(50)
    layer = coding.encode(weight, Form(50, 100)), bias
    got = computed(run, x, 50, step("linear", 100, at(100), at(0)), layers=[layer])
    assert 0.005 < relative_error(got, functional.linear(x, weight, bias)) < 0.015


@pytest.mark.parametrize("kind", ["plain", "causal", "masked", "cached"])
def test_attention_is_exact(run, kind):
    x, mask = torch.randn(2, 5, 8 * 24), torch.randn(1, 4, 5, 9 if kind == "cached" else 5)
    query, *others = x.unflatten(2, (8, 24)).transpose(1, 2).split([4, 2, 2], 1)
    others = list(torch.randn(2, 2, 2, 9, 24)) if kind == "cached" else others
    has_mask, places = kind in ("masked", "cached"), [at(24 * head, 24) for head in (8, 0, 4, 6)]
    options = 2, 2, kind == "cached", int(has_mask), kind == "causal"
    own = step("attend", 24, *places, groups=4, index=3, number=0.3, attention=options)
    got = computed(run, x, 96, own, more=[mask, *(x.contiguous() for x in others)])
    want = functional.scaled_dot_product_attention(
        *(x.double() for x in (query, *others)), mask.double() if has_mask else None,
        is_causal=kind == "causal", scale=0.3, enable_gqa=True,
    )  # fmt: skip
    assert relative_error(got, want.transpose(1, 2).flatten(2)) < 1e-5


@pytest.mark.parametrize("tokens", [5, 150])  # All heads at once, and one after another.
@pytest.mark.parametrize("boolean", [False, True])
def test_a_bias_and_a_mask_are_joined(run, tokens, boolean):
    x, bias = torch.randn(2, tokens, 8 * 8), torch.randn(1, 4, tokens, tokens).bfloat16()
    mask = torch.randn(2, 1, tokens if boolean else 1, tokens)
    mask = mask > 0 if boolean else mask
    mask[0, 0, 0] = 0
    joined = bias.float().where(mask, torch.finfo().min) if boolean else bias + mask
    places, options = [at(8 * head, 8) for head in (8, 0, 4, 6)], (2, 2, False, 2, False)
    own = step("attend", 8, *places, groups=4, number=0.3, attention=options)
    want = functional.scaled_dot_product_attention(
        *x.double().unflatten(2, (8, 8)).transpose(1, 2).split([4, 2, 2], 1), joined.double(),
        scale=0.3, enable_gqa=True,
    )  # fmt: skip
    got = computed(run, x, 32, own, more=[bias, mask])
    assert relative_error(got, want.transpose(1, 2).flatten(2)) < 1e-5


@pytest.mark.parametrize(
    "wrong",
    [
        step("cos", 4),
        step("copy", 4, at(1)),
        step("copy", 3, at(0, 0, 2)),
        step("relu", 2, at(0, 0, 2)),
    ],
)
def test_an_unknown_step_or_one_out_of_bounds_is_refused(wrong):
    with pytest.raises(ValueError, match=r"no step cos|out of bounds"):
        _native.Program("scalar", [([wrong], (0, 0, 4), [], [], [])], 0)

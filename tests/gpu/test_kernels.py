"""What the conformance suite cannot show of the Triton backend. Runs where that suite's does."""

import pytest
import torch
import triton
import triton.language as tl

import attn8
from attn8.backends.triton import backend, launch
from attn8.backends.triton.kernels.arguments import NOTES_BESIDE_SUMS
from attn8.backends.triton.kernels.formats import load_floats, round_to_e4m3
from attn8.backends.triton.tiles import Target, Tile, architecture_of
from attn8.numerics.emulation import hadamard
from attn8.spec.describe import describe
from engines import TRITON_DEVICE, Engine, moved
from oracle import attention64, head_error, inputs

INTERPRETED = TRITON_DEVICE == "cpu"
DEVICE = torch.device(TRITON_DEVICE)
OWN = "sm_90" if INTERPRETED else architecture_of(DEVICE)


def run(tensors, architecture=OWN, tile=None, has_gluon=True, **options):
    problem, _ = describe(*moved(tuple(tensors), DEVICE), **options)
    with backend.running_on(DEVICE):
        return launch.run(problem, Target(architecture, INTERPRETED, tile, 2, has_gluon))[0].cpu()


def emulation(q, k, v, is_causal):
    """The int8 recipe for one head of ordinary tokens, with a head size of 64."""
    q, k, v = q.double(), k.double(), v.double()
    q_sample, k_sample, v_sample = (x[torch.arange(32) * len(x) // 32] for x in (q, k, v))
    k_centre, v_centre = k_sample.mean(0), v_sample.mean(0)
    v_centre *= v_centre.abs() >= 0.6 * (v_sample - v_centre).abs().mean(0)
    balance = ((k_sample - k_centre).abs().mean(0) / q_sample.abs().mean(0)).sqrt()
    channel, token = torch.arange(64), torch.arange(len(v))
    signs = torch.where(((7 * channel**2 + 3 * channel) >> 3) % 5 < 2, -1, 1)

    def coded(x, tokens_per_step):
        x = (x * signs).bfloat16().double() @ (hadamard(64) * hadamard(64)[:, :1].sign())
        x = x.unflatten(0, (-1, tokens_per_step))
        step = x.abs().amax((1, 2), keepdim=True) / 127
        return ((x / step).round() * step).flatten(0, 1)

    scores = coded(q * balance, 1) @ coded((k - k_centre) / balance, 128).T / 8
    if is_causal:
        scores = scores.masked_fill(token > token[:, None], -torch.inf)
    sizes = (v - v_centre).abs().amax(1) / (127 - (39 * token + 25 * (token // 64)) % 64 / 6)

    def top_of_tile(x):
        return x.unflatten(-1, (-1, 128)).amax(-1).repeat_interleave(128, -1)

    weights = scores.exp()
    step = top_of_tile(weights) * top_of_tile(sizes) / 254
    dither = ((token % 128 // 8 * 2 + token % 2) * 13 % 32 + 0.5) / 32
    rounded = (weights * sizes / step + dither).floor() * step
    if is_causal:  # On the diagonal, weights have 14 bits.
        rounded = rounded.where(token // 128 < token[:, None] // 128, weights * sizes)
    codes = ((v - v_centre) / sizes[:, None]).round()
    return rounded @ codes / weights.sum(1, keepdim=True) + v_centre


# Hopper converts its integer products. The others start them from a bias.
@pytest.mark.parametrize(
    ("architecture", "has_gluon"),
    [(OWN, True), (OWN, False), *[("sm_89", False), ("gfx942", False)] * INTERPRETED],
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_kernels_make_the_errors_of_their_emulation(architecture, has_gluon, is_causal):
    q, k, v = (x + 0.5 for x in inputs(384, 384, heads=1))
    out = run((q, k, v), architecture, None, has_gluon, precision="int8", is_causal=is_causal)
    want = emulation(q[0, 0], k[0, 0], v[0, 0], is_causal)[None, None]
    # Between float32 and float64, a few codes fall to the other side of a tie.
    assert head_error(out, want) < 0.15 * head_error(out, attention64(q, k, v, None, is_causal)[0])


@pytest.mark.skipif(not INTERPRETED, reason="it needs two chips")
def test_adas_loop_gives_hoppers_result_on_two_strips_of_values():
    tensors = inputs(128, 256, 128, heads=1)
    ada, hopper = (run(tensors, x, None, False, precision="int8") for x in ("sm_89", "sm_90"))
    assert head_error(ada, hopper.double()) < 1e-3


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"window": (70, 3), "softcap": 9.0}], ids=str
)
def test_the_query_tile_changes_only_the_order_of_sums(options):
    q, k, v = inputs(300, 300)
    q[:, 1] *= 8
    small, large = (
        run((q, k, v), tile=tile, **options) for tile in (Tile(64, 4, 2), Tile(128, 8, 2))
    )
    assert head_error(small, large) <= (0 if INTERPRETED else 1e-4)


def test_auto_widens_the_sharp_queries_and_no_others():
    q, k, v = inputs(256, 256, heads=1)
    q[:, :, 128:] *= 6
    auto, int8 = (run((q, k, v), precision=precision) for precision in ("auto", "int8"))
    want = attention64(q, k, v)[0][:, :, 128:]
    assert torch.equal(auto[:, :, :128], int8[:, :, :128])
    assert head_error(auto[:, :, 128:], want) < head_error(int8[:, :, 128:], want) / 2


@pytest.mark.parametrize("padding", [False, -torch.inf, torch.finfo(torch.float32).min])
def test_tiles_that_padding_hides_are_not_read(padding):
    shown = torch.arange(500) < 200
    mask = shown if padding is False else torch.zeros(500).where(shown, padding)
    problem, _ = describe(*moved(inputs(64, 500, heads=1), DEVICE), attn_mask=mask.to(DEVICE))
    plan = launch.plan_for(problem, Target(OWN, INTERPRETED))
    with backend.running_on(DEVICE):
        held = plan.pack(problem)
        notes = held.workspace.view(torch.float32)[4 * plan.layout.tile_notes :]
        notes = notes[: 4 * (NOTES_BESIDE_SUMS.value + 64)].view(4, -1)
        notes[2:] = torch.nan
        assert plan.run(held)[0].isfinite().all()
        notes[1] = torch.nan
        assert not plan.run(held)[0].isfinite().any()


def test_more_tiles_than_one_scan_judges():
    q, k, v = inputs(64, 128 * 131, 32, heads=1)
    k[:, :, 128 * 126 : 128 * 129] *= 4  # A run that is widened, across the end of the scan.
    Engine("triton", None, "auto", TRITON_DEVICE).check(q, k, v)


@pytest.mark.skipif(not INTERPRETED, reason="another chip's formats")
def test_fp8_on_a_chip_without_it():
    tensors = inputs()
    assert 0.03 < head_error(run(tensors, "sm_80", precision="fp8"), attention64(*tensors)[0]) < 0.1


def test_e4m3_inputs_keep_their_codes():
    q, k, v = (attn8.quantize(x, block=128) for x in inputs(64, 256, heads=1))
    engine = Engine("triton", None, "auto", TRITON_DEVICE)
    lse = engine(q, k, v, return_lse=True)[1]
    torch.testing.assert_close(lse, attention64(q, k, v)[1].float(), rtol=0, atol=5e-3)


@triton.jit
def decode(source, target, DTYPE: tl.constexpr):
    at = tl.arange(0, 256)
    tl.store(target + at, load_floats(source + at, at >= 0, DTYPE))


@triton.jit
def round_by_hand(source, target):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(target + at, round_to_e4m3(tl.load(source + at)))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"])
def test_every_fp8_code_is_decoded_as_torch_does(name):
    codes, out = torch.arange(256, device=DEVICE).byte(), torch.empty(256, device=DEVICE)
    with backend.running_on(DEVICE):
        decode[(1,)](codes, out, name)
    want = codes.view(getattr(torch, name)).float()
    torch.testing.assert_close(
        out, want.where(want.isfinite(), torch.nan), rtol=0, atol=0, equal_nan=True
    )


def test_rounding_by_hand_is_torchs():
    x = (
        torch.arange(-32768, 32768)
        .short()
        .view(torch.float16)
        .float()
        .nan_to_num()
        .clamp(-448, 448)
    )
    out = torch.empty_like(x, device=DEVICE)
    with backend.running_on(DEVICE):
        round_by_hand[(256,)](x.to(DEVICE), out)
    assert torch.equal(out.cpu(), x.to(torch.float8_e4m3fn).float())


def test_fullgraph_compile():
    def layer(q, k, v):
        return attn8.attention(q, k, v, is_causal=True, backend="triton")

    tensors = moved(inputs(70, 70, heads=1), DEVICE)
    assert torch.equal(
        torch.compile(layer, fullgraph=True, backend="aot_eager")(*tensors), layer(*tensors)
    )


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
def test_cuda_graph_replay_without_host_synchronisation():
    q, k, v = moved(inputs(512, 512), DEVICE)
    mask = torch.rand(512, 512, device=DEVICE) > 0.2
    attn8.attention(q, k, v, mask, backend="triton")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attn8.attention(q, k, v, mask, backend="triton")
    q[:, 0] *= 16  # Now this head is widened, which the device must decide.
    graph.replay()
    assert torch.equal(out, attn8.attention(q, k, v, mask, backend="triton"))


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
@pytest.mark.parametrize("precision", ["auto", "fp8"])
def test_128k_keys(precision):
    q, k, v = inputs(128, 131072, 128, heads=1)
    Engine("triton", None, precision, TRITON_DEVICE).check(
        q, k, v + torch.linspace(-1, 3, 131072)[:, None]
    )


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
@pytest.mark.parametrize("tolerance", [None, 0.03])
@torch.no_grad()
def test_reduce_overhead(tolerance):
    layer = attn8.apply(torch.nn.Linear(128, 128, device=DEVICE), linear=True, backend="triton")

    def block(q, k, v):
        return layer(attn8.attention(q * 2, k, v, backend="triton", tolerance=tolerance))

    compiled = torch.compile(block, mode="reduce-overhead")
    for _ in range(4):
        tensors = moved(inputs(256, 256, 128), DEVICE)
        layer.weight.neg_()
        assert torch.equal(compiled(*tensors), block(*tensors))

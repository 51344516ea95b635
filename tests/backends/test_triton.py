"""What the conformance suite cannot show of the Triton backend. Runs where that suite's does."""

import math

import pytest
import torch
import triton
import triton.language as tl

import attn8
from attn8.backends.triton import backend, launch, tiles
from attn8.backends.triton.kernels.common import decode, encode
from attn8.numerics.emulation import hadamard
from attn8.spec.describe import describe
from engines import TRITON_DEVICE, Engine, moved
from oracle import attention64, head_error, inputs

INTERPRETED = TRITON_DEVICE == "cpu"
DEVICE = torch.device(TRITON_DEVICE)


def run(tensors, architecture=None, tile=None, **options):
    architecture = architecture or ("sm_90" if INTERPRETED else tiles.architecture_of(DEVICE))
    problem, _ = describe(*moved(tuple(tensors), DEVICE), **options)
    with backend._on(DEVICE):
        return launch.pack(problem, launch.Target(architecture, INTERPRETED, tile)).run()[0].cpu()


def e4m3(x):
    return x.to(torch.float8_e4m3fn).double()


def emulation(q, k, v, precision, is_causal):
    """The recipe for one head of ordinary tokens, with a head size of 64."""
    q, k, v = q.double(), k.double(), v.double()

    def moments(x):
        sample = x[torch.arange(32) * len(x) // 32]
        return sample.mean(0), (sample - sample.mean(0)).abs().mean(0)

    (q_centre, q_spread), (k_centre, k_spread), (v_centre, _) = map(moments, (q, k, v))
    channel = torch.arange(64)
    signs = torch.where(((7 * channel**2 + 3 * channel) >> 3) % 5 < 2, -1, 1)
    balance, gain = (k_spread / q_spread).sqrt(), signs * (math.log2(math.e) / 8) ** 0.5

    def rotated(x):
        unit = 2 ** x.abs().amax(1, keepdim=True).log2().floor()
        return (x / unit).half().double() @ (hadamard(64) * hadamard(64)[:, :1].sign()) * unit

    def rounded(x):
        top = 127 if precision == "int8" else 448
        step = x.abs().amax((-2, -1), keepdim=True) / top
        return ((x / step).round() if precision == "int8" else e4m3(x / step)) * step

    q_codes = rounded(rotated((q - q_centre) * gain * balance)[:, None])[:, 0] * math.log(2)
    k_codes = torch.cat(
        [rounded(tile) for tile in rotated((k - k_centre) * gain / balance).split(64)]
    )
    token = torch.arange(len(v))
    size = (v - v_centre).abs().amax(1) / (64 + (39 * token + 25 * (token // 64)) % 64)
    scores = q_codes @ k_codes.T + (k - k_centre) @ q_centre / 8 + size.log()
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf)
    running = scores.unflatten(1, (-1, 64)).amax(2).cummax(1).values.repeat_interleave(64, 1)
    weights = e4m3(128 * (scores - running).exp()) * running.exp() / 128
    total = (scores.exp() / size).sum(1, keepdim=True)
    return weights @ e4m3((v - v_centre) / size[:, None]) / total + v_centre


@pytest.mark.skipif(not INTERPRETED, reason="the emulation is of sm_90's formats")
@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_kernels_make_the_errors_of_their_emulation(precision, is_causal):
    q, k, v = (x + 0.5 for x in inputs(192, 192, heads=1))
    out = run((q, k, v), precision=precision, is_causal=is_causal)
    want = emulation(q[0, 0], k[0, 0], v[0, 0], precision, is_causal)[None, None]
    # Between float32 and float64, a few codes fall to the other side of a tie.
    assert head_error(out, want) < 0.15 * head_error(out, attention64(q, k, v, None, is_causal)[0])


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"window": (70, 3), "softcap": 9.0}], ids=str
)
def test_the_query_tile_changes_no_byte(options):
    q, k, v = inputs(200, 200)
    q[:, 1] *= 8
    small, large = (
        run((q, k, v), tile=tile, **options)
        for tile in (tiles.Tile(64, 4, 2), tiles.Tile(128, 8, 2))
    )
    assert torch.equal(small, large)


@pytest.mark.skipif(not INTERPRETED, reason="another chip's formats")
@pytest.mark.parametrize(("precision", "bound"), [("auto", 0.02), ("fp8", 0.1)])
def test_a_chip_without_fp8(precision, bound):
    tensors = inputs()
    assert head_error(run(tensors, "sm_80", precision=precision), attention64(*tensors)[0]) < bound


def test_e4m3_inputs_keep_their_codes():
    q, k, v = (attn8.quantize(x, block=64) for x in inputs(64, 128, heads=1))
    engine = Engine("triton", None, "auto", TRITON_DEVICE)
    lse = engine(q, k, v, return_lse=True)[1]
    torch.testing.assert_close(lse, attention64(q, k, v)[1].float(), rtol=0, atol=5e-3)


@triton.jit
def convert(source, target, DTYPE: tl.constexpr, FORMAT: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(target + at, encode(decode(tl.load(source + at), DTYPE), target, FORMAT, True))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"])
def test_every_fp8_code_is_decoded_as_torch_does(name):
    codes, out = torch.arange(256, device=DEVICE).byte(), torch.empty(256, device=DEVICE)
    with backend._on(DEVICE):
        convert[(1,)](codes, out, name, "fp16")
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
    with backend._on(DEVICE):
        convert[(256,)](x.to(DEVICE), out, "float32", "fp8")
    assert torch.equal(out.cpu(), x.to(torch.float8_e4m3fn).float())


def test_a_failed_self_check_is_loud(monkeypatch):
    monkeypatch.setattr(backend.TritonBackend, "run", lambda _, problem: (problem.value.data, None))
    with pytest.warns(RuntimeWarning, match="GPU kernels are OFF"):
        assert "self-check" in backend.TritonBackend().unavailable(DEVICE)


def test_short_calls_and_large_heads_are_left_to_torch():
    def problem(tokens, width=128):
        return describe(*[torch.empty(1, 24, tokens, width, device="meta").bfloat16()] * 3)[0]

    gpu = backend.TritonBackend()
    assert gpu.unprofitable(problem(512))
    assert gpu.unprofitable(problem(4608)) is None
    assert "257" in gpu.unsupported(problem(4608, 257))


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

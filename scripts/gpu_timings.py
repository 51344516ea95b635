"""The timings of gpu_check.py. Each stage yields named measurements, which are yet to be taken."""

import copy
import functools
import os
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import flux_blocks
import torch

import attn8
from attn8.backends.candidates import load_backend
from attn8.backends.protocol import KernelError
from attn8.backends.triton import backend, converted, launch, launcher, linear, race
from attn8.backends.triton.compiled import Launch
from attn8.backends.triton.launcher import Launcher
from attn8.backends.triton.tiles import Target, Tile, target_of
from attn8.lab.measure.peers import ANYWHERE, ON_GPUS, Inputs, UnavailableError
from attn8.numerics.metrics import relative_error
from attn8.spec.describe import describe
from attn8.spec.problem import Problem
from attn8.spec.weight_format import Form
from attn8.timing import alternate, speedup, time_call
from attn8.weights import coding

IS_REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu") if IS_REHEARSAL else torch.device("cuda", 0)
ROUNDS, CALLS_PER_ROUND = (1, 1) if IS_REHEARSAL else (7, 8)
PEERS = ("sdpa_flash", "cudnn", "fa3", "sage", "kitchen")


class Shape(NamedTuple):
    batch: int
    heads: int
    tokens: int
    width: int
    causal: bool = False


SHAPES = {
    "32k tokens": Shape(1, 12, 32768, 128),
    "flux 1024 px": Shape(1, 24, 4608, 128),
    "causal prefill": Shape(1, 32, 8192, 128, causal=True),
    "video vae": Shape(4, 32, 1797, 64),
    "wan": Shape(1, 12, 32760, 128),
}
LINEAR_SHAPES = [(4608, 3072, 3072), (4608, 3072, 12288), (4608, 15360, 3072)]
if IS_REHEARSAL:
    race._ROUNDS = race._CALLS_PER_TURN = 1
    LINEAR_SHAPES = [(16, 64, 64)]
    SHAPES = {"rehearsal": Shape(1, 1, 128, 64, causal=True)}

Arms = dict[str, Callable[[], torch.Tensor]]
Stage = Iterator[tuple[str, Callable[[], dict[str, Any]]]]


def gaussian(shape: Shape) -> Inputs:
    tensors = torch.randn(3, *shape[:4], dtype=torch.bfloat16, device=DEVICE)
    return Inputs(*tensors, causal=shape.causal)


def spread(shape: Shape) -> Inputs:
    """Synthetic, with what real layers have: sharp heads, loud channels and offsets."""

    def noise(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, device=DEVICE)

    q, k, v = (noise(*shape[:4]) * (0.2 * noise(shape.tokens, 1)).exp() for _ in range(3))
    q *= torch.linspace(1, 3, shape.heads, device=DEVICE)[:, None, None]
    loudness = (0.7 * noise(shape.heads, 1, shape.width)).exp()
    k += 2 * noise(shape.heads, 1, shape.width)
    tensors = q / loudness, k * loudness, v * loudness.sqrt()
    return Inputs(*(x.bfloat16() for x in tensors), causal=shape.causal)


def problem_of(inputs: Inputs, precision: str = "auto") -> Problem:
    return describe(*inputs.tensors, is_causal=inputs.causal, precision=precision)[0]


def own_target(problem: Problem) -> Target:
    return backend.TritonBackend().target(problem)


def kernel_of(problem: Problem, target: Target) -> str:
    """The one that runs: Hopper's gives way to the portable one where it cannot."""
    with backend.running_on(DEVICE):
        return "hopper" if launch.plan_for(problem, target).loop.lists_lean_tiles else "portable"


def variant(inputs: Inputs, precision: str = "auto", **changes: Any) -> Callable[[], torch.Tensor]:
    target = own_target(problem_of(inputs))._replace(**changes)

    def run() -> torch.Tensor:
        with backend.running_on(DEVICE):
            return launch.run(problem_of(inputs, precision), target)[0]

    return run


def alternating(
    arms: dict[str, Callable[[], Any]], calls: int = CALLS_PER_ROUND, rounds: int = ROUNDS
) -> dict[str, list[float]]:
    measure = functools.partial(time_call, device=DEVICE, repeats=calls)
    return alternate(arms, rounds, measure)


def compare(inputs: Inputs, own: Arms, *more: str) -> dict[str, Any]:
    """Beside the peers that are installed. The error is that of the last head's first queries."""
    peers = {"sdpa": ANYWHERE["sdpa"]} | {name: ON_GPUS[name] for name in (*PEERS, *more)}
    arms = {name: functools.partial(peer, inputs) for name, peer in peers.items()} | own
    q, k, v = (x[:1, -1:].float() for x in inputs.tensors)
    exactly = {"is_causal": inputs.causal, "precision": "exact"}
    want, figures = attn8.attention(q[:, :, :2048], k, v, **exactly), {}
    for name in list(arms):
        try:
            figures[name] = {"error": relative_error(arms[name]()[:1, -1:, :2048], want)}
        except (UnavailableError, KernelError, ValueError) as error:
            figures[name] = {"unavailable" if name in peers else "failed": str(error)}
            del arms[name]
    operations = 4 * inputs.query.numel() * inputs.key.shape[2] / (2 if inputs.causal else 1)
    seconds = alternating(arms)
    for name, samples in seconds.items():
        figures[name] |= {"ms": 1e3 * median(samples), "tops": operations / median(samples) / 1e12}
        figures[name] |= {f"over_{x}": speedup(seconds[x], samples) for x in peers if x in seconds}
    return figures


def beside_the_first(arms: Arms, **counts: int) -> dict[str, Any]:
    want, *_ = outputs = [arm() for arm in arms.values()]
    seconds = alternating(arms, **counts)
    first = next(iter(seconds.values()))
    return {
        name: {
            "ms": 1e3 * median(samples),
            "speedup": speedup(first, samples),
            "error": relative_error(out, want),
        }
        for (name, samples), out in zip(seconds.items(), outputs, strict=True)
    }


def kernel_times(
    launcher: Launcher, launches: list[Launch], whole: Callable[[], object]
) -> dict[str, Any]:
    """Each kernel's time on the device, and the host's for the whole call."""
    launcher(*launches)
    ms = {}
    for each in launches:
        repeated = lambda each=each: launcher(*[each] * CALLS_PER_ROUND)  # noqa: E731
        if not IS_REHEARSAL:  # A graph leaves out the host's time.
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                repeated()
            repeated = graph.replay
        seconds = median(time_call(repeated, DEVICE) for _ in range(ROUNDS))
        ms[each.kernel.__name__] = 1e3 * seconds / CALLS_PER_ROUND
    host = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        whole()
        host.append(1e3 * (time.perf_counter() - start))
    kernels = {name: {"ms": x, "share": x / sum(ms.values())} for name, x in ms.items()}
    return kernels | {"host": {"ms": median(host)}}


def attention(kernel: str) -> Stage:
    """Quantization and the host's time are included."""

    def measure(shape: Shape, make: Callable[[Shape], Inputs]) -> dict[str, Any]:
        inputs, arms, absent = make(shape), {}, {}
        for precision in ("auto", "int8", "fp8"):
            problem, name = problem_of(inputs, precision), f"{kernel} {precision}"
            target = own_target(problem)
            target = target._replace(has_gluon=False) if kernel == "portable" else target
            with warnings.catch_warnings(record=True) as said:
                ran = kernel_of(problem, target)
            if ran == kernel:
                arms[name] = variant(inputs, precision, has_gluon=target.has_gluon)
            elif target.architecture == "sm_90" and target.has_gluon:
                absent[name] = {"failed": " ".join(str(x.message) for x in said)}
        return absent | compare(inputs, arms, *["fa3_fp8"] * (kernel == "hopper"))

    if kernel == "portable" or target_of(DEVICE).architecture == "sm_90":
        for make in (gaussian, spread):
            for name, shape in SHAPES.items():
                yield f"{name}, {make.__name__}", functools.partial(measure, shape, make)


def trial() -> Stage:
    """As a user's first call has it: in a process of its own."""

    def measure() -> dict[str, Any]:
        launcher.tries_in_this_process, start = False, time.perf_counter()
        # No other stage has tried the kernels for this type.
        tensors = [
            x.half() for x in gaussian(Shape(1, 2, 128 if IS_REHEARSAL else 512, 64)).tensors
        ]
        out = attn8.attention(*tensors, backend="triton")
        error = relative_error(out, attn8.attention(*tensors, precision="exact"))
        return {"auto": {"seconds": time.perf_counter() - start, "error": error}}

    yield "in a child", measure


def shares() -> Stage:
    def measure(shape: Shape) -> dict[str, Any]:
        inputs = spread(shape)
        problem = problem_of(inputs)
        whole = functools.partial(
            attn8.attention, *inputs.tensors, is_causal=shape.causal, backend="triton"
        )
        whole()
        with backend.running_on(DEVICE):
            plan = launch.plan_for(problem, own_target(problem))
            return kernel_times(plan.launcher, plan.launches(problem)[1], whole)

    for name, shape in SHAPES.items():
        yield name, functools.partial(measure, shape)


def tiles() -> Stage:
    def measure(shape: Shape) -> dict[str, Any]:
        inputs = gaussian(shape)
        arms = {
            f"portable {Tile(*each)}": variant(inputs, tile=Tile(*each), has_gluon=False)
            for each in backend.SCHEDULES
        }
        return compare(inputs, arms)

    for name, shape in list(SHAPES.items())[:2]:
        yield name, functools.partial(measure, shape)


def linears() -> Stage:
    """FLUX's layers. Quantizing both sides and the host's time are included."""

    def measure(tokens: int, inputs: int, outputs: int) -> dict[str, Any]:
        shapes = (tokens, inputs), (outputs, inputs), (outputs,)
        x, weight, bias = (torch.randn(s, dtype=torch.bfloat16, device=DEVICE) for s in shapes)
        floats, target = linear.Product(x, weight, bias, x.dtype, 0.04), target_of(DEVICE)
        form = Form(outputs, inputs)
        products = {
            "floats": (floats, linear.LinearPlan),
            "codes": (
                replace(floats, weight=coding.encode(weight, form), form=form),
                converted.ConvertedPlan,
            ),
        }
        arms = {"bfloat16": functools.partial(torch.nn.functional.linear, x, weight, bias)}
        for name, (product, make) in products.items():
            arms[name] = lambda product=product, make=make: linear.run(product, target, make)[0]
        with backend.running_on(DEVICE):
            figures = beside_the_first(arms)
            for name, (product, make) in products.items():
                plan = make(product, target)
                launches = plan.launches(product)[2]
                plan.launcher.load(launches, functools.partial(plan.trial, product))
                times = kernel_times(plan.launcher, launches, arms[name])
                figures |= {f"{name}, {kernel}": x for kernel, x in times.items()}
        return figures

    for shape in LINEAR_SHAPES:
        yield "{} tokens, {} to {}".format(*shape), functools.partial(measure, *shape)


def flux() -> Stage:
    """A whole step of FLUX's shape at 1024 px, with random weights."""

    @torch.no_grad()
    def measure(is_compiled: bool) -> dict[str, Any]:
        plain, arguments = flux_blocks.build(DEVICE, is_tiny=IS_REHEARSAL)
        options = {"backend": "triton"} if IS_REHEARSAL else {}
        models = {
            "bfloat16": plain,
            "attention": attn8.apply(copy.deepcopy(plain), **options),
            "linear=True": attn8.apply(copy.deepcopy(plain), linear=True, **options),
            "converted": attn8.convert(copy.deepcopy(plain), **options),
        }
        for block in (x for model in models.values() for x in model.children() if is_compiled):
            block.compile(backend="eager" if IS_REHEARSAL else "inductor")
        arms = {name: functools.partial(model, *arguments) for name, model in models.items()}
        figures = beside_the_first(arms, calls=1, rounds=min(ROUNDS, 3))
        for name, arm in arms.items():
            with attn8.record() as calls:
                arm()
            figures[name]["calls in 8 bits"] = float(sum(x.backend == "triton" for x in calls))
        return figures

    yield "eager", functools.partial(measure, False)
    yield "compiled", functools.partial(measure, True)


def defaults() -> Stage:
    """What a user gets unasked: the races and a step on a cache."""
    gpu = load_backend("triton")

    def contest(shape: Shape) -> dict[str, Any]:
        like = race._like(problem_of(gaussian(shape)), shape.tokens, shape.heads)
        return {kernel_of(like, own_target(like)): {"over_sdpa": race.race(like, gpu.run)}}

    def decode(keys: int) -> dict[str, Any]:
        k, v = torch.randn(2, 1, 8, keys, 128, dtype=torch.bfloat16, device=DEVICE)
        inputs = Inputs(torch.randn(1, 32, 1, 128, dtype=k.dtype, device=DEVICE), k, v)
        caches = {f"{bits} bits": attn8.KVCache(bits) for bits in (8, 4)}
        for cache in caches.values():
            cache.append(k, v)
        step = functools.partial(attn8.KVCache.attend, query=inputs.query, backend="triton")
        return compare(inputs, {name: functools.partial(step, x) for name, x in caches.items()})

    for tokens, heads in [(256, 1)] if IS_REHEARSAL else race.SIZES:
        yield f"race at {tokens} tokens", functools.partial(contest, Shape(1, heads, tokens, 128))
    for keys in (70,) if IS_REHEARSAL else (1024, 16384):
        yield f"decoding on {keys} keys", functools.partial(decode, keys)


STAGES = {x: functools.partial(attention, x) for x in ("portable", "hopper")}
STAGES |= {stage.__name__: stage for stage in (linears, flux, trial, shares, defaults, tiles)}

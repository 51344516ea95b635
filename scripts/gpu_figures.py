"""The figures of docs/gpu.md, none of which needs a GPU. Usage: gpu_figures.py [PART...]

Exits with 1 while a target is missed.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch
import triton
import triton.language as tl
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.overrides import TorchFunctionMode

import attn8
import idle_gpu
import triton_targets
from attn8.backends.triton import backend, compiled, launch
from attn8.backends.triton.kernels.arguments import TILE
from attn8.backends.triton.kernels.places import carve
from attn8.backends.triton.kernels.runs import eight_bits_suffice
from attn8.backends.triton.tiles import Target, Tile
from attn8.numerics.metrics import relative_error
from attn8.spec.describe import describe
from attn8.spec.problem import Problem
from attn8.timing import alternate, speedup
from quick_interpreter import quickened

# With pixels or tokens.
MODELS = {"facebook/dinov2-small": 448, "HuggingFaceTB/SmolLM2-135M-Instruct": 1024}
# The taller tile gives the same bytes in half the interpreter's time.
INTERPRETER = Target("sm_90", interpreted=True, tile=Tile(128, 8, 2), has_gluon=False)


class Figure(NamedTuple):
    name: str
    value: float
    most: float = float("inf")

    @property
    def is_met(self) -> bool:
        return self.value <= self.most

    def __str__(self) -> str:
        verdict = f" (at most {self.most}){'' if self.is_met else ' MISSED'}"
        return f"{self.name}: {self.value:.3g}{verdict if self.most < float('inf') else ''}"


def outline(tokens: int, **options: object) -> Problem:
    x = torch.empty(1, 2, tokens, 128, dtype=torch.bfloat16)
    return describe(x, x, x, **options)[0]


def code() -> Iterator[Figure]:
    for target, most in triton_targets.MOST_INSTRUCTIONS_PER_SCORE.items():
        count = triton_targets.instructions_per_score(outline(4096), target)
        yield Figure(f"Instructions per score, {target.architecture}", count, most)
    cases = {
        "plain": outline(4096),
        "causal": outline(4097, is_causal=True),
        "boolean mask": outline(4097, attn_mask=torch.empty(4097, 4097, dtype=torch.bool)),
        "additive mask": outline(4097, attn_mask=torch.empty(4097, 4097, dtype=torch.bfloat16)),
    }
    for architecture in ("sm_90", "sm_89", "sm_120"):
        for case, problem in cases.items():
            kernels = triton_targets.compile_for(problem, Target(architecture))
            name, spilled = f"{architecture}, {case}", max(x.spilled_bytes for x in kernels)
            in_loop = triton_targets.spills_in_lean_loops(problem, Target(architecture))
            yield Figure(f"Spill instructions in the lean loop, {name}", in_loop, 0)
            yield Figure(f"Bytes spilled anywhere, {name}", spilled)
            if architecture == "sm_90":
                yield Figure(f"Serialised wgmma, {name}", kernels[-1].serialises_products, 0)


@triton.jit
def trivial(a: tl.tensor, b: tl.tensor, c: tl.tensor, count: tl.tensor) -> None:
    pass


def host() -> Iterator[Figure]:
    """Through Triton's launcher, into a driver that does nothing."""
    x = torch.empty(1, 2, 256, 128, dtype=torch.bfloat16)
    arms = {
        "call": lambda: attn8.attention(x, x, x, backend="triton"),
        "ten": lambda: [trivial[(1,)](x, x, x, 5) for _ in range(10)],
    }
    with idle_gpu.hopper() as launches:
        arms["call"]()
        yield Figure("Launches", launches.value, 4)
        seconds = alternate(arms, rounds=2000)
    yield Figure("Host time, in trivial launches", 10 * speedup(*seconds.values()), 12)


@triton.jit
def judge_tiles(
    workspace: tl.tensor, layout: tl.tuple, first_tiles: tl.tensor, suffice: tl.tensor,
    TILES: tl.constexpr, PADDED: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    slot, tiles = tl.program_id(0), tl.arange(0, PADDED)
    first, inside = tl.load(first_tiles + slot), tiles < TILES
    parts = carve(workspace, layout)
    verdicts = eight_bits_suffice(parts, slot, first + tiles, inside, R)
    verdicts &= tl.load(parts.tile_is_regular + first + tiles, inside, other=0.0) != 0
    tl.store(suffice + slot * TILES + tiles, verdicts.to(tl.int8), inside)


def interpret(problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and for each head the share of its whole, visible tiles that are widened."""
    heads = problem.query.data.shape[1]
    slots, tiles = (triton.cdiv(count, TILE.value) for count in (problem.queries, problem.keys))
    first_tiles = (torch.arange(heads) // problem.group * tiles).repeat_interleave(slots)
    suffice = torch.empty(heads, slots, tiles, dtype=torch.int8)
    plan = launch.plan_for(problem, INTERPRETER)
    with quickened(), backend.running_on(problem.device):
        held = plan.pack(problem)
        judge_tiles[(heads * slots,)](
            held.workspace, plan.layout, first_tiles, suffice, tiles,
            triton.next_power_of_2(tiles), compiled.constants(plan.recipe),
        )  # fmt: skip
        out = plan.run(held)[0]
    counted = (torch.arange(tiles) < problem.keys // TILE.value).expand(slots, -1)
    counted = counted.tril() if problem.right == 0 else counted
    return out, 1 - suffice[:, counted].float().mean(1)


class Layers(TorchFunctionMode):
    """Tries the kernels on each layer's exact inputs, rounded to bfloat16."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[float] = []
        self.widened: list[float] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is sdpa:
            tensors = [x.bfloat16() for x in args]
            out, widened = interpret(describe(*tensors, **kwargs)[0])
            self.errors.append(relative_error(out, sdpa(*(x.float() for x in tensors), **kwargs)))
            self.widened += widened.tolist()
        return func(*args, **(kwargs or {}))


def errors() -> Iterator[Figure]:
    import transformers

    from attn8.lab.measure.models import load_model
    from attn8.lab.measure.samples import sample_inputs

    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 1, 2048, 128).bfloat16()
    out = interpret(describe(q, k, v)[0])[0]
    error = relative_error(out, sdpa(q.float(), k.float(), v.float()))
    yield Figure("Error on Gaussian input, %", 100 * error, 2.2)
    for name, length in MODELS.items():
        model = load_model(transformers.AutoModel, name)
        with torch.no_grad(), Layers() as layers:
            model(**sample_inputs(model, name, None, length))
        widened = torch.tensor(layers.widened)
        yield Figure(f"Tiles widened, {name}, %", 100 * float(widened.mean()), 10)
        mostly = float((widened > 0.5).float().mean())
        yield Figure(f"Heads mostly widened, {name}, %", 100 * mostly, 10)
        yield Figure(f"Worst layer's error, {name}, %", 100 * max(layers.errors), 5)


PARTS = {"code": code, "host": host, "errors": errors}


def run(part: str, is_alone: bool) -> bool:
    """Triton chooses between compiling and interpreting once in a process."""
    mode = {"TRITON_INTERPRET": str(int(part == "errors"))}
    if not (is_alone and mode.items() <= os.environ.items()):
        command = [sys.executable, __file__, part]
        return subprocess.run(command, env=os.environ | mode).returncode == 0
    print(f"# {part}, Triton {triton.__version__}")
    are_met = []
    for figure in PARTS[part]():
        print(figure, flush=True)
        are_met.append(figure.is_met)
    return all(are_met)


if __name__ == "__main__":
    chosen = sys.argv[1:] or list(PARTS)
    if set(chosen) - set(PARTS):
        sys.exit(f"the parts are {', '.join(PARTS)}")
    missed = [part for part in chosen if not run(part, is_alone=len(chosen) == 1)]
    sys.exit(bool(missed))

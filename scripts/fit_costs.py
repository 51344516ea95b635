"""Fits the CPU's cost model to this machine, and prints the rows for backends/cpu/profit.py.

Usage: fit_costs.py [SHAPES]
To fit a narrower instruction set, set ATTN8_ISA, and hold torch to the same set.
"""

import math
import random
import statistics
import sys
from functools import partial

import numpy
import scipy.optimize
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attn8
from attn8.backends.cpu import machine
from attn8.backends.cpu.profit import Sizes, why_unprofitable
from attn8.spec.describe import describe
from attn8.timing import alternate

ROUNDS = 7
PRODUCTS = 1e6, 6e8  # The decision is close only within this range.


def random_call(draw: random.Random) -> tuple[list[torch.Tensor], dict[str, object]]:
    def size(low: int, high: int) -> int:
        return round(math.exp(draw.uniform(math.log(low), math.log(high))))

    while True:
        heads, group, width = size(1, 64), draw.choice([1, 1, 4]), draw.choice([32, 64, 64, 128])
        band = draw.choice(["none", "none", "none", "causal", "window"])
        queries = size(16, 2048)
        keys = draw.choice([queries, size(32, 4096)]) if band == "none" else queries
        if PRODUCTS[0] < heads * group * queries * keys * width < PRODUCTS[1]:
            break
    shapes = (heads * group, queries), (heads, keys), (heads, keys)
    options: dict[str, object] = {"enable_gqa": True, "is_causal": band != "none"}
    if band == "window":
        options["window"] = size(8, queries), 0
    return [torch.randn(1, *shape, width) for shape in shapes], options


def fit(name: str, amounts: list[tuple[float, ...]], seconds: list[float]) -> None:
    """Least squares of the relative error, with no cost below zero."""
    shares = numpy.array(amounts) / (1e9 * numpy.array(seconds)[:, None])
    costs = scipy.optimize.nnls(shares / shares.max(0), numpy.ones(len(shares)))[0] / shares.max(0)
    miss = numpy.quantile(abs(shares @ costs - 1), 0.9)
    print(f"Cost({', '.join(f'{x:.3g}' for x in costs)}),  # {name}: 90% within {miss:.0%}")


@torch.no_grad()
def main(shapes: str = "250") -> None:
    draw, isa = random.Random(0), machine.selected()
    samples: dict[str, list[tuple[tuple[float, ...], float]]] = {}
    taken, left = [], []
    for _ in range(int(shapes)):
        tensors, options = random_call(draw)
        attend = partial(attn8.attention, *tensors, **options)
        exact = partial(attend, precision="exact")
        arms = {
            "torch": exact if "window" in options else partial(sdpa, *tensors, **options),
            "auto": partial(attend, backend="cpu"),
            "int16": partial(attend, backend="cpu", precision="int16"),
        }
        seconds = {name: statistics.median(x) for name, x in alternate(arms, ROUNDS).items()}
        problem = describe(*tensors, **options)[0]
        for name in arms.keys() - ({"torch"} if "window" in options else set()):
            amounts = Sizes.of(problem).amounts(by_torch=name == "torch")
            samples.setdefault(name, []).append((amounts, seconds[name]))
        speedup = seconds["torch"] / seconds["auto"]
        (left if why_unprofitable(problem, isa) else taken).append(speedup)
    for name in ("torch", "auto", "int16"):
        fit(name, *map(list, zip(*samples[name], strict=True)))
    print(
        f"The present {isa} costs take {len(taken)} calls, the worst at {min(taken):.2f}x, "
        f"and leave {len(left)}, the best at {max(left):.2f}x."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

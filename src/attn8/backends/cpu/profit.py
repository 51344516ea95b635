"""When torch's own attention is faster than quantizing.

Both sides are linear models of time, which scripts/fit_costs.py fits to random shapes on two cores.
A timing on this machine corrects them. The thread count plays no part, since it must not
change a call's bits.
"""

import functools
import math
import operator
from typing import NamedTuple

import torch

from attn8.backends.cpu import leads, machine
from attn8.backends.protocol import TOO_SMALL
from attn8.spec.problem import Problem

TORCH_IS_FASTER = "on this machine torch was timed as faster in this dtype"

# The fit of a ratio is good to about a fifth, and a call must never be slower.
_MARGIN = 1.2
# Inside a model, whose weights evict attn8's code from the caches, a call takes this much longer.
_COLD_START = 200e3
# Keys beyond each edge of a band that are computed all the same, on average.
_OWN_OVERHANG, _TORCH_OVERHANG = 24, 200


class Cost(NamedTuple):
    """Nanoseconds for each of these."""

    call: float
    head: float
    query_element: float
    key_element: float
    score: float
    product: float  # One channel of one score, in both matrix products.


class Sizes(NamedTuple):
    heads: int  # Of the whole batch.
    group: int
    queries: int
    keys: int
    width: float
    # Query i sees keys i - behind to i + ahead. None leaves a side open.
    behind: int | None
    ahead: int | None

    @classmethod
    def of(cls, problem: Problem) -> "Sizes":
        batch, heads, queries, width = problem.query.data.shape
        _, key_heads, keys, value_width = problem.value.data.shape
        diagonal = keys - queries if problem.bottom_right else 0
        return cls(
            batch * heads, heads // key_heads, queries, keys, (width + value_width) / 2,
            None if problem.left is None else problem.left - diagonal,
            None if problem.right is None else problem.right + diagonal,
        )  # fmt: skip

    def amounts(self, by_torch: bool) -> Cost:
        """How many there are of each thing that costs. torch reads keys for every query head."""
        scores = self.heads * self._scores(_TORCH_OVERHANG if by_torch else _OWN_OVERHANG)
        key_elements = self.heads * self.keys * self.width / (1 if by_torch else self.group)
        query_elements = self.heads * self.queries * self.width
        return Cost(1, self.heads, query_elements, key_elements, scores, scores * self.width)

    def _scores(self, overhang: int) -> float:
        """Those of one head that are computed: the band, and what its blocks overhang."""

        def before(reach: int) -> float:
            """The area of the keys before i + reach, over all queries i."""
            first, last = (min(max(reach + i, 0), self.keys) for i in (0, self.queries))
            whole_rows = min(max(reach + self.queries - self.keys, 0), self.queries)
            return (last**2 - first**2) / 2 + whole_rows * self.keys

        end = self.keys if self.ahead is None else self.ahead + overhang
        start = -self.queries if self.behind is None else -self.behind - overhang
        return before(end) - before(start)


# By instruction set: torch's float32 on the same set, then int8, then int16.
_AVX2 = (
    Cost(46e3, 530, 1.41, 0.39, 0.76, 0.0333),
    Cost(162e3, 2540, 1.40, 1.33, 0.30, 0.0127),
    Cost(152e3, 2430, 1.40, 1.40, 0.20, 0.0219),
)
_AVX512 = (
    Cost(67e3, 960, 4.44, 0.44, 0.86, 0.0263),
    Cost(270e3, 5630, 1.94, 1.80, 0.38, 0.0123),
    Cost(232e3, 5930, 2.02, 2.16, 0.29, 0.0241),
)
_AVX512_VNNI = (
    Cost(38e3, 2800, 1.56, 0.32, 0.67, 0.0211),
    Cost(246e3, 4400, 1.15, 1.24, 0.25, 0.0066),
    Cost(224e3, 3500, 1.19, 1.44, 0.23, 0.0120),
)
# Arm's are unmeasured. Its 16-bit products are no faster than its float32 ones.
_NEON = (_AVX2[0], _AVX2[1], _AVX2[2]._replace(product=_AVX2[0].product))
_COSTS = {
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512_vnni": _AVX512_VNNI,
    "neon_dotprod": _NEON,
}
# What exact attention pays on top, for options that SDPA lacks.
_WRITING_OUT = Cost(200e3, 0, 0, 0, 3.0, 0)
_BUILDING_A_MASK = Cost(50e3, 0, 0, 0, 0.3, 0)
_CONVERTING = Cost(100e3, 0, 2.0, 3.0, 0, 0)
# What a tolerance adds: copying the tokens, and as much as this many rows of exact attention.
_ARRANGING = Cost(0, 20e3, 0.7, 0.7, 0, 0)
_MEASURING_ROWS = 48


def why_unprofitable(problem: Problem, isa: str) -> str | None:
    if isa == "scalar":
        return "this CPU has no tuned kernel"
    if problem.precision == "fp8" or problem.query_offsets is not None:
        return None  # FP8 is asked for to judge it, and SDPA has no packed form.
    if problem.key.descale is not None and problem.value.descale is not None:
        return None  # Exact attention would first make float copies of them.
    converts = problem.quantized or problem.cos is not None
    dtype = problem.out_dtype if problem.quantized else problem.query.data.dtype
    traits = problem.fits_sdpa, converts, dtype, problem.precision
    return _why_slower(Sizes.of(problem), *traits, problem.tolerance is not None, isa)


@functools.lru_cache(maxsize=256)
def _why_slower(
    sizes: Sizes, fits_sdpa: bool, converts: bool, dtype: torch.dtype, precision: str,
    is_measured: bool, isa: str,
) -> str | None:  # fmt: skip
    exact, narrow, wide = _costs(isa)
    by_torch = sizes.amounts(by_torch=True)
    on_top = 0.0
    if not fits_sdpa:
        on_top += _time(by_torch, _WRITING_OUT)
    if sizes.behind is not None or sizes.ahead not in (None, 0):
        on_top += _time(by_torch, _BUILDING_A_MASK)
    if converts:
        on_top += _time(by_torch, _CONVERTING)
    own_time = _time(sizes.amounts(by_torch=False), wide if precision == "int16" else narrow)
    if is_measured:
        sample = sizes._replace(queries=_MEASURING_ROWS, behind=None, ahead=None)
        own_time += _time(sample.amounts(by_torch=True), exact) + _time(by_torch, _ARRANGING)
    time_to_beat = _MARGIN * own_time + _COLD_START - on_top
    if _time(by_torch, exact) < time_to_beat:
        return TOO_SMALL
    arithmetic = _time(by_torch._replace(call=0), exact)
    if exact.call + arithmetic / _torch_speedup(dtype, isa) < time_to_beat:
        return TORCH_IS_FASTER
    return None


def _costs(isa: str) -> tuple[Cost, Cost, Cost]:
    """A set without costs of its own borrows those of the nearest slower one."""
    slower = machine.built()[machine.built().index(isa) :: -1]
    return next((_COSTS[name] for name in slower if name in _COSTS), _AVX2)


def _time(amounts: Cost, cost: Cost) -> float:
    return math.fsum(map(operator.mul, amounts, cost))


def _torch_speedup(dtype: torch.dtype, isa: str) -> float:
    """How much faster torch's arithmetic is on this machine than its costs say, as a matrix unit
    makes it. Less than the margin is taken for noise."""
    sizes = Sizes(1, 1, leads.QUERIES, leads.KEYS, leads.HEAD_SIZE, None, None)
    amounts, (exact, narrow, _) = sizes.amounts(by_torch=True)._replace(call=0), _costs(isa)
    expected = _time(amounts, exact) / _time(amounts, narrow)
    speedup = expected / leads.of_attention(isa, dtype, machine.threads())
    return speedup if speedup > _MARGIN else 1

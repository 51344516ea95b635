"""When torch's own attention is faster than quantizing.

Both sides are linear models of time, fitted to random shapes on two cores. The thread count plays
no part, since it must not change a call's bits.
"""

import functools
import sys
from typing import NamedTuple

import torch

from attn8.backends.protocol import TOO_SMALL
from attn8.spec.problem import Problem

# The fit is good to about a fifth, and a call must never be slower.
_MARGIN = 1.2
# Inside a model, whose weights evict attn8's code from the caches, a call takes this much longer.
_COLD_START = 300e3


class Cost(NamedTuple):
    """Nanoseconds for each of these."""

    call: float
    head: float
    query_element: float
    key_element: float
    score: float
    product: float  # One channel of one score, in both matrix products.


# By instruction set: torch's float32 on the same set, then int8, then int16.
_AVX2 = (
    Cost(52e3, 2400, 1.27, 0.56, 0.80, 0.0386),
    Cost(287e3, 6700, 1.36, 1.64, 0.54, 0.0154),
    Cost(256e3, 5900, 1.36, 1.93, 0.47, 0.0278),
)
_AVX512 = (
    Cost(38e3, 2800, 1.56, 0.32, 0.67, 0.0211),
    Cost(246e3, 4400, 1.15, 1.24, 0.25, 0.0066),
    Cost(224e3, 3500, 1.19, 1.44, 0.23, 0.0120),
)
# Unmeasured sets borrow the costs of a slower relative. Arm's 16-bit products are no faster than
# its float32 ones.
_NEON = (_AVX2[0], _AVX2[1], _AVX2[2]._replace(product=_AVX2[0].product))
_COSTS = {
    "avx2": _AVX2,
    "avx_vnni": _AVX2,
    "avx512_vnni": _AVX512,
    "amx": _AVX512,
    "neon_dotprod": _NEON,
    "neon_i8mm": _NEON,
}
# What exact attention pays on top, for options that SDPA lacks.
_WRITING_OUT = Cost(200e3, 0, 0, 0, 3.0, 0)
_BUILDING_A_MASK = Cost(50e3, 0, 0, 0, 0.3, 0)
_CONVERTING = Cost(100e3, 0, 2.0, 3.0, 0, 0)


def why_unprofitable(problem: Problem, isa: str) -> str | None:
    if isa == "scalar":
        return "this CPU has no tuned kernel"
    if problem.precision == "fp8" or problem.query_offsets is not None:
        return None  # FP8 is asked for to judge it, and SDPA has no packed form.
    if problem.key.descale is not None and problem.value.descale is not None:
        return None  # Exact attention would first make float copies of them.
    exact, narrow, wide = _COSTS[isa]
    on_top = 0.0
    if not problem.fits_sdpa:
        on_top += _time(problem, _WRITING_OUT)
    if problem.left is not None or problem.right not in (None, -problem.diagonal):
        on_top += _time(problem, _BUILDING_A_MASK)
    if problem.quantized or problem.cos is not None:
        on_top += _time(problem, _CONVERTING)
    own_time = _time(problem, wide if problem.precision == "int16" else narrow)
    time_to_beat = _MARGIN * own_time + _COLD_START - on_top
    if _time(problem, exact, problem.group) < time_to_beat:
        return TOO_SMALL
    speedup = matrix_unit_speedup(problem.query.data.dtype)
    if (
        _time(problem, exact._replace(product=exact.product / speedup), problem.group)
        < time_to_beat
    ):
        return "torch has a matrix unit for this dtype"
    return None


def _time(problem: Problem, cost: Cost, key_reads: int = 1) -> float:
    batch, heads, queries, _ = problem.query.data.shape
    width, keys = sum(problem.head_sizes) / 2, problem.keys
    return cost.call + batch * heads * (
        cost.head
        + cost.query_element * queries * width
        + cost.key_element * keys * width * key_reads / problem.group
        + (cost.score + cost.product * width) * queries * keys
    )


@functools.cache
def matrix_unit_speedup(dtype: torch.dtype) -> float:
    """How much faster than float32 torch may multiply. A cautious guess from peak rates."""
    if sys.platform == "darwin":
        return 4  # Apple's BLAS has a matrix unit for float32 too.
    capabilities = getattr(torch.cpu, "get_capabilities", None)
    if capabilities is not None:
        has = capabilities()
    else:
        has = {
            "amx_bf16": torch.cpu._is_amx_tile_supported(),
            "avx512_bf16": torch.cpu._is_avx512_bf16_supported(),
        }
    if dtype == torch.bfloat16:
        return 8 if has.get("amx_bf16") else 2 if has.get("avx512_bf16") or has.get("bf16") else 1
    return 8 if dtype == torch.float16 and has.get("amx_fp16") else 1

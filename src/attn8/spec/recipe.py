"""What each precision means. Every backend, and the emulation, gets its formats and limits here."""

import math
from typing import NamedTuple


class Recipe(NamedTuple):
    scores: str  # The format in which Q and K start: "int8", "int16" or "fp8".
    values: str  # The format of the weights and V.
    # The most RMS noise on a score, in natural units, before a finer format takes over. It becomes
    # about as much relative error in the output.
    noise_limit: float
    # A head with fewer outputs follows FINEST: the errors of 8 bits would not average out.
    fewest_outputs: int = 0


FINEST = Recipe("int16", "int16", 0.005)
RECIPES = {
    "auto": Recipe("int8", "int8", 0.05, fewest_outputs=1024),
    "int8": Recipe("int8", "int8", math.inf),
    "int16": FINEST,
    "fp8": Recipe("fp8", "fp8", 0.05),  # The limit is for the integers that hold the FP8 values.
}
PRECISIONS = (*RECIPES, "exact")

# The precisions that a tolerance tries, in order, with the least error that each is likely to have.
LEAST_ERRORS = {"auto": 0.004, "int16": 0.0002}
# Of a tolerance: what a dense call's sample may show. The rest is for what the sample misses.
MEASURED_SHARE = 0.9
# The CPU's recipes within a tolerance. All have 8-bit scores too, which choose the groups.
RECIPES_WITHIN = (
    ("auto", RECIPES["auto"]),
    ("int16", RECIPES["auto"]._replace(values="int16")),
    ("int16", FINEST._replace(scores="int8")),
)

# A key whose bias is this low for every query may be padding, and stays out of the statistics.
PADDING_BIAS = -1000.0

# A token whose outputs of a linear layer would have more relative error is multiplied in floats.
# The usual error is about 0.012.
LINEAR_NOISE_LIMITS = {"auto": 0.04, "int8": math.inf}


class KeyNoise(NamedTuple):
    """RMS noise that a cache's codes put on a score, in natural units."""

    planned: float  # A page's keys get the fewest bits that stay below this, for expected queries.
    allowed: (
        float  # Above this with real queries, they are coded again if their floats still exist.
    )
    harmful: float  # Above this the user is warned.


# By the cache's bits.
KEY_NOISE = {8: KeyNoise(0.03, 0.05, 0.1), 4: KeyNoise(0.35, 0.5, 1.0)}

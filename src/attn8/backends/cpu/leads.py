"""How far a kernel is ahead of its rival: timed once for a machine, and then remembered."""

import contextlib
import math
import statistics
import threading
from collections.abc import Callable

import torch
from torch.nn import functional

from attn8.backends import tuning
from attn8.backends.cpu import _native, samples
from attn8.timing import alternate
from attn8.torch_private import builtin_sdpa, functions_disabled

Arms = tuple[Callable[[], object], Callable[[], object]]  # The rival's, and then the kernel's.

# The sizes of the calls that are timed, for each thread. They are long enough to be arithmetic.
QUERIES, KEYS, HEAD_SIZE = 1024, 1024, 64
_TOKENS, _WIDTH = 192, 768
_MOST_THREADS = 16  # The calls grow no further.
_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_SECONDS = 2, 9, 0.1
# If an arm's usual time is this far above its best, something else was running.
_UNSTEADY = 1.5

_CPU, _FILE = torch.device("cpu"), "machine"
_linear = functional.linear  # A later patch of it is no rival.
_lock = threading.RLock()
_known: dict[tuple[object, ...], float] = {}


def of_instruction_set(isa: str, rival: str) -> float:
    """In attention and a linear layer together."""

    def both(name: str) -> Callable[[], object]:
        attend = samples.attention(name, "int8", samples.random(3, 1, 1, QUERIES, HEAD_SIZE))
        multiply = samples.linear(name, *_layer(torch.float32, 1))
        return lambda: (attend(), multiply())

    return _lead((isa, rival), lambda: (both(rival), both(isa)))


def of_attention(isa: str, dtype: torch.dtype, threads: int) -> float:
    def arms() -> Arms:
        heads = min(threads, _MOST_THREADS)
        inputs = samples.random(3, 1, heads, QUERIES, HEAD_SIZE, dtype=dtype)
        return lambda: builtin_sdpa(*inputs), samples.attention(isa, "int8", inputs, threads)

    return _lead((isa, "torch's attention in", dtype), arms)


def of_linear(isa: str, dtype: torch.dtype, threads: int) -> float:
    def arms() -> Arms:
        x, weight = _layer(dtype, threads)
        return lambda: _linear(x, weight), samples.linear(isa, x, weight, threads=threads)

    return _lead((isa, "torch's linear layer in", dtype), arms)


def forget() -> None:
    with _lock:
        tuning.path_for(_CPU, _FILE).unlink(missing_ok=True)
        tuning.load.cache_clear()
        _known.clear()


def _layer(dtype: torch.dtype, threads: int) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = _TOKENS * min(threads, _MOST_THREADS)
    return samples.random(tokens, _WIDTH, dtype=dtype), samples.random(_WIDTH, _WIDTH, dtype=dtype)


def _lead(key: tuple[object, ...], arms: Callable[[], Arms]) -> float:
    if (found := _known.get(key)) is None:
        with _lock:
            found = _known[key] = _known.get(key) or _stored_or_timed(key, arms)
    return found


def _stored_or_timed(key: tuple[object, ...], arms: Callable[[], Arms]) -> float:
    # A virtual machine may give one name to several kinds of CPU.
    sets = " ".join(name for name, runs in _native.instruction_sets() if runs)
    name = f"{key[0]} over {' '.join(map(str, key[1:]))}; {sets}; torch {torch.__version__}"
    stored = tuning.load(_CPU, _FILE).get(name, {}).get("lead")
    if type(stored) is float and 0 < stored < math.inf:
        return stored
    with functions_disabled(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        rival, own = alternate(dict(enumerate(arms())), _wants_another).values()
    lead: float = min(rival) / min(own)
    if _is_steady(rival) and _is_steady(own):
        with contextlib.suppress(OSError, RuntimeError):  # The next process times it again.
            tuning.save(_CPU, _FILE, {name: {"lead": lead}})
    return lead


def _is_steady(times: list[float]) -> bool:
    return statistics.median(times) < _UNSTEADY * min(times)


def _wants_another(times: dict[int, list[float]]) -> bool:
    rounds, seconds = len(times[0]), sum(map(sum, times.values()))
    if rounds < _FEWEST_ROUNDS:
        return True
    # On a busy machine, more rounds give each arm a better chance of one that nothing disturbs.
    is_calm = all(map(_is_steady, times.values()))
    return rounds < _MOST_ROUNDS and seconds < _MOST_SECONDS * (1 if is_calm else 3)

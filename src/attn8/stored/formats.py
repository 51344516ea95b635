"""The version of every format, and the migrations of its plain data."""

from collections.abc import Callable
from typing import Any

import torch

from attn8.numerics.emulation import hadamard
from attn8.spec import weight_format

State = dict[str, Any]

VERSIONS = {
    "plan": 3,  # The first had no tolerances, and the second no weights.
    "cache": 2,
    "cache part": 1,  # Of an Attn8Cache. Before these, pickles named its classes.
    "checkpoint": 2,
    "weight": weight_format.VERSION,
    "state hook": 1,
    "result": 1,
    "tuning": 1,
    "gpu-verdict": 3,  # The first has only the speed-ups, and the second no failures.
    # The parts of a pickled model and estimator. `old_pickles` reads their earlier versions.
    **dict.fromkeys(["installation", "forward", "target"], 4),
    **dict.fromkeys(["policy", "patch", "old patch"], 5),  # The fourth knew no convolutions.
    "estimator": 2,
}


def stamped(kind: str, state: State) -> State:
    return {"kind": kind, "version": VERSIONS[kind]} | state


def upgraded(kind: str, state: State) -> State:
    version = state.get("version", 1)
    if version > VERSIONS.get(kind, 0):
        raise ValueError(f"this {kind} was stored by a later attn8; upgrade attn8")
    return state if version == VERSIONS[kind] else _MIGRATIONS[kind](state)


def _upgraded_plan(state: State) -> State:
    return {"tolerances": {}, "weights": {}} | state


def _upgraded_cache(state: State) -> State:
    """Version 1 held int8 codes with a scale for each token, and its keys were rotated."""
    others = dict(state)
    stored, length = others.pop("_stored"), others.pop("_length")
    state = {"widths": {"bits": 8, "fewest_key_bits": 8, "rounded": length}, "others": others}
    if stored:
        key, key_scale, value, value_scale = (x[:, :, :length] for x in stored)
        with torch.autocast(key.device.type, enabled=False):
            key = key * key_scale[..., None] @ hadamard(key.shape[3]).T.to(key_scale)
        state["floats"] = key, value * value_scale[..., None]
    return state


_MIGRATIONS: dict[str, Callable[[State], State]] = {
    "plan": _upgraded_plan,
    "cache": _upgraded_cache,
    **dict.fromkeys(["policy", "patch", "old patch"], dict),  # What they lack has a default.
    "weight": dict,  # Only its codes differ, which `weights.format_1` opens.
}

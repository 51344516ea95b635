"""How far one output of a user's job is from another."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from numbers import Number
from typing import Any

import numpy as np
import torch

# Numbers that measure something, or else labels: words, token ids, classes and flags.
Leaf = torch.Tensor | list[Any]
Snapshot = dict[tuple[Any, ...], Leaf]

_AT_ONCE = 1 << 22


def snapshot(output: Any) -> Snapshot:
    """Copies, since the job may write its next output over this one. Skips what holds no data."""
    return dict(_leaves(output, ()))


def _leaves(x: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Leaf]]:
    if isinstance(x, str | bytes):
        yield path, list(x.split())
    elif isinstance(x, torch.Tensor) and x.is_nested:
        yield from _leaves(x.unbind(), path)
    elif isinstance(x, torch.Tensor):
        x = x.detach().to_dense().to("cpu", copy=True)
        x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
        is_measure = x.is_floating_point() or x.dtype == torch.uint8  # Bytes are pixels.
        yield path, x if is_measure else x.flatten().tolist()
    elif isinstance(x, Number) or hasattr(x, "__array__") or hasattr(x, "__array_interface__"):
        array = np.array(x)
        if array.dtype.kind in "fc" or array.dtype == np.uint8:
            yield from _leaves(torch.from_numpy(array), path)
        elif array.dtype == object and array.ndim:
            yield from _leaves(array.tolist(), path)
        else:
            yield path, array.flatten().tolist()
    elif isinstance(x, Mapping):
        for key, item in x.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(x, list | tuple):
        if x and all(type(item) is int for item in x):
            yield path, list(x)
        else:
            yield from _leaves(dict(enumerate(x)), path)
    elif dataclasses.is_dataclass(x) and not isinstance(x, type):
        yield from _leaves({y.name: getattr(x, y.name) for y in dataclasses.fields(x)}, path)


def drift(got: Snapshot, want: Snapshot) -> float:
    """The relative L2 error of all numbers, or the share of labels that changed if that is more.

    Infinite if the outputs differ in their structure, or in what is not finite.
    """
    if got.keys() != want.keys():
        return math.inf
    miss = size = changed = labels = 0.0
    for path, due in want.items():
        found = got[path]
        if isinstance(found, list) and isinstance(due, list):
            changed += _changed(found, due)
            labels += max(len(found), len(due))
        elif isinstance(found, list) or isinstance(due, list) or found.shape != due.shape:
            return math.inf
        else:
            for a, b in zip(*(x.flatten().split(_AT_ONCE) for x in (found, due)), strict=True):
                a, b = a.double(), b.double()
                # Masks put infinities, or the lowest float, where both outputs must agree.
                counts = ~(((a == b) & (b.abs() > 1e30)) | (a.isnan() & b.isnan()))
                miss += float((a - b)[counts].square().sum())
                size += float(b[counts].square().sum())
    if not math.isfinite(miss) or (miss and not size):
        return math.inf
    return max(math.sqrt(miss / size) if miss else 0.0, changed / max(1.0, labels))


def _changed(got: list[Any], want: list[Any]) -> int:
    if len(got) == len(want):
        return sum(a != b for a, b in zip(got, want, strict=True))
    kept = SequenceMatcher(None, got, want).get_matching_blocks()
    return max(len(got), len(want)) - sum(block.size for block in kept)

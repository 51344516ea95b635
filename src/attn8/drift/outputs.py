"""A copy of a job's output that holds only plain containers, tensors, numbers and labels."""

import dataclasses
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch

_LONGEST_RECORD = 4  # A longer tuple is a list of like items.


def snapshot(x: Any) -> Any:
    """It copies, since the job may write its next output over this one. None if x holds no data."""
    if isinstance(x, str | bytes):
        return x
    if isinstance(x, torch.Tensor):
        return snapshot(list(x.unbind())) if x.is_nested else _of_tensor(x)
    if isinstance(x, Number) or hasattr(x, "__array__") or hasattr(x, "__array_interface__"):
        array = np.array(x)
        if array.dtype.kind in "fcbi" or array.dtype == np.uint8:
            return _of_tensor(torch.from_numpy(array))
        items = array.tolist()
        return snapshot(items) if isinstance(items, list | str | bytes) else str(items)
    if dataclasses.is_dataclass(x) and not isinstance(x, type | Mapping):
        x = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    elif isinstance(x, tuple) and hasattr(x, "n_fields"):  # Such as the result of topk.
        x = dict(zip(x.__match_args__, x, strict=True))  # type: ignore[attr-defined]
    elif isinstance(x, tuple) and hasattr(x, "_asdict"):
        x = x._asdict()
    if isinstance(x, list | tuple) and x and {*map(type, x)} in ({int}, {float}, {int, float}):
        is_a_record = isinstance(x, tuple) and len(x) <= _LONGEST_RECORD
        if not is_a_record or all(type(item) is int for item in x):
            return snapshot(np.array(x))
    if isinstance(x, tuple) and len(x) <= _LONGEST_RECORD:
        x = dict(enumerate(x))
    if isinstance(x, Mapping):
        return {key: y for key, item in x.items() if (y := snapshot(item)) is not None} or None
    if isinstance(x, list | tuple):
        items = [snapshot(item) for item in x]
        return None if items and all(item is None for item in items) else items
    return None


def _of_tensor(x: torch.Tensor) -> Any:
    x = x.detach().to_dense().to("cpu", copy=True)
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.item() if x.ndim == 0 else x


def is_measure(x: Any) -> bool:
    """Whether it says how much, and not which. Bytes are pixels."""
    if isinstance(x, torch.Tensor):
        return x.is_floating_point() or x.dtype == torch.uint8
    return isinstance(x, float)

"""Checks of the arguments that are plain Python values."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from attn8.spec.recipe import PRECISIONS

BACKENDS = ("cpu", "triton", "flash", "reference")
ALIGNMENTS = ("top_left", "bottom_right")
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# Longer than any sequence, and safe to add to any index.
UNBOUNDED = 2**48


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is not known; use one of {', '.join(choices)}")


def check_method(precision: object, backend: object) -> None:
    check_choice("precision", precision, PRECISIONS)
    if backend is not None:
        check_choice("backend", backend, BACKENDS)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | torch.SymBool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.is_nested:
        raise TypeError(f"{name} is a nested tensor; pack it for attn8.attention_varlen, or pad it")
    if value.layout != torch.strided:
        raise TypeError(f"{name} has layout {value.layout}; pass {name}.to_dense()")


def finite_number(name: str, value: Any) -> float:
    if isinstance(value, torch.Tensor) and value.ndim == 0 and not value.requires_grad:
        value = value.item()
    if isinstance(value, bool) or not isinstance(
        value, (float, int, numbers.Real, torch.SymFloat, torch.SymInt)
    ):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")
    return number


def is_integer(value: object) -> bool:
    return not isinstance(value, bool) and isinstance(value, (int, numbers.Integral, torch.SymInt))


def checked_softcap(softcap: object) -> float | None:
    if softcap is None:
        return None
    cap = finite_number("softcap", softcap)
    if not 1e-30 <= cap <= 1e30:
        raise ValueError(f"softcap={cap} must be positive, from 1e-30 to 1e30; use None for no cap")
    return cap


def checked_dropout(dropout_p: object) -> float:
    if type(dropout_p) is float and dropout_p == 0:
        return 0.0
    probability = finite_number("dropout_p", dropout_p)
    if not 0 <= probability <= 1:
        raise ValueError(f"dropout_p={probability} must be between 0 and 1")
    return probability


def checked_tolerance(tolerance: object, precision: object = "auto") -> float | None:
    if tolerance is None:
        return None
    error = finite_number("tolerance", tolerance)
    if not 0 < error < 1:
        raise ValueError(
            f"tolerance={error} must be above 0 and below 1; 0.03 allows 3% error in a head"
        )
    if precision in ("int8", "fp8"):
        raise ValueError(
            f"a tolerance may need a wider precision than {precision!r}; leave precision out"
        )
    return error


def reach(window: Any, is_causal: bool) -> tuple[int | None, int | None]:
    """How many keys a query sees to the left and right of its own; None for all."""
    if window is None:
        return None, 0 if is_causal else None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), not {window!r}")
    sides = []
    for side in window:
        if side is not None and not is_integer(side):
            raise TypeError(f"window={window!r} must hold integers, or None for an open side")
        if side is not None and side < 0:
            raise ValueError(f"window={window!r} is negative; use None for an open side")
        sides.append(None if side is None else min(int(side), UNBOUNDED))
    return sides[0], 0 if is_causal else sides[1]


def check_bits(bits: object) -> None:
    if type(bits) is not int or bits not in (4, 8):
        raise ValueError(f"bits must be 8 or 4, not {bits!r}")

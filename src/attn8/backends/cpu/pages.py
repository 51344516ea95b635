"""Hands a few queries and a cache's pages to the C++ core."""

from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from attn8.backends.cpu import _native, machine
from attn8.backends.cpu.backend import capsule, sinks_of
from attn8.numerics.page_codes import Layout
from attn8.spec.problem import Problem

Tables = tuple[_native.PageTable, _native.PageTable]


def native_page(data: torch.Tensor, bits: tuple[int, ...], layout: Layout) -> _native.Page:
    return _native.Page(to_dlpack(data), bits, layout.width, layout.is_key)


def native_table(items: list[list[_native.Page]]) -> _native.PageTable:
    return _native.PageTable(tuple(map(tuple, items)))


def attend(
    query: torch.Tensor,
    tables: Tables,
    open_keys: torch.Tensor,
    open_values: torch.Tensor,
    out: torch.Tensor,
    scale: float,
    mask: torch.Tensor | None,
    **options: Any,
) -> float:
    """Fills the float32 output, and returns the most noise that a page put on the scores."""
    return _native.attend_pages(
        machine.selected(), capsule(query), *tables, to_dlpack(open_keys), to_dlpack(open_values),
        to_dlpack(out), machine.threads(), scale, capsule(mask), **options,
    )  # fmt: skip


def options_of(problem: Problem, lse: torch.Tensor) -> dict[str, Any]:
    return {
        "lse": capsule(lse[..., None]) if problem.return_lse else None,
        "softcap": problem.softcap or 0.0,
        "sinks": sinks_of(problem),
        "left": problem.left,
        "right": problem.right,
        "bottom_right": problem.bottom_right,
    }

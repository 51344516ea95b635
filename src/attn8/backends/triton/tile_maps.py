"""Describes a workspace to the engine that copies whole tiles to shared memory."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from attn8.backends.triton.kernels.arguments import TILE, Loop, Parts, Recipe

Describe = Callable[[torch.Tensor, list[int], list[int], list[int]], Any]

_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "fp16": torch.float16}


class TileMap:
    """Sees the bytes of a workspace as rows, and copies tiles of those."""

    def __init__(
        self, dtype: torch.dtype, shape: list[int], tile: list[int],
        describe: Describe = TensorDescriptor, start: int = 0,
    ) -> None:  # fmt: skip
        self._dtype, self._start = dtype, start
        self._last: Any = None
        stand_in = torch.empty(0, dtype=dtype, device="cpu")
        self._model = describe(stand_in, shape, [*shape[1:], 1], tile)

    def of(self, workspace: torch.Tensor, is_launched: bool = False) -> Any:
        """Skips the descriptor's constructor, whose checks take as long as a launch.

        The launch of a binary reads only the address, which is mostly that of the last call.
        """
        if not is_launched:
            return self._with_base(workspace[self._start :].view(self._dtype))
        address, last = workspace.data_ptr() + self._start, self._last
        if last is None or last.base.data_ptr() != address:
            last = self._last = self._with_base(SimpleNamespace(data_ptr=address.__int__))
        return last

    def _with_base(self, base: Any) -> Any:
        descriptor = object.__new__(type(self._model))
        descriptor.__dict__ = vars(self._model) | {"base": base}
        return descriptor


def _rows(held_as: str, nbytes: int, rows: int, columns: int, describe: Describe) -> TileMap:
    dtype = _DTYPES[held_as]
    shape = [nbytes // (columns * dtype.itemsize), columns]
    return TileMap(dtype, shape, [rows, columns], describe)


def for_lean_loop(recipe: Recipe, loop: Loop, nbytes: int) -> list[TileMap | None]:
    """Of the keys and of the values."""
    return [
        _rows(recipe.score_format, nbytes, TILE.value, recipe.width, TensorDescriptor),
        _rows(recipe.value_format, nbytes, loop.strip, TILE.value, TensorDescriptor),
    ]


def for_hopper(recipe: Recipe, layout: Parts, nbytes: int) -> list[TileMap | None]:
    """Of 8-bit tokens, wide tokens, values and notes."""
    from attn8.backends.triton.kernels.hopper import describe_tiles

    notes = 16 * layout.tile_notes
    return [
        _rows(recipe.score_format, nbytes, TILE.value, recipe.width, describe_tiles),
        _rows("fp16", nbytes, TILE.value, recipe.width, describe_tiles)
        if recipe.planes == 1
        else None,
        _rows(recipe.value_format, nbytes, recipe.value_width, TILE.value, describe_tiles),
        TileMap(torch.float32, [(nbytes - notes) // 4], [TILE.value], describe_tiles, notes),
    ]

"""What each architecture can multiply, and the tiles that it runs.

The entries fit the registers and shared memory of each chip. None has been timed on one.
"""

import functools
import os
from typing import Any, NamedTuple

import torch


class Chip(NamedTuple):
    fp8: torch.dtype | None
    shared_bytes: int  # For one block of threads.
    copies_tiles: bool = False  # To shared memory, from where its matrix unit reads them.
    lanes: int = 32


CHIPS = {
    "sm_80": Chip(None, 99 * 1024),  # The limit of sm_86, which shares the entry.
    "sm_89": Chip(torch.float8_e4m3fn, 99 * 1024),
    "sm_90": Chip(torch.float8_e4m3fn, 227 * 1024, copies_tiles=True),
    "sm_100": Chip(torch.float8_e4m3fn, 227 * 1024, copies_tiles=True),
    "sm_120": Chip(torch.float8_e4m3fn, 99 * 1024),
    "gfx942": Chip(torch.float8_e4m3fnuz, 64 * 1024, lanes=64),
    "gfx950": Chip(torch.float8_e4m3fn, 160 * 1024, lanes=64),
    "gfx1100": Chip(None, 64 * 1024),
    "gfx1201": Chip(torch.float8_e4m3fn, 64 * 1024),
}
_RELATIVES = {
    **dict.fromkeys(["sm_86", "sm_87"], "sm_80"),
    **dict.fromkeys(["sm_103", "sm_110"], "sm_100"),
    "sm_121": "sm_120",
    **dict.fromkeys(["gfx1101", "gfx1102", "gfx1150", "gfx1151"], "gfx1100"),
    "gfx1200": "gfx1201",
}


class Tile(NamedTuple):
    queries: int
    warps: int
    stages: int


class Target(NamedTuple):
    architecture: str
    interpreted: bool = False
    tile: Tile | None = None  # In place of the usual one.
    cores: int = 132
    has_gluon: bool = True  # Without it, Hopper runs the portable lean loop.


class Schedule(NamedTuple):
    tile: Tile
    options: dict[str, Any]  # Of attend, for Triton.
    packing_warps: int


# Three blocks then share a Hopper core: one multiplies while the others take exponentials.
_THREE_BLOCKS_TILE, _THREE_BLOCKS_REGISTERS = Tile(64, 4, 2), 168


def _usual_tile(architecture: str, width: int) -> Tile:
    if architecture.startswith("gfx"):
        return Tile(64, 4, 2 if width <= 64 else 1)
    if CHIPS[architecture].copies_tiles:
        return _THREE_BLOCKS_TILE
    return Tile(128, 8, 2) if width <= 128 else Tile(64, 4, 1)


def schedule_for(target: Target, width: int, value_width: int) -> Schedule:
    tile = target.tile or _usual_tile(target.architecture, width)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    if target.architecture == "sm_90" and tile == _THREE_BLOCKS_TILE and width <= 128:
        options["maxnreg"] = _THREE_BLOCKS_REGISTERS
    return Schedule(tile, options, _packing_warps(target.architecture, max(width, value_width)))


class ProductTile(NamedTuple):
    """Of a linear layer's output."""

    tokens: int
    outputs: int
    warps: int
    stages: int


def product_tile(target: Target) -> ProductTile:
    if target.architecture.startswith("gfx"):
        # With half the lanes, a square tile would spill under Triton 3.6.
        return ProductTile(128, 2 * CHIPS[target.architecture].lanes, 8, 2)
    return ProductTile(128, 128, 8 if target.architecture == "sm_100" else 4, 3)


def _packing_warps(architecture: str, width: int) -> int:
    # With fewer, sm_100 would rotate in tensor memory, which crashes Triton 3.6.
    if architecture == "sm_100" or (architecture.startswith("sm_") and width > 128):
        return 16
    return 8 if width > 64 or (architecture.startswith("gfx") and width > 32) else 4


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def kernel_name(device: torch.device) -> str:
    return "interpreter" if is_interpreted() else architecture_of(device)


@functools.cache
def target_of(device: torch.device) -> Target:
    if is_interpreted():  # It stands in for the chip that has every format.
        return Target("sm_90", interpreted=True, cores=2, has_gluon=False)
    cores = torch.cuda.get_device_properties(device).multi_processor_count
    return Target(architecture_of(device), cores=cores)


@functools.cache
def architecture_of(device: torch.device) -> str:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name: str = properties.gcnArchName.partition(":")[0]
    else:
        name = f"sm_{properties.major}{properties.minor}"
    return _RELATIVES.get(name, name)

"""What each architecture can multiply, and the tiles that it runs.

The entries fit the registers and shared memory of each chip. None has been timed on one.
"""

import itertools
from typing import NamedTuple

import torch

HEAD_SIZES = (64, 128, 256)
MASK_KINDS = ("none", "band", "tensor")
LENGTH_CLASSES = ("short", "long")
_SHORTEST_LONG = 4096


class Chip(NamedTuple):
    fp8: torch.dtype | None
    shared_bytes: int  # For one block of threads.


CHIPS = {
    "sm_80": Chip(None, 99 * 1024),  # The limit of sm_86, which shares the entry.
    "sm_89": Chip(torch.float8_e4m3fn, 99 * 1024),
    "sm_90": Chip(torch.float8_e4m3fn, 227 * 1024),
    "sm_100": Chip(torch.float8_e4m3fn, 227 * 1024),
    "sm_120": Chip(torch.float8_e4m3fn, 99 * 1024),
    "gfx942": Chip(torch.float8_e4m3fnuz, 64 * 1024),
    "gfx950": Chip(torch.float8_e4m3fn, 160 * 1024),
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


def _default_tile(architecture: str, head_size: int, mask: str, length: str) -> Tile:
    roomy = CHIPS[architecture].shared_bytes > 200 * 1024
    amd = architecture.startswith("gfx")
    if head_size == 256:
        return Tile(64, 4 if amd else 8, 2 if roomy else 1)
    if amd:
        return Tile(64, 4, 2 if head_size == 64 else 1)
    if not roomy or mask == "tensor":
        return Tile(64, 4, 2)
    # Short sequences need many small tiles to fill the chip.
    return Tile(128, 8, 3) if length == "long" else Tile(64, 4, 2)


# Where the default would spill registers.
_EXCEPTIONS = {("sm_80", 128, "tensor"): Tile(64, 4, 3), ("sm_120", 128, "tensor"): Tile(64, 8, 2)}

TILES = {
    key: _EXCEPTIONS.get(key[:3]) or _default_tile(*key)
    for key in itertools.product(CHIPS, HEAD_SIZES, MASK_KINDS, LENGTH_CLASSES)
}


def tile_for(architecture: str, width: int, mask: str, queries: int) -> Tile:
    length = "long" if queries >= _SHORTEST_LONG else "short"
    return TILES[architecture, max(width, HEAD_SIZES[0]), mask, length]


def architecture_of(device: torch.device) -> str:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name: str = properties.gcnArchName.partition(":")[0]
    else:
        name = f"sm_{properties.major}{properties.minor}"
    return _RELATIVES.get(name, name)

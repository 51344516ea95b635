"""Attention on the packed codes: first the lean tiles, then the others."""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import (
    INFINITY,
    LOWEST,
    TILE,
    Extent,
    Parts,
    Source,
    Strided,
)
from attn8.backends.triton.kernels.careful import attend_carefully
from attn8.backends.triton.kernels.formats import store_floats
from attn8.backends.triton.kernels.lean import TileMaps, attend_leanly
from attn8.backends.triton.kernels.places import pointers, row_of, span
from attn8.backends.triton.kernels.program import PackedCall, no_sums, orient
from attn8.backends.triton.kernels.runs import list_lean_tiles
from attn8.backends.triton.kernels.softmax import with_sinks


@triton.jit
def _write(
    state: tl.tuple, call: PackedCall, sinks: tl.tensor, out: Source, lse: tl.tensor,
    more_follows: tl.tensor, R: tl.constexpr, L: tl.constexpr,
) -> None:  # fmt: skip
    top, mass, strips, reached = state
    parts, own = orient(call, reached, R, L)
    log_sum, share = with_sinks(top, mass, sinks, own.head)
    row = (own.sequence * call.extent.key_heads + own.head // call.extent.group).to(tl.int64)
    batch, first_token, _ = span(call.extent.queries, own.sequence)
    rows = own.first + tl.arange(0, L.rows)
    if lse is not None:
        at = lse + row_of(call.extent, batch, own.head) + first_token + rows
        if own.first_channel == 0:
            tl.store(at, log_sum, rows < own.length)
    wanted = rows < own.length
    if more_follows:  # Then a row that is still blind needs no zeros.
        wanted &= log_sum != -INFINITY
    for strip in tl.static_range(len(strips)):
        channels = own.first_channel + strip * L.strip + tl.arange(0, L.strip)
        unit = tl.load(parts.value_unit + row * R.value_width + channels)[None, :]
        centre = tl.load(parts.value_centre + row * R.value_width + channels)[None, :]
        average = strips[strip] * tl.where(mass == 0, 0.0, 1 / mass)[:, None] * unit + centre
        to = pointers(out, batch, own.head, first_token + rows, channels)
        store_floats(
            to, average * share[:, None], wanted[:, None] & (channels < out.width)[None, :]
        )


@triton.jit
def attend(
    workspace: tl.tensor, layout: Parts, extent: Extent, key_map: tl.tensor, value_map: tl.tensor,
    mask: Strided, survey: Strided, softcap: tl.tensor, sinks: tl.tensor, out: Source,
    lse: tl.tensor, R: tl.constexpr, L: tl.constexpr,
) -> None:  # fmt: skip
    """A state is each row's top score, its mass and sums relative to that, and the tile reached."""
    call = PackedCall(workspace, layout, extent)
    parts, own = orient(call, 0, R, L)
    more_follows, assured_top = False, LOWEST
    if L.lists_lean_tiles:
        more_follows, assured_top = list_lean_tiles(parts, extent, survey, own, R, L)
    if own.first >= own.length:
        return
    HAS_LEAN: tl.constexpr = R.score_format != "none" and softcap is None
    if HAS_LEAN and not L.lists_lean_tiles:
        maps = None
        if key_map is not None:
            maps = TileMaps(key_map, value_map, layout.value_codes // (TILE // 16))
        state = attend_leanly(call, maps, survey, R, L)
    else:
        top, mass = tl.full([L.rows], LOWEST, tl.float32), tl.zeros([L.rows], tl.float32)
        state = (top, mass, no_sums(L), 0)
    state = attend_carefully(state, call, mask, survey, softcap, assured_top, HAS_LEAN, R, L)
    _write(state, call, sinks, out, lse, more_follows, R, L)

"""Attention on the packed codes: first the lean tiles, then the others."""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import LOWEST, TILE, Extent, Parts, Source, Strided
from attn8.backends.triton.kernels.careful import attend_carefully
from attn8.backends.triton.kernels.formats import store_floats
from attn8.backends.triton.kernels.lean import TileMaps, attend_leanly
from attn8.backends.triton.kernels.places import pointers, span
from attn8.backends.triton.kernels.program import Call, orient
from attn8.backends.triton.kernels.softmax import with_sinks


@triton.jit
def _write(
    state: tl.tuple, call: Call, sinks: tl.tensor, out: Source, lse: Strided, R: tl.constexpr,
    L: tl.constexpr,
) -> None:  # fmt: skip
    top, mass, strips, reached = state
    parts, own = orient(call, reached, R, L)
    log_sum, share = with_sinks(top, mass, sinks, own.head)
    row = (own.sequence * call.extent.key_heads + own.head // call.extent.group).to(tl.int64)
    batch, first_token, _ = span(call.extent.queries, own.sequence)
    rows = own.first + tl.arange(0, L.rows)
    wanted = (rows < own.length)[:, None]
    STRIP: tl.constexpr = strips[0].shape[1]
    for strip in tl.static_range(len(strips)):
        channels = own.first_channel + strip * STRIP + tl.arange(0, STRIP)
        unit = tl.load(parts.value_unit + row * R.value_width + channels)[None, :]
        centre = tl.load(parts.value_centre + row * R.value_width + channels)[None, :]
        average = strips[strip] * tl.where(mass == 0, 0.0, 1 / mass)[:, None] * unit + centre
        at = pointers(out, batch, own.head, first_token + rows, channels)
        store_floats(at, average * share[:, None], wanted & (channels < out.width)[None, :])
    if lse is not None:
        at = pointers(lse, batch, own.head, first_token + rows, tl.arange(0, 1))
        if own.first_channel == 0:
            tl.store(at, log_sum[:, None], wanted)


@triton.jit
def attend(
    workspace: tl.tensor, layout: Parts, extent: Extent, key_map: tl.tensor, value_map: tl.tensor,
    mask: Strided, survey: Strided, softcap: tl.tensor, sinks: tl.tensor, out: Source, lse: Strided,
    R: tl.constexpr, L: tl.constexpr,
) -> None:  # fmt: skip
    """A state is each row's top score, its mass and sums relative to that, and the tile reached."""
    call = Call(workspace, layout, extent)
    own = orient(call, 0, R, L)[1]
    if own.first >= own.length:
        return
    HAS_LEAN: tl.constexpr = R.score_format != "none" and softcap is None
    if HAS_LEAN:
        maps = None
        if key_map is not None:
            maps = TileMaps(key_map, value_map, layout.value_codes // (TILE // 16))
        state = attend_leanly(call, maps, survey, R, L)
    else:
        top, mass = tl.full([L.rows], LOWEST, tl.float32), tl.zeros([L.rows], tl.float32)
        state = (top, mass, tl.zeros([L.rows, L.channels], tl.float32), 0)
    state = attend_carefully(state, call, mask, survey, softcap, HAS_LEAN, R, L)
    _write(state, call, sinks, out, lse, R, L)

"""The codes of a block: 64 tokens of one head's keys or values. csrc/core/pages.h reads them too.

A number is ``size[token] * (low[channel] + step[channel] * code)``. Keys have no sizes, since only
their absolute error counts. Channels are padded to a multiple of 16.

The header holds the lows in float32, then the steps and the sizes in bfloat16. The body is a matrix
whose rows are what attention sums over: channels for keys, tokens for values. With 4 bits a byte
holds two consecutive rows, the first in its low half. With 32, the body is the tokens as floats.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

PAGE = 64
KEY_BITS = (4, 8, 16, 32)
FLOAT_BITS = 32

_TINY = torch.finfo(torch.float32).tiny


class Layout(NamedTuple):
    width: int
    is_key: bool

    @property
    def padded(self) -> int:
        return -(-self.width // 16) * 16

    @property
    def header_bytes(self) -> int:
        return 6 * self.padded + (0 if self.is_key else 2 * PAGE)

    def body_bytes(self, bits: int) -> int:
        return PAGE * self.padded * bits // 8


class Blocks(NamedTuple):
    """Measured, but not yet rounded."""

    tokens: torch.Tensor  # [blocks, PAGE, padded width]
    sizes: torch.Tensor | None  # [blocks, PAGE, 1]
    scaled: torch.Tensor  # The tokens over their sizes.
    low: torch.Tensor  # [blocks, 1, padded width], as is the span.
    span: torch.Tensor

    @property
    def finite(self) -> torch.Tensor:
        """Which blocks have codes at all. The others must stay floats."""
        return self.span.sum((1, 2)).isfinite()

    def select(self, chosen: torch.Tensor) -> "Blocks":
        return Blocks(*(x if x is None else x[chosen] for x in self))  # type: ignore[arg-type]


def measure(tokens: torch.Tensor, layout: Layout) -> Blocks:
    """For tokens [..., a multiple of PAGE, channels]."""
    tokens = tokens.float().reshape(-1, PAGE, layout.width)
    if layout.padded != layout.width:
        tokens = pad(tokens, (0, layout.padded - layout.width))
    sizes = None if layout.is_key else _sizes(tokens)
    scaled = tokens if sizes is None else tokens / sizes.clamp_min(_TINY)
    low = scaled.amin(1, keepdim=True)
    return Blocks(tokens, sizes, scaled, low, scaled.amax(1, keepdim=True) - low)


def _sizes(tokens: torch.Tensor) -> torch.Tensor:
    """Powers of two, and 1 for usual tokens, so that a channel's offset stays in its low."""
    magnitudes = tokens.abs()
    magnitudes_of_shapes = magnitudes / magnitudes.sum(2, keepdim=True).clamp_min_(_TINY)
    loudness = magnitudes_of_shapes.sum(1, keepdim=True).clamp_min_(_TINY)
    sizes = magnitudes.div_(loudness).sum(2, keepdim=True)
    usual = sizes.where(sizes > 0, torch.nan).nanmedian(1, keepdim=True).values.nan_to_num(1.0)
    powers = (sizes / usual).log2().round().clamp(-126, 127).exp2()
    return powers.where(sizes != 0, 0.0)


def encode(blocks: Blocks, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The headers and the bodies, as bytes [blocks, ...]."""
    if bits == FLOAT_BITS:
        low, step, body = torch.zeros_like(blocks.low), torch.zeros_like(blocks.low), blocks.tokens
    else:
        low, step = blocks.low, _up_to_bfloat16(blocks.span / (2**bits - 1))
        codes = (blocks.scaled - low).div_(step.clamp_min(_TINY)).round_()
        body = codes.int().short() if bits == 16 else codes.byte()
        if blocks.sizes is None:
            body = body.mT
        if bits == 4:
            body = body[:, 0::2] | body[:, 1::2] << 4
    fields = [low, step.bfloat16()] + ([] if blocks.sizes is None else [blocks.sizes.bfloat16()])
    return torch.cat([_as_bytes(x) for x in fields], 1), _as_bytes(body)


def _up_to_bfloat16(x: torch.Tensor) -> torch.Tensor:
    return (x.view(torch.int32) + 0xFFFF & -0x10000).view(torch.float32)


def _as_bytes(x: torch.Tensor) -> torch.Tensor:
    return x.flatten(1).contiguous().view(torch.uint8)


def steps_of(headers: torch.Tensor, layout: Layout) -> torch.Tensor:
    return headers[..., 4 * layout.padded : 6 * layout.padded].view(torch.bfloat16).float()


def decode(headers: torch.Tensor, bodies: torch.Tensor, bits: int, layout: Layout) -> torch.Tensor:
    """Float32 [blocks, PAGE, channels]."""
    count, padded = len(headers), layout.padded
    if bits == FLOAT_BITS:
        return bodies.view(torch.float32).view(count, PAGE, padded)[..., : layout.width]
    codes = bodies.view(torch.int16).int() & 0xFFFF if bits == 16 else bodies
    codes = codes.unflatten(1, (-1, PAGE if layout.is_key else padded))
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1, 2)
    tokens = (codes.mT.contiguous() if layout.is_key else codes).float()
    tokens.mul_(steps_of(headers, layout)[:, None])
    tokens.add_(headers[:, None, : 4 * padded].view(torch.float32))
    if not layout.is_key:
        tokens.mul_(headers[:, 6 * padded :].view(torch.bfloat16).float()[..., None])
    return tokens[..., : layout.width]


def score_noise(steps: torch.Tensor, query_squares: torch.Tensor) -> torch.Tensor:
    """The RMS error of a score, given each channel's mean square of the scaled queries."""
    return ((steps.square() * query_squares).sum(-1) / 12).sqrt()

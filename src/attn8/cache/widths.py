"""How many bits a block gets."""

from dataclasses import dataclass, replace

import torch

from attn8.numerics.page_codes import FLOAT_BITS, KEY_BITS, PAGE, Blocks, score_noise
from attn8.spec.recipe import KEY_NOISE

# Most attention often goes to the first token, so the error of its score scales the whole output.
_FIRST_KEY_BITS = 8
# Tokens that have been rounded once are kept this fine, so that crops do not pile up errors.
_BITS_FOR_ROUNDED = 16


@dataclass(frozen=True, eq=False)
class Widths:
    """A page closes before its queries come, so they are expected to be as long as its keys.

    That makes the choice depend on the page alone, until a head's queries prove longer.
    """

    bits: int
    fewest_key_bits: int
    query_squares: torch.Tensor | None = None  # [heads]: the mean square that a channel has shown.
    rounded: int = 0  # The leading tokens that came out of earlier codes.

    def for_keys(self, blocks: Blocks, pages: range, heads: int, width: int) -> torch.Tensor:
        squares = blocks.tokens.square().sum((1, 2)) / (PAGE * width * width)
        if self.query_squares is not None:
            squares = squares.view(-1, heads).maximum(self.query_squares).flatten()
        noise_of_one_step = score_noise(blocks.span[:, 0], squares[:, None])
        bits = torch.full_like(squares, FLOAT_BITS, dtype=torch.int64)
        for fewer in KEY_BITS[-2::-1]:
            resolves = noise_of_one_step <= KEY_NOISE[self.bits].planned * (2**fewer - 1)
            bits.masked_fill_(resolves, max(fewer, self.fewest_key_bits))
        if pages.start == 0:
            bits.view(-1, len(pages), heads)[:, 0].clamp_min_(_FIRST_KEY_BITS)
        return self._with_rounded_tokens(bits, pages, heads)

    def for_values(self, blocks: Blocks, pages: range, heads: int) -> torch.Tensor:
        bits = torch.where(blocks.finite, self.bits, FLOAT_BITS)
        return self._with_rounded_tokens(bits, pages, heads)

    def after(self, noise: torch.Tensor, steps: torch.Tensor) -> "Widths":
        """Learns from the noise [batch, pages, heads] that real queries met with those steps."""
        shown = (noise / score_noise(steps, steps.new_ones(()))).square()
        shown = shown.where(noise > KEY_NOISE[self.bits].allowed, 0.0).amax((0, 1))
        before = shown if self.query_squares is None else self.query_squares
        return replace(self, query_squares=shown.maximum(before))

    def _with_rounded_tokens(self, bits: torch.Tensor, pages: range, heads: int) -> torch.Tensor:
        if (count := -(-self.rounded // PAGE) - pages.start) > 0:
            bits.view(-1, len(pages), heads)[:, :count].clamp_min_(_BITS_FOR_ROUNDED)
        return bits

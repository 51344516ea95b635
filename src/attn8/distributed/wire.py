"""The form in which keys and values travel."""

import math
from dataclasses import dataclass

import torch

from attn8.distributed.ranks import Ranks
from attn8.numerics import page_codes
from attn8.numerics.page_codes import PAGE, Blocks, Layout

_BITS = 8
# The most noise that the keys' codes may put on any query's scores, in natural units.
_NOISE_LIMITS = {"auto": 0.04, "int8": math.inf, "fp8": math.inf}


@dataclass
class Wire:
    """K and V as bytes, [batch, heads, rows, bytes]. A row is a token, or the codes of a page."""

    query: torch.Tensor
    payload: torch.Tensor
    widths: tuple[int, int]
    float_dtype: torch.dtype | None  # Set if they travel unquantized.

    def rows(self, tokens: int) -> int:
        return tokens if self.float_dtype else -(-tokens // PAGE)

    def read(self, payload: torch.Tensor, tokens: int) -> tuple[torch.Tensor, ...]:
        """The keys and values, in the query's dtype."""
        if self.float_dtype is not None:
            return payload.view(self.float_dtype).split(self.widths, -1)  # type: ignore[no-any-return]
        batch, heads, pages, _ = payload.shape
        layouts = _layouts(*self.widths)
        sizes = [size for x in layouts for size in (x.header_bytes, x.body_bytes(_BITS))]
        fields = payload.flatten(0, 2).split(sizes, 1)
        return tuple(
            page_codes.decode(fields[2 * i], fields[2 * i + 1], _BITS, layout).reshape(
                batch, heads, pages * PAGE, layout.width
            )[:, :, :tokens]
            for i, layout in enumerate(layouts)
        )


def _layouts(key_width: int, value_width: int) -> tuple[Layout, Layout]:
    return Layout(key_width, True), Layout(value_width, False)


def _measure(x: torch.Tensor, layout: Layout) -> Blocks:
    """The last token fills the last page, which widens no range."""
    filling = x[:, :, -1:].repeat(1, 1, -x.shape[2] % PAGE, 1)
    return page_codes.measure(torch.cat([x, filling], 2), layout)


def _largest(x: torch.Tensor, axis: int) -> torch.Tensor:
    """Zero if the axis is empty."""
    return x.amax(axis) if x.shape[axis] else x.sum(axis)


def put_on_wire(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    precision: str,
    ranks: Ranks,
) -> Wire:
    """In 8 bits, unless the precision is finer, or some rank's codes would be too coarse."""
    widths, (batch, heads, tokens, _) = (key.shape[3], value.shape[3]), key.shape
    if precision in _NOISE_LIMITS and batch:
        keys, values = map(_measure, (key, value), _layouts(*widths))
        spans = keys.span[:, 0, : widths[0]].unflatten(0, (batch, heads, -(-tokens // PAGE)))
        steps = ranks.gather(_largest(spans, 2) / (2**_BITS - 1)).amax(0)
        squares = (
            (scale * query.float().nan_to_num(0.0, 0.0, 0.0)).square().unflatten(1, (heads, -1))
        )
        noise = _largest(page_codes.score_noise(steps[:, :, None, None], squares).flatten(), 0)
        has_codes = keys.finite.all() & values.finite.all()
        if float(ranks.gather(noise.where(has_codes, torch.nan)).max()) <= _NOISE_LIMITS[precision]:
            fields = [*page_codes.encode(keys, _BITS), *page_codes.encode(values, _BITS)]
            payload = torch.cat(fields, 1).unflatten(0, spans.shape[:3])
            return Wire(query.float(), payload, widths, None)
    return Wire(
        query, torch.cat([key, value], -1).contiguous().view(torch.uint8), widths, key.dtype
    )

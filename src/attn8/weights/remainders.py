"""Gets earlier codes back from numbers that are close to them, and two bits kept of each."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn8.spec.weight_format import BAND, OFFSET, Form, Parts
from attn8.weights import coding

# Two bits mend an error of under two steps. Rounding to steps this much longer leaves half of that.
_LONGEST_STEPS = 2
# Decoding drops the padding's errors, which spreads them over the row. This allows six deviations.
_COST_OF_PADDING = 5
_BANDS_AT_ONCE = 64
_MOST_ROUNDING = 0.05  # Of a row's size, after all the writes that a history allows.


class Remainder(NamedTuple):
    """Of one matrix."""

    start: Tensor  # Its bytes before the codes.
    low_bits: Tensor
    is_whole: Tensor  # For each row of each band: whether two bits would not do.
    whole_rows: Tensor
    sums: Tensor  # Of each row's codes.


class Whole(NamedTuple):
    """All the codes of a weight in 4 bits."""

    codes: Tensor


def remainders(codes: Tensor, later: Tensor, form: Form) -> list[Remainder]:
    """What `recovered` needs, of a weight that is rounded to the later codes meanwhile."""
    found = []
    for own, other in zip(form.split(codes), form.split(later), strict=True):
        parts, then = form.parts(own), form.parts(other)
        words = parts.codes.view(torch.int32)[..., 0] & 0x03030303
        low_bits = (words | words >> 6 | words >> 12 | words >> 18).to(torch.uint8)
        padding = 1 - form.inputs / len(parts.gains)
        longest = _LONGEST_STEPS * parts.steps / (1 + _COST_OF_PADDING * padding**0.5)
        is_whole = (then.steps > longest) | (parts.gains != then.gains).any()
        is_whole = (is_whole & (parts.steps != 0)).view(-1, BAND)
        whole = parts.codes.movedim(3, 1)[is_whole]
        kept = own[: form.start_bytes], low_bits, is_whole, whole, _row_sums(parts)
        found.append(Remainder(*(x.to("cpu", copy=True) for x in kept)))
    return found


def _row_sums(parts: Parts) -> Tensor:
    bands = parts.codes.split(_BANDS_AT_ONCE)
    return torch.cat([x.sum((1, 2), dtype=torch.int32).sum(-1) for x in bands])


@torch.no_grad()
def recovered(weight: Tensor, form: Form, kept: list[Any]) -> Tensor | None:
    """The codes that these were taken from. None if the weight is too far from them."""
    if isinstance(kept[0], Whole):
        codes = kept[0].codes.to(weight.device, copy=True)
        rows, wanted = (
            coding.matrices(x.float(), form)
            for x in (coding.decode_whole(codes, form, torch.float32), weight)
        )
        return (
            codes
            if ((rows - wanted).norm(dim=2) <= _MOST_ROUNDING * rows.norm(dim=2)).all()
            else None
        )
    codes = weight.new_empty(form.nbytes, dtype=torch.uint8)
    shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device=codes.device)
    each = coding.matrices(weight, form), form.split(codes), kept
    for matrix, own, stored in zip(*each, strict=True):
        parts, remainder = form.parts(own), Remainder(*(x.to(codes.device) for x in stored))
        own[: form.start_bytes] = remainder.start
        gains = coding.by_row(parts.steps.reciprocal().nan_to_num_(posinf=0))
        for bands, x in coding.before_rounding(matrix, parts):
            near = x.mul_(gains[bands]).add_(OFFSET)
            low = remainder.low_bits[bands][..., None] >> shifts & 3
            parts.codes[bands] = near.sub_(low).div_(4).round_().mul_(4).add_(low).clamp_(0, 255)
        parts.codes.movedim(3, 1)[remainder.is_whole] = remainder.whole_rows
        if not torch.equal(_row_sums(parts), remainder.sums):
            return None
    return codes

"""What a coded weight remembers of the writes to it, so that their roundings do not add up.

Each write rounds the rows that it changes. If later writes cancel it, as unmerging a LoRA does, the
weight gets its earlier codes back, bit for bit. One that is rounded too often, or that trains,
keeps its floats.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from attn8.spec.weight_format import Form
from attn8.weights import coding
from attn8.weights.gains import chunks
from attn8.weights.remainders import Remainder, Whole, recovered, remainders

_MOST_ROUNDINGS = 3
# Each rounding takes longer steps by this share. On the same ones, a change of under half a step
# would be rounded away.
_STRETCH = 0.0382
_SHARE_TO_UNDO = 1 / 16  # Of the rows. To undo a write to fewer is not worth the memory.
_UNRELATED = 0.25  # The cosine of old and new values, under which a write replaces them.
# Writes cancel if this much is left of none of them, and their sum is no more than noise.
_MOST_LEFT, _NOISE_OF_A_CHANGE, _ROUNDING = 0.25, 0.1, 0.02
_SKETCH_COLUMNS = 4
_MOST_CHANGES = 32  # After so many writes, a weight is not expected to return.


class _Earlier(NamedTuple):
    """The weight before a write. Values and changes are known by their sketches."""

    remainders: list[Remainder] | list[Whole]
    roundings: Tensor
    value: Tensor
    changes: tuple[Tensor, ...] = ()


@dataclass
class History:
    """A weight's views share it. Its tensors are replaced, and never written to."""

    floats: Tensor | None = None
    roundings: Tensor | None = None  # By writes, of each row.
    earlier: list[_Earlier] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        kept = [x for state in self.earlier for matrix in state.remainders for x in matrix]
        return sum(x.nbytes for x in (self.floats, *kept) if x is not None)

    def moved(self, device: torch.device, dtype: torch.dtype) -> "History":
        return replace(self, floats=None if self.floats is None else self.floats.to(device, dtype))

    def written(
        self, codes: Tensor, form: Form, before: Tensor, after: Tensor, trains: bool
    ) -> tuple[Tensor, "History"]:
        """The codes for the weight's new values, and its history then."""
        is_changed = coding.matrices(after != before, form).any(2).cpu()
        if not is_changed.any():
            return codes, self
        old, new = _sketch(before, form), _sketch(after, form)
        earlier = [x._replace(changes=(*x.changes, new - old)) for x in self.earlier]
        for depth, state in reversed([*enumerate(earlier)] if not trains else []):
            if _is_back_at(state, new, after.dtype):  # noqa: SIM102
                if (own := recovered(after, form, state.remainders)) is not None:
                    return own, History(None, state.roundings, earlier[:depth])
        earlier = [x for x in earlier if len(x.changes) < _MOST_CHANGES and not trains]
        counted = torch.zeros_like(is_changed, dtype=torch.uint8)
        counted = counted if self.roundings is None else self.roundings
        is_replaced = not abs(old @ new) > _UNRELATED * old.norm() * new.norm()
        count = 0 if is_replaced else int(counted[is_changed].max()) + 1
        if trains or (count and (self.floats is not None or count > _MOST_ROUNDINGS)):
            return coding.encode(after, form), History(after, None, earlier)
        if form.bits_of(codes) == 4:  # Its steps would swallow a change, so it gets 8 bits.
            whole = [Whole(codes.to("cpu", copy=True))]
            state = _Earlier(whole, counted, old, (new - old,))
            return coding.encode(after, form), History(None, None, [state])
        if is_replaced:
            own, roundings, earlier = coding.encode(after, form), None, []
        else:
            own, is_rounded = coding.encode_again(
                codes, form, after, is_changed, 1 + _STRETCH * count
            )
            roundings = counted.masked_fill(is_rounded, count)
        if self.floats is None and old.any() and is_changed.float().mean() > _SHARE_TO_UNDO:
            earlier.append(_Earlier(remainders(codes, own, form), counted, old, (new - old,)))
        return own, History(None, roundings, earlier[-_MOST_ROUNDINGS:])


def _sketch(weight: Tensor, form: Form) -> Tensor:
    """Its products with a few random vectors, which keep sizes and angles."""
    generator = torch.Generator().manual_seed(0)
    shape = form.inputs, _SKETCH_COLUMNS
    vectors = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    parts = (x for matrix in coding.matrices(weight, form) for x in chunks(matrix))
    with torch.autocast(weight.device.type, enabled=False):
        return torch.cat([x.float() @ vectors.to(x.device) for x in parts]).cpu().double().flatten()


def _is_back_at(state: _Earlier, value: Tensor, dtype: torch.dtype) -> bool:
    size, left = state.value.norm(), torch.stack(state.changes).sum(0)
    if (value - state.value).norm() <= 1e-6 * size:  # A copy has been put back.
        return True
    noise = (
        _NOISE_OF_A_CHANGE * max(x.norm() for x in state.changes) + torch.finfo(dtype).eps * size
    )
    return bool(left.norm() <= min(noise, _ROUNDING * size)) and all(
        abs(left @ x) <= _MOST_LEFT * (x @ x) for x in state.changes
    )

"""Checks stored bytes for all that is true of any coded weight."""

from collections.abc import Callable

import torch
from torch import Tensor

from attn8.spec.weight_format import LIVE_OUTPUTS, OFFSET, Form, Parts, header_form

_BYTES_AT_ONCE = 1 << 19
_MOST_SQUARED_NORM = 181**2  # Of the codes that share a 16-bit sum, once rounded.
_SMALLEST_SIZE = 1e-15  # The squares of a smaller slice are no longer exact.


def checked_form(codes: Tensor, shape: torch.Size, name: str) -> Form:
    """Raises unless the bytes are as many as those of a weight of this shape, and say so."""
    form = header_form(codes, name)
    if len(shape) == 3:
        form = form._replace(experts=shape[0])
    if form.shape != shape:
        raise ValueError(f"{name} has shape {form.shape}, and the model needs {tuple(shape)}")
    if len(codes) != form.nbytes:
        raise ValueError(
            f"{name} has {len(codes)} bytes, and its shape {form.shape} needs {form.nbytes}; "
            "it is truncated, or of another model"
        )
    return form


@torch.no_grad()
def require_whole(codes: Tensor, form: Form, name: str) -> None:
    for expert, own in enumerate(codes.split(form.matrix_bytes)):
        if part := _damaged_part(form.parts(own), form):
            where = f" of expert {expert}" if form.experts else ""
            raise ValueError(f"{name} is damaged, in the {part}{where}; copy or convert it again")


def _damaged_part(parts: Parts, form: Form) -> str | None:
    sizes, header = parts.inverse_sizes, form.header()
    if not (_are_sizes(sizes) and not sizes[form.outputs :].any()):
        return "sizes of its rows"
    header[LIVE_OUTPUTS] = sizes.count_nonzero()
    checks: dict[str, Callable[[], object]] = {
        "gains": lambda: _are_sizes(parts.gains.abs()) and parts.gains.all(),
        "centre": lambda: parts.centre.isfinite().all() if form.centred else not parts.centre.any(),
        "noise": lambda: _are_sizes(parts.noise) and (parts.noise.any() or not sizes.any()),
        "steps": lambda: _are_sizes(parts.steps),
        "codes": lambda: _codes_fit(parts),
        "header": lambda: torch.equal(parts.header.cpu(), header),
    }
    return next((part for part, holds in checks.items() if not holds()), None)


def _are_sizes(x: Tensor) -> bool:
    least, most = x.aminmax()
    return bool(least >= 0 and most < torch.inf)


def _codes_fit(parts: Parts) -> bool:
    """Whether they keep their bounds, and with their steps give each row its size."""
    bands = max(1, _BYTES_AT_ONCE // parts.codes[0].numel())
    largest, squares = [], []
    for codes in parts.codes.split(bands):
        x = codes.float().sub_(OFFSET).square_()
        largest.append(x.max())
        squares.append(x.sum(2))
    pairs = torch.cat(squares).unflatten(-1, (2, 2))
    pairs = pairs[..., 0] + pairs[..., 1]
    inverse = parts.inverse_sizes.view(len(pairs), 1, -1)
    shares = (pairs.sum(-1) * (parts.steps * inverse).square()).sum(1, keepdim=True)
    is_tiny = parts.steps < _SMALLEST_SIZE
    return bool(
        torch.stack(largest).max() <= OFFSET**2
        and (is_tiny | (pairs.amax(-1) <= _MOST_SQUARED_NORM)).all()
        and (is_tiny.all(1, keepdim=True) | ((shares - 1).abs() < 0.1)).all()
    )

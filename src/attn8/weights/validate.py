"""Checks stored bytes for all that is true of any coded weight."""

from collections.abc import Callable

import torch
from torch import Tensor

from attn8.spec.weight_format import MOST_CODE, MOST_RUN_NORM, OFFSET, Form, Parts, read_header
from attn8.weights import coding

_BYTES_AT_ONCE = 1 << 19
_SMALLEST_STEP = 1e-15  # The row of a smaller one may round to nothing.


def checked_form(codes: Tensor, shape: torch.Size, name: str) -> tuple[int, Form]:
    """The version and form of the bytes. Raises unless they say that they have this shape."""
    version, form = read_header(codes, name)
    if len(shape) == 3 and not form.filters:
        form = form._replace(experts=shape[0])
    if form.shape != shape:
        raise ValueError(f"{name} has shape {form.shape}, and the model needs {tuple(shape)}")
    if form.filters and form != Form.of_convolution(shape):
        raise ValueError(f"{name} is damaged, in the header; copy or convert it again")
    return version, form


def require_length(codes: Tensor, nbytes: int, form: Form, name: str) -> None:
    if len(codes) != nbytes:
        raise ValueError(
            f"{name} has {len(codes)} bytes, and its shape {form.shape} needs {nbytes}; "
            "it is truncated, or of another model"
        )


@torch.no_grad()
def require_whole(codes: Tensor, form: Form, name: str) -> None:
    for expert, own in enumerate(form.split(codes)):
        if part := _damaged_part(form.parts(own), form, form.bits_of(codes)):
            where = f" of expert {expert}" if form.experts else ""
            raise ValueError(f"{name} is damaged, in the {part}{where}; copy or convert it again")


def _damaged_part(parts: Parts, form: Form, bits: int) -> str | None:
    sizes, usual = parts.inverse_sizes, parts._replace(header=form.header(bits))
    if not (_are_sizes(sizes) and not sizes[form.outputs :].any()):
        return "sizes of its rows"
    usual.field("live_outputs").copy_(sizes.count_nonzero())
    usual.field("noise").copy_(noise := parts.field("noise"))
    checks: dict[str, Callable[[], object]] = {
        "gains": lambda: _are_sizes(parts.gains.abs()) and parts.gains.all(),
        "centre": lambda: parts.centre.isfinite().all() if form.centred else not parts.centre.any(),
        "noise": lambda: _are_sizes(noise) and (noise > 0 or not sizes.any()),
        "steps": lambda: _are_sizes(parts.steps),
        "codes": lambda: (
            _codes_fit(parts) and (bits == 4 or parts.codes.min() >= OFFSET - MOST_CODE)
        ),
        "header": lambda: torch.equal(parts.header.cpu(), usual.header),
    }
    return next((part for part, holds in checks.items() if not holds()), None)


def _are_sizes(x: Tensor) -> bool:
    least, most = x.aminmax()
    return bool(least >= 0 and most < torch.inf)


def _codes_fit(parts: Parts) -> bool:
    """Whether they keep their bounds, and with their steps give each row its size."""
    bands = parts.codes.split(max(1, _BYTES_AT_ONCE // parts.codes[0].numel()))
    runs = torch.cat([coding.run_sums(coding.values_of(x).square_()) for x in bands])
    shares = runs.sum(1).sum(-1).flatten() * (parts.steps * parts.inverse_sizes).square()
    is_tiny = (parts.steps < _SMALLEST_STEP) & ((parts.steps > 0) | (parts.inverse_sizes == 0))
    return bool(runs.max() <= MOST_RUN_NORM**2 and (is_tiny | ((shares - 1).abs() < 0.1)).all())

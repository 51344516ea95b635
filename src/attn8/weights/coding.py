"""Codes and decodes weights: natively on a CPU, and otherwise in plain PyTorch."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn8.backends.cpu import NO_KERNELS, _native, machine
from attn8.backends.cpu.backend import capsule
from attn8.numerics.rotation import rotated
from attn8.spec.weight_format import (
    BAND,
    DTYPES,
    MOST_CODE,
    MOST_RUN_NORM,
    OFFSET,
    RUN_WORDS,
    SLICE,
    Form,
    Parts,
)
from attn8.weights import trellis
from attn8.weights.gains import NUMBERS_AT_ONCE, chunks, condition

_MOST_DRIFT = 0.5  # Of gains that stay, in their logarithm; of a centre, in the size of a row.
_SMALLEST_SIZE = 1e-15  # The squares of a smaller row are no longer exact.


def _is_native(codes: Tensor) -> bool:
    return codes.is_cpu and not NO_KERNELS


def matrices(weight: Tensor, form: Form) -> Tensor:
    """As [experts, outputs, inputs], even if there is only one."""
    if form.filters:
        taps = weight.detach().flatten(2).permute(2, 0, 1)
        return pad(taps, (0, 0, 0, -form.filters % BAND)).reshape(1, -1, form.inputs)
    rows_first = (weight.mT if form.transposed else weight).detach()
    return rows_first if form.experts else rows_first[None]


@torch.no_grad()
def encode(weight: Tensor, form: Form) -> Tensor:
    codes = weight.new_empty(form.nbytes, dtype=torch.uint8)
    if not weight.is_meta:
        for matrix, own in zip(matrices(weight, form), form.split(codes), strict=True):
            encode_matrix(matrix, form, own)
    return codes


def encode_matrix(matrix: Tensor, form: Form, codes: Tensor) -> None:
    parts = form.parts(codes)
    condition(matrix, form, parts)
    _round(matrix, codes, parts, 1.0)


@torch.no_grad()
def encode_again(
    codes: Tensor, form: Form, weight: Tensor, is_changed: Tensor, stretch: float
) -> tuple[Tensor, Tensor]:
    """New codes whose steps are longer by a factor, and which of their rows were rounded.

    For as long as its gains suit a matrix, it keeps them, and the rows that have not changed.
    """
    new, is_rounded = codes.clone(), is_changed.clone()
    each = matrices(weight, form), is_rounded, form.split(new), form.split(codes)
    for matrix, changed, own, old in zip(*each, strict=True):
        if not changed.any():
            continue
        parts, before = form.parts(own), form.parts(old)
        condition(matrix, form, parts)
        if _are_alike(parts, before):
            parts.gains.copy_(before.gains)
            parts.centre.copy_(before.centre)
        else:
            changed.fill_(True)
        _round(matrix, own, parts, stretch)
        if not changed.all():
            rows = pad(changed, (0, -form.outputs % BAND)).to(own.device)
            parts.steps.copy_(parts.steps.where(rows, before.steps))
            parts.codes.copy_(parts.codes.where(by_row(rows), before.codes))
    return new, is_rounded


def _are_alike(parts: Parts, other: Parts) -> bool:
    shift = (parts.centre - other.centre).norm() * other.inverse_sizes.median()
    return bool((parts.gains / other.gains).abs().log().abs().max() < _MOST_DRIFT > shift)


def _round(matrix: Tensor, codes: Tensor, parts: Parts, stretch: float) -> None:
    matrix = matrix if matrix.dtype in DTYPES else matrix.float()
    if _is_native(codes):
        rows, isa = capsule(matrix.contiguous()), machine.selected()
        _native.encode_weights(isa, rows, capsule(codes), stretch, machine.threads())
    else:
        _round_in_torch(matrix, parts, stretch)


def before_rounding(matrix: Tensor, parts: Parts) -> Iterator[tuple[slice, Tensor]]:
    """A few bands at a time, with the axes of their codes."""
    padded, first = len(parts.gains), 0
    for rows in chunks(matrix):
        x = (pad(rows.float(), (0, padded - rows.shape[1])) - parts.centre) / parts.gains
        x = rotated(pad(x, (0, 0, 0, -len(x) % BAND)))
        x = x.view(-1, BAND, padded // SLICE, 4, SLICE // 4).permute(0, 2, 4, 1, 3)
        yield slice(first, first + len(x)), x
        first += len(x)


def by_row(values: Tensor) -> Tensor:
    """One value for each padded row, with the axes of the codes."""
    return values.view(-1, 1, 1, BAND, 1)


def values_of(codes: Tensor) -> Tensor:
    """The whole numbers that codes stand for, as floats. Their third axis is a slice's words."""
    if codes.shape[2] == SLICE // 4:
        return codes.float().sub_(OFFSET)
    return torch.unflatten(trellis.values_of(codes.flatten(1, 2)), 1, (-1, SLICE // 4))


def run_sums(squares: Tensor) -> Tensor:
    """Of those with the axes of codes, as [band, run, row, half of a word]."""
    sums = torch.unflatten(squares, 2, (-1, RUN_WORDS)).sum(3).flatten(1, 2)
    return sums[..., ::2] + sums[..., 1::2]


def _round_in_torch(matrix: Tensor, parts: Parts, stretch: float) -> None:
    most_norm = MOST_RUN_NORM - (2 * RUN_WORDS) ** 0.5 / 2  # Before rounding.
    steps, inverse_sizes = parts.steps.view(-1, BAND), parts.inverse_sizes.view(-1, BAND)
    for own, x in before_rounding(matrix, parts):
        largest, runs = x.abs().amax((1, 2, 4)), run_sums(x.square())
        least = largest.clamp_min(_SMALLEST_SIZE) / MOST_CODE
        steps[own] = stretch * least.maximum(runs.amax((1, 3)).sqrt() / most_norm) * (largest != 0)
        parts.codes[own] = (x / by_row(steps[own])).nan_to_num_(0).round_().add_(OFFSET)
        sizes = (runs.sum((1, 3)) + steps[own].square()).sqrt()
        sizes = sizes.where(sizes.isfinite(), torch.nan)
        inverse_sizes[own] = torch.where(largest == 0, 0, 1 / sizes)
    live = parts.inverse_sizes.count_nonzero()
    parts.field("live_outputs").copy_(live)
    parts.field("noise").copy_((steps * inverse_sizes).square().sum() / live.clamp_min(1))


@torch.no_grad()
def decode(codes: Tensor, form: Form, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """One matrix as [outputs, inputs], or the rows with these indices."""
    count = form.outputs if rows is None else len(rows)
    out = codes.new_empty((count, form.inputs), dtype=dtype if dtype in DTYPES else torch.float32)
    if not count or codes.is_meta:
        return out.to(dtype)
    if _is_native(codes):
        indices = None if rows is None else capsule(rows.long().contiguous())
        isa, threads = machine.selected(), machine.threads()
        _native.decode_weights(isa, capsule(codes.detach()), indices, capsule(out), threads)
        return out.to(dtype)
    if rows is None:
        rows = torch.arange(count, device=codes.device)
    elif codes.is_cpu and not 0 <= int(rows.min()) <= int(rows.max()) < form.outputs:
        raise IndexError("index out of range")
    parts, at_once = form.parts(codes), max(1, NUMBERS_AT_ONCE // form.inputs)
    for chosen, to in zip(rows.split(at_once), out.split(at_once), strict=True):
        x = values_of(parts.codes[chosen // BAND, :, :, chosen % BAND]).mT.flatten(1)
        x = rotated(x.mul_(parts.steps[chosen, None]))
        to.copy_(torch.addcmul(parts.centre, x, parts.gains)[:, : form.inputs])
    return out.to(dtype)


def decode_whole(codes: Tensor, form: Form, dtype: torch.dtype) -> Tensor:
    """In the weight's own shape, and contiguous."""
    each = [decode(own, form, dtype) for own in form.split(codes)]
    if form.filters:
        taps = each[0].view(math.prod(form.shape[2:]), -1, form.inputs)[:, : form.filters]
        return taps.permute(1, 2, 0).contiguous().view(form.shape)
    each = [x.mT for x in each] if form.transposed else each
    return torch.stack(each) if form.experts else each[0].contiguous()


def is_finite(codes: Tensor, form: Form) -> bool:
    """Whether the weights were finite, and small enough to square."""
    each = () if codes.is_meta else form.split(codes)
    return all(bool(form.parts(own).field("noise").isfinite()) for own in each)

"""Codes and decodes weights: natively on a CPU, and otherwise in plain PyTorch."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn8.backends.cpu import NO_KERNELS, _native, machine
from attn8.backends.cpu.backend import capsule
from attn8.numerics.emulation import hadamard
from attn8.spec.weight_format import (
    BAND,
    DTYPES,
    LIVE_OUTPUTS,
    MOST_NORM,
    OFFSET,
    SLICE,
    Form,
    Parts,
)

_SAMPLED_ROWS, _SAMPLED_VOCABULARY = 256, 4096
_QUIETEST_COLUMN = 1 / 16  # Of the mean: the sample may have missed its peaks.
_NUMBERS_AT_ONCE = 1 << 20
_MOST_DRIFT = 0.5  # Of gains that stay, in their logarithm; of a centre, in the size of a row.


@functools.cache
def _rotation(device: torch.device) -> tuple[Tensor, Tensor]:
    """The usual signs of a slice's channels, and the Hadamard matrix."""
    with torch.device("cpu"):
        signed = hadamard(SLICE).float()
    signs = signed[:, 0].sign()
    return signs.to(device), (signs[:, None] * signed).to(device)


def _is_native(codes: Tensor) -> bool:
    return codes.is_cpu and not NO_KERNELS


def matrices(weight: Tensor, form: Form) -> Tensor:
    """As [experts, outputs, inputs], even if there is only one."""
    rows_first = (weight.mT if form.transposed else weight).detach()
    return rows_first if form.experts else rows_first[None]


def chunks(matrix: Tensor) -> tuple[Tensor, ...]:
    """Whole bands, few enough to copy as floats."""
    return torch.split(matrix, BAND * max(1, _NUMBERS_AT_ONCE // (BAND * matrix.shape[1])))


@torch.no_grad()
def encode(weight: Tensor, form: Form) -> Tensor:
    codes = weight.new_empty(form.nbytes, dtype=torch.uint8)
    if not weight.is_meta:
        for matrix, own in zip(matrices(weight, form), codes.split(form.matrix_bytes), strict=True):
            _condition(matrix, form, form.parts(own))
            _encode_matrix(matrix, own, form.parts(own), 1.0)
    return codes


@torch.no_grad()
def encode_again(
    codes: Tensor, form: Form, weight: Tensor, is_changed: Tensor, stretch: float
) -> tuple[Tensor, Tensor]:
    """New codes whose steps are longer by a factor, and which of their rows were rounded.

    For as long as its gains suit a matrix, it keeps them, and the rows that have not changed.
    """
    new, is_rounded, size = codes.clone(), is_changed.clone(), form.matrix_bytes
    each = matrices(weight, form), is_rounded, new.split(size), codes.split(size)
    for matrix, changed, own, old in zip(*each, strict=True):
        if not changed.any():
            continue
        parts, before = form.parts(own), form.parts(old)
        _condition(matrix, form, parts)
        if _are_alike(parts, before):
            parts.gains.copy_(before.gains)
            parts.centre.copy_(before.centre)
        else:
            changed.fill_(True)
        _encode_matrix(matrix, own, parts, stretch)
        rows = pad(changed, (0, -form.outputs % BAND)).view(-1, 1, BAND).to(own.device)
        if not changed.all():
            parts.steps.copy_(parts.steps.where(rows, before.steps))
            parts.codes.copy_(parts.codes.where(rows[:, None, ..., None], before.codes))
    return new, is_rounded


def _are_alike(parts: Parts, other: Parts) -> bool:
    shift = (parts.centre - other.centre).norm() * other.inverse_sizes.median()
    return bool((parts.gains / other.gains).abs().log().abs().max() < _MOST_DRIFT > shift)


def _encode_matrix(matrix: Tensor, codes: Tensor, parts: Parts, stretch: float) -> None:
    matrix = matrix if matrix.dtype in DTYPES else matrix.float()
    if _is_native(codes):
        rows, isa = capsule(matrix.contiguous()), machine.selected()
        _native.encode_weights(isa, rows, capsule(codes), stretch, machine.threads())
    else:
        _encode_rows(matrix, parts, stretch)


def _condition(matrix: Tensor, form: Form, parts: Parts) -> None:
    """A loud input tends to meet quiet weights. The two share that difference, which needs no data.

    A vocabulary's rows have much in common, and its inputs a few very loud channels.
    """
    parts.header.copy_(form.header())
    parts.centre.zero_()
    parts.noise.zero_()
    count = min(form.outputs, _SAMPLED_VOCABULARY if form.centred else _SAMPLED_ROWS)
    rows = torch.arange(count, device=matrix.device) * form.outputs // count
    sample = matrix[rows].float().nan_to_num_(0, 0, 0).clamp_(-1e15, 1e15)
    if form.centred:
        parts.centre[: form.inputs] = centre = sample.mean(0)
        sample -= centre
    sizes = sample.square_().sum(0).sqrt_()
    relative = (sizes / (sizes.mean() + 1e-30)).clamp_min(_QUIETEST_COLUMN)
    parts.gains.view(-1, SLICE).copy_(_rotation(matrix.device)[0])
    parts.gains[: form.inputs] *= relative if form.centred else relative.sqrt()


def rotated(matrix: Tensor, parts: Parts) -> Iterator[tuple[slice, Tensor]]:
    """A few bands at a time, as [band, row, slice, channel]."""
    padded, first = len(parts.gains), 0
    for rows in chunks(matrix):
        x = (pad(rows.float(), (0, padded - rows.shape[1])) - parts.centre) / parts.gains
        x = pad(x, (0, 0, 0, -len(x) % BAND)).view(-1, BAND, padded // SLICE, SLICE)
        with torch.autocast(x.device.type, enabled=False):
            x = x @ _rotation(x.device)[1]
        yield slice(first, first + len(x)), x
        first += len(x)


def as_stored(x: Tensor) -> Tensor:
    return torch.unflatten(x, -1, (-1, 4)).permute(0, 2, 3, 1, 4)


def _encode_rows(matrix: Tensor, parts: Parts, stretch: float) -> None:
    slices = len(parts.gains) // SLICE
    for own, x in rotated(matrix, parts):
        pair_norms = x.unflatten(-1, (-1, 2, 2)).square().sum((-1, -3)).sqrt()
        steps = stretch * torch.maximum(x.abs().amax(-1) / OFFSET, pair_norms.amax(-1) / MOST_NORM)
        codes = (x / steps[..., None]).nan_to_num(0).round()
        parts.steps[own] = steps.mT
        parts.codes[own] = as_stored(codes + OFFSET)
        squares = codes.square().sum(-1) * steps.square()
        inverse = (
            (x.square().sum(-1) + steps.square()).sum(-1, keepdim=True).rsqrt().nan_to_num(posinf=0)
        )
        parts.inverse_sizes.view(-1, BAND)[own] = inverse[..., 0]
        shares = torch.stack([squares, steps.square()]) * inverse * inverse  # Its square overflows.
        parts.noise[:, :slices] += shares.sum((1, 2))
    parts.header[LIVE_OUTPUTS] = live = parts.inverse_sizes.count_nonzero()
    parts.noise.div_(12 * live.clamp_min(1))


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
        _native.decode_weights(isa, capsule(codes), indices, capsule(out), threads)
        return out.to(dtype)
    if rows is None:
        rows = torch.arange(count, device=codes.device)
    elif codes.is_cpu and not 0 <= int(rows.min()) <= int(rows.max()) < form.outputs:
        raise IndexError("index out of range")
    parts, at_once = form.parts(codes), max(1, _NUMBERS_AT_ONCE // form.inputs)
    with torch.autocast(codes.device.type, enabled=False):
        for chosen, to in zip(rows.split(at_once), out.split(at_once), strict=True):
            band, row = chosen // BAND, chosen % BAND
            x = parts.codes[band, :, :, row].flatten(-2).float().sub_(OFFSET)
            x = x.mul_(parts.steps[band, :, row][..., None]) @ _rotation(x.device)[1]
            to.copy_(torch.addcmul(parts.centre, x.flatten(1), parts.gains)[:, : form.inputs])
    return out.to(dtype)


def decode_whole(codes: Tensor, form: Form, dtype: torch.dtype) -> Tensor:
    """In the weight's own shape, and contiguous."""
    each = [decode(own, form, dtype) for own in codes.split(form.matrix_bytes)]
    each = [x.mT for x in each] if form.transposed else each
    return torch.stack(each) if form.experts else each[0].contiguous()


def is_finite(codes: Tensor, form: Form) -> bool:
    """Whether the weights were finite, and small enough to square."""
    each = () if codes.is_meta else codes.split(form.matrix_bytes)
    return all(bool(form.parts(own).noise.isfinite().all()) for own in each)

"""Codes and decodes weights: natively on a CPU, and otherwise in plain PyTorch."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn8.backends.cpu import NO_KERNELS, _native, machine
from attn8.backends.cpu.backend import capsule
from attn8.numerics.emulation import hadamard
from attn8.weights.format import BAND, DTYPES, LIVE_OUTPUTS, MOST_NORM, OFFSET, SLICE, Form, Parts

_SAMPLED_ROWS, _SAMPLED_VOCABULARY = 256, 4096
_QUIETEST_COLUMN = 1 / 16  # Of the mean: the sample may have missed its peaks.
_NUMBERS_AT_ONCE = 1 << 22


@functools.cache
def _rotation(device: torch.device) -> tuple[Tensor, Tensor]:
    """The usual signs of a slice's channels, and the Hadamard matrix."""
    with torch.device("cpu"):
        signed = hadamard(SLICE).float()
    signs = signed[:, 0].sign()
    return signs.to(device), (signs[:, None] * signed).to(device)


def _is_native(codes: Tensor) -> bool:
    return codes.is_cpu and not NO_KERNELS


@torch.no_grad()
def encode(weight: Tensor, form: Form, signs: Tensor | None = None) -> Tensor:
    """`signs` are those of a slice's channels before it is rotated."""
    codes = weight.new_empty(form.nbytes, dtype=torch.uint8)
    if weight.is_meta:
        return codes
    rows_first = (weight.mT if form.transposed else weight).detach()
    each = rows_first if form.experts else rows_first[None]
    with torch.autocast(weight.device.type, enabled=False):
        for matrix, own in zip(each, codes.split(form.matrix_bytes), strict=True):
            parts = form.parts(own)
            parts.centre.zero_()
            parts.noise.zero_()
            parts.header.copy_(form.header())
            _condition(matrix, form, parts, _rotation(weight.device)[0] if signs is None else signs)
            _encode_matrix(matrix, own, parts)
    return codes


@torch.no_grad()
def encode_changes(codes: Tensor, form: Form, weight: Tensor, is_changed: Tensor) -> Tensor:
    """A copy of the codes, in which only the rows that have changed are rounded again."""
    new = codes.clone()
    each = [(x.mT if form.transposed else x).reshape(-1, *form[:2]) for x in (weight, is_changed)]
    sizes = form.matrix_bytes
    for matrix, changed, own, old in zip(*each, new.split(sizes), codes.split(sizes), strict=True):
        parts, before = form.parts(own), form.parts(old)
        parts.noise.zero_()
        _encode_matrix(matrix, own, parts)
        rows = pad(changed.any(1), (0, -form.outputs % BAND)).view(-1, 1, BAND)
        parts.steps.copy_(parts.steps.where(rows, before.steps))
        parts.codes.copy_(parts.codes.where(rows[:, None, ..., None], before.codes))
    return new


def _encode_matrix(matrix: Tensor, codes: Tensor, parts: Parts) -> None:
    matrix = matrix if matrix.dtype in DTYPES else matrix.float()
    if _is_native(codes):
        rows = capsule(matrix.contiguous())
        _native.encode_weights(machine.selected(), rows, capsule(codes), machine.threads())
        return
    with torch.autocast(codes.device.type, enabled=False):
        _encode_rows(matrix, parts)


def _condition(matrix: Tensor, form: Form, parts: Parts, signs: Tensor) -> None:
    """A loud input tends to meet quiet weights. The two share that difference, which needs no data.

    A vocabulary's rows have much in common, and its inputs a few very loud channels.
    """
    count = min(form.outputs, _SAMPLED_VOCABULARY if form.centred else _SAMPLED_ROWS)
    rows = torch.arange(count, device=matrix.device) * form.outputs // count
    sample = matrix[rows].float().nan_to_num_(0, 0, 0).clamp_(-1e15, 1e15)
    if form.centred:
        parts.centre[: form.inputs] = centre = sample.mean(0)
        sample -= centre
    sizes = sample.square_().sum(0).sqrt_()
    relative = (sizes / (sizes.mean() + 1e-30)).clamp_min(_QUIETEST_COLUMN)
    parts.gains.view(-1, SLICE).copy_(signs)
    parts.gains[: form.inputs] *= relative if form.centred else relative.sqrt()


def _encode_rows(matrix: Tensor, parts: Parts) -> None:
    padded, slices = len(parts.gains), len(parts.gains) // SLICE
    bands = max(1, _NUMBERS_AT_ONCE // (BAND * padded))
    for index, rows in enumerate(matrix.split(bands * BAND)):
        x = (pad(rows.float(), (0, padded - rows.shape[1])) - parts.centre) / parts.gains
        x = pad(x, (0, 0, 0, -len(x) % BAND)).view(-1, BAND, slices, SLICE)
        x = x @ _rotation(x.device)[1]
        pair_norms = x.unflatten(-1, (-1, 2, 2)).square().sum((-1, -3)).sqrt()
        steps = torch.maximum(x.abs().amax(-1) / OFFSET, pair_norms.amax(-1) / MOST_NORM)
        codes = (x / steps[..., None]).nan_to_num(0).round()
        own = slice(index * bands, index * bands + len(x))
        parts.steps[own] = steps.mT
        parts.codes[own] = (codes + OFFSET).unflatten(-1, (-1, 4)).permute(0, 2, 3, 1, 4)
        squares = codes.square().sum(-1) * steps.square()
        inverse = (
            (x.square().sum(-1) + steps.square()).sum(-1, keepdim=True).rsqrt().nan_to_num(posinf=0)
        )
        parts.inverse_sizes.view(-1, BAND)[own] = inverse[..., 0]
        parts.noise[:, :slices] += (torch.stack([squares, steps.square()]) * inverse**2).sum((1, 2))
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
    matrices = [decode(own, form, dtype) for own in codes.split(form.matrix_bytes)]
    matrices = [x.mT for x in matrices] if form.transposed else matrices
    return torch.stack(matrices) if form.experts else matrices[0].contiguous()


def is_finite(codes: Tensor, form: Form) -> bool:
    """Whether the weights were finite, and small enough to square."""
    matrices = () if codes.is_meta else codes.split(form.matrix_bytes)
    return all(bool(form.parts(own).noise.isfinite().all()) for own in matrices)

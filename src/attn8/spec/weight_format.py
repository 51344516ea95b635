"""The bytes of a weight in 8 bits, which docs/convert.md defines."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from attn8.stored.formats import VERSIONS

SLICE, BAND, OFFSET = 64, 16, 90
MOST_NORM = 178  # Of the 32 codes that share a 16-bit sum on x86 without VNNI.
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_MAGIC = b"attn8.w8"
_HEADER = struct.Struct("<8s5i36x")
LIVE_OUTPUTS = 7  # Its place among the header's words.


class Parts(NamedTuple):
    """Views of one matrix's bytes."""

    header: Tensor
    gains: Tensor
    centre: Tensor
    noise: Tensor  # [2, slice]
    inverse_sizes: Tensor
    steps: Tensor  # [band, slice, row]
    codes: Tensor  # [band, slice, word, row, byte]


class Form(NamedTuple):
    """What a weight's bytes hold."""

    outputs: int
    inputs: int
    transposed: bool = False  # Whether the weight's last axis is the outputs.
    centred: bool = False  # As a vocabulary head is.
    experts: int = 0  # Zero for a weight of two axes.

    @classmethod
    def of(cls, weight: Tensor, transposed: bool, centred: bool) -> "Form":
        outputs, inputs = weight.shape[-2:][:: -1 if transposed else 1]
        return cls(outputs, inputs, transposed, centred, len(weight) if weight.ndim == 3 else 0)

    @property
    def shape(self) -> tuple[int, ...]:
        matrix = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return (self.experts, *matrix) if self.experts else matrix

    @property
    def matrix_bytes(self) -> int:
        return 4 * sum(self._words())

    @property
    def start_bytes(self) -> int:
        """Of a matrix, before its first band."""
        return 4 * sum(self._words()[:-1])

    @property
    def nbytes(self) -> int:
        return max(1, self.experts) * self.matrix_bytes

    def _words(self) -> list[int]:
        slices, bands = -(-self.inputs // SLICE), -(-self.outputs // BAND)
        padded, noise = slices * SLICE, 2 * -(-slices // 16) * 16
        body = bands * slices * BAND * (1 + SLICE // 4)
        return [_HEADER.size // 4, padded, padded, noise, bands * BAND, body]

    def header(self) -> Tensor:
        fields = _HEADER.pack(_MAGIC, VERSIONS["weight"], *self[:4])
        return torch.frombuffer(bytearray(fields), dtype=torch.int32)

    def parts(self, codes: Tensor) -> Parts:
        header, gains, centre, noise, sizes, body = codes.view(torch.float32).split(self._words())
        body = body.view(len(sizes) // BAND, len(gains) // SLICE, 1 + SLICE // 4, BAND)
        bytes_ = body[:, :, 1:].view(torch.uint8).unflatten(-1, (BAND, 4))
        return Parts(
            header.view(torch.int32), gains, centre, noise.view(2, -1), sizes, body[:, :, 0], bytes_
        )


def looks_coded(x: object) -> bool:
    return type(x) is Tensor and x.dtype == torch.uint8 and x.ndim == 1


def header_form(codes: Tensor, name: str = "this weight") -> Form:
    """Of the first matrix."""
    head = bytes(codes[: _HEADER.size].tolist())
    if len(head) < _HEADER.size or not head.startswith(_MAGIC):
        raise ValueError(f"{name} is damaged, or is not an 8-bit weight of attn8")
    _, version, outputs, inputs, transposed, centred = _HEADER.unpack(head)
    if version != VERSIONS["weight"]:
        raise ValueError(
            f"{name} has format version {version}, and this attn8 reads up to version "
            f"{VERSIONS['weight']}; upgrade attn8"
        )
    return Form(outputs, inputs, bool(transposed), bool(centred))

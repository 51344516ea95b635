"""The bytes of a coded weight, as weight_format.inc describes them to the C++ core too."""

import functools
import math
import re
import struct
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor

_DESCRIPTION = resources.files(__package__).joinpath("weight_format.inc").read_text("utf-8")


def _described(kind: str) -> dict[str, list[str]]:
    rows = (x.split(", ") for x in re.findall(rf"^ATTN8_{kind}\((.*)\)$", _DESCRIPTION, re.M))
    return {name: rest for name, *rest in rows}


_CONSTANTS = {name: int(value) for name, (value,) in _described("CONSTANT").items()}
VERSION = _CONSTANTS["kFormatVersion"]
LEVELS = [int(x) for first, rest in _described("LEVELS").items() for x in (first, *rest)]
OFFSET, MOST_CODE = _CONSTANTS["kCodeOffset"], _CONSTANTS["kMostCode"]
SLICE, BAND = _CONSTANTS["kSlice"], _CONSTANTS["kBand"]
RUN_WORDS, MOST_RUN_NORM = _CONSTANTS["kRunWords"], _CONSTANTS["kMostRunNorm"]
MOST_MIXED_SLICES = _CONSTANTS["kMostMixedSlices"]
LARGEST_MIXED_PRIME = _CONSTANTS["kLargestMixedPrime"]
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_MAGIC, _HEADER_BYTES = b"attn8.w8", _CONSTANTS["kHeaderBytes"]
_FIELDS, _PARTS = _described("FIELD"), _described("PART")
_HEADER = struct.Struct("<8s" + "".join(kind[0] for (kind,) in _FIELDS.values()))


class Parts(NamedTuple):
    """Views of one matrix's bytes."""

    header: Tensor
    gains: Tensor
    centre: Tensor
    steps: Tensor
    inverse_sizes: Tensor
    codes: Tensor  # [band, slice, word, row, byte]. At 4 bits, a word holds two.

    def field(self, name: str) -> Tensor:
        word = self.header[len(_MAGIC) // 4 + [*_FIELDS].index(name)]
        return word.view(torch.float32) if _FIELDS[name] == ["float"] else word


class Form(NamedTuple):
    """What a weight's bytes hold. The bits of its codes follow from their length."""

    outputs: int
    inputs: int
    transposed: bool = False  # Whether the weight's last axis is the outputs.
    centred: bool = False  # As a vocabulary head is.
    experts: int = 0  # Zero for a weight of two axes.
    # Of a convolution, as in the header. Its matrix has a row for each tap and padded filter.
    filters: int = 0
    depth: int = 0
    height: int = 0
    width: int = 0

    @classmethod
    def of(cls, weight: Tensor, transposed: bool, centred: bool) -> "Form":
        outputs, inputs = weight.shape[-2:][:: -1 if transposed else 1]
        return cls(outputs, inputs, transposed, centred, len(weight) if weight.ndim == 3 else 0)

    @classmethod
    def of_convolution(cls, shape: Sequence[int]) -> "Form":
        filters, inputs, *window = shape
        rows = (filters + -filters % BAND) * math.prod(window)
        return cls(rows, inputs, False, False, 0, filters, *[0] * (3 - len(window)), *window)

    def resized(self, weight: Tensor) -> "Form":
        """The same kind of form, for this weight."""
        return self.of_convolution(weight.shape) if self.filters else self.of(weight, *self[2:4])

    @property
    def shape(self) -> tuple[int, ...]:
        if self.filters:
            return self.filters, self.inputs, *filter(None, (self.depth, self.height, self.width))
        matrix = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return (self.experts, *matrix) if self.experts else matrix

    @property
    def matrix_bytes(self) -> int:
        return self._replace(experts=0).bytes_at(8)

    @property
    def start_bytes(self) -> int:
        """Of a matrix, before its codes."""
        return self.matrix_bytes - _sizes(self.outputs, self.inputs, 8)["codes"]

    @property
    def nbytes(self) -> int:
        return self.bytes_at(8)

    def bytes_at(self, bits: int) -> int:
        return max(1, self.experts) * sum(_sizes(self.outputs, self.inputs, bits).values())

    def bits_of(self, codes: Tensor) -> int:
        return 4 if codes.numel() == self.bytes_at(4) else 8

    def split(self, codes: Tensor) -> tuple[Tensor, ...]:
        """The bytes of each matrix."""
        return codes.view(max(1, self.experts), -1).unbind()

    def header(self, bits: int = 8) -> Tensor:
        """Without what only coding finds."""
        known = self._asdict() | {"version": VERSION, "bits": bits, "states": 4 * (bits == 4)}
        fields = _HEADER.pack(_MAGIC, *(known.get(name, 0) for name in _FIELDS))
        return torch.frombuffer(bytearray(fields.ljust(_HEADER_BYTES, b"\0")), dtype=torch.int32)

    def parts(self, codes: Tensor) -> Parts:
        bits = self._replace(experts=0).bits_of(codes)
        sizes = _sizes(self.outputs, self.inputs, bits)
        found = dict(zip(sizes, torch.split(codes, [*sizes.values()]), strict=True))
        header = found.pop("header").view(torch.int32)
        words = found.pop("codes").view(-(-self.outputs // BAND), -1, SLICE * bits // 32, BAND, 4)
        return Parts(header, codes=words, **{k: x.view(torch.float32) for k, x in found.items()})


@functools.lru_cache(maxsize=1024)
def _sizes(outputs: int, inputs: int, code_bits: int) -> dict[str, int]:
    """The bytes of each part of a matrix."""
    inputs, outputs = inputs + -inputs % SLICE, outputs + -outputs % BAND
    sizes = {"header": _HEADER_BYTES}
    for name, (_, bits, of_inputs, of_outputs) in _PARTS.items():
        items = (inputs if of_inputs == "true" else 1) * (outputs if of_outputs == "true" else 1)
        sizes[name] = items * (code_bits if bits == "bits" else int(bits)) // 8
    return sizes


def looks_coded(x: object) -> bool:
    return type(x) is Tensor and x.dtype == torch.uint8 and x.ndim == 1


def _fields(codes: Tensor) -> dict[str, Any]:
    head = bytes(codes[: _HEADER.size].tolist()).ljust(_HEADER.size)
    return dict(zip(("magic", *_FIELDS), _HEADER.unpack(head), strict=True))


def stored_bits(codes: Tensor) -> int:
    return 4 if _fields(codes)["bits"] == 4 else 8


def read_header(codes: Tensor, name: str = "this weight") -> tuple[int, Form]:
    """The version and form of the first matrix, which every version has in the same place."""
    fields = _fields(codes)
    if len(codes) < _HEADER.size or fields["magic"] != _MAGIC or fields["version"] < 1:
        raise ValueError(f"{name} is damaged, or is not an 8-bit weight of attn8")
    if fields["version"] > VERSION:
        raise ValueError(
            f"{name} has format version {fields['version']}, and this attn8 reads up to version "
            f"{VERSION}; upgrade attn8"
        )
    flags = bool(fields["transposed"]), bool(fields["centred"])
    window = {x: fields[x] for x in Form._fields[-4:] if fields["version"] > 1}
    return fields["version"], Form(fields["outputs"], fields["inputs"], *flags, **window)

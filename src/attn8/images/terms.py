"""An image with the steps that the kernels apply as they read it."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn8.backends.cpu import _native, machine
from attn8.backends.cpu.backend import capsule


class Activation(IntEnum):
    """As in csrc/core/image.h."""

    NONE = 0
    RELU = 1
    SILU = 2
    GELU = 3


class Term(NamedTuple):
    """activation(image / max(norm of a pixel, least_norm) * scale + shift)"""

    image: Tensor
    least_norm: float = 0.0  # Zero for no division.
    scale: Tensor | None = None  # [item or 1, channel] in float32, as is the shift.
    shift: Tensor | None = None
    activation: Activation = Activation.NONE

    @property
    def is_plain(self) -> bool:
        return self.scale is self.shift is None and not (self.least_norm or self.activation)

    def scaled(self, scale: Tensor | None, shift: Tensor | None) -> "Term":
        """Of a term with no activation. It keeps these tensors."""
        own_scale, own_shift = self.scale, self.shift
        if scale is not None:
            own_scale = scale if own_scale is None else own_scale * scale
            own_shift = None if own_shift is None else own_shift * scale
        if shift is not None:
            own_shift = shift if own_shift is None else own_shift + shift
        return self._replace(scale=own_scale, shift=own_shift)

    def normalized(self, groups: int, epsilon: float, weight: Any, bias: Any) -> "Term":
        """Of a term with no activation, after a norm of each group of channels."""
        scale, shift = self.image.new_empty((2, *self.image.shape[:2]), dtype=torch.float32)
        given = (None if x is None else capsule(x.detach().float()[None]) for x in (weight, bias))
        _native.group_norm(
            machine.selected(), self.native(), groups, epsilon, next(given), next(given),
            capsule(scale), capsule(shift), machine.threads(),
        )  # fmt: skip
        return self._replace(scale=scale, shift=shift)

    def native(self) -> Any:
        scale, shift = capsule(self.scale), capsule(self.shift)
        return capsule(self.image), self.least_norm, scale, shift, int(self.activation)


def write(out: Tensor, terms: Sequence[Term], activation: Activation = Activation.NONE) -> Tensor:
    """Of one term, or the activation of the sum of two."""
    first, second = terms[0].native(), terms[1].native() if len(terms) > 1 else None
    isa, threads = machine.selected(), machine.threads()
    _native.combine_images(isa, first, second, int(activation), capsule(out), threads)
    return out


def strides_of(shape: Sequence[int], is_last: bool) -> list[int]:
    """Of a dense image, whose channels may be last."""
    strides, size = [0] * len(shape), 1
    others = range(len(shape) - 1, 1, -1)
    for axis in (1, *others, 0) if is_last else (*others, 1, 0):
        strides[axis], size = size, size * shape[axis]
    return strides


def has_channels_last(x: Tensor) -> bool:
    """Whether torch's operators would answer it with such strides."""
    strides = [step for size, step in zip(x.shape[2:], x.stride()[2:], strict=True) if size > 1]
    return x.ndim > 3 and x.shape[1] > 1 and 0 < x.stride(1) < min(strides, default=0)

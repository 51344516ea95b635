"""Rotary position embedding as an argument."""

from dataclasses import dataclass

import torch

from attn8.spec.checks import check_flag, check_tensor


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary embedding for Q and K: ``x * cos + partner(x) * sin``.

    ``cos`` and ``sin`` are [positions, width], [batch, positions, width] or
    [batch, 1, positions, width], with one entry per rotated channel, as transformers and diffusers
    build them. Channels beyond ``width`` are left alone. A channel's partner is half the width
    away, or its neighbour if ``interleaved``.
    """

    cos: torch.Tensor
    sin: torch.Tensor
    interleaved: bool = False

    def __post_init__(self) -> None:
        check_flag("interleaved", self.interleaved)
        for name, table in (("cos", self.cos), ("sin", self.sin)):
            check_tensor(name, table)
            if not table.is_floating_point():
                raise TypeError(f"{name} must be a float tensor, not {table.dtype}")
        shape = tuple(self.cos.shape)
        if shape != tuple(self.sin.shape):
            raise ValueError(f"cos has shape {shape} and sin {tuple(self.sin.shape)}; match them")
        if not 2 <= len(shape) <= 4 or (len(shape) == 4 and shape[1] != 1):
            raise ValueError(
                f"cos has shape {shape}; pass [positions, width], [batch, positions, width] "
                "or [batch, 1, positions, width]"
            )
        if shape[-1] == 0 or shape[-1] % 2:
            raise ValueError(f"the rotary width is {shape[-1]}; it must be even and positive")

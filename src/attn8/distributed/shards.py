"""What the ranks know of each other, and the form in which keys and values travel."""

import math
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist

from attn8.numerics.token_codes import encode_tokens, rotated
from attn8.spec.describe import Input
from attn8.spec.quantized import Quantized

# The most noise that 8-bit keys may put on a score, in natural units.
_NOISE_LIMITS = {"auto": 0.04, "int8": math.inf, "fp8": math.inf}


@dataclass
class Ranks:
    group: Any
    timeout: timedelta

    def __post_init__(self) -> None:
        self.rank, self.size = dist.get_rank(self.group), dist.get_world_size(self.group)
        self.queries: list[int] = []  # Each rank's number of them; likewise keys.
        self.keys: list[int] = []

    def wait(self, *works: Any) -> None:
        try:
            for work in works:
                work.wait(self.timeout)
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.rank} lost another rank, which died or did not join within "
                f"{self.timeout.total_seconds():g} s: {error}"
            ) from error

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        self.wait(dist.all_gather(parts, x.contiguous(), self.group, async_op=True))
        return torch.stack(parts)


def starts(lengths: list[int]) -> list[int]:
    return [0, *accumulate(lengths)]


@dataclass
class Wire:
    """K and V as bytes, [batch, heads, tokens, bytes], and the query that goes with those keys."""

    query: torch.Tensor
    payload: torch.Tensor
    key_bytes: int
    float_dtype: torch.dtype | None  # Set if they travel unquantized.
    lse_shift: torch.Tensor | float = 0.0  # What centring the keys took out of the scores.

    def read(self, payload: torch.Tensor) -> tuple[Input, Input]:
        halves = payload[..., : self.key_bytes], payload[..., self.key_bytes :]
        key, value = (_decode(half, self.float_dtype) for half in halves)
        return key, value


def _as_bytes(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _encode(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    codes, descale = encode_tokens(x)
    return torch.cat([_as_bytes(codes), _as_bytes(descale[..., None])], -1), descale


def _decode(data: torch.Tensor, float_dtype: torch.dtype | None) -> Input:
    if float_dtype is not None:
        return data.view(float_dtype)
    descale = data[..., -4:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    return Quantized(data[..., :-4].view(torch.int8), descale[..., 0], block=1)


def _largest(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(x.nan_to_num(0.0, 0.0).flatten(), (0, 1)).max()


def put_on_wire(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    precision: str,
    ranks: Ranks,
) -> Wire:
    """In 8 bits, unless the precision is finer or 8-bit keys cannot resolve the scores."""
    if precision in _NOISE_LIMITS:
        sums = ranks.gather(key.float().nan_to_num(0.0, 0.0, 0.0).sum(2, keepdim=True))
        centre = sums.sum(0) / max(1, sum(ranks.keys))
        key_bytes, steps = _encode(rotated(key - centre))
        worst = ranks.gather(
            torch.stack([_largest(steps), _largest(query.float().norm(dim=-1))])
        ).amax(0)
        if abs(scale) * float(worst.prod()) / 12**0.5 <= _NOISE_LIMITS[precision]:
            centres = centre.repeat_interleave(query.shape[1] // key.shape[1], 1)
            shift = scale * (query * centres).sum(-1)
            payload = torch.cat([key_bytes, _encode(value)[0]], -1)
            return Wire(rotated(query), payload, key_bytes.shape[-1], None, shift)
    payload = torch.cat([_as_bytes(key), _as_bytes(value)], -1)
    return Wire(query, payload, key.shape[-1] * key.dtype.itemsize, key.dtype)

"""8-bit tensors with their scales."""

from dataclasses import KW_ONLY, dataclass

import torch

from attn8.spec.checks import check_tensor, finite_number, is_integer

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
DATA_DTYPES = (*FP8_DTYPES, torch.int8, torch.uint8)


def check_encoding(dtype: object, block: int | None) -> None:
    if dtype not in DATA_DTYPES:
        names = ", ".join(str(known) for known in DATA_DTYPES)
        raise TypeError(f"8-bit data must be one of {names}, not {dtype}")
    if block is not None and not is_integer(block):
        raise TypeError(f"block must be a whole number of tokens or None, not {block!r}")
    if block is not None and block < 1:
        raise ValueError(f"block={block} must be at least 1")


@dataclass(frozen=True, eq=False, init=False)
class Quantized:
    """Stands for ``(data - zero_point) * descale``.

    For data [B, H, S, D], ``descale`` is a scalar, [B, H], or, given ``block``,
    [B, H, ceil(S / block)]: one scale for each ``block`` tokens.
    """

    data: torch.Tensor
    descale: torch.Tensor
    _: KW_ONLY
    block: int | None = None
    zero_point: int = 0

    def __init__(
        self,
        data: torch.Tensor,
        descale: torch.Tensor | float,
        *,
        block: int | None = None,
        zero_point: int = 0,
    ) -> None:
        check_tensor("data", data)
        check_encoding(data.dtype, block)
        _check_zero_point(zero_point, data.dtype)
        if data.ndim < 2:
            raise ValueError(
                f"data has shape {tuple(data.shape)}; it needs [..., tokens, channels]"
            )
        object.__setattr__(self, "data", data)
        object.__setattr__(self, "descale", _descale_tensor(descale, data.device))
        object.__setattr__(self, "block", block)
        object.__setattr__(self, "zero_point", zero_point)
        # Three axes may be packed sequences, whose scales follow offsets that are not known yet.
        if data.ndim != 3:
            self._block_descale()

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values as floats."""
        descale = per_token(self._block_descale(), self.block, self.shape[-2])
        return ((self.data.float() - self.zero_point) * descale).to(dtype)

    def _block_descale(self) -> torch.Tensor:
        """The descale as [..., blocks, 1], with the rank of the data."""
        leading, tokens = tuple(self.shape[:-2]), self.shape[-2]
        given = tuple(self.descale.shape)
        if self.block is not None:
            expected = (*leading, (tokens + self.block - 1) // self.block)
            if given == expected:
                return self.descale.unsqueeze(-1)
            wanted = f"{expected} for block={self.block}"
        elif given in ((), (1,)):
            return self.descale.reshape([1] * self.data.ndim)
        elif given == leading:
            return self.descale[..., None, None]
        else:
            wanted = f"a scalar or {leading}, or pass block= with {(*leading, 'blocks')}"
        raise ValueError(
            f"descale has shape {given} for data of shape {tuple(self.shape)}; expected {wanted}"
        )


def per_token(descale: torch.Tensor, block: int | None, tokens: int) -> torch.Tensor:
    """Spreads a descale [..., blocks, 1] over the tokens."""
    if block is None:
        return descale
    return descale[..., torch.arange(tokens, device=descale.device) // block, :]


def _descale_tensor(descale: torch.Tensor | float, device: torch.device) -> torch.Tensor:
    if not isinstance(descale, torch.Tensor):
        return torch.full((), finite_number("descale", descale), dtype=torch.float32, device=device)
    check_tensor("descale", descale)
    if not descale.is_floating_point():
        raise TypeError(f"descale must be a float tensor, not {descale.dtype}")
    if descale.device != device and descale.ndim > 0:
        raise ValueError(f"data is on {device} and descale on {descale.device}; move them together")
    return descale.to(device, torch.float32)


def _check_zero_point(zero_point: int, dtype: torch.dtype) -> None:
    if not is_integer(zero_point):
        raise TypeError(f"zero_point must be an integer, not {zero_point!r}")
    low, high = {torch.int8: (-128, 127), torch.uint8: (0, 255)}.get(dtype, (0, 0))
    if not low <= zero_point <= high:
        allowed = f"{low} to {high}" if high else "only 0"
        raise ValueError(f"zero_point={zero_point} does not fit {dtype}, which takes {allowed}")

"""attn8.quantize."""

import torch

from attn8.spec.checks import FLOAT_DTYPES, check_tensor
from attn8.spec.quantized import Quantized, check_encoding, per_token


def quantize(
    x: torch.Tensor, dtype: torch.dtype = torch.float8_e4m3fn, *, block: int | None = 128
) -> Quantized:
    """Rounds [..., tokens, channels] to 8 bits, with one scale for each ``block`` tokens.

    ``block=None`` gives one scale per head. uint8 gets a zero point of 128. A value that is not
    finite becomes NaN; in the integer formats, which have none, its whole block does.
    """
    check_tensor("x", x)
    check_encoding(dtype, block)
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"x is {x.dtype}; pass a float32, bfloat16 or float16 tensor")
    if x.ndim < 2 or x.shape[-1] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; it needs [..., tokens, channels]")

    values = x.detach().float()
    values = values.where(values.isfinite(), torch.nan)
    sizes = (values.nan_to_num(0.0) if dtype.is_floating_point else values).abs().amax(-1)
    tokens = x.shape[-2]
    span = max(1, tokens if block is None else min(block, tokens))
    blocks = 1 if block is None else (tokens + span - 1) // span
    sizes = torch.nn.functional.pad(sizes, (0, blocks * span - tokens))
    top = torch.finfo(dtype).max if dtype.is_floating_point else 127.0
    descale = sizes.unflatten(-1, (blocks, span)).amax(-1) / top
    descale = descale.clamp_min(torch.finfo(torch.float32).tiny)

    codes = (values / per_token(descale[..., None], block, tokens)).clamp(-top, top)
    zero_point = 128 if dtype == torch.uint8 else 0
    if not dtype.is_floating_point:
        codes = codes.nan_to_num(0.0).round() + zero_point
    descale = descale[..., 0] if block is None else descale
    return Quantized(codes.to(dtype), descale, block=block, zero_point=zero_point)

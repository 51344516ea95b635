"""int8 codes with one scale per token, which do not depend on any other token."""

import functools

import torch

from attn8.numerics.emulation import hadamard


@functools.cache
def _rotation(width: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return hadamard(width).to(device, torch.float32)


def rotated(x: torch.Tensor, back: bool = False) -> torch.Tensor:
    """Spreads outlier channels. Done to both Q and K, it changes no score."""
    matrix = _rotation(x.shape[-1], x.device)
    if not torch.is_autocast_enabled(x.device.type):
        return x.float() @ (matrix.T if back else matrix)
    with torch.autocast(x.device.type, enabled=False):
        return rotated(x, back)


def encode_tokens(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and a descale [..., tokens] that is not finite for a token that is not."""
    x = x.float()
    descale = (x.abs().amax(-1, keepdim=True) / 127).clamp_min_(torch.finfo(torch.float32).tiny)
    return (x / descale).round_().nan_to_num_(0.0).to(torch.int8), descale.squeeze(-1)

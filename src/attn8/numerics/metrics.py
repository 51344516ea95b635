"""How far a result is from the one wanted."""

import torch


def relative_error(out: torch.Tensor, want: torch.Tensor) -> float:
    """Relative L2 error. Infinite where there is a NaN, or where only zeros were due."""
    miss = (out.double() - want.double()).norm()
    if miss == 0:
        return 0.0
    return float((miss / want.double().norm()).nan_to_num(torch.inf, torch.inf))


def cosine(out: torch.Tensor, want: torch.Tensor) -> float:
    return float(torch.cosine_similarity(out.double().flatten(), want.double().flatten(), dim=0))

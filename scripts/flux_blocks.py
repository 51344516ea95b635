"""The blocks of FLUX.1, in plain PyTorch, so that timing a step needs no download."""

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_SIZE = 128


def modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    partner = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return (x.float() * cos + partner.float() * sin).to(x.dtype)


def attend(query: Tensor, key: Tensor, value: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:
    heads = (x.transpose(1, 2) for x in (rotated(query, *rope), rotated(key, *rope), value))
    return functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


class Projections(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.norms = nn.ModuleList(nn.RMSNorm(HEAD_SIZE, 1e-6) for _ in range(2))

    def forward(self, x: Tensor) -> list[Tensor]:
        query, key, value = (layer(x).unflatten(-1, (-1, HEAD_SIZE)) for layer in self.layers)
        return [self.norms[0](query), self.norms[1](key), value]


class Stream(nn.Module):
    """The text's or the image's half of a double block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation, self.projections = nn.Linear(width, 6 * width), Projections(width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )


class DoubleBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.streams = nn.ModuleList(Stream(width) for _ in range(2))

    def forward(self, tokens: list[Tensor], time: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:
        terms = [each.modulation(functional.silu(time)).chunk(6, -1) for each in self.streams]
        own = list(zip(self.streams, tokens, terms, strict=True))
        parts = [each.projections(modulated(x, *term[:2])) for each, x, term in own]
        joined = (torch.cat(pair, 1) for pair in zip(*parts, strict=True))
        attended = attend(*joined, rope).split([x.shape[1] for x in tokens], 1)
        results = []
        for (each, x, term), mixed in zip(own, attended, strict=True):
            x = x + term[2] * each.out(mixed)
            results.append(x + term[5] * each.mlp(modulated(x, *term[3:5])))
        return torch.cat(results, 1)


class SingleBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation, self.projections = nn.Linear(width, 3 * width), Projections(width)
        self.up, self.out = nn.Linear(width, 4 * width), nn.Linear(5 * width, width)

    def forward(self, x: Tensor, time: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:
        shift, scale, gate = self.modulation(functional.silu(time)).chunk(3, -1)
        normal = modulated(x, shift, scale)
        widened = functional.gelu(self.up(normal), approximate="tanh")
        return x + gate * self.out(
            torch.cat([attend(*self.projections(normal), rope), widened], -1)
        )


class Step(nn.Module):
    """The blocks of a kind share their weights, which are still too many for a GPU's cache."""

    def __init__(self, width: int, doubles: int, singles: int) -> None:
        super().__init__()
        self.counts = doubles, singles
        self.double_block, self.single_block = DoubleBlock(width), SingleBlock(width)

    def forward(
        self, text: Tensor, image: Tensor, time: Tensor, cos: Tensor, sin: Tensor
    ) -> Tensor:
        for _ in range(self.counts[0]):
            joined = self.double_block([text, image], time, (cos, sin))
            text, image = joined.split([text.shape[1], image.shape[1]], 1)
        for _ in range(self.counts[1]):
            joined = self.single_block(joined, time, (cos, sin))
        return joined


def build(device: torch.device, is_tiny: bool = False) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """The model in bfloat16, and its arguments for an image of 1024 px."""
    width, text, image = (HEAD_SIZE, 8, 16) if is_tiny else (3072, 512, 4096)
    with device:
        tokens = [torch.randn(1, count, width).bfloat16() for count in (text, image, 1)]
        angles = 6 * torch.rand(text + image, 1, HEAD_SIZE // 2).repeat_interleave(2, -1)
        model = Step(width, *(1, 1) if is_tiny else (19, 38))
        return model.bfloat16().eval(), (*tokens, angles.cos(), angles.sin())

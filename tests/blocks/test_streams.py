"""Blocks of diffusion models: two streams of tokens, a row for each item, and rotary tables."""

import diffusers
import pytest
import torch
from torch import nn, randn
from torch.nn import functional

import attn8
from architectures import blocks, routes
from attn8.blocks.check import OTHER_CALLS, OTHER_RESULT
from models import needs_tuned_kernel

pytestmark = needs_tuned_kernel

HEADS = {"attention_head_dim": 32, "num_attention_heads": 4, "num_layers": 1}
# The batch and the tokens of each stream, with sizes that are alike and then differ again.
SIZES = [(2, 40, 7), (1, 32, 32), (3, 9, 23), (2, 1, 1), (1, 5, 1), (9, 5, 4), (2, 40, 7)]


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad(), blocks.always_wide():
        yield


def flux():
    model = diffusers.FluxTransformer2DModel(
        **HEADS, num_single_layers=1, axes_dims_rope=(8, 12, 12), joint_attention_dim=64,
        pooled_projection_dim=64,
    )  # fmt: skip
    return model, lambda batch, image, text: (
        *(randn(batch, image, 64), randn(batch, text, 64), randn(batch, 64), torch.rand(batch)),
        *(9 * randn(image, 3), 9 * randn(text, 3)),
    )


def sd3():
    model = diffusers.SD3Transformer2DModel(
        **HEADS | {"num_layers": 2}, sample_size=80, joint_attention_dim=64, qk_norm="rms_norm",
        caption_projection_dim=128, pooled_projection_dim=64,
    )  # fmt: skip
    return model, lambda batch, image, text: (
        *(randn(batch, 16, 2, 2 * image), randn(batch, text, 64), randn(batch, 64)),
        torch.rand(batch),
    )


def pixart():
    model = diffusers.PixArtTransformer2DModel(
        **HEADS, cross_attention_dim=128, sample_size=16, caption_channels=64
    )
    return model, lambda batch, image, text: (
        *(randn(batch, 4, 2, 2 * image), randn(batch, text, 64), torch.rand(batch)),
    )


@pytest.mark.parametrize("build", [flux, sd3, pixart])
def test_a_denoiser_fuses_at_any_size(build):
    model, inputs = build()
    given = [inputs(*sizes) for sizes in SIZES]
    wanted = [model.eval()(*x)[0] for x in given]
    attn8.apply(model, linear=True)
    for x, want in zip(given[:3], wanted, strict=False):
        assert routes.error([model(*x)[0]], [want]) < 1e-5
    assert (attn8.stats(model).unfused, attn8.stats(model).blocks >= 3) == ({}, True)
    assert routes.error([model(*x)[0] for x in given], wanted) < 1e-5


class Joint(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.qkv, self.out, self.gate = nn.Linear(32, 96), nn.Linear(32, 32), nn.Linear(32, 32)
        self.ending = ending

    def forward(self, image, text, item, table):
        x = torch.cat([text, image], 1) * table
        query, key, value = self.qkv(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind()
        x = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return self.ending(self.out(x), image, text, self.gate(item))


def pairs(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(2)


# With whether it fuses.
ENDINGS = {
    "last": (lambda x, image, text, gate: x[:, text.shape[1] :] * gate[:, None] + image, True),
    "first": (lambda x, image, text, gate: x[:, : image.shape[1]] + image, True),
    "split": (lambda x, image, text, _: x.split([text.shape[1], image.shape[1]], 1), True),
    "joined again": (lambda x, image, text, _: torch.cat([image, x, text], 1), True),
    "other order": (lambda x, image, text, _: torch.cat([image, text], 1).tanh(), True),
    "pairs": (lambda x, *_: pairs(x) + x, True),
    "one head for both": (lambda x, *_: (y := x.tanh().unflatten(2, (2, 16))) * y[:, :, :1], True),
    "item alone": (lambda x, image, text, gate: (x, 1 + gate[:, :5]), True),
    "from the end": (lambda x, image, *_: x[:, -image.shape[1] :] + image, False),
    "every other": (lambda x, image, *_: x[:, : image.shape[1] : 2], False),
    "the middle": (lambda x, image, text, _: x[:, text.shape[1] : image.shape[1]], False),
    "one on": (lambda x, image, text, _: x[:, text.shape[1] + 1 :], False),
    "batch": (lambda x, *_: torch.cat([x, x]), False),
    "items as tokens": (lambda x, image, text, gate: x[:, :, None] + gate, False),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_tokens_are_joined_and_parted_as_the_code_says(ending):
    function, fuses = ENDINGS[ending]
    block = Joint(function)
    given = [
        (randn(batch, image, 32), randn(batch, text, 32), randn(batch, 32), randn(image + text, 32))
        for batch, image, text in SIZES
    ]
    given.append((*given[0][:3], randn(1, 32)))
    wanted = [block(*x) for x in given]
    attn8.apply(block, linear=True)(*given[0])
    assert attn8.stats(block).blocks == fuses, attn8.stats(block).unfused
    # The comparison with the block's own code is the last defence, and must not be needed.
    assert not {OTHER_CALLS, OTHER_RESULT} & {*attn8.stats(block).unfused}
    for x, want in zip(given, wanted, strict=True):
        torch.testing.assert_close(block(*x), want)

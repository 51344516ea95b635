"""Measures what `apply` costs a model whose attention calls are all too small to gain.

Usage: small_calls.py [WORD...], for the cases whose names hold any of the words.
The arms share their weights, since two copies of a model differ by a few percent.
"""

import copy
import sys
from functools import partial

import torch
import transformers
from torch import nn

import attn8
from attn8.lab.measure.models import load_model
from attn8.timing import alternate, speedup, time_call

LAYERS, HEADS, WIDTH, SECONDS = 12, 4, 256, 6


class BareAttention(nn.Module):
    def forward(self, q, k, v):
        return (q @ k.mT * 0.125).softmax(-1) @ v


class ProjectedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = (q @ k.mT * 0.125).softmax(-1) @ v
        return self.out(heads.transpose(1, 2).flatten(2))


class Stack(nn.Module):
    """Each layer gets the same inputs, so that no value fades into subnormals."""

    def __init__(self, make):
        super().__init__()
        self.layers = nn.ModuleList(make() for _ in range(LAYERS))

    def forward(self, *inputs):
        for layer in self.layers:
            layer(*inputs)


def bare(tokens):
    return Stack(BareAttention), torch.randn(3, 1, HEADS, tokens, WIDTH // HEADS).unbind()


def projected(tokens):
    return Stack(ProjectedAttention), [torch.randn(1, tokens, WIDTH)]


def multi_head(tokens):
    make = partial(nn.MultiheadAttention, WIDTH, HEADS, batch_first=True)
    return Stack(make), [torch.randn(1, tokens, WIDTH)] * 3


def encoder(tokens):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True)
    return nn.TransformerEncoder(layer, LAYERS), [torch.randn(1, tokens, WIDTH)]


def pretrained(name, tokens):
    return load_model(transformers.AutoModel, name), [torch.randint(999, 9999, (1, tokens))]


def mpnet(tokens):
    return pretrained("sentence-transformers/all-mpnet-base-v2", tokens)


def minilm(tokens):
    return pretrained("sentence-transformers/all-MiniLM-L6-v2", tokens)


CASES = {
    mpnet: (12, 128, 300),
    minilm: (12,),
    encoder: (16, 100, 160),
    multi_head: (16, 128, 400),
    projected: (16, 128, 400),
    bare: (16, 128, 400),
}


def measure(title, model, inputs):
    shared = {id(weight): weight for weight in model.eval().parameters()}
    applied = attn8.apply(copy.deepcopy(model, shared))
    arms = {"plain": partial(model, *inputs), "applied": partial(applied, *inputs)}
    alternate(arms, 2)
    seconds = alternate(arms, max(20, int(SECONDS / time_call(lambda: alternate(arms, 1)))))
    ratio, kernel_calls = speedup(*seconds.values()), attn8.stats(applied).low_precision
    note = ", on the kernel" if kernel_calls else ""
    print(f"{title}: {ratio:.3f}x over {1e3 * min(seconds['plain']):.2f} ms{note}", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        for make, lengths in CASES.items():
            for tokens in lengths:
                title = f"{make.__name__}, {tokens} tokens"
                if any(word in title for word in sys.argv[1:] or [""]):
                    measure(title, *make(tokens))

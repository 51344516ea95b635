"""Small models, and the check that attn8 runs inside one without changing its output."""

import inspect
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import attn8
from attn8.backends.cpu import machine
from attn8.numerics.metrics import relative_error

needs_new_torch = pytest.mark.skipif(torch.__version__ < "2.13", reason="it may not swap storages")
needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="2.16 removed it")
needs_tuned_kernel = pytest.mark.skipif(machine.selected() == "scalar", reason="no tuned kernel")


@contextmanager
def idle_warnings():
    said = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield said
    said += [str(x.message) for x in caught if "attn8 is idle" in str(x.message)]


class Attend(nn.Module):
    def forward(self, *args, **kwargs):
        return nn.functional.scaled_dot_product_attention(*args, **kwargs)


class Attention(nn.Module):
    def __init__(self, sharpness=1.0):
        super().__init__()
        self.project, self.sharpness = nn.Linear(64, 192), sharpness

    def forward(self, x, causal=False):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        out = nn.functional.scaled_dot_product_attention(q * self.sharpness, k, v, is_causal=causal)
        return x + out.transpose(1, 2).flatten(2)


class WrittenAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 48)

    def forward(self, x):
        query, key, value = self.project(x).chunk(3, dim=-1)
        return (query @ key.mT / 4).softmax(-1) @ value


class Stack(nn.Module):
    def __init__(self, *sharpness):
        super().__init__()
        self.layers = nn.ModuleList(map(Attention, sharpness or (1.0, 1.0)))

    def forward(self, x, *, causal: bool = False):
        for layer in self.layers:
            x = layer(x, causal)
        return x


@torch.no_grad()
def check_apply(model, run, bound=0.01):
    """Returns the calls."""
    want = run()
    attn8.apply(model, precision="int16", backend="cpu")
    with attn8.record() as calls:
        got = run()
    assert calls
    assert {call.backend for call in calls} == {"cpu"}
    assert relative_error(got, want) <= bound
    attn8.remove(model)
    with attn8.record() as after:
        assert torch.equal(run(), want)
    assert not after
    return calls


def tiny_flux():
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel(
        patch_size=1, in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=32, pooled_projection_dim=32,
        axes_dims_rope=[4, 4, 8],
    ).eval()  # fmt: skip


def flux_inputs():
    return {
        "hidden_states": torch.randn(1, 64, 4),
        "encoder_hidden_states": torch.randn(1, 16, 32),
        "pooled_projections": torch.randn(1, 32),
        "timestep": torch.tensor([0.5]),
        "img_ids": 9 * torch.rand(64, 3),
        "txt_ids": torch.zeros(16, 3),
    }


def tiny_causal_lm(kind, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        kind, vocab_size=100, hidden_size=64, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, head_dim=16, initializer_range=0.2,
        pad_token_id=0, bos_token_id=1, eos_token_id=2, **options,
    )  # fmt: skip
    return AutoModelForCausalLM.from_config(config).eval()


class TiedModel(nn.Module):
    def __init__(self):
        from transformers import Conv1D

        super().__init__()
        self.embed, self.up = nn.Embedding(200, 128), nn.Linear(128, 256)
        self.down, self.out = Conv1D(128, 256), nn.Linear(128, 200, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, ids):
        return self.out(self.down(self.up(self.embed(ids))))


@torch.no_grad()
def answer(model, ids, queue):
    """For a worker process."""
    queue.put((model(ids).tolist(), model.up.weight.is_shared(), attn8.stats(model).linear))


def holding(cache):
    """Older versions of transformers call it past_key_values."""
    import transformers

    takes = inspect.signature(transformers.LlamaModel.forward).parameters
    return {"cache" if "cache" in takes else "past_key_values": cache}

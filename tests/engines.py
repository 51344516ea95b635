import importlib
import os
from dataclasses import dataclass

import torch

import attn8
from attn8.backends.triton.tiles import Target
from oracle import BOUNDS, attention64, head_error

# "cpu" with TRITON_INTERPRET=1, or "cuda". Triton fixes its mode on import, so it gets its own run.
TRITON_DEVICE = os.environ.get("ATTN8_TEST_TRITON")

# For 3 queries of 4 heads on 1,100 keys.
DECODING_OPTIONS = [
    {},
    {"is_causal": True, "causal_align": "bottom_right", "window": (100, 0)},
    {"softcap": 2.0, "sinks": torch.tensor([8.0, 0, -3, -torch.inf])},
    {"attn_mask": torch.arange(1100) >= torch.tensor([[0], [1050], [1100]])},
    {"attn_mask": torch.linspace(-9, 9, 1100).masked_fill(torch.arange(1100) < 70, -torch.inf)},
    {"attn_mask": torch.full((3, 1), torch.finfo(torch.float32).min)},
]


def moved(x, device):
    if isinstance(x, attn8.Quantized):
        return attn8.Quantized(
            *moved((x.data, x.descale), device), block=x.block, zero_point=x.zero_point
        )
    if isinstance(x, attn8.Rope):
        return attn8.Rope(*moved((x.cos, x.sin), device), x.interleaved)
    if isinstance(x, tuple):
        return tuple(moved(item, device) for item in x)
    if not torch.is_tensor(x) or x.device.type == torch.device(device).type:
        return x
    # With its gaps and overlaps, which Tensor.to would compact.
    memory = x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0).to(device)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


@dataclass
class Engine:
    """One way to run attention, and the check that it is right."""

    backend: str | None
    isa: str | None
    precision: str
    device: str = "cpu"

    def __str__(self):
        return f"{self.isa or self.backend or 'torch'}-{self.precision}"

    def activate(self, monkeypatch):
        if os.environ.get("ATTN8_TEST_FOREIGN"):
            importlib.import_module("foreign").run_on(self.isa, monkeypatch)
        elif self.isa == "gluon":
            target = Target("sm_90", interpreted=True, cores=2)
            monkeypatch.setattr("attn8.backends.triton.backend.target_of", lambda _: target)
        elif self.isa:
            monkeypatch.setenv("ATTN8_ISA", self.isa)
        return self

    def call(self, function, *args, **options):
        options = {name: moved(x, self.device) for name, x in options.items()}
        options |= {"precision": self.precision, "backend": self.backend}
        return moved(function(*moved(args, self.device), **options), "cpu")

    def __call__(self, *args, **options):
        return self.call(attn8.attention, *args, **options)

    def bound(self, dtype=torch.float32):
        # Exact attention in a 16-bit dtype has that dtype's error.
        floor = 2 * torch.finfo(dtype).eps if self.precision == "exact" else 0
        return max(BOUNDS[self.precision], floor)

    def check(self, q, k, v, rows=slice(None), **options):
        tensors = [x for x in (q, k, v, *options.values()) if torch.is_tensor(x)]
        copies = [x.clone() for x in tensors]
        out = self(q, k, v, **options)
        assert all(map(torch.equal, tensors, copies)), "an input was changed"
        assert out.dtype == (q.dtype if torch.is_tensor(q) else torch.bfloat16)
        want = attention64(q, k, v, **options)[0]
        assert head_error(out[..., rows, :], want[..., rows, :]) <= self.bound(out.dtype)
        return out

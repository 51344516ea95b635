from dataclasses import dataclass

import torch

import attn8
from oracle import BOUNDS, attention64, head_error


@dataclass
class Engine:
    """One way to run attention, and the check that it is right."""

    backend: str | None
    isa: str | None
    precision: str

    def __str__(self):
        return f"{self.isa or self.backend or 'torch'}-{self.precision}"

    def activate(self, monkeypatch):
        if self.isa:
            monkeypatch.setenv("ATTN8_ISA", self.isa)
        return self

    @property
    def method(self):
        return {"precision": self.precision, "backend": self.backend}

    def __call__(self, *args, **options):
        return attn8.attention(*args, **options, **self.method)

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

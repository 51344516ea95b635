"""Times a FLUX block pair on two processes of one thread, against one such process.

Usage: context_parallel.py [TOKENS]
The arms alternate. While the single process runs, the other waits.
"""

import copy
import os
import sys
import tempfile
from functools import partial
from unittest import mock

import diffusers
import torch
import torch.distributed as dist

import attn8.integrations.diffusers  # noqa: F401
from attn8.numerics.metrics import relative_error
from attn8.timing import alternate, speedup

HEADS, TEXT, ROUNDS = 6, 512, 7


@torch.no_grad()
def measure(rank: int, store: str, tokens: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    diffusers.logging.set_verbosity_error()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=HEADS
    ).eval()
    model.set_attention_backend("attn8")
    inputs = (
        torch.randn(1, tokens - TEXT, 64), torch.randn(1, TEXT, 4096), torch.randn(1, 768),
        torch.ones(1), 64 * torch.rand(tokens - TEXT, 3), torch.zeros(TEXT, 3),
    )  # fmt: skip

    def run(own: torch.nn.Module | None) -> torch.Tensor | None:
        out = None if own is None else own(*inputs, return_dict=False)[0].clone()  # It waits.
        dist.barrier()
        return out

    arms = {"one": partial(run, None if rank else model)}
    for method in ("ring", "ulysses"):
        parallel = copy.deepcopy(model)
        # diffusers divides by the number of accelerators.
        with mock.patch("torch.accelerator.device_count", return_value=1):
            config = diffusers.ContextParallelConfig(**{f"{method}_degree": 2})
            parallel.enable_parallelism(config=config)
        arms[method] = partial(run, parallel)
    outputs, seconds = {name: arm() for name, arm in arms.items()}, alternate(arms, ROUNDS)
    for method in () if rank else ("ring", "ulysses"):
        ratio, drift = (
            speedup(seconds["one"], seconds[method]),
            relative_error(outputs[method], outputs["one"]),
        )
        print(f"{method}: {ratio:.2f}x over {min(seconds['one']):.1f} s, drift {drift:.2%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        count = int(sys.argv[1]) if sys.argv[1:] else 8704
        torch.multiprocessing.spawn(measure, (f"{folder}/store", count), nprocs=2)

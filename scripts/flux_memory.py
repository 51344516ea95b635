"""Converts a checkpoint of FLUX.1's size, with random weights, and runs one step at 256 px.

Usage: flux_memory.py FOLDER, which needs 37 GB of disk. Own memory is the anonymous kind, on Linux.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from diffusers import FluxTransformer2DModel
from safetensors.torch import save_file

SHARD_BYTES, IMAGE_TOKENS, TEXT_TOKENS = 2 * 10**9, 256, 512


def build(folder):
    with torch.device("meta"):
        model = FluxTransformer2DModel(guidance_embeds=True)
    model.save_config(folder)
    shards, size = [[]], 0
    for name, x in model.state_dict().items():
        if (size := size + 2 * x.numel()) > SHARD_BYTES:
            shards.append([])
            size = 2 * x.numel()
        shards[-1].append((name, x.shape))
    noise, files = (0.02 * torch.randn(2**27)).bfloat16(), {}  # Each weight is a piece of it.

    def weight(shape):
        start = int(torch.randint(len(noise) - shape.numel(), ()))
        return noise[start : start + shape.numel()].view(shape).clone()

    for index, shard in enumerate(shards, 1):
        file = f"diffusion_pytorch_model-{index:05}-of-{len(shards):05}.safetensors"
        save_file({name: weight(shape) for name, shape in shard}, folder / file, {"format": "pt"})
        files |= {name: file for name, _ in shard}
    index = folder / "diffusion_pytorch_model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))


@torch.no_grad()
def step(folder):
    import attn8.integrations.diffusers

    model = FluxTransformer2DModel.from_pretrained(folder)
    image, text = torch.randn(1, IMAGE_TOKENS, 64), torch.randn(1, TEXT_TOKENS, 4096)
    ids, one = (torch.zeros(IMAGE_TOKENS, 3), torch.zeros(TEXT_TOKENS, 3)), torch.ones(1)
    start = time.perf_counter()
    out = model(image, text, torch.randn(1, 768), one, *ids, guidance=one).sample
    print(f"The step took {time.perf_counter() - start:.0f} s; finite: {out.isfinite().all()}")
    print(attn8.stats(model))


def watch(title, *arguments):
    start, peak, process = time.perf_counter(), 0, psutil.Popen([sys.executable, *arguments])
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    print(
        f"{title}: {time.perf_counter() - start:.0f} s, {peak / 1e9:.1f} GB of own memory at most"
    )


if __name__ == "__main__":
    root = Path(sys.argv[1])
    if sys.argv[2:]:
        {"build": build, "step": step}[sys.argv[2]](root)
    else:
        watch("Building", __file__, root / "float", "build")
        watch("Converting", "-m", "attn8", "convert", root / "float", root / "coded")
        watch("Loading and one step", __file__, root / "coded", "step")

"""One long causal sequence, sharded over processes.

Run with: torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/ring_attention.py
"""

import torch
import torch.distributed as dist

import attn8

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

# Every rank makes the whole sequence here only so that it can check its share of the result.
torch.manual_seed(0)
whole = torch.randn(3, 1, 4, 4096, 64)
query, key, value = whole.tensor_split(ranks, dim=3)[rank]

out = attn8.distributed.attention(query, key, value, method="ring", is_causal=True)

exact = torch.nn.functional.scaled_dot_product_attention(*whole, is_causal=True)
want = exact.tensor_split(ranks, dim=2)[rank]
print(f"rank {rank}: {out.shape[2]} tokens, error {(out - want).norm() / want.norm():.2%}")
dist.destroy_process_group()

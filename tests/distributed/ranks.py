"""One rank of test_distributed.py. Usage: ranks.py STORE RANK SIZE"""

import itertools
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import attn8
from oracle import BOUNDS, attention64, head_error, inputs

store, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)


def shard(x, cuts):
    return x.tensor_split(cuts[: size - 1], 2)[rank]


def check(tensors, query_cuts, key_cuts, precision="auto", **options):
    method = options.pop("method")
    parts = map(shard, tensors, (query_cuts, key_cuts, key_cuts))
    out, lse = attn8.distributed.attention(
        *parts, method=method, precision=precision, return_lse=True, backend="cpu", **options
    )
    want, want_lse = (shard(x, query_cuts) for x in attention64(*tensors, **options))
    assert out.dtype == tensors[0].dtype
    # The first channel may be loud enough to hide the error of the others.
    assert max(head_error(out[..., x:], want[..., x:]) for x in (0, 1)) <= BOUNDS[precision]
    torch.testing.assert_close(lse, want_lse.float(), rtol=0, atol=0.1)


torch.manual_seed(0)
for method, causal, key_heads in itertools.product(["ring", "ulysses"], [False, True], [1, 4]):
    q, k, v = inputs(150, 150, 32, heads=4, key_heads=key_heads, batch=2)
    options = {"method": method, "is_causal": causal, "enable_gqa": True}
    check((q, k + 30, v), [70, 101], [70, 101], **options)
    check((q.bfloat16(), k.bfloat16(), v.bfloat16()), [0, 40], [90, 90], **options)
    check((16 * q, k, v), [70, 101], [20, 140], **options)
    check((q, k, v), [70, 101], [70, 101], "int16", **options)
    check((q, k, v * torch.tensor([100.0] + [1] * 31)), [70, 101], [70, 101], **options)

v[:, :, 149] = torch.inf
for method in ("ring", "ulysses"):
    parts = (shard(x, [70, 101]) for x in (q, k, v))
    out = attn8.distributed.attention(*parts, method=method, is_causal=True)
    is_last = shard(torch.arange(150).expand(2, 4, 150), [70, 101]) == 149
    assert torch.equal(out.isfinite().all(-1), ~is_last)

with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as transfers:
    q, k, v = inputs(64, 64, 128)
    attn8.distributed.attention(q, k, v)
sent = transfers.call_args.args[0][0].tensor.nbytes
assert sent / (k.bfloat16().nbytes + v.bfloat16().nbytes) == 282 / 512

with pytest.raises(ValueError, match="disagree on shapes"):
    attn8.distributed.attention(*inputs(heads=2 + rank))
with pytest.raises(ValueError, match="tokens and value"):
    attn8.distributed.attention(q, k, v[:, :, rank:])
print("checked", flush=True)

if rank == 1:
    if size == 2:
        sys.stdin.read()  # In one run it hangs until the others have left, and in the other dies.
    os._exit(0)
with pytest.raises(RuntimeError, match="lost another rank"):
    attn8.distributed.attention(q, k, v, timeout=1)
dist.destroy_process_group()

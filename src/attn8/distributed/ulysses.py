"""Ranks trade shards of the sequence for shards of the heads, attend, and trade back."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from attn8.dispatch.attention import attention
from attn8.distributed.shards import Ranks, Wire

_STAGES = 2  # One stage's heads travel while the other's are used.


def ulysses(
    wire: Wire, ranks: Ranks, is_causal: bool, options: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    heads, key_heads = wire.query.shape[1], wire.payload.shape[1]
    # With fewer key heads than ranks, each goes to several.
    group = heads // key_heads
    copies = next(
        (n for n in range(1, group) if group % n == 0 and n * key_heads >= ranks.size), group
    )
    payloads = wire.payload.repeat_interleave(copies, 1).tensor_split(_STAGES * ranks.size, 1)
    queries = wire.query.split([x.shape[1] * group // copies for x in payloads], 1)
    stages = [slice(stage * ranks.size, (stage + 1) * ranks.size) for stage in range(_STAGES)]

    def collect(parts: Any, lengths: list[int]) -> Callable[[], list[torch.Tensor]]:
        batch, own_heads, _, width = parts[ranks.rank].shape
        return _exchange(parts, [(batch, own_heads, length, width) for length in lengths], ranks)

    arriving = [
        (collect(queries[s], ranks.queries), collect(payloads[s], ranks.keys)) for s in stages
    ]
    returning = []
    for stage, (query, payload) in zip(stages, arriving, strict=True):
        out, lse = attention(
            torch.cat(query(), 2), *wire.read(torch.cat(payload(), 2)), is_causal=is_causal,
            return_lse=True, out_dtype=torch.float32, **options,
        )  # fmt: skip
        joined = torch.cat([out, lse[..., None]], -1)
        shapes = [(*x.shape[:3], joined.shape[3]) for x in queries[stage]]
        returning.append(_exchange(joined.split(ranks.queries, 2), shapes, ranks))
    joined = torch.cat([part for receive in returning for part in receive()], 1)
    return joined[..., :-1].contiguous(), joined[..., -1]


def _exchange(
    parts: Any, shapes: list[tuple[int, ...]], ranks: Ranks
) -> Callable[[], list[torch.Tensor]]:
    """Starts sending part i to rank i. The function returned waits for what the others sent."""
    sizes = [math.prod(shape) for shape in shapes]
    outgoing = torch.cat([part.flatten() for part in parts])
    incoming = outgoing.new_empty(sum(sizes))
    work = dist.all_to_all_single(
        incoming, outgoing, sizes, [part.numel() for part in parts], ranks.group, async_op=True
    )

    def receive() -> list[torch.Tensor]:
        ranks.wait(work)
        return [part.view(shape) for part, shape in zip(incoming.split(sizes), shapes, strict=True)]

    return receive

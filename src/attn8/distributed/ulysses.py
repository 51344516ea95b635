"""Ranks trade shards of the sequence for shards of the heads, attend, and trade back."""

from collections.abc import Callable
from typing import Any

import torch

from attn8.dispatch.attention import attention
from attn8.distributed.ranks import Ranks
from attn8.distributed.wire import Wire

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
        return ranks.exchange(parts, [(batch, own_heads, length, width) for length in lengths])

    rows = [wire.rows(tokens) for tokens in ranks.keys]
    arriving = [(collect(queries[s], ranks.queries), collect(payloads[s], rows)) for s in stages]
    returning = []
    for stage, (query, payload) in zip(stages, arriving, strict=True):
        own_query = torch.cat(query(), 2)
        keys, values = zip(*map(wire.read, payload(), ranks.keys), strict=True)
        out, lse = attention(
            own_query, torch.cat(keys, 2), torch.cat(values, 2), is_causal=is_causal,
            return_lse=True, out_dtype=torch.float32, **options,
        )  # fmt: skip
        joined = torch.cat([out, lse[..., None]], -1)
        shapes = [(*x.shape[:3], joined.shape[3]) for x in queries[stage]]
        returning.append(ranks.exchange(joined.split(ranks.queries, 2), shapes))
    joined = torch.cat([part for receive in returning for part in receive()], 1)
    return joined[..., :-1].contiguous(), joined[..., -1]

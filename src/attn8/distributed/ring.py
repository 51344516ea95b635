"""Keys and values pass from rank to rank, each shard travelling while the one before is used."""

from typing import Any

import torch
import torch.distributed as dist

from attn8.dispatch.attention import attention
from attn8.distributed.shards import Ranks, Wire, starts


def ring(
    wire: Wire, ranks: Ranks, is_causal: bool, options: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    first_query, first_keys = starts(ranks.queries)[ranks.rank], starts(ranks.keys)
    held = wire.payload
    merged: tuple[torch.Tensor, torch.Tensor] | None = None
    for step in range(ranks.size):
        owner = (ranks.rank - step) % ranks.size
        arriving, works = _pass_on(held, ranks, owner) if step + 1 < ranks.size else (held, [])
        part = _attend(wire, held, first_query - first_keys[owner] if is_causal else None, options)
        merged = part if merged is None else _merge(merged, part)
        ranks.wait(*works)
        held = arriving
    assert merged is not None
    return merged


def _pass_on(held: torch.Tensor, ranks: Ranks, owner: int) -> tuple[torch.Tensor, list[Any]]:
    arriving = held.new_empty(*held.shape[:2], ranks.keys[owner - 1], held.shape[3])
    transfers = [
        dist.P2POp(transfer, data, group=ranks.group, group_peer=(ranks.rank + side) % ranks.size)
        for transfer, data, side in ((dist.isend, held, 1), (dist.irecv, arriving, -1))
        if data.numel()
    ]
    return arriving, dist.batch_isend_irecv(transfers) if transfers else []


def _attend(wire: Wire, payload: torch.Tensor, lead: int | None, options: dict[str, Any]) -> Any:
    """Under causality, `lead` is how far the first query is ahead of the shard's first key."""
    blind = 0 if lead is None else min(max(0, -lead), wire.query.shape[2])
    window = None if lead is None else (None, max(0, lead))
    out, lse = attention(
        wire.query[:, :, blind:], *wire.read(payload), window=window, return_lse=True,
        out_dtype=torch.float32, **options,
    )  # fmt: skip
    pad = torch.nn.functional.pad
    return pad(out, (0, 0, blind, 0)), pad(lse, (blind, 0), value=-torch.inf)


def _merge(*parts: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    total = torch.logaddexp(parts[0][1], parts[1][1])
    level = total.masked_fill(total == -torch.inf, 0)
    first, second = (out * (lse - level).exp()[..., None] for out, lse in parts)
    return first + second, total

"""Keys and values pass from rank to rank, each shard travelling while the one before is used."""

from typing import Any

import torch

from attn8.dispatch.attention import attention
from attn8.distributed.ranks import Ranks, starts
from attn8.distributed.wire import Wire


def ring(
    wire: Wire, ranks: Ranks, is_causal: bool, options: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    first_query, first_keys = starts(ranks.queries)[ranks.rank], starts(ranks.keys)
    held = wire.payload
    merged: tuple[torch.Tensor, torch.Tensor] | None = None
    for step in range(ranks.size):
        owner = (ranks.rank - step) % ranks.size
        arriving, works = held, list[Any]()
        if step + 1 < ranks.size:
            arriving, works = _pass_on(held, wire.rows(ranks.keys[owner - 1]), ranks)
        lead = first_query - first_keys[owner] if is_causal else None
        part = _attend(wire.query, wire.read(held, ranks.keys[owner]), lead, options)
        merged = part if merged is None else _merge(merged, part)
        ranks.wait(works)
        held = arriving
    assert merged is not None
    return merged


def _pass_on(held: torch.Tensor, rows: int, ranks: Ranks) -> tuple[torch.Tensor, list[Any]]:
    arriving = held.new_empty(*held.shape[:2], rows, held.shape[3])
    after, before = ((ranks.rank + side) % ranks.size for side in (1, -1))
    return arriving, ranks.pass_between({after: held}, {before: arriving})


def _attend(
    query: torch.Tensor, shard: tuple[torch.Tensor, ...], lead: int | None, options: dict[str, Any]
) -> Any:
    """Under causality, `lead` is how far the first query is ahead of the shard's first key."""
    blind = 0 if lead is None else min(max(0, -lead), query.shape[2])
    window = None if lead is None else (None, max(0, lead))
    key, value = shard
    out, lse = attention(
        query[:, :, blind:], key, value, window=window, return_lse=True,
        out_dtype=torch.float32, **options,
    )  # fmt: skip
    pad = torch.nn.functional.pad
    return pad(out, (0, 0, blind, 0)), pad(lse, (blind, 0), value=-torch.inf)


def _merge(*parts: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    total = torch.logaddexp(parts[0][1], parts[1][1])
    level = total.masked_fill(total == -torch.inf, 0)
    first, second = (out * (lse - level).exp()[..., None] for out, lse in parts)
    return first + second, total

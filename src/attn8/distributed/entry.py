"""attn8.distributed.attention."""

import json
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from attn8.dispatch.decide import training_reason
from attn8.distributed.ranks import Ranks
from attn8.distributed.ring import ring
from attn8.distributed.ulysses import ulysses
from attn8.distributed.wire import put_on_wire
from attn8.spec.checks import check_choice, check_method, check_tensor, finite_number
from attn8.spec.describe import describe

_METHODS = {"ring": ring, "ulysses": ulysses}
_STATEMENT_BYTES = 1024


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    group: Any = None,
    method: str = "ring",
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str = "auto",
    return_lse: bool = False,
    backend: str | None = None,
    timeout: float = 60,
) -> Any:
    """Attention over the ranks' shards joined in rank order; returns this rank's queries' share.

    Every rank of the group must call it, with tensors [batch, heads, its own tokens, channels].

    Args:
        method: "ring" passes K and V from rank to rank; "ulysses" trades tokens for heads.
        timeout: Seconds to wait for another rank at any one step.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError(
            "there is no process group; call torch.distributed.init_process_group first"
        )
    if finite_number("timeout", timeout) <= 0:
        raise ValueError(f"timeout={timeout} must be positive")
    check_tensor("query", query)
    ranks = Ranks(group, timedelta(seconds=timeout), query.device)
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa, "precision": precision}
    try:
        check_choice("method", method, list(_METHODS))
        check_method(precision, backend)
        own: dict[str, Any] = _describe_shard(query, key, value, is_causal, options) | {
            "method": method
        }
    except (TypeError, ValueError) as error:
        _share({"error": str(error)[:150]}, ranks)  # Or the others would wait for it.
        raise
    _agree(_share(own, ranks), ranks)

    with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
        wire = put_on_wire(query, key, value, own["scale"], precision, ranks)
        if precision == "auto" and wire.float_dtype is None:
            options["precision"] = "int16"  # Rounding codes to other 8 bits would double the error.
        out, lse = _METHODS[method](wire, ranks, is_causal, options | {"backend": backend})
    ranks.finish()
    return (out.to(query.dtype), lse) if return_lse else out.to(query.dtype)


def _describe_shard(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    is_causal: bool,
    options: dict[str, Any],
) -> dict[str, Any]:
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, x)
        if x.ndim != 4 or len(x) != len(query) or 0 in x.shape[1::2] or x.dtype != query.dtype:
            raise ValueError(
                f"{name} is {x.dtype} {tuple(x.shape)}; pass [batch, heads, tokens, channels] "
                "with one batch size and dtype"
            )
    if key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
        raise ValueError(f"key's {key.shape[1]} heads must match value's and divide query's")
    problem, _ = describe(query, key, value, is_causal=is_causal, **options)
    if reason := training_reason(problem):
        raise ValueError(f"distributed attention is for inference, but {reason}")
    return {
        "queries": problem.queries,
        "keys": problem.keys,
        "shapes (batch, heads, key heads, head sizes)": [
            *query.shape[:2],
            key.shape[1],
            *problem.head_sizes,
        ],
        "dtype": str(query.dtype),
        "is_causal": is_causal,
        "scale": problem.scale,
        "precision": problem.precision,
    }


def _share(statement: dict[str, Any], ranks: Ranks) -> list[dict[str, Any]]:
    """all_gather_object would do, but cannot time out."""
    text = json.dumps(statement).encode().ljust(_STATEMENT_BYTES)
    gathered = ranks.gather(torch.tensor(list(text), dtype=torch.uint8, device=ranks.device))
    return [json.loads(bytes(row)) for row in gathered.tolist()]


def _agree(statements: list[dict[str, Any]], ranks: Ranks) -> None:
    for rank, statement in enumerate(statements):
        if "error" in statement:
            raise ValueError(f"rank {rank} refused its arguments: {statement['error']}")
    ranks.queries, ranks.keys = (
        [each.pop(name) for each in statements] for name in ("queries", "keys")
    )
    for rank, statement in enumerate(statements):
        for name, setting in statement.items():
            if setting != statements[0][name]:
                raise ValueError(
                    f"the ranks disagree on {name}: rank 0 has {statements[0][name]}, "
                    f"rank {rank} has {setting}"
                )

"""Attention in float64, written without any of attn8's code, and the bounds for each precision."""

import torch

BOUNDS = {"auto": 0.05, "int8": 0.05, "int16": 0.006, "fp8": 0.10, "exact": 1e-4}


def inputs(queries=96, keys=160, width=64, heads=2, key_heads=None, batch=1, value_width=None):
    key_heads = key_heads or heads
    return (
        torch.randn(batch, heads, queries, width),
        torch.randn(batch, key_heads, keys, width),
        torch.randn(batch, key_heads, keys, value_width or width),
    )


def clustered(queries=1100, keys=1100, width=32, heads=2, key_heads=None, batch=1):
    """Like real activations, and unlike Gaussians, most keys matter little to any one query."""
    q, k, v = inputs(queries, keys, width, heads, key_heads, batch)
    centres, values = torch.nn.functional.normalize(torch.randn(2, 12, width), dim=-1)
    of_query, of_key = torch.randint(12, (queries,)), torch.randint(12, (keys,))
    length = (7 * width**0.5) ** 0.5
    return (
        0.35 * q + length * centres[of_query],
        0.35 * k + length * centres[of_key],
        v + width**0.5 * values[of_key],
    )


def rotated(x, rope, first=0):
    width = rope.cos.shape[-1]
    cos, sin = (
        table.double().reshape(-1, 1, *table.shape[-2:])[:, :, first : first + x.shape[-2]]
        for table in (rope.cos, rope.sin)
    )
    channel = torch.arange(width)
    leads = channel % 2 == 0 if rope.interleaved else channel < width // 2
    partner = channel ^ 1 if rope.interleaved else (channel + width // 2) % width
    turned = x[..., :width] * cos + x[..., partner] * torch.where(leads, -sin, sin)
    return torch.cat([turned, x[..., width:]], -1)


def attention64(
    q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False,
    causal_align="top_left", window=None, softcap=None, sinks=None, rope=None,
):  # fmt: skip
    """The output and the LSE."""
    q, k, v = ((x if torch.is_tensor(x) else x.dequantize()).double() for x in (q, k, v))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    shift = keys - queries if causal_align == "bottom_right" else 0
    if rope is not None:
        q, k = rotated(q, rope, shift), rotated(k, rope)
    logits = q @ k.mT * (max(1, q.shape[-1]) ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = (logits / softcap).tanh() * softcap

    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - shift
    left, right = window or (None, None)
    sees = torch.ones(queries, keys, dtype=torch.bool)
    for limit, distance in ((0 if is_causal else None, ahead), (right, ahead), (left, -ahead)):
        if limit is not None:
            sees &= distance <= limit
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        sees = sees & attn_mask
    elif attn_mask is not None:
        logits = logits + attn_mask.double()
    logits = logits.where(sees, -torch.inf)
    sink = torch.tensor(-torch.inf) if sinks is None else sinks[:, None, None]
    logits = torch.cat([logits, sink.double().expand(*logits.shape[:-1], 1)], -1)
    out = logits.softmax(-1).nan_to_num(0.0)[..., :-1] @ v
    return out, logits.logsumexp(-1).expand(out.shape[:-1])


def head_error(out, want):
    """The worst relative L2 error of any head. Infinite for NaN, or where zeros were due."""
    assert out.shape == want.shape
    miss = (out.double() - want).flatten(-2).norm(dim=-1)
    relative = (miss / want.flatten(-2).norm(dim=-1)).where(miss != 0, 0.0)
    return relative.nan_to_num(torch.inf, torch.inf).max().item() if miss.numel() else 0.0

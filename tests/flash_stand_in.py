"""Stands in for FlashAttention-3's package, and holds its caller to the documented FP8 contract."""

import torch

calls = []


def flash_attn_func(
    q, k, v, softmax_scale=None, causal=False, q_descale=None, k_descale=None, v_descale=None
):
    """[batch, tokens, heads, channels]. It takes no mask, and aligns causality bottom right."""
    (batch, queries, heads, width), (_, keys, key_heads, _) = q.shape, k.shape
    assert q.dtype == k.dtype == v.dtype == torch.float8_e4m3fn
    assert k.shape == v.shape == (batch, keys, key_heads, width)
    assert (heads % key_heads, width % 16, width <= 256) == (0, 0, True)
    assert q.stride(3) == k.stride(3) == v.stride(3) == 1
    for descale in (q_descale, k_descale, v_descale):
        assert (descale.shape, descale.dtype) == ((batch, key_heads), torch.float32)
    calls.append(q.shape)

    def floats(x, descale):
        grouped = x.float().unflatten(2, (key_heads, -1)) * descale[:, None, :, None, None]
        return grouped.expand(-1, -1, -1, heads // key_heads, -1).flatten(2, 3).transpose(1, 2)

    scores = floats(q, q_descale) @ floats(k, k_descale).mT * (softmax_scale or width**-0.5)
    if causal:
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        scores = scores.where(seen, -torch.inf)
    top = scores.amax(-1, keepdim=True)
    weights = (scores - top.where(top != -torch.inf, 0.0)).exp()
    rounded = (256 * weights).to(torch.float8_e4m3fn).float() / 256
    out = rounded @ floats(v, v_descale) / weights.sum(-1, keepdim=True).clamp_min(1e-30)
    return out.transpose(1, 2).bfloat16().contiguous()

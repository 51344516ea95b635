"""Ways in which models write attention out. Each takes Q, K and V as [batch, heads, tokens, 32]."""

import math

import torch
from torch.nn import functional

SCALE = 32**-0.5


def causal(q):
    return torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()


def bias(q):
    positions = torch.arange(q.shape[2])
    slopes = torch.arange(1, q.shape[1] + 1)[:, None, None] / 50
    return -slopes * (positions[:, None] - positions).abs()


def padding(q):
    """The second item's last third is padding."""
    tokens = q.shape[2]
    return torch.arange(tokens) < torch.tensor([tokens, 2 * tokens // 3])[:, None, None, None]


def plain(q, k, v):
    return (q @ k.transpose(-2, -1) * SCALE).softmax(-1) @ v


def biased(q, k, v):
    scores = torch.matmul(q, k.mT) / math.sqrt(32)
    scores += bias(q)
    scores = (1 - padding(q).float()) * -1e4 + scores
    return torch.matmul(functional.dropout(functional.softmax(scores, dim=-1), 0.1, False), v)


def filled(q, k, v):
    return (q @ k.mT).masked_fill(~causal(q), -math.inf).mul(SCALE).softmax(dim=-1) @ v


def filled_in_place(q, k, v):
    scores = q @ k.mT
    scores.mul_(SCALE)
    scores.masked_fill_(~causal(q), -1e4)
    return torch.softmax(scores, -1) @ v


def chosen(q, k, v):
    lowest = torch.tensor(torch.finfo(torch.float32).min)
    return torch.where(causal(q), q * SCALE @ k.mT, lowest).softmax(-1) @ v


def padded_queries(q, k, v):
    """Their rows are filled throughout, and so weigh all keys alike."""
    seen = padding(q) & padding(q).mT
    return (q * SCALE @ k.mT + bias(q)).masked_fill(~seen, -1e9).softmax(-1) @ v


def padded_by_adding(q, k, v):
    seen = padding(q) & padding(q).mT
    return (q * SCALE @ k.mT + ~seen * torch.finfo(torch.float32).min).softmax(-1) @ v


def filled_then_biased(q, k, v):
    """In the padding's rows, the fillings and the hidden keys come out level."""
    lowest = torch.finfo(torch.float32).min
    scores = (q * SCALE @ k.mT).where(causal(q), lowest) + ~padding(q).flip(-1) * lowest
    return scores.softmax(-1) @ v


def capped(q, k, v):
    scores = torch.tanh(q @ k.mT / 2) * 2 + bias(q)
    return scores.softmax(-1) @ v


def cast(q, k, v):
    scores = (q @ k.mT).float() * SCALE
    return functional.softmax(scores, -1, dtype=torch.float32).type_as(v).contiguous() @ v


def batched(q, k, v):
    shape = q.shape[:3]
    added = bias(q).repeat(2, 1, 1)
    scores = added.baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=SCALE)
    scores = scores.view(*shape, -1).masked_fill(~padding(q), -math.inf)
    return torch.bmm(scores.softmax(-1).flatten(0, 1), v.flatten(0, 1))


def token_major(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = (torch.einsum("bihd,bjhd->bijh", q, k) * SCALE).softmax(2)
    return torch.einsum("bijh, bjhd -> bihd", [weights, v])


def channels_first(q, k, v):
    q, k, v = (x.flatten(0, 1).mT for x in (q, k, v))
    return torch.bmm(v, (torch.bmm(q.mT, k) * SCALE).softmax(2).permute(0, 2, 1))


def keys_first(q, k, v):
    return (k @ q.mT * SCALE + bias(q).tril()).softmax(-2).transpose(-1, -2) @ v


def shared_keys(q, k, v):
    weights = torch.einsum("b h i d, b j d -> b h i j", q * SCALE, k[:, 0]).softmax(-1)
    return torch.einsum("b h i j, b j d -> b h i d", weights, v[:, 0])


def temperature_of_each_head(q, k, v):
    return (q @ k.mT * torch.linspace(0.1, 0.3, q.shape[1])[:, None, None]).softmax(-1) @ v


def one_head(q, k, v):
    return torch.softmax(q[0, 0] @ k[0, 0].T * SCALE, 1) @ v[0, 0]


def operands_overwritten(q, k, v):
    q, k, added = q.clone(), k.clone(), bias(q)
    scores = q @ k.mT * SCALE + added
    q.zero_()
    k[:, :, ::2] = 3.0
    added.neg_()
    return scores.softmax(-1) @ v


def beside_another_product(q, k, v):
    scores, other = q @ k.mT * SCALE, k @ q.mT
    added = other.mT * SCALE
    return (scores + added).softmax(-1) @ v


def weights_returned(q, k, v):
    weights = (q @ k.mT * SCALE).softmax(-1)
    return torch.cat([weights @ v, 100 * weights], -1)


CAUGHT = [
    *(plain, biased, filled, filled_in_place, chosen, padded_queries, padded_by_adding),
    *(filled_then_biased, capped, cast, batched, token_major, channels_first, keys_first),
    *(shared_keys, temperature_of_each_head, one_head, operands_overwritten, weights_returned),
    beside_another_product,
]


def weights_edited(q, k, v):
    weights = (q @ k.mT * SCALE).softmax(-1)
    weights[..., :50] = 0
    return weights @ v


def edited_through_a_view(q, k, v):
    scores = q @ k.mT * SCALE
    scores.flatten(0, 1).mul_(3)
    return scores.softmax(-1) @ v


def edited_through_a_cast(q, k, v):
    scores = q @ k.mT * SCALE
    same = scores.float().detach()
    scores[..., 0] += 5
    return same.softmax(-1) @ v


def edited_through_an_attribute(q, k, v):
    weights = (q @ k.mT * SCALE).softmax(-1)
    weights.mT.tril_()
    return weights @ v


def edited_through_its_data(q, k, v):
    scores = q @ k.mT * SCALE
    scores.data[..., :50] = -9.0
    return scores.softmax(-1) @ v


def edited_item_by_item(q, k, v):
    weights = (q @ k.mT * SCALE).softmax(-1)
    for item in weights:
        item.tril_()
    return weights @ v


def edited_in_a_list(q, k, v):
    scores = q @ k.mT
    torch._foreach_mul_([scores], SCALE)
    return scores.softmax(-1) @ v


def weights_scaled(q, k, v):
    return ((q @ k.mT * SCALE).softmax(-1) * causal(q)) @ v


def filled_with_zero(q, k, v):
    return (q @ k.mT * SCALE).masked_fill(~causal(q), 0.0).softmax(-1) @ v


def normalised_over_queries(q, k, v):
    return (q @ k.mT * SCALE).softmax(-2) @ v


def normalised_over_heads(q, k, v):
    return (q @ k.mT * SCALE).softmax(1) @ v


def negated_after_filling(q, k, v):
    return ((q @ k.mT).masked_fill(~causal(q), -1e4) * -SCALE).softmax(-1) @ v


def no_softmax(q, k, v):
    return (q @ k.mT * SCALE).relu() @ v


NOT_CAUGHT = [
    *(weights_edited, edited_through_a_view, edited_through_a_cast, weights_scaled),
    *(edited_through_an_attribute, edited_through_its_data, edited_item_by_item, edited_in_a_list),
    *(filled_with_zero, normalised_over_queries, normalised_over_heads, negated_after_filling),
    no_softmax,
]

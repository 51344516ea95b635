import pytest
import torch

import attn8
from oracle import attention64, head_error, inputs


def test_growth_keeps_memory_low_and_seldom_copies():
    cache, token, sizes = attn8.KVCache(), torch.randn(1, 1, 1, 64), set()
    for length in range(1, 2001):
        cache.append(token, token)
        sizes.add(cache.nbytes)
        assert cache.nbytes <= 0.3 * length * 2 * token.nbytes
    assert len(sizes) < 70


def test_crop_reorder_and_append_again():
    (q, k, v), cache, order = inputs(1, 90, batch=2), attn8.KVCache(), torch.tensor([1, 1, 0])
    with torch.inference_mode():
        cache.append(k, 1000 * v.index_fill(2, torch.arange(60, 90), 1))
    cache.crop(60)
    cache.reorder(order)
    cache.append(k[order, :, 60:], 1000 * v[order, :, 60:])
    assert len(cache) == 90
    assert head_error(cache.attend(q[order]), 1000 * attention64(q, k, v)[0][order]) < 0.02


def test_same_bits_on_any_thread_count(isa):
    (q, k, v), cache, before = (
        inputs(1, 5000, heads=4, key_heads=1),
        attn8.KVCache(),
        torch.get_num_threads(),
    )
    cache.append(k, v)
    outs = []
    for count in (1, 5, before):
        torch.set_num_threads(count)
        outs.append(cache.attend(q, backend="cpu"))
    assert torch.equal(outs[0], outs[1])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda cache, k: cache.append(k[:, :1], k[:, :1]),
        lambda cache, k: cache.append(k, k[:, :, 1:]),
        lambda cache, k: cache.append(k, k[..., 1:]),
        lambda cache, k: cache.crop(161),
        lambda cache, k: cache.reorder(torch.tensor([1])),
        lambda cache, k: cache.attend(k[..., 1:]),
        lambda cache, k: attn8.KVCache().attend(k),
    ],
)
def test_misuse_is_refused_and_loses_nothing(misuse):
    (q, k, v), cache = inputs(1), attn8.KVCache()
    cache.append(k, v)
    before = cache.attend(q)
    with pytest.raises(ValueError, match=r"\w"):
        misuse(cache, k)
    assert torch.equal(cache.attend(q), before)

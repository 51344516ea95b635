import copy
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attn8
from oracle import attention64, head_error, inputs

BOUNDS = {8: 0.015, 4: 0.2}
both_widths = pytest.mark.parametrize("bits", BOUNDS)


def filled(k, v, bits=8, cuts=()):
    cache = attn8.KVCache(bits=bits)
    for part in zip(k.tensor_split(cuts, 2), v.tensor_split(cuts, 2), strict=True):
        cache.append(*part)
    return cache


def causal(q, k, v):
    return attention64(q, k, v, is_causal=True, causal_align="bottom_right", enable_gqa=True)[0]


def recorded(cache, q, **options):
    with attn8.record() as calls:
        cache.attend(q, **options)
    (call,) = calls
    return call


def addresses(cache):
    return [x.data.data_ptr() for x in cache._store.contents.keys.items[0]]


@pytest.mark.parametrize(("bits", "share"), [(8, 0.29), (4, 0.17)])
def test_memory_is_low_and_appending_moves_no_page(bits, share):
    _, k, v = inputs(keys=2000)
    cache = filled(k[:, :, :1000], v[:, :, :1000], bits)
    before = addresses(cache)
    for token in range(1000, 2000):
        cache.append(k[:, :, token, None], v[:, :, token, None])
    assert addresses(cache)[: len(before)] == before
    assert bits / 32 < cache.nbytes / (k.nbytes + v.nbytes) < share


@both_widths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("queries", [1, 5, 300])
def test_error(bits, dtype, queries):
    q, k, v = (x.to(dtype) for x in inputs(queries, 300, heads=4, key_heads=2))
    out = filled(k, v, bits).attend(q)
    assert out.dtype == dtype
    assert head_error(out, causal(q, k, v)) < BOUNDS[bits]


@both_widths
@pytest.mark.parametrize("hazard", ["loud channel", "offsets", "loud token", "zeros", "huge"])
def test_unusual_values_spoil_no_others(bits, hazard):
    q, k, v = inputs(8, 300)
    mask, offsets = torch.arange(300) % 64 != 7, torch.zeros(64)
    if hazard == "loud channel":
        v[..., 0] *= 1000
    elif hazard == "offsets":
        offsets = 300 * torch.randn(64)
    elif hazard == "loud token":
        v[:, :, ~mask], k[:, :, ~mask] = 1e6 * v[:, :, ~mask], 1e6
    elif hazard == "zeros":
        v[:, :, :100] = 0
    else:
        v *= 1e36
    out = filled(k, v + offsets, bits).attend(q, mask, is_causal=False) - offsets
    assert head_error(out[..., 1:], attention64(q, k, v, mask)[0][..., 1:]) < BOUNDS[bits]


def test_the_largest_float16_stays_finite():
    q, k, v = (x.half() for x in inputs(200, 200))
    assert filled(k, v.sign() * 65504).attend(q).isfinite().all()


@both_widths
@settings(max_examples=15)
@given(cuts=st.lists(st.integers(0, 300), max_size=6), longer=st.sampled_from([1, 200]))
def test_chunking_changes_no_bit(bits, cuts, longer):
    q, k, v = inputs(2, 300, 24, batch=2)
    k[0, 1, 100:] *= 30
    whole, pieces = (filled(k, v, bits, x).attend(longer * q) for x in ([], sorted(cuts)))
    assert torch.equal(whole, pieces)


@both_widths
def test_decoding_leaves_the_pages_that_one_append_would(bits):
    (q, k, v), cache = inputs(200, 200), attn8.KVCache(bits)
    for token in zip(*(x.split(1, 2) for x in (q, k, v)), strict=True):
        cache.append(*token[1:])
        out = cache.attend(token[0])
    assert torch.equal(out, filled(k, v, bits).attend(q[:, :, -1:]))


@both_widths
def test_large_keys_widen_their_own_head_and_page(bits):
    q, k, v = inputs(1, 400)
    plain = recorded(filled(k, v, bits), q)
    k[:, 1, 128:192] *= {8: 10, 4: 40}[bits]
    call = recorded(filled(k, v, bits), q)
    assert plain.precision == {8: "int8", 4: "int4+int8"}[bits]
    assert (call.precision, call.widened) == (plain.precision + "+int16", plain.widened + 64)
    assert (call.backend, call.key_shape) == ("cpu", k.shape)


def test_record_says_what_ran():
    q, k, v = inputs(300, 300)
    assert recorded(filled(k[:, :, :70], v[:, :, :70]), q[:, :, :1]).precision == "float32"
    assert recorded(filled(k, v), q).precision == "int8"
    call = recorded(filled(k, v), q, precision="exact")
    assert (call.backend, call.precision) == ("torch", "exact")


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("fate", ["freed", "overwritten"])
def test_keys_that_can_no_longer_widen_warn_once_and_later_ones_are_wider(queries, fate):
    q, k, v = inputs(queries, 300)
    lent = k.clone()
    cache = filled(lent, v)
    lent = None if fate == "freed" else lent.neg_()
    with pytest.warns(RuntimeWarning, match="too long for keys"):
        out = cache.attend(60 * q)
    assert head_error(out, causal(60 * q, k, v)) < 0.5
    cache.append(k.clone(), v)
    assert recorded(cache, 60 * q).precision == "int8+int16"


def test_long_queries_widen_a_page_that_was_open_at_the_last_attend():
    (q, k, v), cache = inputs(150, 150), attn8.KVCache()
    cache.append(k[:, :, :79].clone(), v[:, :, :79])
    cache.attend(60 * q[:, :, :1])
    cache.append(k[:, :, 79:], v[:, :, 79:])
    assert recorded(cache, 60 * q[:, :, -1:]).precision == "int16"


@both_widths
@pytest.mark.parametrize("kept", [0, 60, 64, 129, 195])
def test_crop_reorder_and_append_again(bits, kept):
    (q, k, v), order = inputs(1, 200, batch=2), torch.tensor([1, 1, 0])
    with torch.inference_mode():
        cache = filled(k, v.index_fill(2, torch.arange(kept, 200), 1000), bits)
    cache.crop(kept)
    cache.reorder(order)
    cache.append(k[order, :, kept:], v[order, :, kept:])
    assert len(cache) == 200
    assert head_error(cache.attend(q[order]), causal(q, k, v)[order]) < BOUNDS[bits]


def test_dropping_a_draft_changes_no_bit():
    q, k, v = inputs(1, 200)
    cache = filled(k[:, :, :135], v[:, :, :135])
    cache.append(*torch.randn(2, 1, 2, 16, 64))
    cache.crop(135)
    cache.append(k[:, :, 135:], v[:, :, 135:])
    assert torch.equal(cache.attend(q), filled(k, v).attend(q))


def test_returning_to_a_prompt_piles_up_no_error():
    q, k, v = inputs(1, 120)
    cache, outs = filled(k, v, 4), []
    for _ in range(30):
        cache.crop(40)
        outs.append(cache.attend(q))
        cache.append(*torch.randn(2, 1, 2, 80, 64))
    assert head_error(outs[-1], outs[0].double()) < 1e-3


def test_beams_share_pages_and_crops_free_them():
    _, k, v = inputs(keys=1040)
    cache = filled(k, v)
    alone = cache.nbytes
    cache.reorder(torch.zeros(4, dtype=torch.int64))
    assert cache.nbytes < 1.2 * alone
    assert pickle.loads(pickle.dumps(cache)).nbytes == cache.nbytes
    cache.crop(128)
    assert cache.nbytes < alone / 8


def saved_and_loaded(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@both_widths
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, saved_and_loaded])
def test_a_copy_is_whole_and_independent(bits, duplicate):
    q, k, v = inputs(1, 200, batch=2)
    one = filled(k, v, bits)
    one.note = "mine"
    two, before = duplicate(one), one.attend(q)
    assert (two.note, two.nbytes) == ("mine", one.nbytes)
    assert torch.equal(two.attend(q), before)
    two.crop(100)
    two.reorder(torch.tensor([1, 0]))
    two.append(v, k)
    assert torch.equal(one.attend(q), before)
    assert len(duplicate(attn8.KVCache(bits))) == 0


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="upgrade attn8"):
        attn8.KVCache().__setstate__({"version": 3})


@pytest.mark.parametrize("tokens", [50, 200])
def test_the_callers_tensors_may_change_after_append(tokens):
    q, k, v = inputs(1, tokens)
    want, cache = filled(k, v).attend(q), filled(k, v)
    k.zero_(), v.zero_()
    assert torch.equal(cache.attend(q), want)


@pytest.mark.parametrize("shape", [(0, 2, 100, 8), (2, 0, 100, 8), (2, 2, 0, 8)])
def test_empty_tensors(shape):
    k = torch.randn(shape)
    cache = filled(k, k)
    out = cache.attend(torch.randn(*shape[:2], 1, 8))
    assert (len(cache), out.shape, out.count_nonzero()) == (shape[2], (*shape[:2], 1, 8), 0)


def test_one_prompt_serves_a_batch_of_queries_and_gives_them_gradients():
    q, k, v = inputs(1, 200, batch=3)
    cache, want = filled(k[:1], v[:1]), causal(q, k[:1], v[:1])
    assert head_error(cache.attend(q), want) < BOUNDS[8]
    cache.attend(q.requires_grad_()).sum().backward()
    assert q.grad.count_nonzero() == q.numel()


def test_in_compiled_code_and_under_autocast():
    q, k, v = inputs(1, 200)

    def step(cache, q, k, v):
        cache.append(2 * k, v)
        return cache.attend(q / 2)

    out = torch.compile(step, backend="aot_eager")(attn8.KVCache(), q, k, v)
    assert torch.equal(out, step(attn8.KVCache(), q, k, v))
    with torch.autocast("cpu"):
        out = step(attn8.KVCache(), q, k, v)
    assert out.dtype == q.dtype
    assert head_error(out, causal(q, k, v)) < BOUNDS[8]


def test_a_whole_graph_reads_pages_and_says_that_it_closes_none():
    q, k, v = inputs(1, 400)
    cache = filled(k[:, :, :200], v[:, :, :200], bits=4)

    def step(q, k, v):
        cache.crop(len(cache) - 80)
        cache.append(k, v)
        return cache.attend(q)

    with pytest.warns(UserWarning, match="fullgraph"):
        out = torch.compile(step, backend="aot_eager", fullgraph=True)(
            q, k[:, :, 120:], v[:, :, 120:]
        )
    assert head_error(out, causal(q, k, v)) < BOUNDS[4]
    before = cache.nbytes
    cache.append(k[:, :, :1], v[:, :, :1])
    assert cache.nbytes < before / 2


def test_same_bits_on_any_thread_count(isa):
    (q, k, v), before, outs = inputs(1, 5000, heads=4, key_heads=1), torch.get_num_threads(), []
    for count in (1, 5, before):
        torch.set_num_threads(count)
        outs.append(filled(k, v).attend(q, backend="cpu"))
    assert torch.equal(outs[0], outs[1])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda cache, k: cache.append(k[:, :1], k[:, :1]),
        lambda cache, k: cache.append(k, k[:, :, 1:]),
        lambda cache, k: cache.append(k, k[..., 1:]),
        lambda cache, k: cache.append(k.requires_grad_(), k),
        lambda cache, k: cache.crop(161),
        lambda cache, k: cache.reorder(torch.tensor([1])),
        lambda cache, k: cache.attend(k[..., 1:]),
        lambda cache, k: cache.attend(k[:, :, :1], torch.ones(1, 1, 1, 159) > 0),
        lambda cache, k: cache.attend(k[:, :, :1].repeat(1, 2, 1, 1), enable_gqa=False),
        lambda cache, k: cache.attend(k[:, :, :1], scale=torch.nan),
        lambda cache, k: cache.attend(k[:, :, :1], backend="gpu"),
        lambda cache, k: attn8.KVCache().attend(k),
        lambda cache, k: attn8.KVCache(bits=16),
        lambda cache, k: attn8.KVCache(bits=8.0),
    ],
)
def test_misuse_is_refused_and_loses_nothing(misuse):
    q, k, v = inputs(1)
    cache = filled(k, v)
    before = cache.attend(q)
    with pytest.raises(ValueError, match=r"\w"):
        misuse(cache, k)
    assert torch.equal(cache.attend(q), before)

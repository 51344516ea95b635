"""attention(tolerance=...). Only the CPU kernels skip work; every backend keeps the tolerance."""

import pytest
import torch

import attn8
from oracle import attention64, clustered, head_error, inputs

QUERIES, KEYS = 1100, 3300
KEPT = (torch.arange(KEYS) >= 30) & (torch.arange(KEYS) < KEYS - 10)
CAUSAL = torch.ones(QUERIES, KEYS, dtype=torch.bool).tril(KEYS - QUERIES)
AFTER_A_PREFIX = {"is_causal": True, "causal_align": "bottom_right"}
LOWEST = torch.finfo(torch.float32).min
# Taller strips hold less similar queries, and so skip less.
DENSER = {"avx512": 0.1, "avx512_vnni": 0.1, "amx": 0.2}


@pytest.fixture
def kernel(auto_engine):
    if auto_engine.backend != "cpu":
        pytest.skip("it skips nothing")
    return auto_engine


def check(engine, q, k, v, tolerance=0.03, **options):
    """Returns the call's record, the output, and the exact one."""
    with attn8.record() as calls:
        out = engine(q, k, v, tolerance=tolerance, **options)
    (call,), want = calls, attention64(q, k, v, **options)[0]
    error = head_error(out, want)
    assert error <= tolerance
    assert call.estimated_error <= tolerance
    assert call.estimated_error == pytest.approx(error, rel=0.35, abs=1e-5)
    return call, out, want


@pytest.mark.parametrize(
    ("options", "most_density"),
    [
        ({}, 0.45),
        ({"scale": -0.15}, 0.7),
        (AFTER_A_PREFIX, 0.6),
        ({"attn_mask": KEPT}, 0.45),
        ({"attn_mask": KEPT, **AFTER_A_PREFIX}, 0.6),
        ({"attn_mask": KEPT & CAUSAL}, 0.6),
        ({"attn_mask": torch.zeros(QUERIES, KEYS).where(KEPT, LOWEST)}, 0.45),
    ],
    ids=["plain", "negative", "causal", "padding", "both", "both in a mask", "additive padding"],
)
def test_causality_padding_and_grouped_heads_are_sparse(kernel, options, most_density):
    call, _, _ = check(kernel, *clustered(QUERIES, KEYS, key_heads=1), enable_gqa=True, **options)
    assert call.density < most_density + DENSER.get(kernel.isa, 0)


def test_very_long_causal_input_is_sparse_from_its_first_row(kernel):
    call, _, _ = check(kernel, *clustered(5200, 5200, 16, heads=1), is_causal=True)
    assert call.density < 0.6 + DENSER.get(kernel.isa, 0)


def test_each_batch_item_has_its_own_padding_whatever_lies_in_it(kernel):
    q, k, v = clustered(keys=1300, heads=1, batch=2)
    mask = (torch.arange(1300) < torch.tensor([[1300], [1037]]))[:, None, None]
    want = attention64(q, k, v, mask)[0]
    k[1, :, 1037:], v[1, :, 1037:] = torch.nan, torch.inf
    with attn8.record() as calls:
        assert head_error(kernel(q, k, v, attn_mask=mask, tolerance=0.03), want) < 0.03
    assert calls[0].density < 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_odd_sizes_a_prefix_and_other_dtypes(kernel, dtype):
    q, k, v = (x.to(dtype) for x in clustered(1033, KEYS, 20, heads=1))
    call, out, _ = check(kernel, q, k, v[..., :9], **AFTER_A_PREFIX)
    assert (call.density < 0.9, out.dtype) == (True, dtype)


@pytest.mark.parametrize("kind", ["a usual key", "a new direction", "a loud value"])
def test_the_rare_row_that_needs_one_key_gets_it(kernel, kind):
    q, k, v = clustered(heads=1)
    rows, keys = [77, 505, 1001], [900, 13, 400]
    for row, key in zip(rows, keys, strict=True):
        if kind == "a usual key":
            # The key stays as it is. Only what sets it apart from its neighbours draws the query.
            near = torch.cdist(k[0, 0], k[0, 0, key, None])[:, 0].topk(40, largest=False).indices
            apart = k[0, 0, key] - k[0, 0, near].mean(0)
            q[0, 0, row] += 110 * apart / apart.square().sum()
        else:
            direction = torch.nn.functional.normalize(torch.randn(32), dim=0)
            q[0, 0, row] += 10 * direction
            lead = (q[0, 0, row] @ k[0, 0].T).max() - q[0, 0, row] @ k[0, 0, key]
            margin = 30 if kind == "a new direction" else -6
            k[0, 0, key] += (lead + margin) / (q[0, 0, row] @ direction) * direction
            v[0, 0, key] *= 1 if kind == "a new direction" else 30
    call, out, want = check(kernel, q, k, v)
    assert call.density < 0.6
    errors = (out - want)[0, 0, rows].norm(dim=-1) / want[0, 0, rows].norm(dim=-1)
    # The rest of the row may still be pooled. Without its key, it would be off by more than half.
    assert errors.max() < (0.11 if kernel.isa == "avx_vnni" else 0.1)


def test_a_looser_tolerance_computes_less_and_a_tight_one_widens(kernel):
    tensors = clustered(heads=1)
    calls = [check(kernel, *tensors, tolerance)[0] for tolerance in (0.1, 0.02, 0.002)]
    assert calls[0].density < calls[1].density <= calls[2].density
    assert [call.precision for call in calls] == ["auto", "auto", "int16"]


@pytest.mark.parametrize("is_causal", [False, True])
def test_gaussians_have_nothing_to_skip_and_get_the_dense_result(kernel, is_causal):
    tensors = inputs(1024, 1024, 32, heads=1)
    call, out, _ = check(kernel, *tensors, is_causal=is_causal)
    assert (call.density, call.precision) == (1.0, "auto")
    assert torch.equal(out, kernel(*tensors, is_causal=is_causal))


@pytest.mark.parametrize("size", [1, 1e-25, 1e25])
def test_the_few_rows_that_carry_the_error_are_found_and_they_alone_are_widened(kernel, size):
    q, k, v = inputs(2000, 500, 32, heads=1)
    q, v = q / 100, (v + 0.1) * size
    q[:, :, 400:500] *= 260
    dense, want = kernel(q, k, v), attention64(q, k, v)[0]
    tolerance = 0.75 * head_error(dense, want)
    out = kernel(q, k, v, tolerance=tolerance)
    assert head_error(out, want) <= tolerance
    assert (out != dense).any(-1).float().mean() < 0.1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": (40, 9)},
        {"softcap": 3.0, "sinks": torch.tensor([1.0, -2])},
        {"attn_mask": torch.arange(200 * 200).view(200, 200) % 7 != 0},
        {"attn_mask": torch.linspace(-3, 3, 200)},
        {"attn_mask": torch.zeros(200, 200).where(KEPT[:200].expand(200, 200).tril(), LOWEST)},
        {"rope": attn8.Rope(*torch.ones(2, 200, 32) * 0.5**0.5)},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("tolerance", [0.06, 0.005])
def test_any_other_option_is_dense_within_the_tolerance(auto_engine, options, tolerance):
    call, _, _ = check(auto_engine, *inputs(200, 200, 32), tolerance, **options)
    assert call.density == 1.0


def test_a_mask_that_only_resembles_padding_is_honoured(kernel):
    q, k, v = clustered(QUERIES, KEYS, heads=1)
    mask = CAUSAL.clone()
    mask[700, 3:600] = False
    _, out, want = check(kernel, q, k, v, attn_mask=mask)
    assert head_error(out[:, :, 700:701], want[:, :, 700:701]) < 0.05


def test_a_nan_shows_only_where_it_is_seen(auto_engine):
    q, k, v = inputs(100, 100)
    v[:, 0, 90] = torch.nan
    out = auto_engine(q, k, v, is_causal=True, tolerance=0.05)
    assert out.isnan().any(-1).sum(-1).tolist() == [[10, 0]]

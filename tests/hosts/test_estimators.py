import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone

import attn8
import tabular
from models import needs_tuned_kernel

TRAIN, TEST = tabular.table(300, 4), tabular.table(40, 4, seed=1)[0]
FORCED = {"backend": "cpu", "precision": "int16"}


@pytest.fixture(params=tabular.BUILDERS)
def library(request):
    return request.param


@pytest.fixture
def build(library, tmp_path):
    # Left to itself, TabPFN takes bfloat16 on some CPUs.
    options = {"inference_precision": torch.float32} if library == "tabpfn" else {}
    return functools.partial(tabular.BUILDERS[library], tmp_path, tabular.TINY[library], **options)


def predicted(estimator):
    """The probabilities, and how many calls reached the kernel."""
    with attn8.record() as calls:
        return estimator.predict_proba(TEST), sum(call.backend == "cpu" for call in calls)


def assert_accelerated(estimator, want):
    got, calls = predicted(estimator)
    assert calls >= 2
    assert 0 < np.abs(got - want).max() < 2e-3


def test_apply_holds_before_and_after_any_fit_until_remove(build):
    estimator = build()
    kind, want = type(estimator), build().fit(*TRAIN).predict_proba(TEST)
    assert attn8.apply(estimator, **FORCED) is estimator
    assert attn8.stats(estimator).low_precision == 0
    for _ in range(2):
        assert_accelerated(estimator.fit(*TRAIN), want)
        assert attn8.stats(estimator).low_precision >= 2
    assert type(attn8.remove(estimator)) is kind
    for plain in (estimator, copy.copy(estimator).fit(*TRAIN)):
        got, calls = predicted(plain)
        assert calls == 0
        assert np.array_equal(got, want)
    assert_accelerated(attn8.apply(estimator, **FORCED), want)


def test_copies_clones_and_pickles_stay_applied(build):
    want = build().fit(*TRAIN).predict_proba(TEST)
    estimator = attn8.apply(build(), **FORCED)
    for twin in (clone(estimator), copy.copy(estimator), pickle.loads(pickle.dumps(estimator))):
        assert_accelerated(twin.fit(*TRAIN), want)
    assert not hasattr(estimator, "classes_")
    assert_accelerated(pickle.loads(pickle.dumps(twin)), want)
    assert repr(estimator) == repr(build())


@needs_tuned_kernel
@pytest.mark.filterwarnings("error:attn8")
def test_the_default_path_reaches_the_kernel(build):
    estimator = build().fit(*tabular.table(2500, 4))
    want = estimator.predict_proba(TEST)
    got, calls = predicted(attn8.apply(estimator))
    assert calls >= 2
    assert np.abs(got - want).max() < 0.01


def test_a_bad_option_leaves_the_estimator_as_it_was(build):
    estimator = build().fit(*TRAIN)
    with pytest.raises(ValueError, match="matches no module"):
        attn8.apply(estimator, skip="nothing", **FORCED)
    assert type(estimator) is type(build())
    assert predicted(estimator)[1] == 0


def test_check_may_fit_again_and_leaves_the_estimator_plain(build):
    estimator = build()
    result = attn8.check(estimator, lambda x: x.fit(*TRAIN).predict_proba(TEST), **FORCED)
    assert 0 < result.drift < 2e-3
    assert type(estimator) is type(build())
    assert predicted(estimator)[1] == 0


@pytest.mark.parametrize("library", ["tabicl"])
def test_a_network_that_is_restored_from_stored_weights_is_patched(build, tmp_path):
    estimator = attn8.apply(build(), **FORCED).fit(*TRAIN)
    estimator.save(tmp_path / "stored", save_model_weights=True)
    want = build().fit(*TRAIN).predict_proba(TEST)
    assert_accelerated(type(estimator).load(tmp_path / "stored"), want)


@pytest.mark.parametrize("library", ["tabpfn"])
@pytest.mark.parametrize("is_fitted", [False, True])
def test_estimators_that_share_a_network_stay_plain(build, monkeypatch, is_fitted):
    monkeypatch.setenv("TABPFN_MODEL_CACHE_SIZE", "1")
    plain = build().fit(*TRAIN)
    want = plain.predict_proba(TEST)
    applied = attn8.apply(build().fit(*TRAIN) if is_fitted else build(), **FORCED)
    assert_accelerated(applied if is_fitted else applied.fit(*TRAIN), want)
    assert predicted(plain)[1] == 0


@pytest.mark.parametrize("library", ["tabpfn"])
def test_calls_on_tabpfns_8_bit_cache_reach_the_kernel(build):
    options = {"fit_mode": "fit_with_cache", "kv_cache_precision": "int8"}
    estimator = build(**options).fit(*TRAIN)
    want = estimator.predict_proba(TEST)
    assert_accelerated(attn8.apply(estimator, **FORCED), want)


@pytest.mark.parametrize("library", ["tabpfn"])
def test_under_tabpfns_autocast_the_error_is_that_of_bfloat16(build):
    want = build().fit(*TRAIN).predict_proba(TEST)
    estimator = build().fit(*TRAIN)
    estimator.use_autocast_, estimator.forced_inference_dtype_ = True, None
    rounding = np.abs(estimator.predict_proba(TEST) - want).max()
    got, calls = predicted(attn8.apply(estimator, **FORCED))
    assert calls >= 2
    assert 1e-4 < np.abs(got - want).max() < 2 * rounding


@pytest.mark.parametrize("library", ["tabpfn"])
def test_a_call_that_no_kernel_takes_is_tabpfns_and_counted_once(build):
    estimator = build(inference_precision=torch.float64).fit(*TRAIN)
    want = estimator.predict_proba(TEST)
    with pytest.warns(UserWarning, match="float64"):
        assert np.array_equal(attn8.apply(estimator).predict_proba(TEST), want)
    forced = attn8.apply(build(), **FORCED).fit(*TRAIN)
    assert attn8.stats(estimator).exact == predicted(forced)[1]

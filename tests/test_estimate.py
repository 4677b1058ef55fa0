"""Batches, pairs of trials, masks and error bands."""

import dataclasses
import itertools

import jax
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import slow

import bvdjax
from bvdjax import Readout, decompose
from bvdjax.estimators.estimate import Estimate
from bvdjax.estimators.terms import TERMS

SHAPE = (3, 4, 6, 3)


def assert_same(a, b, rtol=1e-10):
    for name in TERMS:
        np.testing.assert_allclose(getattr(a, name), getattr(b, name), rtol, 1e-12, err_msg=name)


def assert_identities(t):
    np.testing.assert_allclose(t.bias + t.variance - t.diversity, t.risk, 1e-9)
    np.testing.assert_allclose(t.ensemble_bias + t.ensemble_variance, t.risk, 1e-9)
    np.testing.assert_allclose(t.bias - t.diversity, t.residual, 1e-9, 1e-12)
    np.testing.assert_allclose(t.bias - t.ensemble_bias, t.disparity, 1e-9, 1e-12)


@settings(max_examples=10)
@given(cuts=st.lists(st.integers(1, 11), max_size=4, unique=True), seed=st.integers(0, 2**31))
def test_batches_of_any_sizes_give_the_whole(cuts, seed):
    rng = np.random.default_rng(seed)
    z, y = rng.normal(size=(3, 4, 12, 3)), rng.integers(3, size=12)
    weights = rng.random(12) * (np.arange(12) % 5 > 1)
    estimate = Estimate("cross_entropy", per_example=True)
    for a, b in itertools.pairwise([0, *sorted(cuts), 12]):
        estimate.add(z[:, :, a:b], y[a:b], weights=weights[a:b])
    whole = decompose(z, y, "cross_entropy", example_weights=weights, per_example=True)
    assert_same(estimate.result(), whole)
    assert_same(estimate.result().standard_error, whole.standard_error)


def test_batches_that_do_not_fit_are_refused(rng):
    estimate, z, y = Estimate("squared_error"), rng.normal(size=(3, 4, 6)), np.zeros(6)
    estimate.add(z, y, weights=y)
    with pytest.raises(ValueError, match="No example has a weight"):
        estimate.result()
    with pytest.raises(ValueError, match="whole rows of 4 tokens"):
        estimate.add(z, y, tokens=4)
    estimate.add(z, y)
    with pytest.raises(ValueError, match="same members in every batch"):
        estimate.add(z[:, :2], y)


@pytest.mark.parametrize("trials", [slow(2), slow(3), 5])
def test_squared_variances_within_pairs(rng, trials):
    z, y = rng.normal(size=(trials, 4, 6, 3)), rng.normal(size=(6, 3))
    pairs = z[: trials // 2 * 2].reshape(-1, 2, 4, 6, 3)
    units, network = pairs.var(1, ddof=1).sum(-1), pairs.mean(2).var(1, ddof=1).sum(-1)
    each = decompose(z, y, "squared_error", pairs=True, per_example=True)
    np.testing.assert_allclose(each.variance, units.mean((0, 1)))
    np.testing.assert_allclose(each.ensemble_variance, network.mean(0))
    np.testing.assert_allclose(each.risk, ((z.mean(1) - y) ** 2).sum(-1).mean(0))
    assert_identities(each)
    assert_same(decompose(z, y, "squared_error", pairs=True, per_example=True, unbiased=True), each)
    assert np.isnan(each.standard_error.variance) == (trials < 4)
    assert each.standard_error.risk > 0


def test_cross_entropy_within_pairs_is_calibrated_on_all_trials(rng):
    z, y = 3 * rng.normal(size=SHAPE), rng.integers(3, size=6)
    result = decompose(z, y, "cross_entropy", pairs=True)
    for name in "variance", "ensemble_variance":
        of_all, *of_two = (
            oracle.per_example(z[list(trials)], y, "cross_entropy")[name].mean()
            for trials in [(0, 1, 2), (0, 1), (0, 2), (1, 2)]
        )
        gain = of_all * 3 / 2 * of_two[0] / np.mean(of_two) - of_all
        bias = oracle.per_example(z, y, "cross_entropy")[name.replace("variance", "bias")].mean()
        assert getattr(result, name) == pytest.approx(of_all + gain * bias / np.hypot(bias, gain))
    assert_identities(result)
    traced = jax.jit(lambda z: bvdjax.terms(z, y, "cross_entropy", pairs=True))(z)
    assert_same(traced, result, rtol=1e-4)
    members = decompose(z, y, "cross_entropy", pairs=True, per_member=True)
    for name in TERMS:
        assert getattr(members, name).mean() == pytest.approx(getattr(result, name))
    same = decompose(z[[0, 0, 0]], y, "cross_entropy", pairs=True)
    assert same.variance == pytest.approx(0, abs=1e-14)


def test_pairs_leave_a_cross_entropy_bias_above_zero(rng):
    """Each trial is confidently wrong on a few examples, and their centroid on none."""
    y, z = np.zeros(200, int), np.zeros((20, 1, 200, 3))
    z[..., 0] = np.where(rng.random((20, 1, 200)) < 0.05, -3, 6)
    result = decompose(z, y, "cross_entropy", pairs=True)
    assert 0 < result.ensemble_bias < 0.1 * result.ensemble_variance


def test_pairs_rescale_a_votes_disagreement_and_leave_its_effects(rng):
    z, y = rng.integers(3, size=(3, 1, 40)), rng.integers(3, size=40)
    paired, plain = (decompose(z, y, "zero_one", pairs=pairs) for pairs in (True, False))
    differ = [(a != b).mean() for a, b in itertools.combinations(z, 2)]
    assert paired.disagreement == pytest.approx(plain.disagreement * differ[0] / np.mean(differ))
    assert_same(dataclasses.replace(paired, disagreement=plain.disagreement), plain)


def test_what_pairs_leave_too_small_is_printed(rng):
    z, y = rng.normal(size=(20, 1, 6, 3)), rng.integers(3, size=6)
    assert "too small" in repr(decompose(z[:3].argmax(-1), y, "zero_one", pairs=True))
    assert "half too low" in repr(decompose(z[:3], y, "cross_entropy", pairs=True))
    assert repr(decompose(z, y, "cross_entropy", pairs=True)).endswith("- diversity.")


def test_one_trial_has_no_pair():
    with pytest.warns(match="one trial"):
        alone = decompose([[[1.0], [3.0]]], [0.0], "squared_error", pairs=True)
    assert (alone.risk, alone.variance, alone.pairs) == (4, 0, False)


@pytest.mark.slow
@pytest.mark.parametrize("dense", [False, True])
def test_a_masked_class_is_as_if_it_were_not_there(rng, dense):
    hidden, kernel, bias = (rng.normal(size=s) for s in [(3, 6, 4), (3, 4, 3), (3, 3)])
    bias[:, 2], y = -np.inf, rng.integers(2, size=6)

    def predictions(kernel, classes=3):
        z = Readout(hidden, kernel[..., :classes], bias[:, :classes])
        return z.subpredictors() if dense else z

    without = Readout(hidden, kernel[..., :2], bias[:, :2]).subpredictors()
    oracle.assert_terms(
        decompose(predictions(kernel), y, "cross_entropy"), without, y, "cross_entropy"
    )
    merged = decompose(predictions(kernel), y, "cross_entropy", groups=2)
    halves = without.reshape(3, 2, 2, 6, 2).mean(2)
    oracle.assert_terms(merged, halves, y, "cross_entropy")

    def objective(kernel, classes):
        return sum(jax.tree.leaves(bvdjax.terms(predictions(kernel, classes), y, "cross_entropy")))

    gradient = jax.jit(jax.grad(objective), static_argnums=1)
    np.testing.assert_allclose(gradient(kernel, 3), gradient(kernel, 2), 1e-3, 1e-4)
    with pytest.raises(ValueError, match="masks the target's class"):
        decompose(predictions(kernel), y + 1, "cross_entropy")


def test_a_class_may_be_masked_in_some_members_only(rng):
    z, y = rng.normal(size=SHAPE), np.zeros(6, int)
    masked = (rng.random(SHAPE) < 0.1) & (np.arange(3) > 0)
    result = decompose(np.where(masked, -np.inf, z), y, "cross_entropy")
    oracle.assert_terms(result, np.where(masked, -1e6, z), y, "cross_entropy")
    z[0, 0, 0] = -np.inf
    with pytest.raises(ValueError, match="or every class"):
        decompose(z, y, "cross_entropy")


@pytest.mark.parametrize("dense", [False, slow(True)])
def test_padding_may_hold_anything(rng, dense):
    hidden, kernel = rng.normal(size=(3, 6, 4)), rng.normal(size=(3, 4, 3))
    weights, y = np.array([0, 1, 1, 0, 1, 0]), np.array([-100, 0, 1, 7, 2, -1])
    hidden[:, weights == 0] = np.array([np.nan, np.inf, -1e30])[:, None]
    padded = Readout(hidden, kernel).subpredictors() if dense else Readout(hidden, kernel)
    real = Readout(hidden[:, weights > 0], kernel).subpredictors(), y[weights > 0], "cross_entropy"
    oracle.assert_terms(decompose(padded, y, "cross_entropy", example_weights=weights), *real)

    def objective(z, weights):
        terms = bvdjax.terms(z, y, "cross_entropy", example_weights=weights)
        return terms.risk + bvdjax.diversity(
            z, loss="cross_entropy", example_weights=weights
        ), terms

    gradient, terms = jax.jit(jax.grad(objective, has_aux=True))(padded, weights)
    oracle.assert_terms(terms, *real, rtol=1e-4)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert not np.any(gradient[:, :, weights == 0] if dense else gradient.hidden[:, weights == 0])


def test_padding_among_votes_and_sources():
    z, weights = np.array([[[1, np.nan]], [[3, np.nan]]]), [1, 0]
    assert decompose(z, [1, np.nan], "zero_one", example_weights=weights).risk == 0.5
    split = bvdjax.split_by_source(
        z[:, 0], [0, np.nan], loss="squared_error", sources=["data"], example_weights=weights
    )
    assert (split.bias, split.variances) == (4, {"data": 1})


def coverage(results, name, truth=None):
    """How often 1.96 standard errors cover the mean, and their usual size over the true error's."""
    values = np.array([getattr(result, name) for result in results])
    errors = np.array([getattr(result.standard_error, name) for result in results])
    truth = values.mean() if truth is None else truth
    return np.mean(abs(values - truth) < 1.96 * errors), np.median(errors) / values.std()


@pytest.mark.parametrize("pairs", [slow(False), True])
@pytest.mark.parametrize("shared", [slow(0.1), 2.0])  # examples, or trials, dominate the error
def test_standard_errors_cover(rng, pairs, shared):
    def draw():
        common = shared * rng.normal(size=(30, 3, 1)) + 0.5 * rng.normal(size=(30, 3, 60))
        if pairs:  # the two halves of one pool err in opposite ways
            common[1::2] = 0.6 * common[1::2] - 0.8 * common[::2]
        z = rng.normal(size=(1, 3, 60)) + common
        return decompose(z, rng.normal(size=60), "squared_error", pairs=pairs)

    results = [draw() for _ in range(200)]
    for name in set(TERMS) - {"noise"}:
        covered, width = coverage(results, name)
        assert covered > 0.89, name
        assert 0.85 < width < 1.6, name


@pytest.mark.slow
def test_bands_cover_a_skewed_loss(rng):
    errors = [rng.lognormal(0, 0.8, size=300) for _ in range(400)]
    results = [decompose(np.zeros((3, 1, 300)), y, "squared_error") for y in errors]
    risk = np.exp(2 * 0.8**2)
    plain = np.mean([abs((y**2).mean() - risk) < 1.96 * (y**2).std() / 300**0.5 for y in errors])
    assert plain < 0.9
    assert coverage(results, "risk", risk)[0] > 0.93
    intervals = [result.interval() for result in results]
    assert np.mean([low.risk < risk < high.risk for low, high in intervals]) > 0.93
    (low, high), result = intervals[0], results[0]
    assert high.risk - result.risk == pytest.approx(1.96 * result.standard_error.risk, rel=1e-4)
    assert result.risk - low.risk < high.risk - result.risk


def test_a_rows_tokens_count_as_one_sample(rng):
    z, y = rng.normal(size=(3, 4, 6)), rng.normal(size=6)
    copies = decompose(z.repeat(5, 2), y.repeat(5), "squared_error", tokens=5)
    assert_same(copies.standard_error, decompose(z, y, "squared_error").standard_error)


def test_a_warning_points_at_the_users_own_line(rng):
    with pytest.warns(UserWarning, match="one trial") as caught:
        decompose(rng.normal(size=(1, 4, 6)), np.zeros(6), "squared_error")
    assert [warning.filename for warning in caught] == [__file__]

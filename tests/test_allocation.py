import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import bvdjax
from bvdjax.estimators import allocation
from bvdjax.estimators.losses import get_loss


@pytest.fixture
def planted(rng):
    """Near copies of one network, in order and scrambled, and the scrambled incoming weights."""
    incoming = rng.normal(size=(5, 8)) + 0.02 * rng.normal(size=(4, 5, 8))
    kernel = rng.normal(size=(8, 3)) + 0.02 * rng.normal(size=(4, 8, 3))
    hidden = np.maximum(rng.normal(size=(40, 5)) @ incoming, 0)
    order = np.array([np.arange(8), *(rng.permutation(8) for _ in range(3))])[:, None]
    scrambled = bvdjax.Readout(
        np.take_along_axis(hidden, order, 2), np.take_along_axis(kernel, order.swapaxes(1, 2), 1)
    )
    return bvdjax.Readout(hidden, kernel), scrambled, np.take_along_axis(incoming, order, 2)


@pytest.mark.parametrize("by", ["correlation", "loss", "weights", "first_layer"])
@pytest.mark.parametrize("prototype", ["first", "mean"])
@pytest.mark.parametrize("method", ["greedy", "optimal"])
def test_a_planted_permutation_is_recovered(planted, by, prototype, method):
    ordered, scrambled, incoming = planted
    found = bvdjax.allocate(
        scrambled,
        by=by,
        prototype=prototype,
        method=method,
        loss="cross_entropy",
        incoming=incoming,
    )
    np.testing.assert_array_equal(found.kernel, ordered.kernel)
    np.testing.assert_array_equal(found.hidden, ordered.hidden)


def test_shuffling_moves_variance_but_not_diversity(planted):
    readouts = planted[0], bvdjax.allocate(planted[0], by="shuffle")
    a, b = (bvdjax.decompose(r, np.arange(40) % 3, "cross_entropy") for r in readouts)
    assert (b.risk, b.diversity) == pytest.approx((a.risk, a.diversity), rel=1e-12)
    assert b.variance > 10 * a.variance


def test_similarity_by_loss_is_minus_the_divergence(rng):
    a, b = rng.normal(size=(2, 3, 4, 5))
    p, q = log_softmax(a, 0)[:, :, None], log_softmax(b, 0)[:, None]
    found = allocation._similarity(a, b, get_loss("cross_entropy"), False)
    np.testing.assert_allclose(-found, (np.exp(p) * (p - q)).sum((0, 3)), rtol=1e-4)


@given(seed=st.integers(0, 2**31), count=st.integers(1, 12))
def test_greedy_takes_the_best_remaining_pair(seed, count):
    similarity = np.random.default_rng(seed).normal(size=(count, count))
    left, expected = similarity.copy(), np.empty(count, int)
    for _ in range(count):
        row, column = np.unravel_index(left.argmax(), left.shape)
        expected[row], left[row], left[:, column] = column, -np.inf, -np.inf
    np.testing.assert_array_equal(allocation._greedy(similarity), expected)
    assert sorted(allocation._greedy(similarity.round())) == list(range(count))  # with ties

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import bvdjax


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
    matched = bvdjax.allocate(
        scrambled,
        by=by,
        prototype=prototype,
        method=method,
        loss="cross_entropy",
        incoming=incoming,
    )
    np.testing.assert_array_equal(matched.kernel, ordered.kernel)
    np.testing.assert_array_equal(matched.hidden, ordered.hidden)


def test_shuffling_moves_variance_but_not_diversity(planted):
    readouts = planted[0], bvdjax.allocate(planted[0], by="shuffle")
    a, b = (bvdjax.decompose(r, np.arange(40) % 3, "cross_entropy") for r in readouts)
    assert (b.risk, b.diversity) == pytest.approx((a.risk, a.diversity), rel=1e-12)
    assert b.variance > 10 * a.variance


def best_pairs_first(similarity):
    left, order = similarity.copy(), np.empty(len(similarity), int)
    for _ in order:
        row, column = np.unravel_index(left.argmax(), left.shape)
        order[row], left[row], left[:, column] = column, -np.inf, -np.inf
    return order


@given(seed=st.integers(0, 2**31))
def test_matching_by_loss_takes_the_least_remaining_divergence(seed):
    rng = np.random.default_rng(seed)
    bias = np.array([[0, 1, 2, -np.inf]] * 2)
    readout = bvdjax.Readout(rng.normal(size=(2, 5, 9)), rng.normal(size=(2, 9, 4)) / 9, bias)
    a, b = log_softmax(readout.subpredictors()[..., :3], -1)
    divergence = (np.exp(a[:, None]) * (a[:, None] - b)).sum((2, 3))
    matched = bvdjax.allocate(readout, by="loss", loss="cross_entropy")
    np.testing.assert_array_equal(
        matched.kernel[1], readout.kernel[1, best_pairs_first(-divergence)]
    )


@given(seed=st.integers(0, 2**31))
def test_units_that_tie_are_each_placed_once(seed):
    incoming = np.random.default_rng(seed).integers(2, size=(2, 2, 9)).astype(float)
    readout = bvdjax.Readout(np.ones((2, 1, 9)), np.tile(np.arange(9.0)[:, None], (2, 1, 1)))
    matched = bvdjax.allocate(readout, by="first_layer", incoming=incoming)
    assert sorted(matched.kernel[1, :, 0]) == list(range(9))

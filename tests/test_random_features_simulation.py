"""Fits at finite size, against direct solves and against the limit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from threadpoolctl import threadpool_limits

from bvdjax.estimators.decompose import decompose
from bvdjax.random_features import Errors, coefficients, draw_readout, limit, simulate
from bvdjax.random_features.model import InputSource, fit

TINY = {"inputs": 8, "repeats": 2}
sizes = st.integers(1, 12)


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    with threadpool_limits(1, "blas"):  # more only spin when tests run side by side
        yield


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(sizes, sizes, sizes, st.lists(st.sampled_from([0, 1e-3, 2.0]), min_size=1, max_size=2))
def test_fit_is_least_squares_of_least_norm_at_any_rank(samples, width, rank, penalties):
    rng = np.random.default_rng([samples, width, rank])
    z = rng.normal(size=(samples, rank)) @ rng.normal(size=(rank, width))
    y = rng.normal(size=(samples, 2))
    ours = fit(z, y, np.array(penalties, float), np.full(len(penalties), np.inf))
    for penalty, weights in zip(penalties, ours):
        rows = np.vstack([z, np.sqrt(samples * penalty) * np.eye(width)])
        expected = np.linalg.lstsq(rows, np.vstack([y, np.zeros((width, 2))]), rcond=1e-10)[0]
        assert_allclose(weights, expected, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(("shape", "penalty"), [((9, 5), 0.0), ((5, 9), 0.0), ((5, 9), 0.3)])
def test_fit_at_finite_time_is_gradient_flow(shape, penalty):
    rng = np.random.default_rng(0)
    z, y, times = rng.normal(size=shape), rng.normal(size=shape[0]), np.array([0.1, 1, 10])

    def velocity(_, a):
        return z.T @ (y - z @ a) / len(z) - penalty * a

    path = solve_ivp(velocity, (0, 10), np.zeros(shape[1]), t_eval=times, rtol=1e-10, atol=1e-12)
    assert_allclose(fit(z, y[:, None], np.full(3, penalty), times)[..., 0], path.y.T, atol=1e-8)


@pytest.mark.parametrize(
    ("activation", "psi1", "psi2", "ridge", "surrogate"),
    [
        ("relu", 0.5, 2, 1e-3, False),
        ("relu", 2, 2, 1e-2, False),
        ("tanh", 4, 1, 1e-3, False),
        ("linear", 3, 0.6, 0, False),
        ("abs", 3, 1, 1e-3, True),
        ("relu", 3, 1.5, 1e-3, True),
    ],
)
def test_simulation_meets_the_limit(activation, psi1, psi2, ridge, surrogate):
    setting = (activation, psi1, psi2, ridge, 2.0, 0.5, [1, 2, np.inf])
    mean, error = map(
        Errors.by_name, simulate(*setting, inputs=80, repeats=10, surrogate=surrogate)
    )
    for name, exact in limit(*setting).by_name().items():
        # The finite-size gap falls as 1/D: at D = 200 it is at most 5.5%, or 0.011 if small.
        gap = np.maximum(0.08 * exact, 0.02)
        assert (abs(mean[name] - exact) < gap + 3 * error[name]).all(), name
    assert (error["test_error"] < 0.1 * mean["test_error"]).all()  # or the above is empty


def test_standard_errors_match_the_scatter_between_seeds():
    runs = [simulate(ridge=0.1, inputs=8, repeats=4, seed=seed) for seed in range(30)]
    means, errors = np.transpose([(a.test_error, b.test_error) for a, b in runs])
    assert_allclose(np.mean(errors**2) ** 0.5, means.std(ddof=1), rtol=0.35)


def test_a_setting_does_not_depend_on_its_neighbours():
    together = simulate("tanh", [[1], [2]], 3, [0.1, np.inf], noise=[[[0]], [[2]]], **TINY).mean
    alone = simulate("tanh", 2, 3, 0.1, noise=2, **TINY).mean
    for name, value in alone.by_name().items():
        assert_allclose(together.by_name()[name][1, 1, 0], value, rtol=1e-9, err_msg=name)
    assert_allclose(together.objective[..., 1], together.train_error[..., 1])


def test_the_nonlinear_peak_forms_late():
    ours = simulate("tanh", 5, [[1], [5]], 0, noise=5, time=[30, 1e5], inputs=30, repeats=3)
    (linear_early, linear_late), (nonlinear_early, nonlinear_late) = ours.mean.test_error
    assert linear_late < 2 * linear_early
    assert nonlinear_late > 20 * nonlinear_early


def test_real_inputs_are_standardised_and_held_out():
    rng = np.random.default_rng(0)
    images = rng.normal(5, rng.uniform(0.1, 9, (6, 6)), (3000, 6, 6))
    images[:, 0, 0] = 0.1
    source = InputSource(images)
    sets, test = source.draw(rng, 2, 2000, 1000)
    assert len(np.unique(np.concatenate([sets[1], test]), axis=0)) == 3000
    assert_allclose(np.mean(test**2, axis=1), 1)
    assert not test[:, 0].any()
    ours = simulate("tanh", 4, 2, 0.01, inputs=images).mean
    assert_allclose(ours.test_error, limit("tanh", 4, 2, 0.01).test_error, rtol=0.15)


def test_the_readout_joins_the_two_decompositions():
    psi1, ridge, dimension = 3, 0.01, 100
    exact = limit("tanh", psi1, 1.5, ridge, 2, 0.5)
    readout, targets = draw_readout("tanh", psi1, 1.5, ridge, 2, 0.5, inputs=dimension, trials=20)
    ours = decompose(readout, targets, loss="squared_error", unbiased=True)
    assert_allclose(ours.risk, exact.test_error, rtol=0.15)
    # With the features held fixed, their own variance counts as bias.
    assert_allclose(ours.ensemble_bias, exact.bias + exact.variances["init"], atol=0.05)
    norm = (exact.objective - exact.train_error) / (psi1 * ridge)
    assert_allclose(ours.diversity, psi1 * dimension * coefficients("tanh").eta * norm, rtol=0.15)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"grid": (2, 2)}, "grid is"),
        ({"grid": (1, 2, 2)}, r"grid\[0\] is 1"),
        ({"repeats": 1}, "repeats is 1"),
        ({"time": 0}, "time holds 0"),
        ({"inputs": 2.5}, "the dimension"),
        ({"inputs": np.ones(5)}, "has shape"),
        ({"inputs": np.eye(5)}, "5 rows, too few"),
        ({"inputs": np.full((5, 2), np.nan)}, "holds nan"),
        ({"psi2": 1e-3}, "rounds to nothing"),
    ],
)
def test_bad_arguments(bad, message):
    with pytest.raises(ValueError, match=message):
        simulate(**bad)
    with pytest.raises(ValueError, match="one number"):
        draw_readout(psi1=[1, 2])

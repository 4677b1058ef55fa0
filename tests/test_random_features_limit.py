"""The limit, against stored values, many-digit arithmetic and its own laws."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import norm

from bvdjax.random_features import best_ridge, coefficients, limit

POINTS = json.loads((Path(__file__).parent / "reference/random_features.json").read_text())[
    "points"
]
ANOVA = {
    "anova_I": "init",
    "anova_X": "sampling",
    "anova_IX": "init*sampling",
    "anova_Xe": "sampling*noise",
    "anova_IXe": "init*sampling*noise",
}
quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)
activations = st.sampled_from(["linear", "tanh", "relu", "abs"])
ratios = st.sampled_from([0.5, 1.0, 2.0]) | st.floats(-2, 4).map(lambda power: 10**power)
ridges = st.floats(-16, 3).map(lambda power: 10**power)


@pytest.mark.parametrize("point", POINTS)
def test_reference_values(point):
    given = point["inputs"]
    names = "activation", "psi1", "psi2", "ridge", "F2", "noise_var"
    one, some, endless = (
        limit(*map(given.get, names), members=members) for members in (1, given["K"], np.inf)
    )
    ours = one._asdict() | {key: one.variances[name] for key, name in ANOVA.items()}
    ours |= {
        "test_error_K": some.test_error,
        "train_error_K": some.train_error,
        "test_error_Kinf": endless.test_error,
    }
    for name, value in point["analytic"].items():
        assert_allclose(ours[name], value, rtol=1e-6, atol=1e-14, err_msg=name)


def many_digits(sigma, psi1, psi2, ridge):
    """Test error, training error and var_init at unit signal and noise, the direct way."""
    with mpmath.workdps(90):
        zeta, nu, psi1, psi2, ridge = map(mpmath.mpf, (sigma.zeta, sigma.nu, psi1, psi2, ridge))
        low, high = mpmath.mpf(0), 1 / ridge
        for _ in range(280):
            u = (low + high) / 2
            m = zeta * u / (1 + zeta * u)
            p, n = psi1 - m - nu * u, psi2 - m - nu * u
            low, high = (u, high) if min(p, n) > 0 and p * n > psi1 * psi2 * ridge * u else (low, u)
        g = m * (1 - m) + nu * u
        delta = p * n + g * (p + n)
        noiseless = (1 - m) ** 2 * (psi1 + zeta * nu * u**2) * psi2 / delta
        test = noiseless + (m**2 * (p + g) + g**2) / delta
        var_init = noiseless - (1 - m) ** 2 * psi2 / (n + g)
        return [float(value) for value in (test, (n / psi2) ** 2 * (test + 1), var_init)]


@quick
@given(activations, ratios, ratios, ridges)
def test_float64_keeps_its_digits_on_and_off_the_peaks(activation, psi1, psi2, ridge):
    ours = limit(activation, psi1, psi2, ridge, signal=1, noise=1)
    exact = many_digits(coefficients(activation), psi1, psi2, ridge)
    assert_allclose([ours.test_error, ours.train_error, ours.var_init], exact, rtol=1e-10)


@quick
@given(activations, ratios, ratios, st.just(0.0) | ridges, st.sampled_from([1, 3, np.inf]))
def test_both_splits_are_positive_and_add_up(activation, psi1, psi2, ridge, members):
    terms = limit(activation, psi1, psi2, ridge, members=members)
    assert all(value >= 0 for value in [*terms[:-1], *terms.variances.values()])
    assert_allclose(terms.bias + sum(terms.variances.values()), terms.test_error)
    assert terms.test_error <= limit(activation, psi1, psi2, ridge).test_error


@pytest.mark.parametrize(
    ("activation", "psi1", "psi2", "noise", "members", "expected"),
    [
        ("relu", 1, 1, 0, 1, np.inf),
        ("tanh", 30, 30, 1, 10, np.inf),
        ("relu", 1, 1, 1, np.inf, 0.72703),
        ("abs", 2, 2, 1, np.inf, 1),
        ("linear", 0.5, 0.5, 0, 1, np.inf),
        ("linear", 3, 1, 1, np.inf, np.inf),
        ("linear", 3, 1, 0, 1, 0),
        ("linear", 3, 3, 1, 1, 1 / (3 - 1)),  # least squares
        ("linear", 1, 3, 1, 1, 1 / (3 - 1)),
    ],
)
def test_zero_ridge(activation, psi1, psi2, noise, members, expected):
    terms = limit(activation, psi1, psi2, ridge=0, noise=noise, members=members)
    assert_allclose(terms.test_error, expected, atol=1e-5)
    assert np.isfinite([terms.bias, terms.var_sampling, terms.train_error]).all()


def test_only_variances_that_involve_the_features_change_beyond_the_peak():
    terms = limit("relu", [1.0, 1.5, 1e3], 1, ridge=0, noise=1)
    assert_allclose(terms.bias, 0.20062, atol=1e-5)
    assert_allclose(terms.var_sampling, 0.08796, atol=1e-5)
    assert_allclose(limit("relu", 1e9, 1, 0, noise=1).test_error, 0.72703, atol=1e-5)


def test_the_peak_grows_as_the_inverse_root_of_the_ridge():
    low, high = limit("tanh", 3, 3, ridge=[1e-16, 1e-18]).test_error
    assert_allclose(high / low, 10, rtol=1e-4)


def test_every_argument_broadcasts():
    grid = np.ix_([0.5, 2], [1, 3], [0, 0.1], [0, 2], [0, 1], [1, np.inf])
    terms = limit("tanh", *grid)
    assert {value.shape for value in [*terms[:-1], *terms.variances.values()]} == {(2,) * 6}
    assert_allclose(terms.test_error[1, 0, 1, 1, 1, 0], limit("tanh", 2, 1, 0.1, 2, 1).test_error)


@settings(quick, max_examples=15)
@given(activations, ratios, ratios, st.sampled_from([0, 0.1, 5]), st.sampled_from([1, 4, np.inf]))
def test_no_ridge_beats_the_best(activation, psi1, psi2, noise, members):
    best = best_ridge(activation, psi1, psi2, noise=noise, members=members)
    tried = [best, 0, *np.logspace(-9, 5, 300)]
    errors = limit(activation, psi1, psi2, tried, noise=noise, members=members).test_error
    assert errors[0] <= errors.min() * (1 + 1e-9)


def test_best_ridge_where_it_is_known():
    # Endless linear features are plain ridge regression, whose best penalty is noise / signal.
    assert_allclose(best_ridge("linear", 1e9, [0.5, 4], noise=3), [3 / 0.5, 3 / 4], rtol=1e-5)
    assert best_ridge("abs") == np.inf
    assert best_ridge("linear", 3, 2, noise=0) == 0


@pytest.mark.parametrize(
    ("activation", "mean", "eta", "zeta"),
    [
        ("linear", 0, 1, 1),
        ("tanh", 0, 0.3942944904, 0.3668791644),
        ("abs", (2 / np.pi) ** 0.5, 1 - 2 / np.pi, 0),
        (jax.nn.relu, (2 * np.pi) ** -0.5, 0.5 - 0.5 / np.pi, 0.25),
        (np.sign, 0, 1, 2 / np.pi),
        (np.exp, np.e**0.5, np.e**2 - np.e, np.e),
    ],
)
def test_coefficients(activation, mean, eta, zeta):
    sigma = coefficients(activation)
    assert_allclose([sigma.mean, sigma.eta, sigma.zeta], [mean, eta, zeta], atol=1e-10)


def test_coefficients_of_a_kink_anywhere_and_of_an_affine_map():
    assert_allclose(coefficients(lambda t: np.maximum(t, 0.3)).zeta, norm.sf(0.3) ** 2, atol=1e-8)
    assert coefficients(lambda t: 7 - 0.3 * jax.numpy.asarray(t)).nu == 0


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"activation": "rleu"}, "Did you mean 'relu'"),
        ({"activation": np.ones_like}, "constant"),
        ({"activation": np.sum}, "each element"),
        ({"activation": lambda t: np.where(t > 0, t, np.nan)}, "not finite"),
        ({"psi1": [1, 0]}, "psi1 holds 0"),
        ({"psi2": np.inf}, "psi2 holds inf"),
        ({"ridge": np.nan}, "ridge holds nan"),
        ({"noise": -1}, "noise holds -1"),
        ({"signal": "1"}, "signal holds"),
        ({"members": 1.5}, "whole number"),
        ({"psi1": [1, 2], "psi2": [1, 2, 3]}, "do not broadcast"),
    ],
)
def test_bad_arguments(bad, message):
    with pytest.raises(ValueError, match=message):
        limit(**bad)


def test_the_limit_does_not_import_jax():
    code = "import sys, bvdjax.random_features as rf; rf.limit(); sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])

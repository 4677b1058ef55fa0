"""The limiting spectrum, against known edges and moments and against sampled matrices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

from bvdjax.random_features import eigenvalues, spectrum

ratios = st.sampled_from([0.1, 0.5, 1.0, 1.3, 2.0, 10.0, 80.0])


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    with threadpool_limits(1, "blas"):  # more only spin when tests run side by side
        yield


def discretised(law, nodes=100):
    """Points and masses of the density, crowded towards each band's edges."""
    angle = np.pi / 2 * (np.arange(nodes) + 0.5) / nodes
    low, high = law.bands.T[:, :, None]
    x = low + (high - low) * np.sin(angle) ** 4
    step = (high - low) * 4 * np.sin(angle) ** 3 * np.cos(angle) * np.pi / 2 / nodes
    return x.ravel(), (law.density(x) * step).ravel()


@pytest.mark.parametrize(
    ("activation", "gaps"),
    [
        ("linear", [1.59469, 0, 0.737143, 2.40245, 3.375, 3.98059]),
        ("tanh", [1.07446, 0.205884, 0.0543978, 0.00547187, 0, 0.00253017]),
        ("relu", [1.92671, 0.609378, 0.175770, 0.0179995, 0, 0.00837049]),
        ("abs", [4.38081, 1.69896, 0.555196, 0.0623462, 0, 0.0311731]),
    ],
)
def test_the_gap_closes_at_n_equal_p_or_if_linear_at_n_equal_d(activation, gaps):
    ours = [spectrum(activation, 10, psi2).gap for psi2 in (0.5, 1, 2, 5, 10, 20)]
    assert_allclose(ours, gaps, rtol=1e-5)


def test_an_even_activation_gives_the_marchenko_pastur_law():
    law = spectrum("abs", 2, 8)
    eta, x = law.sigma.eta, np.array([-1, 0, 0.1, 0.3, 1, 2, 2.3])
    expected = np.sqrt(np.maximum((2.25 - x) * (x - 0.25), 0)) / (np.pi / 2 * np.maximum(x, 0.1))
    assert_allclose(law.bands, [[0.25 * eta, 2.25 * eta]])
    assert_allclose(law.density(eta * x) * eta, expected)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["linear", "tanh", "relu", "abs"]), ratios, ratios)
def test_mass_and_moments(activation, psi1, psi2):
    law = spectrum(activation, psi1, psi2)
    x, mass = discretised(law)
    eta, zeta = law.sigma.eta, law.sigma.zeta
    expected = [1 - law.atom, eta, eta**2 * (1 + psi1 / psi2) + zeta**2 * psi1]
    assert_allclose([mass @ x**power for power in range(3)], expected, rtol=3e-3)


@pytest.mark.parametrize(
    ("activation", "psi2", "surrogate", "distance"),
    [
        ("linear", 2, False, 0.025),
        ("tanh", 3, False, 0.025),
        ("relu", 2, False, 0.04),
        ("abs", 2, True, 0.025),
    ],
)
def test_a_sampled_spectrum_follows_the_law(activation, psi2, surrogate, distance):
    law = spectrum(activation, 4, psi2)
    parts = eigenvalues(activation, 4, psi2, inputs=150, surrogate=surrogate)
    values = np.sort(np.concatenate(parts))
    assert (len(parts.linear), len(values)) == (150, round(600 * (1 - law.atom)))
    x, mass = discretised(law)
    sampled = np.searchsorted(values, x) / len(values)
    assert abs(sampled - (mass.cumsum() - mass / 2) / mass.sum()).max() < distance
    assert_allclose(parts.linear[-1], law.linear_gap, rtol=0.25)  # one eigenvalue: it scatters


def test_bad_arguments():
    with pytest.raises(ValueError, match="psi2 is 0"):
        spectrum("tanh", 1, 0)
    with pytest.raises(ValueError, match="x holds nan"):
        spectrum().density([np.nan])
    with pytest.raises(ValueError, match="rounds to nothing"):
        eigenvalues(psi1=0.001)

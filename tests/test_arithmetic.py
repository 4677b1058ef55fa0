import jax
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bvdjax.estimators.cpu import CpuFloat64

CPU_FLOAT64 = CpuFloat64()
EPS = np.finfo(float).eps


@pytest.fixture(autouse=True, scope="module")
def float64():
    with jax.enable_x64(True):
        yield


def relative_errors(values, function, x):
    with mpmath.workdps(40):
        return np.array([float(abs(a / function(b) - 1)) for a, b in zip(values.tolist(), x)])


@given(seed=st.integers(0, 2**31), scale=st.sampled_from([1e-300, 1e-9, 0.5, 5, 700]))
def test_exp_loses_no_more_than_rounding_its_argument_would(seed, scale):
    x = -scale * np.random.default_rng(seed).random(64)
    assert (relative_errors(CPU_FLOAT64.exp(x), mpmath.exp, x) < EPS * (2 - x)).all()


def test_the_ends_of_the_range():
    x = np.array([0, -710, -1e308, -np.inf, np.nan])
    np.testing.assert_array_equal(CPU_FLOAT64.exp(x), [1, 0, 0, 0, np.nan])


@pytest.mark.parametrize("length", [1, 2, 16, 17, 34, 50, 101, 1000])
def test_reductions_take_every_row_once(rng, length):
    x = rng.integers(-(2**40), 2**40, size=(length, 50)).astype(float)
    np.testing.assert_array_equal(CPU_FLOAT64.max(x), x.max(0))
    np.testing.assert_array_equal(CPU_FLOAT64.sum(x), x.sum(0))
    np.testing.assert_array_equal(CPU_FLOAT64.sum(x.T, axis=1), x.sum(0))

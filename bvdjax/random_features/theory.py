"""The exact errors as inputs D, features P and samples N grow at fixed P/D and N/D.

Everything follows from the one root u > 0 of `p n = psi1 psi2 ridge u`, where

    m = zeta u / (1 + zeta u)     the share of the teacher that the mean student recovers
    d = m + nu u                  the degrees of freedom that the fit uses, over D
    p = psi1 - d, n = psi2 - d    the features and samples left over, both positive

d lies between 0 and a ceiling, the smaller of psi1 and psi2 (and of 1, for a linear activation).
The solver's unknown is w, the logit of d as a share of that ceiling. Near a peak p and n are tiny,
and w gives them, and every term, without subtracting nearly equal numbers.
"""

import numpy as np
from numpy.typing import ArrayLike

from bvdjax.random_features.activations import Activation, Coefficients, coefficients
from bvdjax.random_features.terms import Errors, Response, as_arrays, combine

# w runs from -_END, which stands for an infinite ridge, to _END, which stands for none.
_END = 100.0


def limit(
    activation: Activation = "relu",
    psi1: ArrayLike = 2.0,
    psi2: ArrayLike = 1.0,
    ridge: ArrayLike = 1e-3,
    signal: ArrayLike = 1.0,
    noise: ArrayLike = 0.25,
    members: ArrayLike = 1,
) -> Errors:
    """The errors of ridge regression on random features, in the high-dimensional limit.

    A student `a . sigma(Theta x / sqrt(D))` with fixed Gaussian `Theta` minimises its mean squared
    residual plus `psi1 ridge |a|^2`, on labels from a linear teacher. Numbers broadcast, and
    results are float64. `ridge=0` is the limit of a vanishing ridge, and is `inf` on a peak.

    Args:
        activation: A name or a function; see `coefficients`.
        psi1: Features per input dimension, P/D.
        psi2: Samples per input dimension, N/D.
        ridge: The strength of the penalty, lambda.
        signal: The variance of the teacher's output.
        noise: The variance of the label noise.
        members: How many students are averaged, each with its own `Theta` and all with the same
            data. May be `inf`.

    Returns:
        The errors and their splits, each with the broadcast shape of the arguments.

    Example:
        Least squares with two samples per dimension has test error `noise / (2 - 1)`:

        >>> from bvdjax import random_features as rf
        >>> print(rf.limit("linear", psi1=3, psi2=2, ridge=0, noise=0.5).test_error.round(9))
        0.5
    """
    sigma = coefficients(activation)
    psi1, psi2, ridge, *levels = as_arrays(
        psi1=psi1, psi2=psi2, ridge=ridge, signal=signal, noise=noise, members=members
    )
    w = np.zeros(np.broadcast_shapes(psi1.shape, psi2.shape, ridge.shape))
    for step in _END / 2.0 ** np.arange(1, 60):  # bisection: the ridge falls as w rises
        w += np.where(_ridge_at(sigma, psi1, psi2, w) > ridge, step, -step)
    return combine(*_responses(sigma, psi1, psi2, w), *levels)


def best_ridge(
    activation: Activation = "relu",
    psi1: ArrayLike = 2.0,
    psi2: ArrayLike = 1.0,
    signal: ArrayLike = 1.0,
    noise: ArrayLike = 0.25,
    members: ArrayLike = 1,
) -> np.ndarray:
    """The ridge at which `limit` has its lowest test error.

    Args:
        activation: A name or a function; see `coefficients`.
        psi1: Features per input dimension, P/D.
        psi2: Samples per input dimension, N/D.
        signal: The variance of the teacher's output.
        noise: The variance of the label noise.
        members: How many students are averaged. May be `inf`.

    Returns:
        The ridge, with the broadcast shape of the arguments. It is 0 where no penalty helps, and
        `inf` where predicting zero is best.

    Example:
        Infinitely many linear features are ridge regression, best at `noise / (signal psi2)`:

        >>> from bvdjax import random_features as rf
        >>> print(rf.best_ridge("linear", psi1=1e9, psi2=4, noise=3).round(3))
        0.75
    """
    sigma = coefficients(activation)
    psi1, psi2, *levels = np.broadcast_arrays(
        *as_arrays(psi1=psi1, psi2=psi2, signal=signal, noise=noise, members=members)
    )

    def error(w: np.ndarray) -> np.ndarray:
        return combine(*_responses(sigma, psi1, psi2, w), *levels).test_error

    # Each w is the root for some ridge, so searching w needs no solver inside the search.
    # One coarse scan brackets the minimum, and ever finer ones close in on it.
    w = np.zeros(psi1.shape)
    finer = [np.linspace(-2, 2, 5) / 2**halvings for halvings in range(25)]
    for offsets in [np.linspace(-40, 40, 41), *finer]:
        w = w + offsets[np.argmin([error(w + offset) for offset in offsets], axis=0)]
    end_is_as_good = [error(np.array(end)) <= error(w) * (1 + 1e-12) for end in (-_END, _END)]
    return np.select(end_is_as_good, [np.inf, 0.0], _ridge_at(sigma, psi1, psi2, w))[()]


def _ridge_at(sigma: Coefficients, psi1: np.ndarray, psi2: np.ndarray, w: np.ndarray) -> np.ndarray:
    """The ridge for which `w` is the root."""
    u, p, n = _state(sigma, psi1, psi2, w)
    return p * n / (psi1 * psi2 * u)


def _state(
    sigma: Coefficients, psi1: np.ndarray, psi2: np.ndarray, w: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """u, p and n at `w`."""
    zeta, nu = sigma.zeta, sigma.nu
    ceiling = np.minimum(np.minimum(psi1, psi2), np.inf if nu else 1.0)
    odds = np.exp(w)
    headroom = ceiling / (1 + odds)  # the ceiling less d
    d = headroom * odds
    # u is the positive root of zeta nu u^2 + b u = d, in whichever form does not cancel.
    b = zeta * ((1 - ceiling) + headroom) + nu
    total = np.abs(b) + np.sqrt(b**2 + 4 * zeta * nu * d)
    u = np.where(b > 0, 2 * d / total, total / (2 * zeta * nu)) if zeta * nu else d / b
    return u, (psi1 - ceiling) + headroom, (psi2 - ceiling) + headroom


def _responses(
    sigma: Coefficients, psi1: np.ndarray, psi2: np.ndarray, w: np.ndarray
) -> tuple[Response, Response]:
    """The responses to a unit teacher and to unit noise, as sums of positive terms."""
    u, p, n = _state(sigma, psi1, psi2, w)
    missed = 1 / (1 + sigma.zeta * u)  # 1 - m
    m = sigma.zeta * u * missed
    g = m * missed + sigma.nu * u  # u times the derivative of d in u

    bias = missed**2
    init = (m**2 + sigma.zeta * sigma.nu * u**2) / (p + g)
    sampling = m**2 / (n + g)
    peak = psi2 * g**2 / ((p * n + g * (p + n)) * (n + g))
    interaction = bias * ((1 + init) * peak + init * sampling)

    def divergent(term: np.ndarray) -> np.ndarray:
        """Infinity where a term diverges, which at w = _END shows as a size near exp(_END)."""
        return np.where(term > np.exp(0.75 * _END), np.inf, term)

    unfitted = n / psi2  # the share of the samples left over
    zero = np.zeros_like(u)
    to_teacher = Response(
        mean=bias,
        init=bias * init,
        sampling=bias * sampling,
        interaction=divergent(interaction),
        train_shared=unfitted**2 * bias * (1 + sampling),
        train_init=unfitted**2 * (bias * init + interaction),
        objective=unfitted * missed,
    )
    to_noise = Response(
        mean=zero,
        init=zero,
        sampling=divergent(sampling),
        interaction=divergent(peak),
        train_shared=unfitted**2 * (1 + sampling),
        train_init=unfitted**2 * peak,
        objective=unfitted,
    )
    return to_teacher, to_noise

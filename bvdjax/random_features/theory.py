"""The exact errors as inputs D, features P and samples N grow at fixed P/D and N/D.

Everything follows from the one root u > 0 of `p n = psi1 psi2 ridge u`, where

    m = zeta u / (1 + zeta u)     the share of the teacher that the mean student recovers
    d = m + nu u                  the degrees of freedom that the fit uses, over D
    p = psi1 - d, n = psi2 - d    the features and samples left over, both positive

Near a peak p and n are tiny, so nothing here gets them, or any term, by subtraction.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bvdjax.random_features.activations import Activation, Coefficients, coefficients
from bvdjax.random_features.terms import Response, Terms, checked, combine

# The unknown is w, the logit of d as a share of its ceiling. Its ends stand for ridge inf and 0.
_END = 100.0


def limit(
    activation: Activation = "relu",
    psi1: ArrayLike = 2.0,
    psi2: ArrayLike = 1.0,
    ridge: ArrayLike = 1e-3,
    signal: ArrayLike = 1.0,
    noise: ArrayLike = 0.25,
    members: ArrayLike = 1,
) -> Terms:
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

    Example:
        Least squares with two samples per dimension has test error `noise / (2 - 1)`:

        >>> print(limit("linear", psi1=3, psi2=2, ridge=0, noise=0.5).test_error.round(9))
        0.5
    """
    sigma = coefficients(activation)
    psi1, psi2, ridge, *levels = checked(
        psi1=psi1, psi2=psi2, ridge=ridge, signal=signal, noise=noise, members=members
    )
    w = np.zeros(np.broadcast_shapes(psi1.shape, psi2.shape, ridge.shape))
    for step in _END / 2.0 ** np.arange(1, 60):
        u, p, n = _state(sigma, psi1, psi2, w)
        w += np.where(p * n / (psi1 * psi2 * u) > ridge, step, -step)
    return combine(*_responses(sigma, psi1, psi2, w), *levels)


def best_ridge(
    activation: Activation = "relu",
    psi1: ArrayLike = 2.0,
    psi2: ArrayLike = 1.0,
    signal: ArrayLike = 1.0,
    noise: ArrayLike = 0.25,
    members: ArrayLike = 1,
) -> Any:
    """The ridge at which `limit` has its lowest test error. The arguments are those of `limit`.

    It is 0 where no penalty helps, and `inf` where predicting zero is best.
    """
    sigma = coefficients(activation)
    psi1, psi2, *levels = np.broadcast_arrays(
        *checked(psi1=psi1, psi2=psi2, signal=signal, noise=noise, members=members)
    )

    def error(w: Any) -> np.ndarray:
        return combine(*_responses(sigma, psi1, psi2, w), *levels).test_error

    # Each w is the root for some ridge, so searching w needs no solver inside the search.
    w = np.zeros(psi1.shape)
    for reach, points in [(40.0, 41), *((2 / 2**halvings, 5) for halvings in range(25))]:
        offsets = np.linspace(-reach, reach, points)
        w = w + offsets[np.argmin([error(w + offset) for offset in offsets], axis=0)]
    u, p, n = _state(sigma, psi1, psi2, w)
    ties = [error(end) <= error(w) * (1 + 1e-12) for end in (-_END, _END)]
    return np.select(ties, [np.inf, 0.0], p * n / (psi1 * psi2 * u))[()]


def _state(sigma: Coefficients, psi1: Any, psi2: Any, w: Any) -> tuple[Any, Any, Any]:
    """u, p and n at `w`."""
    zeta, nu = sigma.zeta, sigma.nu
    ceiling = np.minimum(np.minimum(psi1, psi2), np.inf if nu else 1.0)
    odds = np.exp(w)
    spare = ceiling / (1 + odds)
    d = spare * odds
    # u is the positive root of zeta nu u^2 + b u = d, in whichever form does not cancel.
    b = zeta * ((1 - ceiling) + spare) + nu
    total = np.abs(b) + np.sqrt(b**2 + 4 * zeta * nu * d)
    u = np.where(b > 0, 2 * d / total, total / (2 * zeta * nu)) if zeta * nu else d / b
    return u, (psi1 - ceiling) + spare, (psi2 - ceiling) + spare


def _responses(sigma: Coefficients, psi1: Any, psi2: Any, w: Any) -> tuple[Response, Response]:
    """The responses to a unit teacher and to unit noise, as sums of positive terms."""
    u, p, n = _state(sigma, psi1, psi2, w)
    missed = 1 / (1 + sigma.zeta * u)
    m = sigma.zeta * u * missed
    g = m * missed + sigma.nu * u
    rest = sigma.zeta * sigma.nu * u**2

    bias, init, sampling = missed**2, (m**2 + rest) / (p + g), m**2 / (n + g)
    peak = psi2 * g**2 / ((p * n + g * (p + n)) * (n + g))
    interaction = bias * ((1 + init) * peak + init * sampling)

    def divergent(term: Any) -> Any:
        """At the end of the range, a term that diverges has grown to about exp(_END)."""
        return np.where(term > np.exp(0.75 * _END), np.inf, term)

    left, zero = n / psi2, np.zeros_like(u)
    teacher = Response(
        mean=bias,
        init=bias * init,
        sampling=bias * sampling,
        interaction=divergent(interaction),
        train_shared=left**2 * bias * (1 + sampling),
        train_init=left**2 * (bias * init + interaction),
        objective=left * missed,
    )
    jitter = Response(
        mean=zero,
        init=zero,
        sampling=divergent(sampling),
        interaction=divergent(peak),
        train_shared=left**2 * (1 + sampling),
        train_init=left**2 * peak,
        objective=left,
    )
    return teacher, jitter

"""Activations, and the Gaussian coefficients through which they enter the limit."""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bvdjax import checks
from bvdjax.types import Array

type Elementwise = Callable[[Array], Array]
type Activation = str | Elementwise

# Each takes NumPy and JAX arrays alike, so that it also serves as a layer of a network.
NAMED: dict[str, Elementwise] = {
    "linear": lambda t: t,
    "tanh": lambda t: t.__array_namespace__().tanh(t),
    "relu": lambda t: t * (t > 0),
    "abs": lambda t: t.__array_namespace__().abs(t),
}


@dataclass(frozen=True)
class Coefficients:
    """An activation `sigma(t)`, for t ~ N(0, 1), as a constant, a linear part and a remainder.

    Attributes:
        mean: The constant, `E sigma(t)`.
        zeta: The variance of the linear part, `(E t sigma(t))^2`.
        nu: The variance of the remainder.

    Example:
        >>> from bvdjax import random_features as rf
        >>> rf.Coefficients(mean=0.0, zeta=3.0, nu=1.0).linearity
        0.75
    """

    mean: float
    zeta: float
    nu: float

    @property
    def eta(self) -> float:
        """The variance of `sigma(t)`."""
        return self.zeta + self.nu

    @property
    def linearity(self) -> float:
        """The linear share of that variance, r: 1 for "linear" and 0 for "abs"."""
        return self.zeta / self.eta


def as_function(activation: Activation) -> Elementwise:
    """The function that `activation` names, or is."""
    if callable(activation):
        return activation
    checks.one_of("activation", activation, NAMED)
    return NAMED[activation]


def activate(activation: Activation, t: np.ndarray) -> np.ndarray:
    """`sigma(t)` in float64, also where `sigma` is written in JAX."""
    function = as_function(activation)
    jax = sys.modules.get("jax")  # whoever wrote an activation in JAX has imported it
    with jax.enable_x64(True) if jax else contextlib.nullcontext():
        values = np.asarray(function(t), dtype=np.float64)
    if values.shape != t.shape:
        raise ValueError(
            f"The activation turns shape {t.shape} into {values.shape}. It must act on each "
            "element of an array; wrap a function of one number in np.vectorize."
        )
    return values


def coefficients(activation: Activation) -> Coefficients:
    """The Gaussian coefficients of an activation.

    Args:
        activation: "linear", "tanh", "relu", "abs", or an elementwise NumPy or JAX function.

    Returns:
        The coefficients, which are all that the limit depends on.

    Example:
        >>> from bvdjax import random_features as rf
        >>> round(rf.coefficients("relu").zeta, 12)
        0.25
    """
    t, weights = _quadrature()
    values = activate(activation, t)
    if not np.isfinite(values).all():
        raise ValueError("The activation is not finite on [-12, 12]. Define it for every input.")
    mean, slope = weights @ values, weights @ (t * values)
    remainder = values - mean - slope * t
    # The formulas branch on an exactly linear or exactly even activation, so drop rounding error.
    rounding = 1e-22 * (weights @ values**2)
    zeta, nu = (float(v) if v > rounding else 0.0 for v in (slope**2, weights @ remainder**2))
    if zeta + nu == 0:
        raise ValueError("The activation is constant. Choose one that depends on its input.")
    return Coefficients(float(mean), zeta, nu)


@functools.cache
def _quadrature() -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights that integrate over N(0, 1).

    [-12, 12] is cut into pieces of length 1/512, each with a Gauss-Legendre rule of its own, so
    that a kink in the activation spoils at most one short piece.
    """
    nodes, weights = np.polynomial.legendre.leggauss(4)
    t = (np.arange(-12 * 512, 12 * 512)[:, None] + (nodes + 1) / 2) / 512
    weights = weights * np.exp(-(t**2) / 2)
    t.flags.writeable = False
    return t.ravel(), weights.ravel() / weights.sum()

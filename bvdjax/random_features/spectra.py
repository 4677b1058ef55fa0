"""The eigenvalues of the features' covariance `Z^T Z / N`, whose smallest ones make the peaks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import ArrayLike

from bvdjax import checks
from bvdjax.random_features.activations import Activation, Coefficients, coefficients
from bvdjax.random_features.model import Features, InputSource


@dataclass(frozen=True)
class Spectrum:
    """The limiting law of the P eigenvalues, which `spectrum` returns.

    It comes from the equation in `theory.py`, with the ridge set to minus an eigenvalue over psi1:
    the density is positive where that equation's root u is complex.

    Attributes:
        sigma: The activation's coefficients.
        psi1: Features per input dimension, P/D.
        psi2: Samples per input dimension, N/D.
    """

    sigma: Coefficients
    psi1: float
    psi2: float

    @property
    def atom(self) -> float:
        """The share of eigenvalues that are zero. The density holds the rest."""
        rank = min(self.psi1, self.psi2, np.inf if self.sigma.nu else 1)  # over D
        return 1 - rank / self.psi1

    @property
    def bands(self) -> np.ndarray:
        """The lower and upper edges of the density's support, `[band, 2]`, in rising order."""
        u, q, _, p, n = self._polynomials()
        g = self.sigma.linearity * u + (1 - self.sigma.linearity) * u * q**2
        # As a function of real u, the eigenvalue is stationary at each edge.
        roots = (p * n * q + g * (p + n)).roots().astype(complex)
        real = roots[abs(roots.imag) <= 1e-9 * abs(roots)].real
        edges = np.sort(-p(real) * n(real) / (self.psi2 * real * q(real) ** 2))
        edges = self.sigma.eta * edges[edges > 1e-12]
        if len(edges) % 2:  # the lowest band starts at zero
            edges = np.concatenate([[0.0], edges])
        return edges.reshape(-1, 2)

    @property
    def gap(self) -> float:
        """The lowest edge. It closes at N = P, or for a linear activation at N = D."""
        return float(self.bands[0, 0])

    @property
    def linear_gap(self) -> float:
        """The lowest edge of the linear part, which is the D largest eigenvalues."""
        bands = self.bands
        if len(bands) > 1 or not self.sigma.nu or min(self.psi1, self.psi2) <= 1:
            return float(bands[-1, 0])
        # Both parts share one band: go down from its top until D eigenvalues are counted.
        x = bands[0, 1] - np.ptp(bands) * np.sin(np.linspace(0, np.pi / 2, 401)) ** 2
        mass = np.cumsum(self.density((x[1:] + x[:-1]) / 2) * -np.diff(x))
        return float(np.interp(1 / self.psi1, mass, x[1:]))

    def density(self, x: ArrayLike) -> np.ndarray | float:
        """The density of the eigenvalues that are not zero. It integrates to `1 - atom`.

        Args:
            x: Eigenvalues, of any shape.

        Returns:
            The density at each, in the same shape.

        Example:
            >>> from bvdjax import random_features as rf
            >>> rf.spectrum("tanh", psi1=10, psi2=5).density([0.5, 3.0]) > 0
            array([False,  True])
        """
        x = checks.as_numpy("x", x)
        checks.finite("x", x)
        u, q, d, p, n = self._polynomials()
        positive = x[x > 0]
        roots = _roots(p * n, self.psi2 / self.sigma.eta * u * q**2, positive)
        # At most one root lies above the real line, and only that one counts.
        roots = np.where(roots.imag > 1e-9 * abs(roots), roots, 0)
        density = np.zeros(x.shape)
        density[x > 0] = (d(roots) / q(roots)).imag.sum(axis=1) / (np.pi * self.psi1 * positive)
        return density[()]

    def _polynomials(self) -> tuple[Polynomial, ...]:
        """The quantities of `theory.py` as polynomials in u, for the activation scaled to eta = 1.

        Returns:
            u, q = 1 + zeta u, and d, p and n, each multiplied by q to clear its denominator.
        """
        u, r = Polynomial([0, 1]), self.sigma.linearity
        q = 1 + r * u
        d = r * u + (1 - r) * u * q
        return u, q, d, self.psi1 * q - d, self.psi2 * q - d


class Eigenvalues(NamedTuple):
    """The eigenvalues of one draw that are not zero, in falling order.

    Attributes:
        linear: The D largest.
        nonlinear: The others.
    """

    linear: np.ndarray
    nonlinear: np.ndarray


def spectrum(activation: Activation = "relu", psi1: float = 2.0, psi2: float = 1.0) -> Spectrum:
    """The spectrum of `Z.T @ Z / N` in the high-dimensional limit.

    Args:
        activation: A name or a function; see `coefficients`.
        psi1: Features per input dimension, P/D.
        psi2: Samples per input dimension, N/D.

    Returns:
        The law, with its `bands`, `gap`, `linear_gap`, `atom` and `density`.

    Example:
        >>> from bvdjax import random_features as rf
        >>> rf.spectrum("linear", psi1=10, psi2=1).gap
        0.0
    """
    return Spectrum(coefficients(activation), *_ratios(psi1, psi2))


def eigenvalues(
    activation: Activation = "relu",
    psi1: float = 2.0,
    psi2: float = 1.0,
    *,
    inputs: int | ArrayLike = 100,
    surrogate: bool = False,
    seed: int = 0,
) -> Eigenvalues:
    """The spectrum of `Z.T @ Z / N` for one draw at finite size.

    Args:
        activation: A name or a function; see `coefficients`.
        psi1: Features per input dimension, P/D.
        psi2: Samples per input dimension, N/D.
        inputs: The dimension D of Gaussian inputs, or real inputs `[row, ...]`.
        surrogate: Replace the nonlinear part of the features by Gaussian noise of its variance.
        seed: Fixes the draw.

    Returns:
        The eigenvalues that are not zero, as the D largest and the others.

    Example:
        >>> from bvdjax import random_features as rf
        >>> linear, nonlinear = rf.eigenvalues("tanh", psi1=5, psi2=3, inputs=10)
        >>> len(linear), len(nonlinear)
        (10, 20)
    """
    source, features = InputSource(inputs), Features(activation, surrogate)
    psi1, psi2 = _ratios(psi1, psi2)
    width, samples = int(source.count("psi1", psi1)), int(source.count("psi2", psi2))
    rng = np.random.default_rng(checks.whole("seed", seed, 0))
    (x,), _ = source.draw(rng, sets=1, samples=samples, examples=0)
    z = features(rng, rng.standard_normal((source.dimension, width)), x)
    values = np.linalg.eigvalsh(z @ z.T if samples < width else z.T @ z)[::-1] / samples
    values = values[values > 8 * np.finfo(float).eps * values.sum()]
    return Eigenvalues(values[: source.dimension], values[source.dimension :])


def _roots(constant: Polynomial, slope: Polynomial, x: np.ndarray) -> np.ndarray:
    """The roots of `constant + x slope`, `[x, root]`, as eigenvalues of companion matrices."""
    degree = max(constant.degree(), slope.degree())
    fixed, varying = (np.pad(a.coef, (0, degree - a.degree())) for a in (constant, slope))
    factors = fixed + x[:, None] * varying
    companion = np.tile(np.eye(degree, k=-1), (len(x), 1, 1))
    companion[:, :, -1] = -factors[:, :-1] / factors[:, -1:]
    return np.linalg.eigvals(companion)


def _ratios(psi1: float, psi2: float) -> tuple[float, float]:
    return checks.between("psi1", psi1, 0, ends="()"), checks.between("psi2", psi2, 0, ends="()")

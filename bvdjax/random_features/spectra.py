"""The eigenvalues of the features' covariance `Z^T Z / N`, whose smallest ones make the peaks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import ArrayLike

from bvdjax import checks
from bvdjax.random_features.activations import Activation, Coefficients, coefficients
from bvdjax.random_features.model import Features, Inputs


@dataclass(frozen=True)
class Spectrum:
    """The limiting law of the P eigenvalues: `theory`'s fixed point at a negative ridge."""

    sigma: Coefficients
    psi1: float
    psi2: float

    @property
    def atom(self) -> float:
        """The share of eigenvalues that are zero. The density holds the rest."""
        return 1 - min(self.psi1, self.psi2, np.inf if self.sigma.nu else 1) / self.psi1

    @property
    def bands(self) -> np.ndarray:
        """The lower and upper edges of the density's support, `[band, 2]`, in rising order."""
        u, q, _, p, n = self._polynomials()
        g = self.sigma.linearity * u + (1 - self.sigma.linearity) * u * q**2
        roots = (p * n * q + g * (p + n)).roots().astype(complex)
        real = roots[abs(roots.imag) <= 1e-9 * abs(roots)].real
        edges = np.sort(-p(real) * n(real) / (self.psi2 * real * q(real) ** 2))
        edges = self.sigma.eta * edges[edges > 1e-12]
        return np.concatenate([[0.0] * (len(edges) % 2), edges]).reshape(-1, 2)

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

    def density(self, x: ArrayLike) -> Any:
        """The density at eigenvalues `x`, of any shape. It integrates to `1 - atom`."""
        x = checks.as_numpy("x", x)
        checks.finite("x", x)
        u, q, d, p, n = self._polynomials()
        constant, slope = p * n, self.psi2 / self.sigma.eta * u * q**2
        degree, above = max(constant.degree(), slope.degree()), x[x > 0][:, None]
        fixed, varying = (np.pad(a.coef, (0, degree - a.degree())) for a in (constant, slope))
        powers = fixed + above * varying
        # Each x has its own polynomial in u, whose roots are a companion matrix's eigenvalues.
        companion = np.tile(np.eye(degree, k=-1), (len(above), 1, 1))
        companion[:, :, -1] = -powers[:, :-1] / powers[:, -1:]
        roots = np.linalg.eigvals(companion)
        roots = np.where(roots.imag > 1e-9 * abs(roots), roots, 0)  # leaves one at most
        density = np.zeros(x.shape)
        density[x > 0] = np.sum((d(roots) / q(roots)).imag / (np.pi * self.psi1 * above), axis=1)
        return density[()]

    def _polynomials(self) -> tuple[Polynomial, ...]:
        """u, q = 1 + zeta u, and q times each of d, p and n, for the activation at eta = 1."""
        u, r = Polynomial([0, 1]), self.sigma.linearity
        q = 1 + r * u
        d = r * u + (1 - r) * u * q
        return u, q, d, self.psi1 * q - d, self.psi2 * q - d


class Eigenvalues(NamedTuple):
    """The non-zero eigenvalues of one draw, falling: the D largest, and the others."""

    linear: np.ndarray
    nonlinear: np.ndarray


def spectrum(activation: Activation = "relu", psi1: float = 2.0, psi2: float = 1.0) -> Spectrum:
    """The limiting spectrum at one setting of `limit`'s first three arguments.

    Example:
        >>> spectrum("linear", psi1=10, psi2=1).gap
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
    """The spectrum of one draw at finite size. The arguments are those of `simulate`."""
    source, features = Inputs(inputs), Features(activation, surrogate)
    width, samples = map(source.count, ("psi1", "psi2"), _ratios(psi1, psi2))
    rng = np.random.default_rng(checks.whole("seed", seed, 0))
    x, _ = source.draw(rng, 1, samples, 0)
    z = features(rng, rng.standard_normal((source.dimension, width)), x[0])
    values = np.linalg.eigvalsh(z @ z.T if samples < width else z.T @ z)[::-1] / samples
    values = values[values > 8 * np.finfo(float).eps * values.sum()]
    return Eigenvalues(values[: source.dimension], values[source.dimension :])


def _ratios(psi1: float, psi2: float) -> tuple[float, float]:
    return checks.between("psi1", psi1, 0, ends="()"), checks.between("psi2", psi2, 0, ends="()")

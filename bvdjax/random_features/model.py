"""The model at finite size: drawing inputs and features, and fitting the second layer."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bvdjax import checks
from bvdjax.random_features.activations import Activation, activate, coefficients


class InputSource:
    """Where inputs come from: N(0, I) in `inputs` dimensions, or the rows of an array.

    Rows are flattened, each coordinate is standardised, and each row is scaled to norm sqrt(D).
    """

    def __init__(self, inputs: int | ArrayLike) -> None:
        self.rows = None
        if np.ndim(inputs) == 0:
            self.dimension = checks.whole("inputs, the dimension,", inputs)
            return
        rows = checks.as_numpy("inputs", inputs)
        checks.finite("inputs", rows)
        if rows.ndim < 2 or rows.size == 0:
            raise ValueError(f"inputs has shape {rows.shape}. Pass (rows, ...), or a dimension.")
        rows = rows.reshape(len(rows), -1).astype(np.float64)
        # Subtracting the mean alone would leave rounding error in a constant coordinate, which
        # standardising would then blow up.
        rows -= rows[0].copy()
        rows = _normalised(rows - rows.mean(axis=0), axis=0)
        self.rows, self.dimension = _normalised(rows, axis=1), rows.shape[1]

    def count(self, what: str, ratio: float | np.ndarray) -> np.ndarray:
        """The whole numbers nearest to `ratio` times the dimension. Errors call it `what`."""
        count = np.rint(ratio * self.dimension).astype(int)
        if (count < 1).any():
            raise ValueError(
                f"{what} of {np.min(ratio):g} rounds to nothing in {self.dimension} dimensions. "
                "Raise it, or use more dimensions."
            )
        return count

    def draw(
        self, rng: np.random.Generator, sets: int, samples: int, examples: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Independent training sets `[set, sample, D]`, and test inputs that none of them holds."""
        if self.rows is None:
            test = rng.standard_normal((examples, self.dimension))
            return rng.standard_normal((sets, samples, self.dimension)), test
        if samples + examples > len(self.rows):
            raise ValueError(
                f"inputs has {len(self.rows)} rows, too few for {samples} samples and {examples} "
                "test examples. Pass more rows, or ask for fewer."
            )
        held_out, pool = np.split(rng.permutation(len(self.rows)), [examples])
        chosen = np.stack([rng.choice(pool, samples, replace=False) for _ in range(sets)])
        return self.rows[chosen], self.rows[held_out]

    def teacher(self, rng: np.random.Generator) -> np.ndarray:
        """A random direction of norm 1."""
        beta = rng.standard_normal(self.dimension)
        return beta / np.linalg.norm(beta)


def _normalised(array: np.ndarray, axis: int) -> np.ndarray:
    """`array` scaled to a mean square of 1 along `axis`, where it is not all zero."""
    size = np.sqrt(np.mean(array**2, axis=axis, keepdims=True))
    return array / np.where(size > 0, size, 1)


@dataclass
class Features:
    """The centred first layer, or with `surrogate` its linear part plus fresh Gaussian noise."""

    activation: Activation
    surrogate: bool = False

    def __post_init__(self) -> None:
        self.sigma = coefficients(self.activation)

    def __call__(self, rng: np.random.Generator, theta: np.ndarray, x: np.ndarray) -> np.ndarray:
        """`[example, P]` from standard Gaussian weights `[D, P]` and inputs `[example, D]`."""
        t = x @ (theta / np.sqrt(len(theta)))
        if self.surrogate:
            return rng.normal(np.sqrt(self.sigma.zeta) * t, np.sqrt(self.sigma.nu))
        return activate(self.activation, t) - self.sigma.mean


def fit(z: np.ndarray, labels: np.ndarray, penalty: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Gradient flow from zero on `(|labels - z a|^2 / N + penalty |a|^2) / 2`, in closed form.

    At infinite time this is ridge regression, or the fit of least norm if there is no penalty.
    One factorisation, of the smaller Gram matrix, serves every column and every setting.

    Args:
        z: Features, `[N, P]`.
        labels: `[N, column]`.
        penalty: `[setting]`.
        time: `[setting]`.

    Returns:
        The weights, `[setting, P, column]`.
    """
    wide = len(z) < z.shape[1]
    gram = (z @ z.T if wide else z.T @ z) / len(z)
    right_side = (labels if wide else z.T @ labels) / len(z)
    rounding = np.finfo(float).eps * np.trace(gram)
    one_ridge_fit = len(time) == 1 and time[0] == np.inf
    if one_ridge_fit and 1e6 * rounding < penalty[0] < np.inf:
        # Well conditioned, and several times faster than the eigendecomposition.
        solution = np.linalg.solve(gram + penalty[0] * np.eye(len(gram)), right_side)[None]
    else:
        values, vectors = np.linalg.eigh(gram)
        nonzero = values > 8 * rounding
        values, vectors = values[nonzero], vectors[:, nonzero]
        # Along each eigenvector the flow nears its end exponentially, at this rate.
        rate = values + penalty[:, None]
        gain = -np.expm1(-time[:, None] * rate) / rate
        solution = vectors @ (gain[:, :, None] * (vectors.T @ right_side))
    return z.T @ solution if wide else solution

"""What decides the numbers of the two experiments. Imports no JAX, so that `--help` is quick."""

import dataclasses
import math

import numpy as np

from bvdjax import checks
from bvdjax.random_features.activations import NAMED
from bvdjax.random_features.theory import best_ridge
from bvdjax.training.settings import setting

# A curve's name, and the arguments that give it in `limit` and in `simulate`.
type Curves = dict[str, dict[str, float | np.ndarray]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WidthSweep:
    """Double descent: the number of features crosses a fixed number of samples."""

    activation: str = setting("relu", "linear, tanh, relu or abs.")
    dimension: int = setting(200, "The number of inputs, D.")
    psi2: float = setting(1.0, "Samples per input, N/D.")
    ridge: float = setting(1e-4, "Lambda, held fixed as the width changes.")
    noise: float = setting(1.0, "The variance of the label noise. The teacher's is 1.")
    points: int = setting(15, "Simulated widths, from N/10 to 10 N.")
    repeats: int = setting(20, "Independent grids at each width.")
    seed: int = setting(0, "Decides every random draw.")

    def __post_init__(self) -> None:
        _check_shared_settings(self, "psi2")

    @property
    def sizes(self) -> list[int]:
        """The simulated values of P."""
        return _spaced(self.psi2 * self.dimension, -1, 1, self.points)

    def curves(self, psi1: float | np.ndarray) -> Curves:
        """The settings of each curve at these values of P/D."""
        base: dict[str, float | np.ndarray] = {"psi1": psi1, "psi2": self.psi2, "noise": self.noise}
        base |= {"members": 1, "ridge": self.ridge}
        tuned = base | {"ridge": best_ridge(self.activation, psi1, self.psi2, noise=self.noise)}
        ensembles = {
            f"K = {members}": base | {"members": members} for members in (1, 2, 10, np.inf)
        }
        return ensembles | {"width 2P": base | {"psi1": 2 * psi1}, "best ridge": tuned}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleSweep:
    """Triple descent: the number of samples crosses first D, then P."""

    activation: str = setting("tanh", "Of the random features: linear, tanh, relu or abs.")
    dimension: int = setting(
        100, "The number of inputs, D. A square, since MNIST is resized to it."
    )
    psi1: float = setting(10.0, "Random features per input, P/D.")
    ridge: float = setting(1e-5, "Lambda, held fixed. The regularised curve has 100 times as much.")
    noise: float = setting(5.0, "The variance of the label noise. The teacher's is 1.")
    points: int = setting(16, "Simulated sizes of the training set, from D/10 to 32 D.")
    repeats: int = setting(3, "Independent grids at each size.")
    width: int = setting(10, "Hidden units in a student network.")
    depth: int = setting(1, "Its number of hidden layers.")
    network_noise: float = setting(25.0, "The variance of the networks' label noise.")
    network_points: int = setting(8, "The networks' training set sizes, from D/5 to 46 D; or 0.")
    steps: tuple[int, ...] = setting((37, 162, 1000), "When to measure the networks.")
    seed: int = setting(0, "Decides every random draw.")

    def __post_init__(self) -> None:
        _check_shared_settings(self, "psi1")
        checks.whole("width", self.width)
        checks.whole("depth", self.depth)
        checks.whole("network_points", self.network_points, 0)
        checks.between("network_noise", self.network_noise, 0)
        if not self.steps or list(self.steps) != list(checks.wholes("steps", self.steps)):
            raise ValueError(f"steps is {self.steps}. Give at least one, in rising order.")
        if math.isqrt(self.dimension) ** 2 != self.dimension or self.dimension > 28**2:
            raise ValueError(
                f"dimension is {self.dimension}. Give a square up to 784, such as 196."
            )

    @property
    def sizes(self) -> list[int]:
        """The simulated values of N."""
        return _spaced(self.dimension, -1, 1.5, self.points)

    @property
    def network_sizes(self) -> list[int]:
        """The values of N at which networks are trained."""
        return _spaced(self.dimension, -2 / 3, 5 / 3, self.network_points)

    def curves(self, psi2: float | np.ndarray) -> Curves:
        """The settings of each curve at these values of N/D."""
        base: dict[str, float | np.ndarray] = {"psi1": self.psi1, "psi2": psi2, "noise": self.noise}
        base |= {"members": 1, "ridge": self.ridge}
        return {
            "vanilla": base,
            "ensembled": base | {"members": 10},
            "regularised": base | {"ridge": 100 * self.ridge},
            "quieter": base | {"noise": self.noise / 10},
            "noiseless": base | {"noise": 0.0},
            **{f"t = 1e{k}": base | {"ridge": 0.0, "time": 10.0**k} for k in (1, 3, 5)},
        }


def _check_shared_settings(recipe: WidthSweep | SampleSweep, ratio: str) -> None:
    checks.one_of("activation", recipe.activation, NAMED)
    for name in "dimension", "points", "repeats":
        checks.whole(name, getattr(recipe, name), 2)
    checks.between(ratio, getattr(recipe, ratio), 1 / recipe.dimension)
    checks.between("ridge", recipe.ridge, 0, ends="()")
    checks.between("noise", recipe.noise, 0)
    checks.whole("seed", recipe.seed, 0)


def _spaced(unit: float, low: float, high: float, count: int) -> list[int]:
    """Distinct whole numbers, evenly spaced in log from `unit 10^low` to `unit 10^high`."""
    return sorted({max(1, round(size)) for size in unit * np.logspace(low, high, count)})

"""What each trial draws: its rows, its labels, and the keys for its weights and its batches.

Every draw is a function of (seed, source, that trial's index for the source), so a trial never
depends on its neighbours, on chunking or on the devices.
"""

import functools
import math
from collections.abc import Mapping

import numpy as np

from bvdjax import checks
from bvdjax.estimators.losses import get_loss
from bvdjax.training.settings import SOURCES, Training


def subsets(
    rows: int,
    trials: int = 50,
    *,
    subsample: float | None = None,
    sampling: str | None = None,
    seed: int = 0,
) -> np.ndarray:
    """The rows that `train` would give each trial, for training in a loop of your own.

    By default trials `2k` and `2k + 1` get complementary halves. Decompose such trials with
    `pairs=True`.

    Args:
        rows: How many rows the training set has.
        trials: How many subsets to draw. Asking for more leaves the earlier ones as they are.
        subsample: Each subset's share of the rows, as in `train`.
        sampling: `"halves"`, `"subsample"`, `"bootstrap"` or `"disjoint"`, as in `train`.
        seed: As in `train`.

    Returns:
        Row indices, `[trial, row]`, sorted within each trial.

    Example:
        >>> import bvdjax
        >>> first, second = bvdjax.subsets(6, trials=2)
        >>> sorted([*first.tolist(), *second.tolist()])
        [0, 1, 2, 3, 4, 5]
    """
    training = Training(trials=trials, subsample=subsample, sampling=sampling, seed=seed)
    sampler = Sampler(training, checks.whole("rows", rows))
    return np.stack([sampler.rows(trial) for trial in range(sampler.trials)])


class Sampler:
    """The draws that need no labels: each trial's rows and random keys.

    Args:
        training: The settings.
        pool: How many rows there are to draw from.
        grid: Seeds per source, for a crossed grid in which other sources stay fixed.

    Attributes:
        trials: How many trials there are.
        size: Rows in each trial's subset.
    """

    def __init__(
        self, training: Training, pool: int, grid: Mapping[str, int] | None = None
    ) -> None:
        self.training, self.pool, self.grid = training.settled(), pool, grid
        for source, count in (grid or {}).items():
            checks.one_of("source", source, SOURCES)
            checks.whole(f"The grid's count for {source}", count, 2)
        share = self.training.subsample
        assert share is not None
        self.trials = math.prod(grid.values()) if grid else training.trials
        self.size = math.floor(round(share * pool, 6))
        if self.size == 0:
            raise ValueError(f"subsample={share} leaves none of {pool} rows. Raise it.")
        distinct = 1 + self.index("data", self.trials - 1)
        if training.sampling == "disjoint" and distinct * self.size > pool:
            raise ValueError(
                f"{distinct} disjoint subsets of {self.size} rows do not fit in {pool}. Use fewer "
                f"trials=, or a subsample= of at most {pool // distinct}/{pool}."
            )

    @property
    def pairs(self) -> bool:
        """Whether the variance is to be taken within the pairs of trials `2k` and `2k + 1`.

        Not in a grid with other sources, whose variance a pair would leave out.
        """
        own_rows = set(self.grid) == {"data"} if self.grid else "data" not in self.training.share
        return self.training.sampling == "halves" and own_rows and self.trials > 1

    def index(self, source: str, trial: int) -> int:
        """Which of the source's draws this trial gets."""
        if not self.grid:
            return 0 if source in self.training.share else trial
        position = np.unravel_index(trial, list(self.grid.values()))
        return int(dict(zip(self.grid, position)).get(source, 0))

    def _seeds(self, source: str, index: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.training.seed, spawn_key=(SOURCES.index(source), index))

    def key(self, source: str, trial: int) -> np.ndarray:
        """The data of a threefry key."""
        return self._seeds(source, self.index(source, trial)).generate_state(2)

    def rows(self, trial: int) -> np.ndarray:
        """The sorted indices of a trial's rows."""
        sampling, index = self.training.sampling, self.index("data", trial)
        if sampling == "halves":
            permutation, part = divmod(index, 2)
        elif sampling == "disjoint":
            permutation, part = 0, index
        else:
            permutation, part = index, 0
        rng = np.random.default_rng(self._seeds("data", permutation))
        if sampling == "bootstrap":
            return np.sort(rng.integers(self.pool, size=self.size))
        return np.sort(rng.permutation(self.pool)[part * self.size : (part + 1) * self.size])


class Draws(Sampler):
    """The trials' draws from a pool of labelled rows.

    Args:
        training: The settings.
        y: `[row, token, output]`, or labels `[row, token, 1]`. Most data has one token per row.
        weights: `[row, token]`.
        classes: How many outputs the model has.
        grid: Seeds per source, for a crossed grid in which other sources stay fixed.
    """

    def __init__(
        self,
        training: Training,
        y: np.ndarray,
        weights: np.ndarray,
        classes: int,
        grid: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(training, len(y), grid)
        assert training.loss is not None
        self.y, self.weights, self.classes = y, weights, classes
        self._loss = get_loss(training.loss)
        if grid and "noise" in grid and not (training.corruption or training.label_noise):
            raise ValueError(
                "The grid has noise, but there is none. Pass corruption= or label_noise=."
            )
        if training.corruption and not (y.dtype.kind == "i" or checks.is_one_hot(y[weights > 0])):
            raise ValueError("corruption= needs class labels. Set it to 0, or use label_noise=.")
        if training.label_noise and not self._loss.quadratic:
            raise ValueError("label_noise= needs squared_error. Set it to 0, or use corruption=.")

    def labels(self, trial: int) -> np.ndarray:
        """The whole pool's targets, with the noise that is added before any subsampling."""
        return self._shared_labels if self.index("noise", trial) == 0 else self._noisy(trial)

    @functools.cached_property
    def _shared_labels(self) -> np.ndarray:
        return self._noisy(0)

    def _noisy(self, trial: int) -> np.ndarray:
        rng = np.random.default_rng(self._seeds("noise", self.index("noise", trial)))
        y = self.y.reshape(-1, self.y.shape[2]).copy()
        if self.training.corruption:
            real = np.flatnonzero(self.weights)
            picked = rng.permutation(real)[: round(self.training.corruption * len(real))]
            steps = rng.integers(1, self.classes, size=len(picked))
            if y.dtype.kind == "i":
                y[picked, 0] = (y[picked, 0] + steps) % self.classes
            else:
                y[picked] = np.eye(self.classes)[(y[picked].argmax(1) + steps) % self.classes]
        if self.training.label_noise:
            y += self.training.label_noise * rng.standard_normal(y.shape)
        return y.reshape(self.y.shape)

    @functools.cached_property
    def constant_loss(self) -> float:
        """The loss of the best constant prediction on the whole pool."""
        return self._constant_loss(self.labels(0), self.weights)

    def own_constant_loss(self, trial: int) -> float:
        """The loss of the best constant prediction on one trial's subset."""
        rows = self.rows(trial)
        return self._constant_loss(self.labels(trial)[rows], self.weights[rows])

    def _constant_loss(self, y: np.ndarray, weights: np.ndarray) -> float:
        if not weights.any():
            return 0.0
        return self._loss.constant_loss(y.reshape(weights.size, -1), weights.ravel())

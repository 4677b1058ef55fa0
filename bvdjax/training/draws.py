"""What each trial draws: its rows, its labels, and the keys for its weights and its batches.

Every draw is a function of (seed, source, that trial's index for the source), so a trial never
depends on its neighbours, on chunking or on the devices.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import xlogy

from bvdjax import checks
from bvdjax.training.settings import SOURCES, Training


@dataclasses.dataclass(frozen=True)
class Draws:
    """The trials' draws from a pool of labelled rows.

    Attributes:
        y: `[row, token, output]`, or labels `[row, token, 1]`. Most data has one token per row.
        weights: `[row, token]`.
        grid: Seeds per source, for a crossed grid in which other sources stay fixed.
    """

    training: Training
    y: np.ndarray
    weights: np.ndarray
    classes: int
    grid: Mapping[str, int] | None = None

    def __post_init__(self) -> None:
        t, pool = self.training, len(self.y)
        for source, count in (self.grid or {}).items():
            checks.one_of("source", source, SOURCES)
            checks.whole(f"The grid's count for {source}", count, 2)
        if self.grid and "noise" in self.grid and not (t.corruption or t.label_noise):
            raise ValueError(
                "The grid has noise, but there is none. Set corruption or label_noise."
            )
        if self.size == 0:
            raise ValueError(f"A subsample of {t.subsample} leaves none of {pool} rows. Raise it.")
        subsets = 1 + self.index("data", self.trials - 1)
        if t.sampling == "disjoint" and subsets * self.size > pool:
            raise ValueError(
                f"{subsets} disjoint subsets of {self.size} rows do not fit in {pool}. Use fewer "
                f"trials, or a subsample of at most {pool // subsets}/{pool}."
            )
        labelled = self.y.dtype.kind == "i"
        one_hot = self.classes > 1 and np.isin(self.y, (0, 1)).all() and (self.y.sum(2) == 1).all()
        if t.corruption and not (labelled or one_hot):
            raise ValueError("corruption needs class labels. Set it to 0, or use label_noise.")
        if t.label_noise and getattr(t.loss, "name", t.loss) != "squared_error":
            raise ValueError("label_noise needs squared_error. Set it to 0, or use corruption.")

    @property
    def trials(self) -> int:
        return math.prod(self.grid.values()) if self.grid else self.training.trials

    @property
    def size(self) -> int:
        """Rows in each trial's subset."""
        return math.floor(round(self.training.subsample * len(self.y), 6))

    def index(self, source: str, trial: int) -> int:
        if not self.grid:
            return 0 if source in self.training.share else trial
        return int(
            dict(zip(self.grid, np.unravel_index(trial, [*self.grid.values()]))).get(source, 0)
        )

    def _seeds(self, source: str, trial: int) -> np.random.SeedSequence:
        spawn_key = SOURCES.index(source), self.index(source, trial)
        return np.random.SeedSequence(self.training.seed, spawn_key=spawn_key)

    def key(self, source: str, trial: int) -> np.ndarray:
        """The data of a threefry key."""
        return self._seeds(source, trial).generate_state(2)

    def rows(self, trial: int) -> np.ndarray:
        pool, sampling = len(self.y), self.training.sampling
        rng = np.random.default_rng(self._seeds("data", 0 if sampling == "disjoint" else trial))
        if sampling == "bootstrap":
            return np.sort(rng.integers(pool, size=self.size))
        start = self.index("data", trial) * self.size if sampling == "disjoint" else 0
        return np.sort(rng.permutation(pool)[start : start + self.size])

    def labels(self, trial: int) -> np.ndarray:
        """The whole pool's targets, with the noise that is added before any subsampling."""
        return self._shared_labels if self.index("noise", trial) == 0 else self._noisy(trial)

    @functools.cached_property
    def _shared_labels(self) -> np.ndarray:
        return self._noisy(0)

    def _noisy(self, trial: int) -> np.ndarray:
        rng = np.random.default_rng(self._seeds("noise", trial))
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
        """The training loss of the best constant prediction, or 0 under a user's own loss."""
        y, w = self.labels(0).reshape(self.weights.size, -1), self.weights.ravel().astype(float)
        loss, w = getattr(self.training.loss, "name", self.training.loss), w / w.sum()
        if y.dtype.kind == "i":
            shares = np.bincount(y[:, 0], w)
            return float(-xlogy(shares, shares).sum())
        mean = w @ y
        if loss == "squared_error":
            return float((w @ (y - mean) ** 2).sum())
        return 0 if loss == "bregman" else float((w @ xlogy(y, y) - xlogy(mean, mean)).sum())

    def subset(self, trial: int, masked: bool) -> dict[str, Any]:
        """A trial's data: gathered, or the whole pool with its mask as weights."""
        rows, y, key = self.rows(trial), self.labels(trial), self.key("order", trial)
        if masked:
            mask = np.bincount(rows, minlength=len(y)).astype(np.float32)
            return {"y": y, "weights": self.weights * mask[:, None], "key": key}
        return {
            "rows": rows.astype(np.int32),
            "y": y[rows],
            "weights": self.weights[rows],
            "key": key,
        }

"""A training set and a test set, with the story of where they came from."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bvdjax import checks

_ARRAYS = ("x_train", "y_train", "x_test", "y_test", "weights_train", "weights_test")


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Examples to train on and to test on. The arrays are checked, but never rescaled or cast.

    Args:
        x_train, x_test: `[example, ...]`, from NumPy, JAX, PyTorch or pandas.
        y_train, y_test: `[example]`, `[example, output]` or `[example, token]`.
        loss: The loss that the targets are meant for.
        name: What figures call the data.
        source: Where the rows came from.
        notes: Lines on how they were prepared, which a run prints and stores.
        weights_train, weights_test: The targets' leading axes. Weight 0 masks padding, where
            the target may hold anything.
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    loss: str | None = None
    name: str = "arrays"
    source: str = "arrays"
    notes: tuple[str, ...] = ()
    weights_train: np.ndarray | None = None
    weights_test: np.ndarray | None = None

    def __post_init__(self) -> None:
        for field in _ARRAYS:
            if (value := getattr(self, field)) is not None or not field.startswith("weights"):
                object.__setattr__(self, field, checks.as_numpy(field, value))
        _check_split("train", self.x_train, self.y_train, self.weights_train)
        _check_split("test", self.x_test, self.y_test, self.weights_test)
        for v, train, test in ("x", self.x_train, self.x_test), ("y", self.y_train, self.y_test):
            if train.shape[1:] != test.shape[1:]:
                raise ValueError(
                    f"{v}_train has shape {train.shape} and {v}_test has {test.shape}. "
                    "Give them the same shape after the first axis."
                )

    def __repr__(self) -> str:
        return (
            f"Dataset({self.name!r}, train={len(self.x_train)}, test={len(self.x_test)}, "
            f"input={self.x_train.shape[1:]}, outputs={self.outputs}, loss={self.loss!r})"
        )

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the arrays' shapes, dtypes and values."""
        sha = hashlib.sha256()
        for field in _ARRAYS:
            if (array := getattr(self, field)) is not None:
                sha.update(f"{field}{array.shape}{array.dtype}".encode())
                sha.update(np.ascontiguousarray(array).view(np.uint8).data)
        return sha.hexdigest()

    @cached_property
    def outputs(self) -> int:
        """The number of classes under cross-entropy, otherwise of target columns.

        Under cross-entropy, whole numbers are labels, and floats with a second axis longer than
        one are class probabilities.
        """
        y = self.y_train
        axes = max(1 if w is None else w.ndim for w in (self.weights_train, self.weights_test))
        if self.loss != "cross_entropy":
            return math.prod(y.shape[axes:])
        if y.dtype.kind not in "biu" and y.ndim > axes and y.shape[-1] > 1:
            return y.shape[-1]
        splits = (y, self.weights_train), (self.y_test, self.weights_test)
        return 1 + max(int(_unmasked(*split).max()) for split in splits)


def _unmasked(y: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    if weights is None:
        return y
    kept = (weights > 0).reshape(weights.shape + (1,) * (y.ndim - weights.ndim))
    return np.where(kept, y, np.zeros_like(y))


def _check_split(split: str, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> None:
    if not (x.ndim and y.ndim and x.size and y.size and len(x) == len(y)):
        raise ValueError(
            f"x_{split} has shape {x.shape} and y_{split} has {y.shape}. Give each the same "
            "number of examples, at least one, along the first axis."
        )
    checks.finite(f"x_{split}", x)
    if weights is not None:
        checks.finite(f"weights_{split}", weights)
        if not weights.ndim or weights.shape != y.shape[: weights.ndim]:
            raise ValueError(
                f"weights_{split} has shape {weights.shape}, but y_{split} has {y.shape}. "
                "Give one weight per example, or per token."
            )
        if weights.min() < 0 or weights.max() == 0:
            raise ValueError(f"weights_{split} must be 0 or more, and not all 0.")
    checks.finite(f"y_{split}", _unmasked(y, weights))

"""A training set and a test set, with notes on where they came from."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from bvdjax import checks
from bvdjax.types import Inputs

if TYPE_CHECKING:
    from bvdjax.estimators.losses import Loss

_ARRAYS = ("x_train", "y_train", "x_test", "y_test", "weights_train", "weights_test")


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Examples to train on and to test on. The arrays are checked, but never rescaled or cast.

    Args:
        x_train: `[example, ...]`, from NumPy, JAX, PyTorch or pandas. A tuple of such arrays is a
            model's positional arguments, and a dict its keyword arguments.
        y_train: `[example]`, `[example, output]` or `[example, token]`.
        x_test: Like `x_train`. A DataFrame's columns are matched to the training ones by name.
        y_test: Like `y_train`.
        loss: The loss that the targets are meant for: its name, or a `Loss` of your own.
        name: What figures call the data.
        source: Where the rows came from.
        notes: Lines on how they were prepared, which a run prints and stores.
        weights_train: The leading axes of `y_train`. Weight 0 masks padding, where the target may
            hold anything.
        weights_test: The same for `y_test`.
        target_name: What is predicted, such as a table's column.
        target_scale: What a standardised target was divided by, so that an RMSE times this is in
            the target's own units. None if there is no one such number.
        columns: The names of the inputs' columns. By default those of `x_train`, if a DataFrame.

    Example:
        >>> import bvdjax
        >>> import numpy as np
        >>> x, y = np.ones((6, 2)), np.arange(6) % 3
        >>> bvdjax.Dataset(x[:4], y[:4], x[4:], y[4:], "cross_entropy")
        Dataset('arrays', train=4, test=2, input=(2,), outputs=3, loss='cross_entropy')
    """

    x_train: Inputs
    y_train: np.ndarray
    x_test: Inputs
    y_test: np.ndarray
    loss: "str | Loss | None" = None
    name: str = "arrays"
    source: str = "arrays"
    notes: tuple[str, ...] = ()
    weights_train: np.ndarray | None = None
    weights_test: np.ndarray | None = None
    target_name: str | None = None
    target_scale: float | None = None
    columns: "checks.ColumnNames" = None

    def __post_init__(self) -> None:
        columns = checks.column_names(self.x_train) or self.columns
        x_test = checks.in_column_order(self.x_test, columns, "x_test")
        y_test = checks.in_column_order(self.y_test, checks.column_names(self.y_train), "y_test")
        converted = {
            "columns": columns,
            "x_train": _as_inputs("x_train", self.x_train),
            "x_test": _as_inputs("x_test", x_test),
            "y_train": checks.as_numpy("y_train", self.y_train),
            "y_test": checks.as_numpy("y_test", y_test),
        }
        for field in "weights_train", "weights_test":
            if (weights := getattr(self, field)) is not None:
                converted[field] = checks.as_numpy(field, weights)
        for field, value in converted.items():
            object.__setattr__(self, field, value)

        _check_split("train", self.x_train, self.y_train, self.weights_train)
        _check_split("test", self.x_test, self.y_test, self.weights_test)
        for name, train, test in ("x", self.x_train, self.x_test), ("y", self.y_train, self.y_test):
            if _example_shape(train) != _example_shape(test):
                raise ValueError(
                    f"An example has shape {_example_shape(train)} in {name}_train and "
                    f"{_example_shape(test)} in {name}_test. Give them the same shape after the "
                    "first axis."
                )

    def __repr__(self) -> str:
        return (
            f"Dataset({self.name!r}, train={len(self.y_train)}, test={len(self.y_test)}, "
            f"input={_example_shape(self.x_train)}, outputs={self.outputs}, loss={self.loss!r})"
        )

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the arrays' shapes, dtypes and values."""
        sha = hashlib.sha256()
        for field in _ARRAYS:
            if (value := getattr(self, field)) is not None:
                for name, array in _named_arrays(field, value).items():
                    sha.update(f"{name}{array.shape}{array.dtype}".encode())
                    sha.update(np.ascontiguousarray(array).view(np.uint8).data)
        return sha.hexdigest()

    @cached_property
    def outputs(self) -> int:
        """The number of classes under cross-entropy, otherwise of target columns.

        Under cross-entropy, a last axis that is one-hot or holds floats runs over the classes.
        Any other whole numbers are labels from 0.
        """
        from bvdjax.estimators.losses import LOSSES  # This imports JAX, which is slow.

        y = self.y_train
        splits = (y, self.weights_train), (self.y_test, self.weights_test)
        example_axes = max(1 if weights is None else weights.ndim for _, weights in splits)
        loss = LOSSES.get(self.loss) if isinstance(self.loss, str) else self.loss
        if not (loss and loss.takes_labels):
            return math.prod(y.shape[example_axes:])
        targets = [part if weights is None else part[weights > 0] for part, weights in splits]
        has_class_axis = y.ndim > example_axes and y.shape[-1] > 1
        if has_class_axis and (y.dtype.kind not in "biu" or all(map(checks.is_one_hot, targets))):
            return y.shape[-1]
        return 1 + max(int(labels.max()) for labels in targets)


def _as_inputs(what: str, x: Inputs) -> Inputs:
    if isinstance(x, Mapping):
        return {key: _as_inputs(what, part) for key, part in x.items()}
    if isinstance(x, tuple) and not any(map(np.isscalar, x)):
        return tuple(_as_inputs(what, part) for part in x)
    return checks.as_numpy(what, x)


def _named_arrays(what: str, x: Inputs) -> dict[str, np.ndarray]:
    """Each array in `x`, under a name such as `x_train['mask']`."""
    if isinstance(x, np.ndarray):
        return {what: x}
    arrays: dict[str, np.ndarray] = {}
    for key in sorted(x) if isinstance(x, dict) else range(len(x)):
        arrays |= _named_arrays(f"{what}[{key!r}]", x[key])
    return arrays


def _example_shape(x: Inputs) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
    if isinstance(x, np.ndarray):
        return x.shape[1:]
    return {name: array.shape[1:] for name, array in _named_arrays("x", x).items()}


def _check_split(split: str, x: Inputs, y: np.ndarray, weights: np.ndarray | None) -> None:
    if not (arrays := _named_arrays(f"x_{split}", x)):
        raise ValueError(f"x_{split} is empty. Give it at least one array.")
    for name, array in arrays.items():
        if not (array.ndim and y.ndim and array.size and y.size and len(array) == len(y)):
            raise ValueError(
                f"{name} has shape {array.shape} and y_{split} has {y.shape}. Give each the same "
                "number of examples, at least one, along the first axis."
            )
        checks.finite(name, array)
    if weights is not None:
        checks.finite(f"weights_{split}", weights)
        if not weights.ndim or weights.shape != y.shape[: weights.ndim]:
            raise ValueError(
                f"weights_{split} has shape {weights.shape}, but y_{split} has {y.shape}. "
                "Give one weight per example, or per token."
            )
        if weights.min() < 0 or weights.max() == 0:
            raise ValueError(f"weights_{split} must be 0 or more, and not all 0.")
        y = y.copy()
        y[weights == 0] = 0
    checks.finite(f"y_{split}", y)

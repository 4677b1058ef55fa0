"""The four arrays of `sweep(data=...)`, kept as they came until the kind of model is known."""

import dataclasses
import hashlib
from functools import cached_property

import numpy as np

from bvdjax import checks
from bvdjax.data.dataset import Dataset
from bvdjax.reading.batches import count_rows
from bvdjax.types import ArrayLike


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GivenData(Dataset):
    """A dataset that may hold text, gaps and sparse matrices, which an estimator can take."""

    def __post_init__(self) -> None:
        """Nothing is converted."""

    def __repr__(self) -> str:
        return f"Dataset({self.name!r}, train={len(self.y_train)}, test={len(self.y_test)})"

    def for_networks(self) -> Dataset:
        """The same data as checked arrays of numbers."""
        return Dataset(self.x_train, self.y_train, self.x_test, self.y_test, self.loss)

    def for_estimators(self) -> "GivenData":
        """The same data, with its targets as arrays and its test columns in the training order."""
        columns = checks.column_names(self.x_train)
        x_test = checks.in_column_order(self.x_test, columns, "x_test")
        y_test = checks.in_column_order(self.y_test, checks.column_names(self.y_train), "y_test")
        y_train = checks.as_numpy("y_train", self.y_train)
        y_test = checks.as_numpy("y_test", y_test)
        if y_test.shape[:1] != (count_rows(x_test),) or y_test.shape[1:] != y_train.shape[1:]:
            raise ValueError(
                f"x_test has {count_rows(x_test)} rows, y_test the shape {y_test.shape} and "
                f"y_train {y_train.shape}. Pass data=(x_train, y_train, x_test, y_test)."
            )
        return GivenData(self.x_train, y_train, x_test, y_test, self.loss, columns=columns)

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the values, with their shapes and column names."""
        sha = hashlib.sha256()
        for table in self.x_train, self.y_train, self.x_test, self.y_test:
            sha.update(str(checks.column_names(table)).encode())
            for array in _arrays(table):
                is_numeric = array.dtype.kind in "biuf"
                sha.update(str(array.shape).encode())
                sha.update(array.tobytes() if is_numeric else str(array.tolist()).encode())
        return sha.hexdigest()


def _arrays(table: ArrayLike) -> list[np.ndarray]:
    if hasattr(table, "tocsr"):
        matrix = table.tocsr().sorted_indices()
        return [matrix.data, matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)]
    if hasattr(table, "columns"):
        return [checks.as_numpy("x", table[name]) for name in table.columns]
    return [np.array(table, object) if isinstance(table, list) else checks.as_numpy("x", table)]

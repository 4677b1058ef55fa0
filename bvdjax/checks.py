"""Checks on what users pass in. Each raises a `ValueError` with the cause and the way out."""

import difflib
import math
import numbers
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from bvdjax.types import ArrayLike, Inputs

# The names of a DataFrame's columns; for a tuple or dict of inputs, those of each DataFrame in it.
type ColumnNames = list[str] | dict[str, ColumnNames] | None


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the user's own line, however deep in the package it arises."""
    # NumPy's decorators stand between some of our functions.
    folders = tuple(f"{Path(file).parent}{os.sep}" for file in (__file__, np.__file__))
    warnings.warn(message, category, skip_file_prefixes=folders)


def one_of(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a name that is not among `choices`, suggesting the nearest one."""
    choices = list(choices)
    if value not in choices:
        near = difflib.get_close_matches(str(value).lower(), choices, n=1)
        hint = f"Did you mean {near[0]!r}? " if near else ""
        raise ValueError(f"Unknown {what} {value!r}. {hint}Choose from: {', '.join(choices)}.")


def whole(what: str, value: object, least: int = 1) -> int:
    """`value` as an `int`, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{what} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)


def wholes(what: str, values: object, least: int = 1) -> tuple[int, ...]:
    """One or several whole numbers, sorted and without repeats."""
    several = values if isinstance(values, Iterable) else [values]
    return tuple(sorted({whole(f"A value of {what}", value, least) for value in several}))


def between(
    what: str, value: object, low: float, high: float = math.inf, ends: str = "[)"
) -> float:
    """`value` as a `float`, if it lies in the interval whose brackets are `ends`."""
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    at_an_end = (number == low and ends[0] == "[") or (number == high and ends[1] == "]")
    if not (low < number < high or at_an_end):
        raise ValueError(
            f"{what} is {value!r}, but must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}."
        )
    return number


def as_numpy(what: str, value: ArrayLike) -> np.ndarray:
    """A NumPy view of an array from NumPy, JAX, PyTorch or pandas, or of nested lists of them."""
    if hasattr(value, "iloc"):
        return _from_pandas(value)
    if hasattr(value, "detach"):  # PyTorch: may need grad, sit on a GPU, or be in bfloat16
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
        parts = [as_numpy(what, part) for part in value]
        if len(shapes := {part.shape for part in parts}) > 1:
            raise ValueError(
                f"The parts of {what} have different shapes, {sorted(shapes)}. Give each the same "
                "members, examples and classes, also where a class was absent from its training."
            )
        return np.stack(parts)
    if hasattr(value, "toarray"):
        raise ValueError(f"{what} is a sparse matrix. Make it dense with .toarray().")
    return np.asarray(value)


def _from_pandas(table: ArrayLike) -> np.ndarray:
    """A DataFrame or Series in its columns' dtype, or in float64 if they differ or have gaps."""
    dtypes = list(table.dtypes) if table.ndim == 2 else [table.dtype]
    if not all(dtype.kind in "biuf" for dtype in dtypes):
        return np.asarray(table)
    # Nullable and Arrow columns name their NumPy counterpart.
    plain = {np.dtype(getattr(dtype, "numpy_dtype", dtype.type)) for dtype in dtypes}
    if table.isna().to_numpy().any():
        return table.astype(float).to_numpy()
    return table.to_numpy(plain.pop() if len(plain) == 1 else float)


def finite(what: str, array: np.ndarray) -> None:
    """Refuse an array that is not numeric, or that holds NaN or an infinity."""
    if array.dtype.kind not in "biufV":  # V is bfloat16
        raise ValueError(f"{what} holds {array.dtype} values. Convert them to numbers.")
    if array.size and not (np.isfinite(array.min()) and np.isfinite(array.max())):
        index = tuple(map(int, np.unravel_index(np.isfinite(array).argmin(), array.shape)))
        raise ValueError(
            f"{what} holds {array[index]} at index {index}. Remove or replace values that are "
            "not finite."
        )


def is_one_hot(y: np.ndarray) -> bool:
    """Whether `y` is `[example, ..., class]` with a single 1 among 0s in each row."""
    if y.ndim < 2 or y.shape[-1] < 2:
        return False
    return bool(np.isin(y, (0, 1)).all() and (np.count_nonzero(y, axis=-1) == 1).all())


def column_names(value: Inputs) -> ColumnNames:
    """The column names in `value`, in a form that JSON keeps. None if it holds no DataFrame."""
    if isinstance(value, Mapping | tuple):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {str(key): names for key, part in parts if (names := column_names(part))} or None
    return [str(name) for name in value.columns] if hasattr(value, "columns") else None


def in_column_order(value: Inputs, names: ColumnNames, what: str = "x") -> Inputs:
    """`value` with its DataFrames' columns in the order `names`, from `column_names`.

    An array has no names to go by, and is returned as it is.
    """
    if isinstance(names, dict) and isinstance(value, Mapping):
        return {key: in_column_order(value[key], names.get(str(key)), what) for key in value}
    if isinstance(names, dict) and isinstance(value, tuple):
        return tuple(in_column_order(part, names.get(str(i)), what) for i, part in enumerate(value))
    given = column_names(value)
    if not (isinstance(names, list) and isinstance(given, list)) or given == names:
        return value
    if sorted(given) != sorted(set(names)) or len(given) != len(names):
        raise ValueError(
            f"The columns of {what} are not those of training: it lacks "
            f"{sorted(set(names) - set(given))} and adds {sorted(set(given) - set(names))}. "
            "Give it the same columns, each once, in any order."
        )
    labels = dict(zip(given, value.columns))
    return value[[labels[name] for name in names]]

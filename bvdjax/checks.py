"""Checks on what users pass in. Each raises a `ValueError` with the cause and the way out."""

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np


def one_of(what: str, value: Any, choices: Iterable[str]) -> None:
    """Refuse a name that is not among `choices`, suggesting the nearest one."""
    choices = list(choices)
    if value not in choices:
        near = difflib.get_close_matches(str(value).lower(), choices, n=1)
        hint = f"Did you mean {near[0]!r}? " if near else ""
        raise ValueError(f"Unknown {what} {value!r}. {hint}Choose from: {', '.join(choices)}.")


def whole(what: str, value: Any, least: int = 1) -> int:
    """`value` as an `int`, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{what} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)


def between(what: str, value: Any, low: float, high: float = math.inf, ends: str = "[)") -> float:
    """`value` as a `float`, if it lies in the interval whose brackets are `ends`."""
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    at_an_end = (number == low and ends[0] == "[") or (number == high and ends[1] == "]")
    if not (low < number < high or at_an_end):
        raise ValueError(
            f"{what} is {value!r}, but must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}."
        )
    return number


def as_numpy(what: str, value: Any) -> np.ndarray:
    """A NumPy view of an array from NumPy, JAX, PyTorch or pandas, or of nested lists of them."""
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
    if hasattr(value, "columns") and all(kind.kind in "biuf" for kind in value.dtypes):
        return value.to_numpy(None if value.dtypes.nunique() == 1 else float)  # mixed columns
    return np.asarray(value)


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


def wholes(what: str, values: Any, least: int = 1) -> tuple[int, ...]:
    """One or several whole numbers, sorted and without repeats."""
    values = values if isinstance(values, Iterable) else [values]
    return tuple(sorted({whole(f"A value of {what}", value, least) for value in values}))

"""The points of a sweep: a value on each axis, and how that value is written in a table."""

import hashlib
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

type Cell = int | float | str  # an axis's value as it stands in a table
type Axes = dict[str, dict[Cell, object]]  # each axis's values, by their cells

LONGEST_NAME = 120
SPREADSHEET_ROUNDING = 5e-6  # Excel saves as few as six digits of a fraction


class Point(NamedTuple):
    """One combination of the axes' values.

    Attributes:
        name: What its files are called. It stays the same when the run gains an axis.
        cells: Its value on each axis.
    """

    name: str
    cells: dict[str, Cell]

    def __str__(self) -> str:
        return ", ".join(f"{axis} {value}" for axis, value in self.cells.items())


def point_at(cells: Mapping[str, Cell]) -> Point:
    """The point with these cells, named after them."""
    name = quote(",".join(f"{axis}={value}" for axis, value in cells.items()), safe="=,")
    if len(name) > LONGEST_NAME:
        name = f"{name[:LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return Point(name, dict(cells))


def cell(value: object) -> Cell | None:
    """How a value is written in a table, or `None` if it needs a name from the user."""
    if value is None or isinstance(value, bool | np.bool_ | str | os.PathLike):
        return str(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, list | tuple):
        parts = [cell(part) for part in value]
        return None if None in parts else "+".join(map(str, parts)) or "None"
    name = getattr(value, "__name__", None) or getattr(value, "name", None)
    return name if isinstance(name, str) and name != "<lambda>" else None


def comparable(value: object) -> str:
    """One spelling for a cell, whether we, pandas or a spreadsheet wrote it."""
    text = str(value)
    if text in ("", "nan"):  # what pandas makes of "None"
        return "None"
    if text.removeprefix("-").isdecimal():
        return str(int(text))
    try:
        number = float(text)
    except ValueError:
        return text.capitalize() if text.lower() in ("true", "false") else text
    return str(int(number)) if number.is_integer() else f"{number:.12g}"


def is_same_cell(a: object, b: object) -> bool:
    """Whether two cells are equal, but for their spelling and a spreadsheet's rounding."""
    texts = comparable(a), comparable(b)
    try:
        first, second = map(float, texts)
    except ValueError:
        return texts[0] == texts[1]
    if first.is_integer() or second.is_integer():
        return texts[0] == texts[1]
    return math.isclose(first, second, rel_tol=SPREADSHEET_ROUNDING)


def is_at(row: Mapping[str, object], cells: Mapping[str, object]) -> bool:
    """Whether a table's row, or another point's cells, has all of these cells."""
    return all(is_same_cell(row.get(axis), value) for axis, value in cells.items())


def axis_values(axis: str, values: object) -> dict[Cell, object]:
    """One entry of `over`: a list of values, or a dict that gives each a name."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f"over has {values!r} for {axis}. Give it a list of values.")
    named = isinstance(values, Mapping)
    by_cell: dict[Cell, object] = {}
    labelled = values.items() if isinstance(values, Mapping) else ((v, v) for v in values)
    for label, value in labelled:
        if getattr(value, "ndim", None) == 0:  # a NumPy or JAX scalar
            value = value.item()
            label = label if named else value
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        written = cell(label)
        alike = (other for known, other in by_cell.items() if is_same_cell(known, written))
        # 1 and 1.0 can mean different things, as scikit-learn's max_features do.
        if written is None or any(type(o) is not type(value) or o != value for o in alike):
            raise ValueError(
                f"The values of {axis} cannot be told apart in a table. Name them, as in "
                f"over={{{axis!r}: {{'first': ..., 'second': ...}}}}."
            )
        by_cell[written] = value
    if not by_cell:
        raise ValueError(f"over has no values for {axis}. Give at least one.")
    return by_cell


def combinations(axes: Axes) -> list[dict[str, Cell]]:
    """The cells of every point in the grid. The first axis changes slowest."""
    return [dict(zip(axes, cells)) for cells in itertools.product(*axes.values())]


def is_plain(value: object) -> bool:
    """Whether a value comes back from JSON as it was, once lists are read as tuples."""
    if isinstance(value, list | tuple):
        return all(is_plain(part) for part in value)
    return value is None or isinstance(value, str | int | float)


def stored_values(point: Mapping[str, Any], axes: Axes) -> dict[str, object] | None:
    """A stored point's value on each axis, or `None` if one is code that `axes` does not hold."""
    values = {}
    for axis, written in point["cells"].items():
        if written in axes.get(axis, {}):
            values[axis] = axes[axis][written]
        elif axis in point["values"]:
            values[axis] = _from_json(point["values"][axis])
        else:
            return None
    return values


def _from_json(value: object) -> object:
    return tuple(map(_from_json, value)) if isinstance(value, list) else value

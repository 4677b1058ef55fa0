"""From a table to a `Dataset`, prepared as the paper prepares California Housing."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from bvdjax import checks
from bvdjax.data import columns, prepare, targets
from bvdjax.data.columns import UnclearColumn, as_text
from bvdjax.data.dataset import Dataset
from bvdjax.data.sheets import Sheet, name_key
from bvdjax.estimators.losses import Loss


class _Column(NamedTuple):
    """A column once read: floats with NaN for blanks, or text with "" for them.

    `values` are those of the table, and `test_values` those of a separate test table or, if there
    is none, the same again. `quantity` is None for categories.
    """

    values: np.ndarray
    test_values: np.ndarray
    quantity: columns.Quantity | None


def from_sheet(
    sheet: Sheet,
    test_sheet: Sheet | None,
    target: str | None,
    overrides: dict[str, str],
    loss: Loss | None,
) -> Dataset:
    """Split the rows 0.6 / 0.1 / 0.3, standardise the numbers and make the categories one-hot.

    `overrides` holds "drop", "categorical" or "numeric" for each column that the user named.
    """
    names = list(sheet.cells.columns)
    if target is None:
        hint = "" if sheet.has_header else " The file seems to have no header."
        raise ValueError(f"Name the column to predict with target=: {', '.join(names)}.{hint}")
    target_at = _position(sheet, target)
    roles = dict.fromkeys(sheet.categorical, "categorical")
    roles |= {_position(sheet, name): role for name, role in overrides.items()}
    if roles.get(target_at) == "drop":
        raise ValueError(f"{target!r} is the target. Leave it out of drop=.")
    outcomes = _read_columns(sheet, test_sheet, target_at, roles, loss)
    read = {at: column for at, column in outcomes.items() if isinstance(column, _Column)}
    left_out = {at: why for at, why in outcomes.items() if isinstance(why, str)}

    y, what = read.pop(target_at), f"target {names[target_at]!r}"
    notes, rows = list(sheet.notes), np.flatnonzero(_filled(y.values))
    if not sheet.has_header:
        first = ", ".join(sheet.cells.iloc[:3, target_at])
        notes.append(
            f"no header, so the columns are numbered 0 to {len(names) - 1}: the target is column "
            f"{target_at}, which begins {first}"
        )
    if len(rows) < len(y.values):
        gaps = as_text(sheet.cells.iloc[~_filled(y.values), target_at])
        written = ", ".join(map(repr, gaps.unique()))
        notes.append(f"rows left out for a blank target ({written}): {len(gaps)}")
    if not len(rows):
        raise ValueError(f"Column {names[target_at]!r} is empty. Choose another target.")
    train, test = (rows[part] for part in prepare.paper_split(len(rows)))
    encoding = targets.choose_encoding(what, y.values[train], y.values[test], loss)
    if test_sheet:
        test = np.flatnonzero(_filled(y.test_values))
    notes.append(
        f"rows: {len(train)} to train, {len(test)} to test, "
        + ("from the test table" if test_sheet else "a tenth unused as in the paper")
    )

    blocks = []
    for at, name in enumerate(names):
        if at in read and _filled(read[at].values[train]).any():
            block, note = _encode(read[at], train, test)
            blocks.append(block)
            notes.append(f"{name}: {note}")
        elif at != target_at:
            notes.append(f"{name}: left out, {left_out.get(at, 'being blank in training')}")
    if not blocks:
        reasons = "".join(f" {names[at]!r} is left out, {why}." for at, why in left_out.items())
        raise ValueError(f"There is no usable column beside the target. Add one.{reasons}")
    x_train, x_test = (np.column_stack(side) for side in zip(*blocks))
    return Dataset(
        x_train,
        encoding.apply(y.values[train]),
        x_test,
        encoding.apply(y.test_values[test]),
        encoding.loss,
        notes=(*encoding.notes, *notes),
        target_name=names[target_at],
        target_scale=encoding.scale if y.quantity and y.quantity.to_scale else None,
    )


def _position(sheet: Sheet, name: str) -> int:
    """Where the column called `name` is, going by its exact name first."""
    names = list(sheet.cells.columns)
    if not sheet.has_header:
        if re.fullmatch(r"-?\d+", name) and -len(names) <= int(name) < len(names):
            return int(name) % len(names)
        raise ValueError(
            f"There is no column {name!r}: the file seems to have no header, so its columns are "
            f"numbered 0 to {len(names) - 1}. Pass a number, such as target=-1 for the last."
        )
    exact = [at for at, other in enumerate(names) if other == name]
    matches = exact or [at for at, other in enumerate(names) if name_key(other) == name_key(name)]
    if not matches:
        checks.one_of("column", name, names)
    if len(matches) > 1:
        raise ValueError(f"{len(matches)} columns are called {name!r}. Rename all but one.")
    return matches[0]


def _read_columns(
    sheet: Sheet, test_sheet: Sheet | None, target_at: int, roles: dict[int, str], loss: Loss | None
) -> dict[int, _Column | str]:
    """By position, each column as read, or else the reason for leaving it out."""
    dropped = [at for at, role in roles.items() if role == "drop"]
    kept = {at: cells for at, (_, cells) in enumerate(sheet.cells.items()) if at not in dropped}
    marks = _decimal_marks(kept, sheet.semicolons)
    # If it is the only input, a column 1, 2, 3, ... is the x of a curve and not a row number.
    inputs = sheet.cells.columns.delete(target_at)
    is_curve = sum(not columns.is_id(name) for name in inputs) == 1

    def test_cells(cells: pd.Series) -> pd.Series:
        return _same_column(test_sheet, cells.name) if test_sheet else cells

    def read(at: int, cells: pd.Series) -> _Column | str:
        is_target, named_as_id = at == target_at, columns.is_id(cells.name)
        scaled = not (is_target and loss and loss.takes_counts)
        as_written, as_numbers = roles.get(at) == "categorical", roles.get(at) == "numeric"
        quantity = None if as_written else columns.quantity(cells, marks[at], is_target, scaled)
        if quantity is None and as_numbers:
            raise ValueError(f"Column {cells.name!r} holds text. Leave it out of numeric=.")
        if quantity is None:
            if not (is_target or as_written) and columns.is_free_text(cells):
                return f"being names, IDs or free text ({cells.nunique()} different)"
            texts = as_text(cells), as_text(test_cells(cells))
            category = cache(columns.categories(texts[0], is_target, as_written))
            own, other = (part.map(category).to_numpy(str) for part in texts)
            return _Column(own, other, None)
        values = quantity.read(cells)
        if np.isnan(values).all() and not is_target:
            return "being blank"
        are_numbers = bool(marks[at])  # and not dates
        may_be_counter = (named_as_id or (are_numbers and not is_curve)) and not as_numbers
        if may_be_counter and not is_target and columns.is_row_number(values, named_as_id):
            return "being a row number or an ID (numeric= keeps it)"
        return _Column(values, quantity.read(test_cells(cells)) if test_sheet else values, quantity)

    outcomes: dict[int, _Column | str] = dict.fromkeys(dropped, "as asked")
    problems = []
    for at, cells in kept.items():
        try:
            outcomes[at] = read(at, cells)
        except UnclearColumn as problem:
            problems.append(str(problem))
    if problems:
        remedy = (
            "Write a column's cells alike (1234.5, 2024-12-31, empty if missing), or name it in "
            "drop= to leave it out, or in categorical= to take each text as a category."
        )
        raise ValueError("\n".join([*problems, remedy]))
    return outcomes


def _same_column(test_sheet: Sheet, name: str) -> pd.Series:
    if name_key(name) not in map(name_key, test_sheet.cells.columns):
        raise ValueError(f"The test table has no column {name!r}. Give it those of training.")
    cells = test_sheet.cells.iloc[:, _position(test_sheet, name)]
    return cells.rename_axis(f"{cells.index.name} of the test table")


def _decimal_marks(table: dict[int, pd.Series], semicolons: bool) -> dict[int, set[str]]:
    """Each column's possible marks. 1.234 is read as other columns' numbers are, if they tell."""
    marks = {at: columns.decimal_marks(cells) for at, cells in table.items()}
    usual = {mark for options in marks.values() if len(options) == 1 for mark in options}
    if not usual and not semicolons:
        numbers = (cells for at, cells in table.items() if marks[at] and cells.dtype == object)
        usual = set() if any("," in "".join(cells) for cells in numbers) else {"."}
    # A column that allows none of the usual marks keeps its own.
    return {at: (options & usual) or options for at, options in marks.items()}


def _filled(values: np.ndarray) -> np.ndarray:
    return values != "" if values.dtype.kind == "U" else ~np.isnan(values)


def _encode(column: _Column, train: np.ndarray, test: np.ndarray) -> tuple[prepare.Pair, str]:
    """A column's inputs for the training rows and the test rows, and a note on them."""
    parts = column.values[train], column.test_values[test]
    blanks = (~_filled(column.values)).sum()
    if column.quantity:
        gaps = f", blanks ({blanks}) at the mean" if blanks else ""
        return prepare.standardise(*parts), f"{column.quantity.kind}, standardised{gaps}"
    names = np.unique(column.values[_filled(column.values)])
    hot_train, hot_test = ((part[:, None] == names).astype(np.float32) for part in parts)
    note = f"{len(names)} categories, one-hot ({targets.listed(names)})"
    if blanks:
        note += f", blanks ({blanks}) in none"
    if unseen := (_filled(parts[1]) & ~hot_test.any(1)).sum():
        note += f", test rows of other categories ({unseen}) in none"
    return (hot_train, hot_test), note

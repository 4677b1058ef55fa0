"""From a CSV file to a `Dataset`, prepared as the paper prepares California Housing."""

import csv
import io
import re
import unicodedata
from collections import Counter

import numpy as np

from bvdjax import checks
from bvdjax.data import prepare, targets
from bvdjax.data.columns import Column
from bvdjax.data.dataset import Dataset

_HEAD = 100  # The delimiter and the header are sought in this many rows.
_ID = re.compile(r"(?i:column 1|unnamed: 0|index|row|#|(.*[ _.])?id)|.*[a-z]I[Dd]")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)


def from_csv(text: str, name: str, source: str, target: str | None, loss: str | None) -> Dataset:
    """Split the rows 0.6 / 0.1 / 0.3, standardise the numbers and make the categories one-hot."""
    delimiter = max("\t;|,", key=lambda delimiter: _evenness(text, delimiter))
    goal, inputs, notes = _columns(text, delimiter, target)

    # 1.234 is read as the other columns' numbers are, and in a plain CSV file as a decimal.
    proven = {min(c.marks) for c in (goal, *inputs) if len(c.marks) == 1}
    dotted = delimiter != ";" and not any(
        "," in "".join(c.values) for c in (goal, *inputs) if c.marks
    )
    mark = min(proven) if len(proven) == 1 else "." if dotted else None

    y, kind = goal.read(mark, scaled=loss != "poisson")
    if kind == "categories" and "NA" in goal.cells:
        goal.refuse("NA", "which may be a class or a gap. Rename the class, or empty the cell.")
    rows = np.flatnonzero(goal.filled)
    if len(rows) < len(y):
        notes.append(f"rows left out for a blank target: {len(y) - len(rows)}")
    train, test = (rows[part] for part in prepare.paper_split(len(rows)))
    notes.append(
        f"rows: {len(train)} to train, {len(test)} to test, a tenth unused as in the paper"
    )
    ys, loss, how = targets.encode(f"target {goal.name!r}", y[train], y[test], loss)

    blocks = []
    for column in inputs:
        block, note = _encode(column, mark, train, test)
        blocks += [block] if block else []
        notes.append(f"{column.name}: {note}")
    if not blocks:
        raise ValueError(
            f"{name} has no usable column beside {goal.name!r}. Add one to learn from."
        )
    x_train, x_test = (np.column_stack(side) for side in zip(*blocks))
    return Dataset(x_train, ys[0], x_test, ys[1], loss, name, source, (*how, *notes))


def _encode(
    column: Column, mark: str | None, train: np.ndarray, test: np.ndarray
) -> tuple[prepare.Pair | None, str]:
    if not column.filled[train].any():
        return None, "left out, being blank in every training row"
    x, kind = column.read(mark)
    blanks = (~column.filled).sum()
    if kind == "categories":
        names = np.unique(x[column.filled])
        hot = np.eye(len(names), dtype=np.float32)[np.searchsorted(names, x)]
        hot[~column.filled] = 0
        note = f"{len(names)} categories, one-hot ({targets.listed(names)})"
        return (hot[train], hot[test]), note + (f", blanks ({blanks}) in none" if blanks else "")
    if _ID.fullmatch(column.name) and not (x % 1).any() and len(np.unique(x)) == len(x):
        return None, "left out, being a row number or an ID"
    note = f"{kind}, standardised" + (f", blanks ({blanks}) at the mean" if blanks else "")
    return prepare.standardise(x[train], x[test]), note


def _evenness(text: str, delimiter: str) -> int:
    """How many of the first rows `delimiter` cuts into the same number of cells, two or more."""
    lines = re.sub(r'"[^"]*"', "", "\n".join(text.split("\n", _HEAD)[:_HEAD])).split("\n")
    return max(Counter(filter(None, (line.count(delimiter) for line in lines))).values(), default=0)


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line number."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for row in reader:
            rows.append((line, list(map(_tidy, row))))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"Line {line} is not valid CSV ({error}). Check its quotes.") from None
    return [(line, row) for line, row in rows if any(row)]


def _tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).split())


def _key(name: str) -> str:
    return re.sub(r"[ _-]", "", _tidy(name)).casefold()


def _columns(
    text: str, delimiter: str, target: str | None
) -> tuple[Column, list[Column], list[str]]:
    """The target's column and the others, from below the fullest row that names the target."""
    rows = _rows(text, delimiter)
    if len(rows) < 2:
        raise ValueError("The file holds no table. Give it a header and a row for each example.")
    head = [row for _, row in rows[:_HEAD]]
    named = [row for row in head if target and _key(target) in map(_key, row)]
    header = max(named or head, key=lambda row: sum(map(bool, row)))
    top = head.index(header)
    body = rows[top + 1 :]
    if not target:
        raise ValueError(f"Name the column to predict with --target: {', '.join(header)}.")
    found = [i for i, name in enumerate(header) if name == target] or [
        i for i, name in enumerate(header) if _key(name) == _key(target)
    ]
    if not found:
        checks.one_of("column", target, filter(None, header))
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are called {target!r}. Rename all but one.")

    width = max(i for i, name in enumerate(header) if name) + 1
    for line, row in body:
        if len(row) < width or any(row[len(header) :]):
            raise ValueError(
                f"Line {line} has {len(row)} cells ({delimiter.join(row)[:40]!r}), but the header "
                f"on line {rows[top][0]} has {width}. Complete, quote or delete the line."
            )
    lines = [line for line, _ in body]
    columns = [
        Column(
            name or f"column {i + 1}", [row[i] if i < len(row) else "" for _, row in body], lines
        )
        for i, name in enumerate(header)
    ]
    goal = columns.pop(found[0])
    if not goal.values:
        raise ValueError(f"Column {goal.name!r} is empty. Choose another target.")
    for column in goal, *columns:
        if _TOTAL.fullmatch(last := column.cells[-1]) and column.cells.count(last) == 1:
            column.refuse(last, "which looks like a summary of the rows above. Delete the line.")
    notes = [f"header on line {rows[top][0]}, the lines above it skipped"] if top else []
    return goal, [column for column in columns if column.values], notes

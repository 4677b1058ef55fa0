"""A run's CSV files. They are rewritten as text, so that what a user added stays as it was."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from bvdjax.files import atomic

type Row = Mapping[str, object]


def read_rows(path: Path) -> list[dict[str, str]]:
    """The rows as text, or none if there is no such file."""
    return list(csv.DictReader(io.StringIO(_read_text(path)), restval="")) if path.exists() else []


def read_frame(path: Path) -> pd.DataFrame:
    return pd.read_csv(io.StringIO(_read_text(path)), keep_default_na=False, na_values=["nan", ""])


def _read_text(path: Path) -> str:
    """The file's text, less the empty rows that a spreadsheet leaves at its end."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is no longer UTF-8 text. Save it as CSV UTF-8.") from None
    text = re.sub(r"\n[,\n]*\Z", "\n", text)
    lengths = [len(cells) for cells in csv.reader(io.StringIO(text)) if cells]
    if "\n" not in text.lstrip() or lengths[0] < 2 or max(lengths) > lengths[0]:
        cause = "it lacks its header, or the commas between cells"
    elif not text.endswith("\n") and lengths[-1] < min(lengths[:-1]):
        cause = "its last row is cut short"
    else:
        return text
    raise ValueError(f"{path} is damaged: {cause}. Restore it, or delete it to redo it.")


def write_rows(path: Path, rows: Iterable[Row], axes: Sequence[str]) -> None:
    """Write the rows in the order of their axes, which are the first columns."""
    ordered = sorted(rows, key=lambda row: [_rank(row[axis]) for axis in axes])
    columns = dict.fromkeys([*axes, *(column for row in ordered for column in row)])
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ordered)
    with atomic(path) as file:
        file.write(text.getvalue().encode())


def _rank(cell: object) -> tuple[float, str]:
    """Numbers by size, then words."""
    try:
        return float(str(cell)), ""
    except ValueError:
        return float("inf"), str(cell)

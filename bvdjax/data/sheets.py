"""From a file or a DataFrame to a sheet: named columns of cells, not yet interpreted."""

import csv
import gzip
import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import pandas as pd
from python_calamine import CalamineWorkbook

from bvdjax.data.columns import as_text, is_amount, is_gap, tidy

_HEAD = 100  # The delimiter and the header are sought in this many rows.
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)

type Rows = dict[int, list[str]]  # The cells of each line of a file, by its number.


class Sheet(NamedTuple):
    """A table. Each column of `cells` holds floats, or text with "" for an empty cell.

    The name of its index, such as "line {}", is how messages point at a row.
    """

    cells: pd.DataFrame
    notes: list[str]
    has_header: bool = True
    semicolons: bool = False  # whether they separate the cells, which hints at a decimal comma
    categorical: tuple[int, ...] = ()  # the positions of a DataFrame's `category` columns


def name_key(name: str) -> str:
    """A column's name without its case and spacing."""
    return re.sub(r"[ _-]", "", tidy(name)).casefold()


def read(table: Path | pd.DataFrame, target: str | None) -> Sheet:
    """The sheet in a DataFrame or a file. `target` helps to tell the header from a title."""
    try:
        contents = _contents(table) if isinstance(table, Path) else table
    except Exception as error:  # Each library has its own kinds for a damaged file.
        remedy = "Check the path, or save the table again."
        raise ValueError(f"Cannot read {table} ({error}). {remedy}") from error
    if isinstance(contents, pd.DataFrame):
        return _from_frame(contents)
    if isinstance(contents, str):
        return from_text(contents, target)
    largest = max(contents, key=lambda name: contents[name].size)
    rows = contents[largest].apply(as_text).to_numpy().tolist()
    notes = [f"sheet: {largest}, the largest of {len(contents)}"] if len(contents) > 1 else []
    return _from_rows(dict(enumerate(rows, 1)), target, notes)


def _contents(path: Path) -> pd.DataFrame | dict[str, pd.DataFrame] | str:
    """A Parquet file's table, a workbook's tabs by name, or any other file's text."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return pd.read_parquet(path)
    if suffix.startswith(".xls"):
        book = CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
        tabs = (book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names)
        return {tab.name: pd.DataFrame(tab.to_python(skip_empty_area=False)) for tab in tabs}
    raw = gzip.decompress(path.read_bytes()) if suffix == ".gz" else path.read_bytes()
    encodings = ["utf_8", "utf_16", "cp1252"]
    if not (texts := charset_normalizer.from_bytes(raw, cp_isolation=encodings, threshold=100)):
        raise ValueError("it is not UTF-8, UTF-16 or Windows-1252")
    return str(texts.best())


def from_text(text: str, target: str | None) -> Sheet:
    """The sheet in delimited text."""
    lines = io.StringIO(text, newline=None).readlines()
    head = re.sub(r'"[^"]*"', "", "".join(lines[:_HEAD])).split("\n")

    def lines_cut_alike(delimiter: str) -> int:
        cuts = Counter(line.count(delimiter) for line in head if delimiter in line)
        return max(cuts.values(), default=0)

    delimiter = max("\t;|,", key=lines_cut_alike)
    aligned = sum(bool(re.search(r"\d  +\d", line)) for line in head) > len(head) / 2
    if lines_cut_alike(delimiter) < 2 or (aligned and delimiter == "\t"):
        delimiter, lines = " ", [line.replace("\t", " ") for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = {}, 1
    try:
        for row in reader:
            rows[line] = list(map(tidy, row))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"Line {line} is not valid CSV ({error}). Check its quotes.") from None
    return _from_rows(rows, target, [])._replace(semicolons=delimiter == ";")


def _from_frame(frame: pd.DataFrame) -> Sheet:
    columns, categorical = [], []
    for at, (name, column) in enumerate(frame.reset_index(drop=True).items()):
        if isinstance(column.dtype, pd.CategoricalDtype) and column.nunique() <= len(column) / 2:
            categorical.append(at)
        column = column.dt.total_seconds() if column.dtype.kind == "m" else column
        cells = column.astype(float) if column.dtype.kind in "iuf" else as_text(column)
        columns.append(cells.rename(str(name)))
    table = pd.concat(columns, axis=1).rename_axis("row {}")
    return Sheet(table, [], categorical=tuple(categorical))


def _from_rows(rows: Rows, target: str | None, notes: list[str]) -> Sheet:
    """Find the header, and leave out the titles, comments and totals around the table."""
    rows = {line: row for line, row in rows.items() if any(row)}
    head = {line: row for line, row in list(rows.items())[:_HEAD] if _width(row) > 1}
    if len(head) < 2:
        raise ValueError("The file holds no table. Give it two columns, and a row per example.")
    header_line = _header_line(head, target)
    top = header_line or min(head)
    header = rows[top] if header_line else [str(i) for i in range(len(rows[top]))]
    start = header_line + 1 if header_line else top
    body = {line: row for line, row in rows.items() if line >= start and len(row) > 1}
    if not all(map(is_amount, header)):  # Joined files repeat the header.
        body = {line: row for line, row in body.items() if row != header}
    while body and _is_footer(body):
        body.popitem()

    width = max(i for i, name in enumerate(header) if name) + 1
    for line, row in body.items():
        if len(row) < width or any(row[len(header) :]):
            raise ValueError(
                f"Line {line} has {len(row)} cells ({', '.join(row)[:40]!r}), but line {top} has "
                f"{width}. Complete, quote or delete the line."
            )
    names = [name or f"column {i + 1}" for i, name in enumerate(header)]
    padded = [row[: len(names)] + [""] * (len(names) - len(row)) for row in body.values()]
    cells = pd.DataFrame(padded, pd.Index(body, name="line {}"), names, dtype=object)

    if skipped := [str(line) for line in rows if line not in body and line != top]:
        notes.append(f"lines skipped as titles, comments or totals: {', '.join(skipped[:20])}")
    return Sheet(cells, notes, has_header=bool(header_line))


def _width(row: list[str]) -> int:
    """How many cells are filled. The first always counts, as it is empty above row names."""
    return 1 + sum(map(bool, row[1:]))


def _is_footer(body: Rows) -> bool:
    """Whether the last row is a total, or a remark in its first cell."""
    last = body[next(reversed(body))]
    labels = [cell for cell in last if _TOTAL.fullmatch(cell)]
    if _width(last) == 1 and " " in last[0]:
        labels.append(last[0])
    return any(sum(label in row for row in body.values()) == 1 for label in labels)


def _header_line(head: Rows, target: str | None) -> int | None:
    """The header's line, or None. It is the fullest line, preferring those that name the target."""
    # A whole number may be a column's position, which a row of data could hold by chance.
    key = name_key(target) if target and not re.fullmatch(r"-?\d+", target) else None
    naming = [line for line, row in head.items() if key and key in map(name_key, row)]
    line = max(naming or head, key=lambda line: _width(head[line]))
    below = [row for later, row in head.items() if later > line and row != head[line]]
    return line if len(naming) == 1 or _reads_as_names(head[line], below) else None


def _reads_as_names(row: list[str], below: list[list[str]]) -> bool:
    """Whether a row holds names, and not an example like the rows below it."""
    columns = [[other[at] for other in below if at < len(other)] for at in range(len(row))]
    numbers = [cell for cell in row if is_amount(cell)]
    words = [at for at, cell in enumerate(row) if not (is_amount(cell) or is_gap(cell))]
    new_words = [at for at in words if row[at] not in columns[at]]
    for at in new_words:
        if sum(map(is_amount, columns[at])) > 0.9 * len(below):
            return True
    if not numbers:
        return len(new_words) >= len(words) / 2
    # Numbers name columns as years, or as the positions that pandas writes.
    years = all(re.fullmatch(r"(19|20)\d\d", cell) for cell in numbers)
    positions = numbers == [str(i) for i in range(len(numbers))]
    return len(numbers) > 1 and new_words == words and (years or positions)

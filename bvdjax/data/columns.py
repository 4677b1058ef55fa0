"""Reading one column of a spreadsheet's text as numbers or as categories."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import numpy as np

from bvdjax.data.targets import FEW

MOST_CATEGORIES = 1000
MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"}

_SPELLING = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_UNIT = re.compile(r" ?(?:[$€£¥₹%]|(?<![^\d ])[^\W\d]+$) ?", re.MULTILINE)
_NUMBER = r"[-+]?(?:(?:[1-9]\d?\d?(?:[{1} ']\d\d\d)+|\d+)(?:[{0}]\d*)?|[{0}]\d+)(?:[eE][-+]?\d+)?"
_LINES = {m[0]: re.compile(f"(?:{_NUMBER.format(*m)}\n)*+") for m in (".,", ",.")}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[ T][\d:.]+)?")
_DATE = re.compile(r"\d[-/.]\w+[-/.]\d|\d:\d\d|\d \w+ \d{4}|\d, \d{4}")
_AMOUNT = re.compile(r"^\W*\d|\d[.,]\d|[$€£¥₹%]|^[A-Z]{3} \d")


@dataclass
class Column:
    """A header, its cells without outer spaces, and the line of the file that each is on."""

    name: str
    cells: list[str]
    lines: list[int]

    @cached_property
    def filled(self) -> np.ndarray:
        return np.array([cell.lower() not in MISSING for cell in self.cells])

    @cached_property
    def values(self) -> list[str]:
        return [cell for cell, filled in zip(self.cells, self.filled) if filled]

    @cached_property
    def marks(self) -> set[str]:
        """The decimal marks under which every value is a number."""
        return {mark for mark, lines in _LINES.items() if lines.fullmatch(self._bare)}

    @cached_property
    def _bare(self) -> str:
        """The values, one to a line, less any unit that all of them share."""
        text = unicodedata.normalize("NFKC", "\n".join(self.values)).translate(_SPELLING) + "\n"
        if unit := _UNIT.search(self.values[0]):
            bare, count = re.subn(f" ?{re.escape(unit[0].strip())} ?", "", text)
            text = bare if count == len(self.values) else text
        return re.sub(r"\((.+)\)\n", r"-\1\n", text)  # Accountants' negative numbers.

    def read(self, usual_mark: str | None) -> tuple[np.ndarray, str]:
        """Numbers with NaN for blanks, or else text with "" for blanks; and which it is."""
        if self.marks:
            numbers, kind = self._numbers(usual_mark), "numbers"
        elif all(map(_ISO_DATE.fullmatch, self.values)):
            numbers, kind = self._days(), "dates"
        else:
            self._check_categories()
            return np.where(self.filled, self.cells, ""), "categories"
        column = np.full(len(self.cells), np.nan)
        column[self.filled] = numbers
        return column, kind

    def refuse(self, cell: str, problem: str) -> NoReturn:
        line = self.lines[self.cells.index(cell)]
        raise ValueError(f"Column {self.name!r} has {cell!r} on line {line}, {problem}")

    def _numbers(self, usual_mark: str | None) -> np.ndarray:
        marks = self.marks & {usual_mark} or self.marks
        if len(marks) > 1 and (cell := _first(r"\d[.,]\d", self.values)):
            self.refuse(
                cell,
                "whose mark may be a decimal mark or a thousands separator. "
                "Save the column without separators, or with a fourth decimal.",
            )
        mark = max(marks)
        plain = self._bare.translate(str.maketrans(mark, ".", " '.,".replace(mark, "")))
        numbers = np.array(plain.split(), np.float64)
        if (huge := abs(numbers) > np.finfo(np.float32).max).any():
            self.refuse(self.values[huge.argmax()], "which overflows. Correct or empty the cell.")
        return numbers

    def _days(self) -> np.ndarray:
        import pandas as pd

        dates = pd.to_datetime(self.values, format="ISO8601", errors="coerce")
        if dates.hasnans:
            self.refuse(self.values[dates.isna().argmax()], "which is no date. Correct the cell.")
        return np.asarray((dates - dates.min()) / pd.Timedelta(days=1))

    def _check_categories(self) -> None:
        distinct = list(dict.fromkeys(self.values))
        sample = distinct[:MOST_CATEGORIES]
        if _most(_DATE.search(cell) for cell in sample):
            cell = next((c for c in distinct if not _ISO_DATE.fullmatch(c)), distinct[0])
            self.refuse(cell, "among dates or times. Write all as YYYY-MM-DD or as numbers.")
        plain = max(
            ([bool(p.fullmatch(c + "\n")) for c in sample] for p in _LINES.values()), key=sum
        )
        amounts = len(distinct) > FEW // 2 and _most(_AMOUNT.search(cell) for cell in sample)
        if _most(plain) or amounts:
            self.refuse(
                self._odd_one(),
                "among numbers. Write them all alike, with one unit, and leave missing ones empty. "
                "If they are categories, start each with a letter.",
            )
        if len(distinct) > min(MOST_CATEGORIES, max(FEW, len(self.values) // 2)):
            raise ValueError(
                f"Column {self.name!r} has {len(distinct)} different texts in {len(self.cells)} "
                "rows, like an ID or free text. Delete it, or group it into fewer categories."
            )
        spellings: dict[str, str] = {}
        for cell in distinct:
            if len(cell) > 1 and (other := spellings.setdefault(cell.lower(), cell)) != cell:
                self.refuse(cell, f"and {other!r} elsewhere. Spell them alike, or further apart.")

    def _odd_one(self) -> str:
        """The first value that is not a number of the kind that most values are."""
        odd = ([c for c in self.values if not p.fullmatch(c + "\n")] for p in _LINES.values())
        cells = min(odd, key=len) or self.values
        return _first(r"^\D*$", cells) or cells[0]


def _most(flags: Iterable[object]) -> bool:
    return bool(np.mean([bool(flag) for flag in flags]) >= 0.5)


def _first(pattern: str, cells: list[str]) -> str | None:
    return next(filter(re.compile(pattern).search, cells), None)

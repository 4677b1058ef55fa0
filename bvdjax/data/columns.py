"""Reading one column of a spreadsheet's text as numbers or as categories."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import numpy as np

from bvdjax.data.targets import FEW

_MOST_CATEGORIES = 1000
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"}

_SPELLING = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_UNIT = re.compile(r"[$€£¥₹%]|(?<=[\d ])°?[^\W\d]+$")
_NUMBER = r"[-+]?(?:(?:[1-9]\d?\d?(?:[{1} ']\d\d\d)+|\d+)(?:[{0}]\d*)?|[{0}]\d+)(?:[eE][-+]?\d+)?"
_IS_NUMBER = {".": re.compile(_NUMBER.format(*".,")), ",": re.compile(_NUMBER.format(*",."))}
_ISO_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d(?:[ T][-+\d:.Z]+)?")
_DATE = re.compile(r"^\d{1,4}[-/. ](\d\d?|[^\W\d]+)[-/. ]\d{2,4}\b|\d:\d\d|\d, \d{4}$")
_AMOUNT = re.compile(r"^\W*\d|\d[.,]\d|[$€£¥₹%]|^[A-Z]{3} \d")


@dataclass
class Column:
    """A header, its cells without outer spaces, and the line of the file that each is on."""

    name: str
    cells: list[str]
    lines: list[int]

    @cached_property
    def filled(self) -> np.ndarray:
        return np.array([cell.lower() not in _MISSING for cell in self.cells], bool)

    @cached_property
    def values(self) -> list[str]:
        return [cell for cell, filled in zip(self.cells, self.filled) if filled]

    @cached_property
    def marks(self) -> set[str]:
        """The decimal marks under which every value is a number."""
        return {
            mark for mark, number in _IS_NUMBER.items() if all(map(number.fullmatch, self._bare))
        }

    @cached_property
    def _bare(self) -> list[str]:
        """The values less their usual unit. Where there is one, a value without it becomes ""."""
        text = "\n".join(self.values).translate(_SPELLING)
        cells = re.sub(r"(?m)^\((.+)\)$", r"-\1", text).split("\n")  # Accountants' negatives.
        units = Counter(unit and unit[0] for unit in map(_UNIT.search, cells[:100]))
        if unit := units.most_common(1)[0][0]:
            return [cell.replace(unit, "", 1).strip() if unit in cell else "" for cell in cells]
        return cells

    def read(self, usual_mark: str | None, scaled: bool = True) -> tuple[np.ndarray, str]:
        """Numbers with NaN for blanks, or else text with "" for blanks; and which it is.

        `usual_mark` settles whether 1,234 is a thousand or one. That makes no difference to a
        column in which every value looks so, if it is then `scaled`.
        """
        if self.marks:
            numbers, kind = self._numbers(usual_mark, scaled), "numbers"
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
        raise ValueError(f"Column {self.name!r} has {cell[:40]!r} on line {line}, {problem}")

    def _numbers(self, usual_mark: str | None, scaled: bool) -> np.ndarray:
        text = "\n".join(self._bare)
        marks = self.marks & {usual_mark} or self.marks
        if len(marks) > 1 and (used := {mark for mark in marks if mark in text}):
            marks = used
            if not (scaled and text.count(min(used)) == len(self.values) and len(used) == 1):
                self.refuse(
                    next(cell for cell in self.values if min(used) in cell),
                    "whose mark may be a decimal mark or a thousands separator. "
                    "Save the column without separators, or with a fourth decimal.",
                )
        mark = max(marks)
        text = text.translate(str.maketrans(mark, ".", " '.,".replace(mark, "")))
        numbers = np.array(text.split(), np.float64)
        if (huge := abs(numbers) > np.finfo(np.float32).max).any():
            self.refuse(self.values[huge.argmax()], "which overflows. Correct or empty the cell.")
        return numbers

    def _days(self) -> np.ndarray:
        import pandas as pd

        dates = pd.to_datetime(self.values, format="ISO8601", errors="coerce", utc=True)
        if dates.hasnans:
            self.refuse(self.values[dates.isna().argmax()], "which is no date. Correct the cell.")
        return np.asarray((dates - dates.min()) / pd.Timedelta(days=1))

    def _check_categories(self) -> None:
        """Refuse text that is really dates, numbers with a flaw, IDs or misspelt categories."""
        bare = dict(zip(self.values, self._bare))
        half = len(bare) / 2
        if sum(bool(_DATE.search(cell)) for cell in bare) > half:
            cell = next(cell for cell in bare if not _ISO_DATE.fullmatch(cell))
            self.refuse(cell, "among dates or times. Write them all as YYYY-MM-DD or as numbers.")
        odd = min(
            ([c for c in bare if not n.fullmatch(bare[c])] for n in _IS_NUMBER.values()), key=len
        )
        numbers = len(bare) - len(odd) >= max(2, half)
        if not numbers and len(bare) > min(_MOST_CATEGORIES, max(FEW, len(self.values) // 2)):
            self.refuse(
                self.values[0],
                f"one of {len(bare)} different texts, like an ID or free text. Delete the column, "
                "or turn it into a few categories or plain numbers.",
            )
        if numbers or (len(bare) > 10 and sum(bool(_AMOUNT.search(cell)) for cell in bare) > half):
            self.refuse(
                odd[0],
                "among numbers. Write them all alike, with one unit, and leave missing ones empty. "
                "If they are categories, start each with a letter.",
            )
        spellings: dict[str, str] = {}
        for cell in bare:
            other = spellings.setdefault(re.sub(r"[ _]|\.$", "", cell.casefold()), cell)
            if other != cell and len(cell) > 1:
                self.refuse(cell, f"and {other!r} elsewhere. Spell them alike, or further apart.")

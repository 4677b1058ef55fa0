"""Deciding whether a column of cells holds numbers, dates or categories."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from bvdjax.data.targets import FEW

_BLANKS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"}
_MOST_CATEGORIES = 1000

# What stands for a missing number or date, though among other text it would be a category.
_FILLER = re.compile(r"none|nil|missing|unknown|n\.[ad]\.?|[-\u2013\u2014.*]+|#\S+[!?]", re.I)
_SPELLING = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_NEGATIVE = re.compile(r"^\((.+)\)$|^(.*\d)-$")  # as accountants write it: (5) or 5-
_UNIT = re.compile(r"[$€£¥₹%]|^(USD|EUR|GBP|CHF)|(?<=[\d ])°?[^\W\d]+(/[^\W\d]+)?$")
_NUMBER = r"[-+]?(?:(?:[1-9]\d?\d?(?:[{1} ']\d\d\d)+|\d+)(?:[{0}]\d*)?|[{0}]\d+)(?:[eE][-+]?\d+)?"
# By decimal mark, which is {0} in `_NUMBER`. The other mark, {1}, may separate thousands.
_NUMBER_WITH = {
    ".": re.compile(_NUMBER.format(".", ",")),
    ",": re.compile(_NUMBER.format(",", ".")),
}
_DATE = re.compile(
    r"^\d{1,4}(st|nd|rd|th)?[-/. ](\d\d?|[^\W\d]+,?)[-/. ]\d{1,4}(\b|T)"  # 8 Aug 2021, 2021-08-08
    r"|([a-z.] \d\d?(st|nd|rd|th)?,?|, \d\d? [^\W\d]+) \d{4}$"  # Aug 8, 2021; Sun, 8 Aug 2021
    r"|\d:\d\d"  # a time
)
_DAY_AND_MONTH = re.compile(r"(\d\d?)[-/. ](\d\d?)[-/. ](.+)")
_ID = re.compile(
    r"(?i:column 1|unnamed: 0|index|instant|obs|row(.?names?|.?number)?|#|(.*[ _.])?(id|no\.?))"
    r"|.*[a-z]I[Dd]"
)
_YEARS = range(1500, 2101)


class UnclearColumn(ValueError):
    """A column that cannot be read without a guess."""

    def __init__(self, cells: pd.Series, cell: object, problem: str) -> None:
        place = cells.index.name.format(cells.index[cells == cell][0])  # such as "line {}"
        super().__init__(f"Column {cells.name!r} has {str(cell)[:40]!r} on {place}, {problem}")


@dataclass(frozen=True)
class Quantity:
    """A column of numbers or dates.

    Attributes:
        kind: What it holds, for messages.
        parse: From texts to floats, with NaN for any that is not of this kind.
        to_scale: False if the numbers may all be 1,000 times too small.
    """

    kind: str
    parse: Callable[[list[str]], np.ndarray]
    to_scale: bool = True

    def read(self, cells: pd.Series) -> np.ndarray:
        """Floats, with NaN for blanks."""
        if cells.dtype == float:
            values, flaws = cells.to_numpy(), np.zeros(len(cells), bool)
        else:
            texts = list(_tally(cells))
            values = cells.map(dict(zip(texts, self.parse(texts)))).to_numpy(float)
            flaws = np.isnan(values) & cells.isin(texts).to_numpy()
        flaws = flaws | (abs(values) > np.finfo(np.float32).max)
        if flaws.any():
            raise UnclearColumn(cells, cells[flaws].iloc[0], f"among {self.kind}.")
        return values


def tidy(text: str) -> str:
    """Text in one Unicode form, with single spaces and none around it."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def as_text(cells: pd.Series) -> pd.Series:
    """Cells of any type as text, as a file would have them: "2" for 2.0, and "" for a gap."""
    texts = [str(c).removesuffix(".0") if isinstance(c, float) else tidy(str(c)) for c in cells]
    return pd.Series(texts, cells.index, object, cells.name).mask(cells.isna(), "")


def is_gap(text: str) -> bool:
    """Whether `text`, among numbers or dates, stands for a missing one."""
    return text.lower() in _BLANKS or bool(_FILLER.fullmatch(text))


def is_id(name: str) -> bool:
    """Whether a header is one that IDs and row numbers usually have."""
    return bool(_ID.fullmatch(name))


def is_amount(text: str) -> bool:
    """Whether `text` is a number, with any unit and either decimal mark."""
    number, _ = _split_unit(text)
    return any(pattern.fullmatch(number) for pattern in _NUMBER_WITH.values())


def decimal_marks(cells: pd.Series) -> set[str]:
    """The decimal marks under which every cell is blank or a number in one and the same unit."""
    if cells.dtype == float:
        return set(_NUMBER_WITH)
    amounts = list(map(_split_unit, _tally(cells)))
    lone_number = len(amounts) < 2 and any(map(_FILLER.fullmatch, set(cells)))  # such as 0 and None
    if lone_number or len({unit for _, unit in amounts}) > 1:
        return set()
    numbers = [number for number, _ in amounts]
    return {mark for mark, number in _NUMBER_WITH.items() if all(map(number.fullmatch, numbers))}


def quantity(cells: pd.Series, marks: set[str], is_target: bool, scaled: bool) -> Quantity | None:
    """How to read a column as numbers or dates, or None if it is text.

    Args:
        cells: The column.
        marks: The decimal marks that suit all of it, narrowed by the rest of its table.
        is_target: Whether it is predicted, so that a stray word must not make it classes.
        scaled: Whether it will be standardised.
    """
    tally = Counter[str]() if cells.dtype == float else _tally(cells)
    texts = list(tally)
    if not marks:
        if dates := _dates(cells, tally):
            return dates
        if is_id(cells.name) or not _are_flawed_numbers(tally, is_target):
            return None
        # Take the mark that reads most cells, so that the error names a cell that is flawed.
        unread = {mark: np.isnan(_numbers(texts, None, mark)).sum() for mark in _NUMBER_WITH}
        marks = {min(unread, key=unread.__getitem__)}

    units = Counter(_split_unit(text)[1] for text in texts[:100])
    commonest_unit = max(units, key=units.__getitem__, default="")
    parse = partial(_numbers, unit=commonest_unit)
    marked = [text for text in texts if "." in text or "," in text]
    if len(marks) == 1 or not marked:
        return Quantity("numbers", partial(parse, mark=max(marks)))
    # If every cell looks like 1,234, the two readings differ by a factor that standardising undoes.
    for mark in marks:
        if scaled and all(text.count(mark) == 1 for text in texts):
            return Quantity("numbers", partial(parse, mark=mark), to_scale=False)
    raise UnclearColumn(cells, marked[0], "whose mark may be a decimal or a thousands separator.")


def categories(cells: pd.Series, is_target: bool, as_written: bool) -> Callable[[str], str]:
    """A function from a text to its category, spelt as is commonest in `cells`; "" for a blank."""
    blanks = _BLANKS
    if is_target:
        blanks = {""} if as_written else _BLANKS - _classes_that_look_blank(cells)

    def key(text: str) -> str:
        # Case matters in short codes: A and a are alleles, and Co is not CO.
        is_code = len(text) <= 2 and text.lower() != "no"
        return text if as_written or is_code else re.sub(r"[ _]|\.$", "", text.casefold())

    spellings = {key(text): text for text, _ in reversed(Counter(cells).most_common())}
    return lambda text: "" if text.lower() in blanks else spellings.get(key(text), text)


def is_free_text(cells: pd.Series) -> bool:
    """Whether text repeats too seldom to be categories, as names, IDs and comments do."""
    texts = [text for text in cells if text.lower() not in _BLANKS]
    distinct = len(set(texts))
    return distinct == len(cells) or distinct > min(_MOST_CATEGORIES, max(FEW, len(texts) // 2))


def is_row_number(values: np.ndarray, named_as_id: bool) -> bool:
    """Whether numbers, with NaN for blanks, tell the rows apart and measure nothing."""
    numbers = values[~np.isnan(values)]
    distinct = len(np.unique(numbers))
    if (numbers % 1).any() or distinct < max(2, 0.9 * len(values)):
        return False
    if named_as_id:
        return True
    if distinct < len(numbers):
        return False
    # A counter stays dense when the rows are shuffled, and in order when some are deleted.
    low, high, steps = int(numbers.min()), int(numbers.max()), np.diff(numbers)
    dense = high - low < 1.1 * distinct
    in_order = (steps > 0).all() and np.median(steps) < 2
    if 0 <= low <= max(1, high / 20):
        return bool(dense or in_order)
    # A short run of heights or ages, or any run of years, is a measurement.
    return dense and distinct >= 100 and not (low in _YEARS and high in _YEARS)


def _tally(cells: pd.Series) -> Counter[str]:
    """How often each text occurs that is not a gap."""
    return Counter({text: n for text, n in Counter(cells.tolist()).items() if not is_gap(text)})


def _are_flawed_numbers(tally: Counter[str], is_target: bool) -> bool:
    """Whether texts are numbers with slips among them, and not categories such as 2, 3, 4, 5+."""
    words = [text for text in tally if not is_amount(text)]
    if len(tally) > min(FEW, tally.total() / 2):
        # Tickets and serial numbers mix digits and letters too, but have no decimals.
        decimals = [text for text in tally if re.fullmatch(r"-?\d+[.,]\d+", text)]
        few_words = len(tally) > 2 and len(words) <= max(1, len(tally) / 10)
        return few_words or len(decimals) > len(tally) / 2
    return is_target and len(tally) > 2 and sum(tally[word] for word in words) == 1


def _classes_that_look_blank(cells: pd.Series) -> set[str]:
    """Those of "na", "nan" and "null" that name a class of this target, and do not mark a gap."""
    counts = cells.value_counts()
    plain = [text for text in counts.index if text.lower() not in _BLANKS]
    classes = set()
    for text in sorted({"Na", "Nan", "Null", "na", "null", "NA", "NULL"} & set(counts.index)):
        common = counts[text] >= counts[plain].mean() / 2
        if common and text.isupper() and not all(label.isupper() for label in plain):
            raise UnclearColumn(cells, text, "which may be a class or a gap.")
        if common or text.istitle():  # Programs write a gap in one case throughout.
            classes.add(text.lower())
    return classes


def _split_unit(text: str) -> tuple[str, str]:
    text = _NEGATIVE.sub(r"-\1\2", text.translate(_SPELLING))
    unit = _UNIT.search(text)
    return (text.replace(unit[0], "", 1).strip(), unit[0]) if unit else (text, "")


def _numbers(texts: list[str], unit: str | None, mark: str) -> np.ndarray:
    thousands_separators = " '.,".replace(mark, "")
    plain = str.maketrans(mark, ".", thousands_separators)
    values = np.full(len(texts), np.nan)
    for i, (number, its_unit) in enumerate(map(_split_unit, texts)):
        if unit in (None, its_unit) and _NUMBER_WITH[mark].fullmatch(number):
            values[i] = float(number.translate(plain))
    return values


def _dates(cells: pd.Series, tally: Counter[str]) -> Quantity | None:
    """How to read a column in which nine cells of ten are dates or times."""
    texts = [text for text in tally if _DATE.search(text)]
    if sum(tally[text] for text in texts) <= 0.9 * tally.total():
        return None
    in_digits = [match for text in texts if (match := _DAY_AND_MONTH.match(text))]
    day_first = any(int(match[1]) > 12 for match in in_digits)
    month_first = any(int(match[2]) > 12 for match in in_digits)

    def moments(texts: list[str]) -> pd.DatetimeIndex:
        ordered = [_month_first(text, day_first) if _DATE.search(text) else "" for text in texts]
        return pd.to_datetime(ordered, format="mixed", errors="coerce", utc=True)

    dates = moments(texts)
    if dates.isna().mean() > 0.5:  # phone numbers, versions or scores
        return None
    swappable = [match[0] for match in in_digits if int(match[1]) != int(match[2])]
    if swappable and day_first == month_first:
        raise UnclearColumn(cells, swappable[0], "where the day or the month may come first.")
    # A year of two digits is read as the nearest to today, so 1950 to 1999 would wrap around.
    latest = texts[dates.argmax()]
    if dates.max().year - dates.min().year > 75 and str(dates.max().year) not in latest:
        raise UnclearColumn(cells, latest, "whose century is unclear.")
    return Quantity(
        f"dates from {dates.min():%Y-%m-%d} to {dates.max():%Y-%m-%d}",
        lambda texts: np.asarray((moments(texts) - dates.min()) / pd.Timedelta(days=1)),
    )


def _month_first(text: str, day_first: bool) -> str:
    """A date in the order that pandas expects, or "" if its month would be past 12."""
    if not (match := _DAY_AND_MONTH.match(text)):
        return text
    month, day = (match[2], match[1]) if day_first else (match[1], match[2])
    return f"{month}/{day}/{match[3]}" if int(month) <= 12 else ""

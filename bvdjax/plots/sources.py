"""Reading what users pass to a plot, runs and DataFrames alike, into one form."""

import dataclasses
import numbers
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from bvdjax import checks
from bvdjax.plots import style
from bvdjax.sweeps.store import Run

# One run or table, several, or several under their labels.
type Plottable = Run | pd.DataFrame | Source
type Data = Plottable | Sequence[Plottable] | Mapping[str, Plottable]
type Label = str | Sequence[str] | None

# Columns of a run that are never its axes, and those that usually follow from its axes.
OUTCOMES = (*style.LOOKS, "diverged", "seconds", "device")
DERIVED = ("parameters", "rows", "learning_rate", "trials")


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """Rows of one run or DataFrame.

    Attributes:
        origin: The run or DataFrame as the user passed it.
        table: The rows.
        axes: The columns that together tell the rows apart.
        name: The run's name. A DataFrame has none.
        label: What the user asked to call it.
        recipe: The run's settings.
        folder: The name of the run's folder.
        fixed: The values to which the rows were narrowed, as text.
    """

    origin: object
    table: pd.DataFrame
    axes: list[str]
    name: str = ""
    label: str = ""
    recipe: Mapping[str, object] = dataclasses.field(default_factory=dict)
    folder: str = ""
    fixed: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        return f"The run {self.name}" if self.name else "The table"

    @property
    def varying(self) -> list[str]:
        """The axes that have more than one value."""
        return [axis for axis in self.axes if self.table[axis].nunique() > 1]

    def has(self, column: str) -> bool:
        """Whether the column exists and holds a value."""
        return column in self.table and bool(self.table[column].notna().any())

    def require(self, column: str) -> None:
        """Refuse a column that is missing or empty."""
        present = [str(name) for name in self.table if self.has(name)]
        if not self.has(column):
            raise ValueError(
                f"{self} has no values of {column!r}. It has: "
                f"{', '.join(name for name in present if not name.endswith('_se'))}."
            )

    def numbers(self, column: str) -> np.ndarray:
        """A column as floats, with NaN where it is missing or not finite."""
        if not self.has(column):
            return np.full(len(self.table), np.nan)
        try:
            values = self.table[column].astype("Float64").to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError):
            raise ValueError(f"{column!r} does not hold numbers. Draw another column.") from None
        return np.where(np.isfinite(values), values, np.nan)

    def values(self, column: str) -> list[str]:
        """A column's distinct values as text, in order."""
        return distinct_in_order(self.table[column].map(as_text))

    def narrowed(self, column: str, wanted: object) -> "Source":
        """The rows in which a column has the wanted value, or one of a list of values."""
        values = wanted if isinstance(wanted, list | range | np.ndarray | pd.Series) else [wanted]
        choices = [as_text(value) for value in values]
        rows = self.table[self.table[column].map(as_text).isin(choices)]
        if rows.empty:
            raise ValueError(
                f"{self} has no {column} {' or '.join(choices)}. "
                f"Choose from: {', '.join(self.values(column))}."
            )
        fixed = {**self.fixed, column: choices[0]} if len(choices) == 1 else self.fixed
        return dataclasses.replace(self, table=rows, fixed=fixed)


def read(
    data: Data,
    label: Label = None,
    where: Mapping[str, object] | None = None,
    *,
    table: str = "results",
    drawn: Collection[str] = (),
) -> list[Source]:
    """A `Source` for each run or DataFrame, narrowed to the values in `where`.

    Args:
        table: Which table to take from a run.
        drawn: The columns that will be drawn, which therefore are not a DataFrame's axes.
    """
    sources = []
    for item, text in labelled(data, label):
        source = _source(item, table, drawn)
        sources.append(dataclasses.replace(source, label=text or source.label))
    for column, wanted in (where or {}).items():
        known = dict.fromkeys(str(name) for source in sources for name in source.table)
        checks.one_of("column", column, [name for name in known if not name.endswith("_se")])
        # A run that lacks the column stays whole, so a grid's slice can lie beside a plain sweep.
        sources = [s.narrowed(column, wanted) if column in s.table else s for s in sources]
    return sources


def table_for(*columns: str | None) -> str:
    """Which table of a run a plot needs, given the columns that the user named."""
    return "history" if "epoch" in columns else "results"


def labelled(data: Data, label: Label = None) -> list[tuple[Plottable, str]]:
    """Each run or DataFrame with its label, which is empty if it has none."""
    if isinstance(data, Mapping):
        items, label = list(data.values()), list(data) if label is None else label
    else:
        items = list(data) if isinstance(data, list | tuple) else [data]
    if not items:
        raise ValueError("There is nothing to draw. Pass at least one run or DataFrame.")
    for item in items:
        if not isinstance(item, pd.DataFrame | Source) and not hasattr(item, "tables"):
            raise ValueError(
                f"Cannot draw a {type(item).__name__}. Pass a run, a DataFrame or a list of them; "
                "bvdjax.load_run opens a run's folder."
            )
    if label is None:
        return [(item, "") for item in items]
    labels = list(label) if isinstance(label, list | tuple) else [label]
    if len(labels) != len(items):
        raise ValueError(f"label= has {len(labels)} for {len(items)} runs. Give one for each.")
    return [(item, as_text(text)) for item, text in zip(items, labels)]


def as_text(value: object) -> str:
    """A value as figures show it, and as keywords select it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return "None" if value is pd.NA else str(value)
    number = float(value)
    if np.isnan(number):  # how a table holds a setting of None
        return "None"
    return f"{number:.0f}" if number.is_integer() and abs(number) < 1e12 else f"{number:g}"


def distinct_in_order(texts: Collection[str]) -> list[str]:
    """The distinct texts: numbers in rising order, then the others as they came."""
    distinct = list(dict.fromkeys(texts))
    as_numbers = pd.to_numeric(pd.Series(distinct, dtype=object), errors="coerce")
    return [distinct[index] for index in np.argsort(as_numbers.to_numpy(float), kind="stable")]


def is_numeric(values: pd.Series) -> bool:
    """Whether a column holds numbers. Booleans count as names."""
    return values.dtype.kind in "iuf"


def _source(item: Plottable, table: str, drawn: Collection[str]) -> Source:
    if isinstance(item, Source):
        return item
    if isinstance(item, pd.DataFrame):
        index_levels = [level for level in item.index.names if level and level not in item]
        rows = (item.reset_index(index_levels) if index_levels else item).reset_index(drop=True)
        if rows.empty:
            raise ValueError("The table has no rows. Check how it was filtered.")
        source = Source(item, rows, _infer_axes(rows, drawn))
    else:
        axes = [*item.axes, "epoch"] if table == "history" else list(item.axes)
        folder = item.directory.resolve().name if item.directory else ""
        source = Source(item, item.to_pandas(table), axes, item.name, "", item.recipe, folder)
    for axis in source.axes:
        values = source.table[axis] = source.table[axis].infer_objects()
        if not is_numeric(values) or not np.isfinite(source.numbers(axis)).all():
            source.table[axis] = values.astype(object).map(as_text)
    return source


def _infer_axes(table: pd.DataFrame, drawn: Collection[str]) -> list[str]:
    """The columns that tell a DataFrame's rows apart.

    The first is the width, or else the leftmost setting. Others join, those with few values
    first, while they split the rows further. Repeated names, such as models', can be the second
    even if they do not.
    """
    settings = [
        column
        for column in table
        if column not in (*OUTCOMES, *drawn) and not str(column).endswith("_se")
    ]
    texts = table[settings].astype(object).map(as_text)
    counts = texts.nunique()
    settings.sort(key=lambda column: (column != "width", column in DERIVED))
    axes = settings[:1]
    for column in sorted(settings[1:], key=lambda column: (column in DERIVED, counts[column])):
        splits = texts.duplicated([*axes, column]).sum() < texts.duplicated(axes).sum()
        names_groups = not is_numeric(table[column]) and 1 < counts[column] < len(table)
        if splits or (names_groups and len(axes) == 1):
            axes.append(column)
    return axes

"""Giving each curve a look of its own, and a legend that explains the looks."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D

from bvdjax.plots import style
from bvdjax.plots.sources import Source, is_numeric

DASHES = "-", "--", ":", "-."
MARKERS = "o", "s", "^", "D", "v", "P", "X", "<", ">"


@dataclasses.dataclass
class Curve:
    """One column of one series, as a line in its band of one standard error."""

    series: int
    column: str
    name: str
    line: Line2D
    band: PolyCollection

    @property
    def y(self) -> np.ndarray:
        return np.asarray(self.line.get_ydata(), float)


def dress(curves: Sequence[Curve], series: Sequence[Source], names: Sequence[str]) -> list[Line2D]:
    """Set each curve's look, and return the legend's entries.

    One series shows each column in that column's own look. With several, colour tells the series
    apart if there are one or two columns, and the columns otherwise. Dashes and markers tell
    apart whatever colour does not.
    """
    column_names = {curve.column: curve.name for curve in curves}
    columns = list(column_names)
    looks = _looks(columns)

    if len(series) == 1:
        for curve in curves:
            look = looks[curve.column]
            pattern = {"linestyle": "--" if look.dashed else "-", "marker": look.marker}
            _set_look(curve, look.colour, pattern, hollow=look.dashed)
        return [curve.line for curve in curves] if len(curves) > 1 or names[0] else []

    if len(columns) <= 2:
        colours = _series_colours(series)
        for curve in curves:
            index = columns.index(curve.column)
            _set_look(curve, colours[curve.series], _pattern(index), hollow=index > 0)
        return _entries(names, colours, list(column_names.values()) if len(columns) > 1 else [])

    for curve in curves:
        look = looks[curve.column]
        _set_look(curve, look.colour, _pattern(curve.series), hollow=look.dashed)
    return _entries(list(column_names.values()), [looks[c].colour for c in columns], names)


def draw(ax: Axes, entries: Sequence[Artist]) -> int:
    """Put a legend above the axes, where it covers no data. Returns its number of rows."""
    if not entries:
        return 0
    labels = [str(entry.get_label()) for entry in entries]
    columns = _columns(labels)
    ax.legend(
        entries,
        labels,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=columns,
        frameon=False,
        fontsize=8,
        columnspacing=0.8,
        handletextpad=0.4,
        borderaxespad=0,
    )
    return math.ceil(len(entries) / columns)


def _set_look(curve: Curve, colour: str, pattern: dict[str, str], hollow: bool) -> None:
    curve.line.update({"color": colour, "markerfacecolor": "none" if hollow else colour, **pattern})
    curve.band.set_facecolor(colour)


def _entries(
    coloured: Sequence[str], colours: Sequence[str], patterned: Sequence[str]
) -> list[Line2D]:
    """Legend entries for the names that colours stand for, then for those that patterns do."""
    entries = [
        Line2D([], [], color=colour, label=style.literal(name))
        for name, colour in zip(coloured, colours)
    ]
    for index, name in enumerate(patterned):
        entries.append(Line2D([], [], color="0.35", markersize=4, label=style.literal(name)))
        entries[-1].update(_pattern(index))
    return entries


def _series_colours(series: Sequence[Source]) -> list[str]:
    """Shades for the rising values of one run's axis, and distinct hues for anything else."""
    first = series[0]
    one_run = all(other.origin is first.origin for other in series)
    numeric = all(is_numeric(first.table[column]) for column in first.fixed)
    if (one_run and numeric and first.fixed) or len(series) > len(style.PALETTE):
        return style.shades(len(series))
    return list(style.PALETTE)


def _looks(columns: Sequence[str]) -> dict[str, style.Look]:
    """The known columns' own looks, and for a user's columns colours that those leave free."""
    known = {column: style.LOOKS[column] for column in columns if column in style.LOOKS}
    taken = {look.colour for look in known.values()}
    free = [colour for colour in style.PALETTE if colour not in taken] or [style.GREY]
    unknown = [column for column in columns if column not in known]
    return known | {
        column: style.Look(column, free[index % len(free)], MARKERS[index % len(MARKERS)])
        for index, column in enumerate(unknown)
    }


def _pattern(index: int) -> dict[str, str]:
    return {"linestyle": DASHES[index % len(DASHES)], "marker": MARKERS[index % len(MARKERS)]}


def _columns(labels: Sequence[str]) -> int:
    """The number of columns that gives the fewest rows and still fits across a panel."""
    handle, room = 7, 68  # in characters
    for rows in range(1, len(labels)):
        columns = np.array_split([len(label) for label in labels], math.ceil(len(labels) / rows))
        if sum(handle + column.max() for column in columns) <= room:
            return len(columns)
    return 1

"""A column over two axes, as a grid of coloured cells."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import LogNorm, Normalize

from bvdjax.plots import scales, style
from bvdjax.plots.series import choose_x, other_axes, split, title_and_labels
from bvdjax.plots.sources import (
    Data,
    Label,
    Source,
    as_text,
    distinct_in_order,
    is_numeric,
    read,
    table_for,
)

MOST_NUMBERED = 8  # rows or columns of cells that each show their value
MOST_ROW_TICKS = 12


def heat_map(
    data: Data,
    column: str | None = None,
    ax: Axes | None = None,
    *,
    x: str | None = None,
    y: str | None = None,
    label: Label = None,
    **where: object,
) -> Axes:
    """Draw a column over two axes, with one cell for each point. Missing points stay blank.

    The colours are logarithmic if the values are positive and span a factor of 30 or more.

    Args:
        data: A run or a DataFrame. Several, in a list or a dict by label, are stacked as rows.
        column: The column to draw. By default the test error, or the risk if there is none.
        ax: Where to draw.
        x: The column along x. By default the first axis that varies.
        y: The column along y. By default the grid's other axis. "epoch" draws the history.
        label: A name for the data, or one for each in a list.
        **where: Keep the rows with these values, as in `subsample=0.5`.

    Returns:
        The `Axes`. Its first collection is the mesh of cells, `[y, x]`.

    Example:
        >>> import pandas as pd, bvdjax
        >>> table = pd.DataFrame({"width": [8, 64] * 2, "decay": [0, 0, 1, 1], "gap": [4, 3, 2, 1]})
        >>> bvdjax.plots.heat_map(table, "gap").collections[0].get_array().tolist()
        [[4.0, 3.0], [2.0, 1.0]]
    """
    sources = read(data, label, where, table=table_for(x, y, *where), drawn=[column or ""])
    column = column or headline(sources)
    for source in sources:
        for name in filter(None, [column, y]):
            source.require(name)
    if x is None and y is not None:
        x = next(iter(other_axes(sources[0], y)), None)
    x = choose_x(sources, x)
    if x == y:
        raise ValueError(f"Both axes would be {x}. Pass another column as x= or y=.")
    if len(sources) == 1 and y is None:
        if not (others := other_axes(sources[0], x)):
            raise ValueError(
                f"{sources[0]} varies only in {x}, and a heat map needs two axes. Sweep a second "
                "with over=, or pass y='epoch' for a run made with record=."
            )
        y = others[0]

    rows = [row for source in sources for row in split(source, x, [y] if y else [])]
    x_values = distinct_in_order([value for row in rows for value in row.values(x)])
    cells = np.array([_cells(row, column, x, x_values) for row in rows])
    common, row_names = title_and_labels(rows)
    if len(sources) == 1 and y is not None:
        common = ", ".join(filter(None, [sources[0].label, title_and_labels(sources)[0]]))
        row_names = [scales.tick_label(row.fixed[y]) for row in rows]

    ax = style.axes(ax)
    ax.grid(False)
    _paint(ax, cells, scales.unit([column], sources))
    _tick(ax, x_values, row_names, all(is_numeric(row.table[x]) for row in rows))
    ax.set_xlabel(scales.axis_label(x, sources))
    ax.set_ylabel(scales.axis_label(y, sources) if y and len(sources) == 1 else "")
    style.set_title(ax, style.heading([column]), common)
    return ax


def headline(sources: Sequence[Source]) -> str:
    """The column that best sums up a run: the test error of classifiers, and otherwise the risk."""
    return "test_error" if all(source.has("test_error") for source in sources) else "risk"


def _cells(row: Source, column: str, x: str, x_values: list[str]) -> np.ndarray:
    values = pd.Series(row.numbers(column), index=row.table[x].map(as_text))
    if values.index.has_duplicates:
        raise ValueError(f"{row} has several points at one {x}. Pass one of {row.axes} as x=.")
    return values.reindex(x_values).to_numpy()


def _paint(ax: Axes, cells: np.ndarray, unit: str) -> None:
    finite = cells[np.isfinite(cells)]
    wide = finite.size and finite.min() > 0 and finite.max() >= 30 * finite.min()
    y_edges, x_edges = (np.arange(count + 1) - 0.5 for count in cells.shape)
    mesh = ax.pcolormesh(x_edges, y_edges, cells, norm=LogNorm() if wide else Normalize())
    mesh.set_cmap("viridis")
    ax.figure.colorbar(mesh, ax=ax, label=unit).ax.tick_params(labelsize=8)
    if max(cells.shape) <= MOST_NUMBERED:
        _number(ax, mesh, cells)


def _number(ax: Axes, mesh: QuadMesh, cells: np.ndarray) -> None:
    for row, column in np.argwhere(np.isfinite(cells)).tolist():
        value = cells[row, column]
        colour = "black" if np.asarray(mesh.norm(value)) > 0.55 else "white"
        ax.text(column, row, f"{value:.3g}", ha="center", va="center", fontsize=7, color=colour)


def _tick(ax: Axes, x_values: list[str], row_names: list[str], numeric_x: bool) -> None:
    if numeric_x:
        labels = [scales.tick_label(value) for value in x_values]
        shown = scales.uncrowded(np.arange(len(labels)), labels)
        ax.set_xticks(shown, [labels[index] for index in shown])
    else:
        scales.name_x(ax, x_values)
    step = math.ceil(len(row_names) / MOST_ROW_TICKS)
    ax.set_yticks(range(0, len(row_names), step), map(style.literal, row_names[::step]))
    ax.tick_params(labelsize=8)

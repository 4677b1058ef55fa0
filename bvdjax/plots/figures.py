"""Whole figures: every view that some runs allow, with a caption, written to a folder."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bvdjax.plots import style, views
from bvdjax.plots.heat import headline, heat_map
from bvdjax.plots.series import choose_x, other_axes, run_name, slices, split
from bvdjax.plots.sources import Data, Plottable, Source, as_text, labelled, read, table_for
from bvdjax.progress import counted

MOST_SLICES = 12  # of a grid with three or more axes, in one figure
MOST_LISTED = 10  # values of an axis, in a caption


def save_figures(
    run: Data, directory: str | Path | None = None, x: str | None = None
) -> list[Path]:
    """Write every view that the data allows, as PNG and PDF.

    The names are `bias_variance`, `bias_variance_diversity`, `residual`, `error` and `heat_map`,
    and from a history `history`, `history_error` and `history_heat_map`. To compare several runs,
    or the lines of a grid, each term gets a panel. Further axes each get a row of panels.

    Args:
        run: A run or a DataFrame, a list of them, or a dict of them by label.
        directory: Where to write. By default the run's folder, or for runs in `A` and `B` a
            folder `A-vs-B` beside the first.
        x: The column along x. By default the first axis that varies.

    Returns:
        The paths written.

    Example:
        >>> import tempfile, pandas as pd, bvdjax
        >>> table = pd.DataFrame({"width": [8, 64], "test_error": [0.3, 0.1]})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     [path.name for path in bvdjax.plots.save_figures(table, folder)]
        ['error.png', 'error.pdf']
    """
    items = labelled(run)
    directory = directory or _default_directory([item for item, _ in items])
    results = read(run, table=table_for(x))
    if not any(source.axes for source in results):  # single points, so the runs are the x axis
        results = [_with_run_axis(source, results) for source in results]
    x = choose_x(results, x)
    histories = [
        source
        for item, label in items
        if "history" in getattr(item, "tables", ())
        for source in read(item, label or None, table="history")
    ]
    paths = []
    for name, figure in (_result_figures(results, x) | _history_figures(histories, x)).items():
        if figure is not None:
            style.footnote(figure, _caption_text(results))
            paths += style.save(figure, Path(directory, name))
    return paths


def caption(figure: Figure, *runs: Data) -> None:
    """Say under a figure how many trials, which points and what hardware made each run.

    Args:
        figure: The figure.
        *runs: Runs or DataFrames, or lists or dicts of them. Each gets a line.

    Example:
        >>> import pandas as pd, bvdjax
        >>> figure, _ = bvdjax.plots.panels()
        >>> bvdjax.plots.caption(figure, pd.DataFrame({"width": [8, 64], "trials": 50}))
        >>> figure.get_supxlabel()
        '50 trials; width 8, 64'
    """
    style.footnote(figure, _caption_text([source for run in runs for source in read(run)]))


def _result_figures(sources: Sequence[Source], x: str) -> dict[str, Figure | None]:
    """Each view of the results by its file's name, or None if the data does not allow it."""
    # The risk gets an axis of its own where it would otherwise lie flat along the bottom.
    dwarfed = any(
        source.table["variance"].max() > 30 * source.table["risk"].max()
        for source in _having(sources, views.RESIDUAL_TERMS)
    )
    residual = functools.partial(views.residual, twin=dwarfed)
    return {
        "bias_variance": _lines(sources, x, views.bias_variance, views.NETWORK_TERMS),
        "bias_variance_diversity": _lines(
            sources, x, views.bias_variance_diversity, views.UNIT_TERMS, log=True
        ),
        "residual": _lines(sources, x, residual, views.RESIDUAL_TERMS),
        "error": _lines(sources, x, views.error, ["test_error"]),
        "heat_map": _heat_maps(sources, x),
    }


def _history_figures(sources: Sequence[Source], x: str) -> dict[str, Figure | None]:
    """Each view of the histories by its file's name, or None if the data does not allow it."""
    widest = [views.widest(source) for source in sources]
    with_x = [source for source in sources if x != "epoch" and source.has(x)]
    return {
        "history": _lines(widest, "epoch", views.history, views.UNIT_TERMS, log=True),
        "history_error": _lines(sources, "epoch", views.error, ["test_error"]),
        "history_heat_map": _heat_maps(with_x, x, "epoch"),
    }


def _lines(
    sources: Sequence[Source],
    x: str,
    view: Callable[..., Axes],
    columns: Sequence[str],
    log: bool = False,
) -> Figure | None:
    """A view of one series in one panel, or of several series with a panel for each column."""
    # Each row of panels holds one slice of every grid, and the whole of every other run.
    parts = [
        [part for part in slices(s, other_axes(s, x)[1:]) if _having([part], columns)]
        for s in _having(sources, columns)
    ]
    if not (parts := [own for own in parts if own]):
        return None
    sliced = [own for own in parts if len(own) > 1]
    whole = [own[0] for own in parts if len(own) == 1]
    rows = [[*filter(None, row), *whole] for row in itertools.zip_longest(*sliced)] or [whole]
    series = [
        [one for part in row for one in split(part, x) if _having([one], columns)] for row in rows
    ]
    apart = len(columns) > 1 and any(len(row) > 1 for row in series)
    if not apart:
        figure, axes = _wrapped_panels(len(rows))
        for row, ax in zip(series, axes):
            view(row, ax, x=x)
    else:
        figure, axes = style.panels(min(len(rows), MOST_SLICES), len(columns))
        for (row, column), ax in zip(itertools.product(series, columns), axes):
            views.curve(row, column, ax, x=x, log=log and column != "risk")
    _note_missing_slices(figure, len(rows))
    return figure


def _heat_maps(sources: Sequence[Source], x: str, y: str | None = None) -> Figure | None:
    """A heat map for each grid, or for each slice of a grid with more than two axes."""
    maps = []
    for source in sources:
        others = other_axes(source, x)
        second = y or next(iter(others), None)
        if second in others and source.table[x].nunique() > 1:
            named = dataclasses.replace(source, name=run_name(source, sources))
            parts = slices(named, [axis for axis in others if axis != second])
            maps += [
                (part, second)
                for part in parts
                if part.has(headline([source])) and not part.table.duplicated([x, second]).any()
            ]
    if not maps:
        return None
    figure, axes = _wrapped_panels(len(maps))
    for (part, second), ax in zip(maps, axes):
        heat_map(part, ax=ax, x=x, y=second)
    _note_missing_slices(figure, len(maps))
    return figure


def _having(sources: Sequence[Source], columns: Sequence[str]) -> list[Source]:
    return [source for source in sources if all(map(source.has, columns))]


def _wrapped_panels(count: int) -> tuple[Figure, np.ndarray]:
    """Up to `MOST_SLICES` panels, at most four to a row."""
    count = min(count, MOST_SLICES)
    figure, axes = style.panels(math.ceil(count / 4), min(count, 4))
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def _note_missing_slices(figure: Figure, count: int) -> None:
    if count > MOST_SLICES:
        figure.suptitle(f"The first {MOST_SLICES} of {count} slices of the grid")


def _caption_text(sources: Sequence[Source]) -> str:
    lines = []
    for source in sources:
        trials = source.values("trials") if source.has("trials") else []
        length = "steps" if source.recipe.get("steps") or "steps" in source.axes else "epochs"
        facts = []
        if trials and "trials" not in source.axes:
            facts.append(counted(" or ".join(trials), "trial"))
        if source.recipe.get(length) and length not in source.axes:
            facts.append(counted(as_text(source.recipe[length]), length.removesuffix("s")))
        facts += [f"{axis} {_listed(source.values(axis))}" for axis in source.axes]
        facts += source.values("device") if source.has("device") else []
        name = source.label or run_name(source, sources)
        lines.append(style.literal(": ".join(filter(None, [name, "; ".join(facts)]))))
    return "\n".join(lines)


def _listed(values: list[str]) -> str:
    if len(values) <= MOST_LISTED:
        return ", ".join(values)
    return f"{values[0]} to {values[-1]} ({len(values)} values)"


def _default_directory(items: Sequence[Plottable]) -> Path:
    runs = [item for item in items if not isinstance(item, pd.DataFrame | Source)]
    stored = [run.directory for run in runs if run.directory is not None]
    if len(stored) < len(items):
        raise ValueError("This data has no folder. Pass directory= for its figures.")
    if len(stored) == 1:
        return stored[0]
    name = "-vs-".join(folder.resolve().name for folder in stored)
    return stored[0].resolve().parent / name[:120]


def _with_run_axis(source: Source, among: Sequence[Source]) -> Source:
    table = source.table.assign(run=source.label or run_name(source, among))
    return dataclasses.replace(source, table=table, axes=["run"])

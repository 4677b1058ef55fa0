"""The line plots: the paper's three views of a sweep, the errors, the history, and any column."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from bvdjax.plots import style
from bvdjax.plots.panel import Panel
from bvdjax.plots.series import choose_x, split
from bvdjax.plots.sources import Data, Label, Source, is_numeric, read, table_for
from bvdjax.progress import counted

NETWORK_TERMS = "risk", "ensemble_bias", "ensemble_variance"
UNIT_TERMS = "risk", "bias", "variance", "diversity"
RESIDUAL_TERMS = "risk", "variance", "residual"
ERRORS = "test_error", "train_error"


def curve(
    data: Data,
    column: str | Sequence[str],
    ax: Axes | None = None,
    *,
    x: str | None = None,
    by: str | Sequence[str] | None = None,
    label: Label = None,
    log: bool = False,
    **where: object,
) -> Axes:
    """Draw any column against any other, in a band of `COLUMN_se` if there is such a column.

    Args:
        data: A run or a DataFrame, a list of them, or a dict of them by label.
        column: The column to draw, or several.
        ax: Where to draw. Runs that earlier calls drew there are told apart from these.
        x: The column along x. By default the first axis that varies. "epoch" draws the history.
        by: The column, or columns, whose values each get a line. By default a grid's other axis.
        label: The legend's name for the data, or one for each in a list.
        log: Make the y axis logarithmic, unless a value is negative.
        **where: Keep the rows with these values, as in `subsample=0.5` or `width=[8, 64]`.

    Returns:
        The `Axes`.

    Example:
        >>> import pandas as pd, bvdjax
        >>> table = pd.DataFrame({"width": [8, 64] * 2, "decay": [0, 0, 1, 1], "gap": [4, 3, 2, 1]})
        >>> [line.get_label() for line in bvdjax.plots.curve(table, "gap").lines]
        ['decay = 0: gap', 'decay = 1: gap']
    """
    columns = [column] if isinstance(column, str) else list(column)
    panel = _draw(data, columns, ax, x, by, label, where)
    return panel.finish(style.heading(panel.columns), log=log)


def bias_variance(
    run: Data,
    ax: Axes | None = None,
    *,
    x: str | None = None,
    by: str | Sequence[str] | None = None,
    label: Label = None,
    **where: object,
) -> Axes:
    """Draw the classical view, of the network as a whole: risk = bias + variance.

    Args:
        run: Runs or DataFrames, with `risk`, `ensemble_bias` and `ensemble_variance`.
        ax: Where to draw.
        x: The column along x. By default the first axis that varies.
        by: The column whose values each get lines. By default a grid's other axis.
        label: The legend's name for the run, or one for each in a list.
        **where: Keep the rows with these values, as in `subsample=0.5`.

    Returns:
        The `Axes`.

    Example:
        >>> import pandas as pd, bvdjax
        >>> row = {"width": 8, "risk": 3, "ensemble_bias": 2, "ensemble_variance": 1}
        >>> [line.get_label() for line in bvdjax.plots.bias_variance(pd.DataFrame([row])).lines]
        ['risk', "network's bias", "network's variance"]
    """
    panel = _draw(run, NETWORK_TERMS, ax, x, by, label, where)
    return panel.finish("The network: risk = bias + variance")


def bias_variance_diversity(
    run: Data,
    ax: Axes | None = None,
    *,
    x: str | None = None,
    by: str | Sequence[str] | None = None,
    label: Label = None,
    **where: object,
) -> Axes:
    """Draw the view of the hidden units: risk = bias + variance - diversity.

    The y axis is logarithmic, unless a term is negative, as it can be under the 0/1 loss.

    Args:
        run: Runs or DataFrames, with `risk`, `bias`, `variance` and `diversity`.
        ax: Where to draw.
        x: The column along x. By default the first axis that varies.
        by: The column whose values each get lines. By default a grid's other axis.
        label: The legend's name for the run, or one for each in a list.
        **where: Keep the rows with these values, as in `subsample=0.5`.

    Returns:
        The `Axes`.

    Example:
        >>> import pandas as pd, bvdjax
        >>> terms = {"risk": [1], "bias": [5], "variance": [2], "diversity": [6]}
        >>> table = pd.DataFrame({"width": [8], **terms})
        >>> [line.get_label() for line in bvdjax.plots.bias_variance_diversity(table).lines]
        ['risk', "units' bias", "units' variance", 'diversity']
    """
    panel = _draw(run, UNIT_TERMS, ax, x, by, label, where)
    return panel.finish("The units: risk = bias + variance - diversity", log=True)


def residual(
    run: Data,
    ax: Axes | None = None,
    *,
    twin: bool = False,
    log: bool = False,
    x: str | None = None,
    by: str | Sequence[str] | None = None,
    label: Label = None,
    **where: object,
) -> Axes:
    """Draw risk = units' variance + residual, where the residual is units' bias - diversity.

    The residual is drawn by its size. It is negative, except where its point is ringed.

    Args:
        run: Runs or DataFrames, with `risk`, `variance` and `residual`.
        ax: Where to draw.
        twin: Give the risk a y axis of its own, for when the other terms dwarf it.
        log: Make the y axis logarithmic.
        x: The column along x. By default the first axis that varies.
        by: The column whose values each get lines. By default a grid's other axis.
        label: The legend's name for the run, or one for each in a list.
        **where: Keep the rows with these values, as in `subsample=0.5`.

    Returns:
        The `Axes`.

    Example:
        >>> import pandas as pd, bvdjax
        >>> table = pd.DataFrame([{"width": 8, "risk": 1, "variance": 3, "residual": -2}])
        >>> bvdjax.plots.residual(table).lines[-1].get_ydata()
        array([2.])
    """
    panel, series = _prepare(run, RESIDUAL_TERMS, ax, x, by, label, where)
    for one in series:
        panel.add(one, "risk", twin=twin)
        panel.add(one, "variance")
        panel.add(one, "residual", size=True)
        _ring_positive(panel, one)
    panel.scale_x()
    if len(panel.series) == 1:
        _mark_sign_changes(panel, series[0])
    _mark_diverged(panel, series, "risk")
    return panel.finish("What cancels: risk = variance + residual", log=log)


def error(
    run: Data,
    ax: Axes | None = None,
    *,
    x: str | None = None,
    by: str | Sequence[str] | None = None,
    label: Label = None,
    **where: object,
) -> Axes:
    """Draw a classifier's test error and, if it is known, its training error.

    Args:
        run: Runs or DataFrames, with `test_error` and optionally `train_error`.
        ax: Where to draw.
        x: The column along x. By default the first axis that varies. "epoch" draws the history.
        by: The column whose values each get lines. By default a grid's other axis.
        label: The legend's name for the run, or one for each in a list.
        **where: Keep the rows with these values, as in `subsample=0.5`.

    Returns:
        The `Axes`.

    Example:
        >>> import pandas as pd, bvdjax
        >>> table = pd.DataFrame({"parameters": [600, 4800], "test_error": [0.3, 0.1]})
        >>> bvdjax.plots.error(table, x="parameters").get_title()
        'Test error'
    """
    panel, series = _prepare(run, ["test_error"], ax, x, by, label, where)
    for one in series:
        for column in filter(one.has, ERRORS):
            panel.add(one, column)
    _mark_diverged(panel, series, "test_error")
    return panel.finish("Test and training error" if len(panel.columns) > 1 else "Test error")


def history(
    run: Data,
    ax: Axes | None = None,
    *,
    width: int | list[int] | None = None,
    x: str = "epoch",
    by: str | Sequence[str] | None = None,
    label: Label = None,
    **where: object,
) -> Axes:
    """Draw the risk and the units' terms at the recorded epochs, on logarithmic axes.

    Epoch 0 has a place of its own. Values below a thousandth of the risk fall off the panel.

    Args:
        run: Runs made with `record=`, or DataFrames with `epoch`, `risk`, `bias`, `variance` and
            `diversity`.
        ax: Where to draw.
        width: The width to draw, or a list of them. By default the widest.
        x: The column along x.
        by: The column whose values each get lines. By default a grid's other axis.
        label: The legend's name for the run, or one for each in a list.
        **where: Keep the rows with these values, as in `subsample=0.5`.

    Returns:
        The `Axes`.

    Example:
        >>> import pandas as pd, bvdjax
        >>> terms = {"risk": [2, 1], "bias": [3, 5], "variance": [0, 2], "diversity": [1, 6]}
        >>> bvdjax.plots.history(pd.DataFrame({"epoch": [0, 100], **terms})).get_xticks()
        array([  0., 100.])
    """
    where = where if width is None else where | {"width": width}
    sources = read(run, label, where, table="history")
    if width is None and "width" not in (x, by):
        sources = [widest(source) for source in sources]
    panel = _draw(sources, UNIT_TERMS, ax, x, by, None, {})
    return panel.finish("The units' terms during training", log=True)


def widest(source: Source) -> Source:
    """The rows of the largest width, or all rows if there are no widths."""
    if "width" in source.axes and is_numeric(source.table["width"]):
        return source.narrowed("width", source.table["width"].max())
    return source


def _prepare(
    data: Data,
    columns: Sequence[str],
    ax: Axes | None,
    x: str | None,
    by: str | Sequence[str] | None,
    label: Label,
    where: Mapping[str, object],
) -> tuple[Panel, list[Source]]:
    """Check the data and split it into series, and only then make or reopen the panel."""
    if x is None and ax is not None:
        x = Panel.on(ax).x or None
    by_columns = [by] if isinstance(by, str) else list(by or [])
    sources = read(data, label, where, table=table_for(x, *by_columns, *where), drawn=columns)
    for source in sources:
        for column in columns:
            source.require(column)
    for column in by_columns:
        if not any(source.has(column) for source in sources):
            sources[0].require(column)
    x = choose_x(sources, x)
    series = [one for source in sources for one in split(source, x, by_columns)]
    panel = Panel.on(ax)
    panel.set_x(x, series)
    return panel, series


def _draw(
    data: Data,
    columns: Sequence[str],
    ax: Axes | None,
    x: str | None,
    by: str | Sequence[str] | None,
    label: Label,
    where: Mapping[str, object],
) -> Panel:
    panel, series = _prepare(data, columns, ax, x, by, label, where)
    for one in series:
        for column in columns:
            panel.add(one, column)
    _mark_diverged(panel, series, columns[0])
    return panel


def _mark_diverged(panel: Panel, series: Sequence[Source], column: str) -> None:
    """Cross out the points at which some trials diverged."""
    x, y = np.concatenate([panel.points(one, column) for one in series], axis=1)
    counts = np.concatenate([panel.points(one, "diverged")[1] for one in series])
    if (marked := counts > 0).any():
        trials = counted(round(counts[marked].sum()), "trial")
        label = "diverged" if panel.x == "epoch" else f"{trials} diverged"
        ax = panel.twin or panel.ax
        ax.plot(x[marked], y[marked], "x", color="red", markersize=11, label=label)


def _ring_positive(panel: Panel, series: Source) -> None:
    x, y = panel.points(series, "residual")
    if (positive := y > 0).any():
        (rings,) = panel.ax.plot(x[positive], y[positive], "o", label="residual > 0")
        rings.set(markersize=10, markerfacecolor="none", color=style.LOOKS["residual"].colour)


def _mark_sign_changes(panel: Panel, series: Source) -> None:
    """Draw a vertical line midway between neighbours whose residuals differ in sign."""
    x, y = panel.points(series, "residual")
    scale, colour = panel.ax.xaxis.get_transform(), style.LOOKS["residual"].colour
    for left in np.flatnonzero(y[:-1] * y[1:] < 0):
        middle = scale.inverted().transform(scale.transform(x[left : left + 2]).mean(keepdims=True))
        panel.ax.axvline(middle[0], color=colour, linestyle=":", label="sign change")

"""The paper's three views of a sweep, and the terms over epochs. Bands are one standard error."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bvdjax.plots import style
from bvdjax.sweeps.store import Run

LINES: dict[str, dict[str, Any]] = {
    "risk": {"marker": "o"},
    "bias": {"marker": "s"},
    "variance": {"marker": "^"},
    "diversity": {"marker": "D", "linestyle": "--", "markerfacecolor": "none"},
    "residual": {"marker": "v", "linestyle": "--"},
}


def bias_variance(run: Run, ax: Axes | None = None) -> Axes:
    """The classical view: risk = bias + variance, of the network as a whole."""
    ax, table = _frame(run, ax)
    for term in "risk", "ensemble_bias", "ensemble_variance":
        _curve(ax, table, term)
    _mark_diverged(ax, table)
    return _legend(ax)


def bias_variance_diversity(run: Run, ax: Axes | None = None) -> Axes:
    """Theorem 1's view, on a log scale: risk = bias + variance - diversity."""
    ax, table = _frame(run, ax)
    ax.set_yscale("log", nonpositive="mask")
    for term in "risk", "bias", "variance", "diversity":
        _curve(ax, table, term)
    _mark_diverged(ax, table)
    return _legend(ax)


def residual(run: Run, ax: Axes | None = None, *, twin: bool = False) -> Axes:
    """Risk = variance + residual, with the residual's size. It is negative unless ringed.

    Args:
        twin: Give the risk an axis of its own, for when the other terms dwarf it.
    """
    ax, table = _frame(run, ax)
    other = ax.twinx() if twin else ax
    _curve(other, table, "risk")
    _curve(ax, table, "variance")
    _curve(ax, table.assign(residual=table.residual.abs()), "residual", "|residual|")
    positive, width = (table.residual > 0).to_numpy(), table.width.to_numpy()
    colour = style.COLOURS["residual"]
    if positive.any():
        ring: dict[str, Any] = {"markersize": 10, "markerfacecolor": "none", "color": colour}
        ax.plot(width[positive], table.residual[positive], "o", label="residual > 0", **ring)
    for count, at in enumerate(np.flatnonzero(positive[1:] != positive[:-1])):
        label = None if count else "sign change"
        ax.axvline(np.sqrt(width[at] * width[at + 1]), color=colour, linestyle=":", label=label)
    if twin:
        other.set_ylabel("risk")
        other.spines["top"].set_visible(False)
    _mark_diverged(other, table)
    return _legend(ax, other)


def history(run: Run, ax: Axes | None = None, *, width: int | None = None) -> Axes:
    """The terms at the recorded epochs, for one width (by default the widest)."""
    ax, table = style.axes(ax), run.to_pandas("history")
    width = table.width.max() if width is None else width
    if width not in table.width.to_numpy():
        raise ValueError(f"The run has no width {width}. Choose from {table.width.unique()}.")
    for term in "risk", "bias", "variance", "diversity":
        _curve(ax, table[table.width == width], term, x="epoch")
    ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="epoch", ylabel=_unit(run), title=style.literal(f"{run.name}, width {width}"))
    return _legend(ax)


def save_figures(run: Run, directory: str | Path | None = None) -> list[Path]:
    """Write each view as PNG and PDF, by default into the run's own folder."""
    if (directory := directory or run.directory) is None:
        raise ValueError("This run has no folder. Pass a directory for its figures.")
    table = run.to_pandas()
    dwarfed = table.variance.max() > 30 * table.risk.max()
    paths = []
    for view in bias_variance, bias_variance_diversity, residual, history:
        if view is not history or "history" in run.tables:
            figure, (ax,) = style.panels()
            residual(run, ax, twin=dwarfed) if view is residual else view(run, ax)
            style.caption(figure, run)
            paths += style.save(figure, Path(directory, view.__name__))
    return paths


def _unit(run: Run) -> str:
    return style.literal(run.recipe["loss"].replace("s_e", "s-e").replace("_", " "))


def _frame(run: Run, ax: Axes | None) -> tuple[Axes, pd.DataFrame]:
    ax, table = style.axes(ax), run.to_pandas()
    xlabel = "width of the swept layer" if run.recipe.get("after") else "width (subpredictors)"
    ax.set(ylabel=_unit(run), title=style.literal(run.name))
    return style.width_axis(ax, table.width, xlabel), table


def _curve(ax: Axes, table: pd.DataFrame, term: str, label: str = "", x: str = "width") -> None:
    kind = term.removeprefix("ensemble_")
    colour, value, error = style.COLOURS[kind], table[term], table[f"{term}_se"]
    ax.plot(table[x], value, color=colour, label=label or kind, markersize=4, **LINES[kind])
    low = (value - error).clip(lower=value / 10 if ax.get_yscale() == "log" else 0)
    ax.fill_between(table[x], low, value + error, color=colour, alpha=0.15, linewidth=0)


def _mark_diverged(ax: Axes, table: pd.DataFrame) -> None:
    if len(diverged := table[table.diverged > 0]):
        label = f"{diverged.diverged.sum()} trials diverged"
        ax.plot(diverged.width, diverged.risk, "x", color="red", markersize=11, label=label)


def _legend(ax: Axes, twin: Axes | None = None) -> Axes:
    other = twin or ax
    drawn = [line for a in dict.fromkeys([other, ax]) for line in a.get_legend_handles_labels()[0]]
    # Above the axes, where no data can be under it.
    tight: dict[str, Any] = {"columnspacing": 0.8, "handletextpad": 0.4, "borderaxespad": 0}
    rows = -(-len(drawn) // 4)
    ax.legend(
        handles=drawn,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=-(-len(drawn) // rows),
        frameon=False,
        fontsize=8,
        **tight,
    )
    ax.set_title(ax.get_title(), pad=30)
    return ax

"""Scales, ticks and labels that suit the values on an axis."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, NullFormatter

from bvdjax.plots import style
from bvdjax.plots.sources import Source, as_text

ALWAYS_LOGARITHMIC = ("width", "parameters", "epoch")
MOST_TICKS = 10
CHARACTERS_ACROSS = 48  # of small text, on one panel


def scale_x(ax: Axes, column: str, values: np.ndarray) -> None:
    """Make the x axis linear, logarithmic, or logarithmic with a place for zero, and tick it."""
    values = np.unique(values[np.isfinite(values)])
    positive = values[values > 0]
    if values[0] < 0 or not positive.size or not _suits_logarithm(column, positive):
        ax.set_xscale("linear")
    elif values[0] == 0:
        ax.set_xscale("symlog", linthresh=positive[0], linscale=0.5)
    else:
        ax.set_xscale("log")
    ax.autoscale(axis="x")
    if len(values) <= MOST_TICKS:
        labels = [tick_label(as_text(value)) for value in values]
        places = ax.xaxis.get_transform().transform(values)
        shown = uncrowded(places, labels)
        ax.set_xticks(values[shown], [labels[index] for index in shown])
        ax.set_xticks([], minor=True)
    elif ax.get_xscale() == "log":
        _tick_decades(ax.xaxis, values)


def scale_y(ax: Axes, values: np.ndarray, negligible: float) -> None:
    """Make the y axis logarithmic, unless that would hide negative values.

    Values smaller than `negligible` count as zero, and fall off the panel.
    """
    shown = values[values > negligible]
    ax.autoscale(axis="y")
    if not shown.size or (values < -negligible).any():
        ax.set_yscale("linear")
        return
    ax.set_yscale("log", nonpositive="mask")
    if (values <= negligible).any():
        ax.set_ylim(shown.min() / 2, shown.max() * 2)
    _tick_decades(ax.yaxis, shown)


def name_x(ax: Axes, names: Sequence[str]) -> None:
    """Tick the x axis with names at 0, 1, 2 and so on, slanted if they would touch."""
    crowded = len(names) * (1 + max(map(len, names))) > CHARACTERS_ACROSS
    ax.set_xticks(
        range(len(names)),
        [style.literal(name) for name in names],
        rotation=30 if crowded else 0,
        horizontalalignment="right" if crowded else "center",
    )


def tick_label(text: str) -> str:
    """A value's text, with a fraction cut to three digits."""
    try:
        return text if float(text).is_integer() else f"{float(text):.3g}"
    except ValueError:
        return text


def uncrowded(places: np.ndarray, labels: Sequence[str]) -> list[int]:
    """The indices of as many labels as fit side by side, given their rising places."""
    character = np.ptp(places) / CHARACTERS_ACROSS
    shown = [0]
    for index in range(1, len(labels)):
        needed = character * (0.5 + (len(labels[index]) + len(labels[shown[-1]])) / 2)
        if places[index] - places[shown[-1]] >= needed:
            shown.append(index)
    return shown


def axis_label(column: str, sources: Sequence[Source]) -> str:
    """What an axis that shows this column is called."""
    if column == "width" and all(source.recipe.get("after") for source in sources):
        return "width of the swept layer"
    return style.literal(style.column_name(column))


def unit(columns: Sequence[str], sources: Sequence[Source]) -> str:
    """What the columns are measured in."""
    if all(column in style.ERROR_LOOKS for column in columns):
        return "share misclassified"
    if not all(column in style.LOSS_LOOKS for column in columns):
        return style.literal(style.column_name(columns[0])) if len(columns) == 1 else ""
    losses = {str(source.recipe.get("loss") or "loss") for source in sources}
    loss = losses.pop() if len(losses) == 1 else "loss"
    return style.literal(loss.replace("cross_entropy", "cross-entropy").replace("_", " "))


def _tick_decades(axis: Axis, values: np.ndarray) -> None:
    """Tick a logarithmic axis with plain numbers, also at 2 and 5 if it spans few decades."""
    if values.max() < 100 * values.min():
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _suits_logarithm(column: str, positive: np.ndarray) -> bool:
    """Whether the values span a wide range, and lie more evenly on a logarithmic scale."""
    if column in ALWAYS_LOGARITHMIC:
        return True
    if positive[-1] < 8 * positive[0]:
        return False
    linear, logarithmic = (np.diff(v).max() / np.ptp(v) for v in (positive, np.log(positive)))
    return bool(logarithmic <= linear)

"""The names, colours and layout that all figures share, set on each figure and never globally."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bvdjax.files import atomic, writing

# From the palettes of Okabe and Ito and of Tol, made for readers with colour blindness.
BLACK, BLUE, RED, GREEN, PINK = "#000000", "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY, PURPLE, OLIVE, GREY = "#E69F00", "#56B4E9", "#882255", "#999933", "#777777"
INDIGO = "#332288"
PALETTE = BLUE, RED, GREEN, PINK, ORANGE, SKY, PURPLE, OLIVE


class Look(NamedTuple):
    """How a column is named and drawn. One that tends to cover another is dashed and hollow."""

    name: str
    colour: str
    marker: str
    dashed: bool = False


# The columns that are measured in units of the loss.
LOSS_LOOKS = {
    "risk": Look("risk", BLACK, "o"),
    "ensemble_bias": Look("network's bias", PURPLE, "P"),
    "ensemble_variance": Look("network's variance", ORANGE, "X"),
    "bias": Look("units' bias", BLUE, "s"),
    "variance": Look("units' variance", RED, "^"),
    "diversity": Look("diversity", GREEN, "D", dashed=True),
    "residual": Look("residual", PINK, "v", dashed=True),
    "disparity": Look("disparity", OLIVE, "<"),
    "train_loss": Look("training loss", GREY, "o", dashed=True),
}
ERROR_LOOKS = {
    "test_error": Look("test error", BLACK, "o"),
    "train_error": Look("training error", GREY, "o", dashed=True),
}
LOOKS = LOSS_LOOKS | ERROR_LOOKS


def column_name(column: str) -> str:
    """What figures call a column."""
    if column in LOOKS:
        return LOOKS[column].name
    return "training rows per trial" if column == "rows" else str(column)


def heading(columns: Sequence[str]) -> str:
    """A title that names the columns. A user's own column keeps its spelling."""
    if len(columns) > 3:
        return f"{len(columns)} quantities"
    names = ", ".join(map(column_name, columns))
    return names[0].upper() + names[1:] if columns[0] in LOOKS else names


def literal(text: object) -> str:
    """Users' text, escaped so that Matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")


def shades(count: int) -> list[str]:
    """Colours for values in rising order, from light to dark."""
    colours = matplotlib.colormaps["viridis"](np.linspace(0.85, 0, count))
    return [matplotlib.colors.to_hex(colour) for colour in colours]


def panels(
    rows: int = 1, columns: int = 1, *, sharex: bool = False, sharey: bool = False
) -> tuple[Figure, np.ndarray]:
    """Make a figure with a grid of panels, without pyplot and so without a display.

    Args:
        rows: Panels from top to bottom.
        columns: Panels from left to right.
        sharex: Give all panels one x axis.
        sharey: Give all panels one y axis.

    Returns:
        The figure, and its `Axes` row by row in an array `[rows * columns]`.

    Example:
        >>> import bvdjax
        >>> figure, (left, right) = bvdjax.plots.panels(1, 2)
        >>> figure.axes == [left, right]
        True
    """
    figure = Figure(figsize=(4.2 * columns + 0.2, 3.6 * rows + 0.4), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, sharex=sharex, sharey=sharey)
    return figure, grid.ravel()


def axes(ax: Axes | None) -> Axes:
    """The given axes, tidied; or new ones from pyplot, which a notebook shows by itself."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(5.0, 4.0), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.2, linewidth=0.6)
    return ax


def set_title(ax: Axes, shows: str, about: str, pad: float = 6) -> None:
    """Title a panel with what it shows and, below that, which data it is about."""
    lines = [*textwrap.wrap(shows, 52), *textwrap.wrap(about, 52)]
    ax.set_title(literal("\n".join(lines)), fontsize=10, pad=pad)


def footnote(figure: Figure, text: str) -> None:
    """Write small print under a figure."""
    figure.supxlabel(text, fontsize=7, color="0.35", wrap=True)


def save(figure: Figure, path: str | Path, formats: Sequence[str] = ("png", "pdf")) -> list[Path]:
    """Write a figure in each format, with fonts that journals accept.

    Args:
        figure: The figure.
        path: The file's name without its suffix. Missing folders are made.
        formats: Suffixes that Matplotlib can write.

    Returns:
        The paths written, one for each format.

    Example:
        >>> import tempfile, bvdjax
        >>> figure, _ = bvdjax.plots.panels()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     [path.name for path in bvdjax.plots.save(figure, f"{folder}/empty")]
        ['empty.png', 'empty.pdf']
    """
    paths = [Path(f"{path}.{suffix}").expanduser() for suffix in formats]
    for target, suffix in zip(paths, formats):
        # Journals refuse Matplotlib's default Type 3 fonts.
        fonts = matplotlib.rc_context({"pdf.fonttype": 42})
        with fonts, writing(target.parent), atomic(target) as file:
            figure.savefig(file, format=suffix, dpi=160)
    return paths

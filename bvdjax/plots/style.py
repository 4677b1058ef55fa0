"""The look that all figures share, set on each figure and never globally."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bvdjax.files import atomic, writing

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLOURS = {
    "risk": "#000000",
    "bias": "#0072B2",
    "variance": "#D55E00",
    "diversity": "#009E73",
    "residual": "#CC79A7",
    "other": "#E69F00",
}


def literal(text: Any) -> str:
    """Users' text, escaped so that Matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")


def panels(rows: int = 1, columns: int = 1, **options: Any) -> tuple[Figure, Any]:
    """A figure and a flat array of its axes, made without pyplot. Options go to `subplots`."""
    figure = Figure(figsize=(4.0 * columns + 0.2, 3.3 * rows + 0.4), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options).ravel()


def axes(ax: Axes | None) -> Axes:
    """The given axes, tidied; or new ones from pyplot, which a notebook shows by itself."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(4.6, 3.4), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.2, linewidth=0.6)
    return ax


def width_axis(ax: Axes, widths: Any, label: str = "width (subpredictors)") -> Axes:
    """A logarithmic x axis, ticked at the widths if there are few."""
    axes(ax).set(xscale="log", xlabel=label)
    if len(widths) <= 9:
        ax.set_xticks(widths)
        ax.set_xticks([], minor=True)
        ax.tick_params(axis="x", labelsize=8)
    ax.xaxis.set_major_formatter("{x:g}")
    return ax


def caption(figure: Figure, *runs: Any) -> None:
    """Say under a figure how many trials, which widths and what hardware made it."""
    lines = []
    for run in runs:
        table = run.to_pandas()
        widths, devices = (", ".join(map(str, table[c].unique())) for c in ("width", "device"))
        sizes = f"{run.recipe['trials']} trials, {run.recipe['epochs']} epochs, widths {widths}"
        lines.append(literal(f"{run.name}: {sizes}; {devices}"))
    figure.supxlabel("\n".join(lines), fontsize=7, color="0.35", wrap=True)


def save(figure: Figure, path: str | Path, formats: Sequence[str] = ("png", "pdf")) -> list[Path]:
    """Write `path.png` and `path.pdf`, and return their paths."""
    paths = [Path(f"{path}.{suffix}") for suffix in formats]
    for target, suffix in zip(paths, formats):
        # Journals refuse Matplotlib's default Type 3 fonts.
        fonts = matplotlib.rc_context({"pdf.fonttype": 42})
        with fonts, writing(target.parent), atomic(target) as file:
            figure.savefig(file, format=suffix, dpi=160)
    return paths

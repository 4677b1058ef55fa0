"""Double descent of random features. Lines are the limit; points are simulated, with error bars."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bvdjax.plots import style
from bvdjax.plots.style import BLACK, BLUE, GREEN, GREY, INDIGO, OLIVE, ORANGE, PINK, RED, SKY
from bvdjax.random_features.activations import coefficients
from bvdjax.random_features.recipes import SampleSweep, WidthSweep
from bvdjax.random_features.terms import Terms
from bvdjax.random_features.theory import limit
from bvdjax.sweeps.store import Run

# Each term's label and colour. The bias is that of a student as a whole.
SEQUENTIAL = {
    "test_error": ("test error", BLACK),
    "bias": ("network's bias", style.LOOKS["ensemble_bias"].colour),
    "var_noise": ("variance from noise", SKY),
    "var_init": ("from initialisation", OLIVE),
    "var_sampling": ("from sampling", PINK),
}
SYMMETRIC = {
    "init*sampling*noise": ("init., sampling, noise", SKY),
    "init*sampling": ("init., sampling", OLIVE),
    "sampling*noise": ("sampling, noise", INDIGO),
    "init": ("init. alone", GREY),
    "sampling": ("sampling alone", PINK),
}


class Sweep:
    """Draws a run's curves against P/N or against N/D, whichever it varied."""

    def __init__(self, run: Run) -> None:
        self.run, by_width = run, run.kind == "random_features"
        self.recipe: Any = (WidthSweep if by_width else SampleSweep)(**run.recipe)
        self.unit = self.recipe.dimension * run.recipe.get("psi2", 1)
        self.label = "features per sample, P/N" if by_width else "samples per input, N/D"
        self.x = np.logspace(-1, 1, 801) if by_width else np.logspace(-1, 2, 1201)
        self.curves = self.recipe.curves(self.x * self.unit / self.recipe.dimension)

    def frame(self, ax: Axes, title: str, ylabel: str = "test error") -> None:
        style.axes(ax).loglog()
        ax.set(xlabel=self.label, ylabel=ylabel, title=title)

    def theory(self, curve: str) -> Terms:
        return limit(self.recipe.activation, **self.curves[curve])

    def rows(self, curve: Any, series: str = "gaussian", table: str = "results") -> pd.DataFrame:
        rows = self.run.to_pandas(table)
        return rows[(rows.series == series) & (rows.curve == curve)]

    def points(self, ax: Axes, rows: pd.DataFrame, term: str, **look: Any) -> None:
        x, error = rows["size"] / self.unit, rows[f"{term}_se"]
        ax.errorbar(x, rows[term], error, fmt="o", markersize=3, elinewidth=0.8, **look)

    def draw(self, ax: Axes, curve: str, label: str, colour: Any, term: str = "test_error") -> None:
        ax.plot(self.x, self.theory(curve).by_name()[term], color=colour, label=label)
        self.points(ax, self.rows(curve), term, color=colour)

    def terms(self, ax: Axes, curve: str, title: str, terms: Mapping[str, tuple[str, str]]) -> None:
        self.frame(ax, title, "squared error")
        for term, (label, colour) in terms.items():
            self.draw(ax, curve, label, colour, term)
        ax.set_ylim(bottom=5e-3)

    def save(self, figure: Figure, name: str, caption: str) -> list[Path]:
        for ax in figure.axes:
            if ax.get_legend_handles_labels()[0]:
                ax.legend(frameon=False, fontsize=8, handlelength=1.4)
            ax.title.set_fontsize(10)
            ax.minorticks_off()
            ax.xaxis.set_major_formatter("{x:g}")
            ax.yaxis.set_major_formatter("{x:g}")
        figure.supxlabel(caption, fontsize=7, color="0.35")
        return style.save(figure, Path(self.run.directory or ".", name))


def variances(sweep: Sweep) -> Figure:
    """Both splits of the test error, through the peak."""
    figure, (left, right) = style.panels(1, 2, sharey=True)
    sweep.terms(left, "K = 1", "Bias, and the variances in sequence", SEQUENTIAL)
    sweep.terms(right, "K = 1", "The symmetric split: only interactions peak", SYMMETRIC)
    return figure


def ensembles(sweep: Sweep) -> Figure:
    """Ensembling against widening against regularising."""
    figure, (left, right) = style.panels(1, 2, sharey=True)
    sweep.frame(left, "Averaging K students")
    sweep.frame(right, "Ensembling, widening and regularising")
    for curve, colour in ("K = 1", BLACK), ("K = 2", BLUE), ("K = 10", SKY), ("K = inf", GREEN):
        sweep.draw(left, curve, curve.replace("inf", "∞"), colour)
    sweep.draw(right, "width 2P", "one of width 2P", RED)
    sweep.draw(right, "K = 2", "two of width P", BLUE)
    sweep.draw(right, "best ridge", "one, best ridge", ORANGE)
    sweep.draw(right, "K = inf", "K = ∞", GREEN)
    return figure


def diversity(sweep: Sweep) -> Figure:
    """The variance by source, beside the terms that treat each feature as a member."""
    figure, (left, middle, right) = style.panels(1, 3)
    sweep.terms(left, "K = 1", "By source of randomness", SEQUENTIAL)
    sweep.frame(middle, "By member: risk = bias + variance - diversity", "squared error")
    sweep.frame(right, "The same readouts as a whole", "squared error")
    rows, exact = sweep.rows("K = 1", table="members"), sweep.theory("K = 1")

    # Member i is P a_i z_i, so the members' mean square is P eta |a|^2. Diversity is that less
    # the student's mean square, and |a|^2 follows from the penalty.
    recipe = sweep.recipe
    members = (exact.objective - exact.train_error) / recipe.ridge * recipe.dimension
    student = exact.test_error + 1 - 2 * np.sqrt(exact.bias)
    spread = members * coefficients(recipe.activation).eta - student
    fixed = exact.bias + exact.variances["init"]
    for ax, term, label, colour, line in (
        (middle, "diversity", "diversity", GREEN, spread),
        (middle, "variance", "variance", RED, None),
        (middle, "bias", "bias", BLUE, None),
        (middle, "risk", "risk", BLACK, exact.test_error),
        (right, "risk", "risk", BLACK, exact.test_error),
        (right, "ensemble_variance", "ensemble variance", RED, exact.test_error - fixed),
        (right, "ensemble_bias", "ensemble bias\n= bias + init. alone", BLUE, fixed),
    ):
        if line is None:
            sweep.points(ax, rows, term, color=colour, label=label, linestyle=":")
        else:
            ax.plot(sweep.x, line, color=colour, label=label)
            sweep.points(ax, rows, term, color=colour)
    right.set_ylim(left.get_ylim())
    return figure


def save_figures(run: Run) -> list[Path]:
    """Write each view as PNG and PDF into the run's folder."""
    sweep = Sweep(run)
    caption = (
        r"{activation}, N/D = {psi2:g}, $\lambda$ = {ridge:g}, teacher variance 1, noise variance "
        "{noise:g}. Lines: the limit. Points: simulated at D = {dimension}, ± one standard error."
    ).format(**run.recipe)
    views = variances, ensembles, diversity
    return [path for view in views for path in sweep.save(view(sweep), view.__name__, caption)]

"""Double descent of random features. Lines are the limit; points are simulated, with error bars."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bvdjax.plots import style
from bvdjax.plots.style import BLACK, BLUE, GREEN, GREY, INDIGO, OLIVE, ORANGE, PINK, RED, SKY
from bvdjax.plots.views import NETWORK_TERMS, UNIT_TERMS
from bvdjax.random_features.activations import coefficients
from bvdjax.random_features.recipes import SampleSweep, WidthSweep
from bvdjax.random_features.terms import Errors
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


class StoredStudy[StudyRecipe: (WidthSweep, SampleSweep)]:
    """A stored study, whose curves it draws against P/N or N/D, whichever the study varied.

    Attributes:
        unit: The size, P or N, at which x is 1.
        x: Where the limit is evaluated.
        curves: The arguments of `limit` for each curve.
    """

    def __init__(self, run: Run, recipe: StudyRecipe) -> None:
        self.run = run
        self.recipe: StudyRecipe = recipe
        if isinstance(recipe, WidthSweep):
            self.unit = recipe.dimension * recipe.psi2
            self.x, self.x_label = np.logspace(-1, 1, 801), "features per sample, P/N"
        else:
            self.unit = recipe.dimension
            self.x, self.x_label = np.logspace(-1, 2, 1201), "samples per input, N/D"
        self.curves = self.recipe.curves(self.x * self.unit / self.recipe.dimension)

    def frame(self, ax: Axes, title: str, ylabel: str = "test error") -> None:
        """Label a panel, and make both of its axes logarithmic."""
        style.axes(ax).loglog()
        ax.set(xlabel=self.x_label, ylabel=ylabel, title=title)

    def theory(self, curve: str) -> Errors:
        """A curve's limit along `x`."""
        return limit(self.recipe.activation, **self.curves[curve])

    def rows(
        self, curve: str | int, series: str = "gaussian", table: str = "results"
    ) -> pd.DataFrame:
        """The simulated points of one curve."""
        rows = self.run.to_pandas(table)
        return rows[(rows.series == series) & (rows.curve == curve)]

    def points(self, ax: Axes, rows: pd.DataFrame, term: str, colour: str, label: str = "") -> None:
        """Draw simulated points. Those with a label stand alone, and so are joined by dots."""
        ax.errorbar(
            rows["size"] / self.unit,
            rows[term],
            rows[f"{term}_se"],
            color=colour,
            label=label or None,
            linestyle=":" if label else "none",
            marker="o",
            markersize=3,
            elinewidth=0.8,
        )

    def draw(self, ax: Axes, curve: str, label: str, colour: str, term: str = "test_error") -> None:
        """Draw one term of a curve: its limit, and its simulated points."""
        ax.plot(self.x, self.theory(curve).by_name()[term], color=colour, label=label)
        self.points(ax, self.rows(curve), term, colour)

    def terms(self, ax: Axes, curve: str, title: str, terms: Mapping[str, tuple[str, str]]) -> None:
        """Fill a panel with several terms of one curve, given each term's label and colour."""
        self.frame(ax, title, "squared error")
        for term, (label, colour) in terms.items():
            self.draw(ax, curve, label, colour, term)
        ax.set_ylim(bottom=5e-3)

    def save(self, figure: Figure, name: str, caption: str) -> list[Path]:
        """Add legends and the caption, and write the figure into the run's folder."""
        for ax in figure.axes:
            if ax.get_legend_handles_labels()[0]:
                ax.legend(frameon=False, fontsize=8, handlelength=1.4)
            ax.title.set_fontsize(10)
            ax.minorticks_off()
            ax.xaxis.set_major_formatter("{x:g}")
            ax.yaxis.set_major_formatter("{x:g}")
        style.footnote(figure, caption)
        return style.save(figure, Path(self.run.directory or ".", name))


def variances(study: StoredStudy[WidthSweep]) -> Figure:
    """Both splits of the test error, through the peak."""
    figure, (left, right) = style.panels(1, 2, sharey=True)
    study.terms(left, "K = 1", "Bias, and the variances in sequence", SEQUENTIAL)
    study.terms(right, "K = 1", "The symmetric split: only interactions peak", SYMMETRIC)
    return figure


def ensembles(study: StoredStudy[WidthSweep]) -> Figure:
    """Ensembling against widening against regularising."""
    figure, (left, right) = style.panels(1, 2, sharey=True)
    study.frame(left, "Averaging K students")
    study.frame(right, "Ensembling, widening and regularising")
    for curve, colour in ("K = 1", BLACK), ("K = 2", BLUE), ("K = 10", SKY), ("K = inf", GREEN):
        study.draw(left, curve, curve.replace("inf", "∞"), colour)
    study.draw(right, "width 2P", "one of width 2P", RED)
    study.draw(right, "K = 2", "two of width P", BLUE)
    study.draw(right, "best ridge", "one, best ridge", ORANGE)
    study.draw(right, "K = inf", "K = ∞", GREEN)
    return figure


def diversity(study: StoredStudy[WidthSweep]) -> Figure:
    """The variance by source, beside the terms that treat each feature as a member."""
    figure, (left, middle, right) = style.panels(1, 3)
    study.terms(left, "K = 1", "By source of randomness", SEQUENTIAL)
    study.frame(middle, "The units: risk = bias + variance - diversity", "squared error")
    study.frame(right, "The network, its features held fixed", "squared error")
    rows, exact = study.rows("K = 1", table="members"), study.theory("K = 1")

    # Member i is P a_i z_i, so the members' mean square is P eta |a|^2, and |a|^2 follows from
    # the penalty. Diversity is that less the student's mean square.
    recipe = study.recipe
    penalty = exact.objective - exact.train_error
    members_square = coefficients(recipe.activation).eta * penalty / recipe.ridge * recipe.dimension
    student_square = exact.test_error + 1 - 2 * np.sqrt(exact.bias)
    # The trials share their features, so the variance from those alone counts as bias.
    fixed_bias = exact.bias + exact.variances["init"]
    limits = {
        "risk": exact.test_error,
        "diversity": members_square - student_square,
        "ensemble_bias": fixed_bias,
        "ensemble_variance": exact.test_error - fixed_bias,
    }
    for ax, terms in (middle, UNIT_TERMS), (right, NETWORK_TERMS):
        for term in terms:
            look = style.LOOKS[term]
            if term in limits:
                ax.plot(study.x, limits[term], color=look.colour, label=look.name)
            study.points(ax, rows, term, look.colour, "" if term in limits else look.name)
    right.set_ylim(left.get_ylim())
    return figure


def save_figures(run: Run) -> list[Path]:
    """Write each view as PNG and PDF into the run's folder."""
    study = StoredStudy(run, WidthSweep(**run.recipe))
    caption = (
        r"{activation}, N/D = {psi2:g}, $\lambda$ = {ridge:g}, teacher variance 1, noise variance "
        "{noise:g}. Lines: the limit. Points: simulated at D = {dimension}, ± one standard error."
    ).format(**run.recipe)
    views = variances, ensembles, diversity
    return [path for view in views for path in study.save(view(study), view.__name__, caption)]

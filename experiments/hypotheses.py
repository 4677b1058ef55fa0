"""The recipes and the figure that the tests of the paper's hypotheses share."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

import bvdjax
from bvdjax import plots

# Ten pairs of complementary halves, of 600 rows each. A fifth of NOISY's labels are corrupt.
NOISY = bvdjax.preset(
    "digits", trials=20, sampling="halves", epochs=300, warmup=30, learning_rate=0.3
)
CLEAN = NOISY.replace(corruption=0)
SEEDS = {"seed": [0, 1]}  # each has its own initial weights, subsets and corrupt labels
COLUMNS = "risk", "diversity", "variance", "test_error", "centred_diversity", "matched_variance"


def overview(run: bvdjax.Run, columns: Sequence[Sequence[str]] = COLUMNS, **where: Any) -> Figure:
    """Three terms, each over the same under another convention. `where` goes to `plots.curve`."""
    figure, axes = plots.panels(2, 3)
    for column, ax in zip(columns, axes, strict=True):
        plots.curve(run, column, ax, log=column not in ("risk", "test_error"), **where)
    return figure

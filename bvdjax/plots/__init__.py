"""Runs or DataFrames in, `Axes` out. Nothing here needs the data, JAX or an accelerator."""

from bvdjax.plots.figures import caption, save_figures
from bvdjax.plots.heat import heat_map
from bvdjax.plots.style import panels, save
from bvdjax.plots.views import (
    bias_variance,
    bias_variance_diversity,
    curve,
    error,
    history,
    residual,
)

__all__ = [
    "bias_variance",
    "bias_variance_diversity",
    "caption",
    "curve",
    "error",
    "heat_map",
    "history",
    "panels",
    "residual",
    "save",
    "save_figures",
]

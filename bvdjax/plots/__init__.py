"""A stored run in, `Axes` out. Nothing here needs the data, JAX or an accelerator."""

from bvdjax.plots.decomposition import (
    bias_variance,
    bias_variance_diversity,
    history,
    residual,
    save_figures,
)
from bvdjax.plots.style import caption, panels, save, width_axis

__all__ = [
    "bias_variance",
    "bias_variance_diversity",
    "caption",
    "history",
    "panels",
    "residual",
    "save",
    "save_figures",
    "width_axis",
]

"""Regenerate a figure of the paper, reusing the presets' finished runs.

usage: python -m experiments.paper --figure=N [--trials=N] [--widths=5,50] [--redraw]
"""

import dataclasses
import functools
from collections.abc import Callable

from matplotlib.axes import Axes

import bvdjax
from bvdjax import plots
from bvdjax.cli import flags
from experiments import allocation, diagrams
from experiments.options import Options

CLASSICAL, THEOREM, RESIDUAL = plots.bias_variance, plots.bias_variance_diversity, plots.residual
TWIN = functools.partial(plots.residual, twin=True)
LOG = functools.partial(plots.residual, log=True)
GRID = ["mnist_clean_large", "mnist_corrupt_large", "mnist_clean_low", "mnist_corrupt_low"]

# Each figure has a panel for every preset and view.
FIGURES: dict[str, tuple[list[str], list[Callable[..., Axes]]]] = {
    "1": (["mnist", "cifar10"], [RESIDUAL]),
    "3": (["mnist", "cifar10"], [CLASSICAL, THEOREM]),
    "5": (["mnist_corrupt_large", "mnist"], [RESIDUAL]),
    "6": (GRID, [THEOREM]),
    "7": (GRID, [RESIDUAL]),
    "8": (["mnist_two_layer_fixed", "mnist_two_layer"], [LOG]),
    "9": (["fashion_mnist"], [CLASSICAL, THEOREM]),
    "10": (["fashion_mnist"], [THEOREM, RESIDUAL]),
    "11": (["california_housing"], [CLASSICAL, THEOREM]),
    "12": (["california_housing"], [THEOREM, RESIDUAL]),
    "13": (["california_housing_low"], [CLASSICAL, THEOREM]),
    "14": (["california_housing", "california_housing_low"], [TWIN]),
    "15": (["mnist_standard"], [THEOREM, RESIDUAL]),
    "16": (["california_housing_standard"], [THEOREM, RESIDUAL]),
    "both_cnns": (["cifar10", "cifar10_pooled"], [CLASSICAL]),
    **{name: ([name], [CLASSICAL, THEOREM, RESIDUAL]) for name in bvdjax.PRESETS},
}
OTHERS = {"2": diagrams.ensemble, "4": diagrams.procedure, "17": allocation.study}


@dataclasses.dataclass(frozen=True)
class PaperOptions(Options):
    figure: str = flags.setting("digits", "1 to 17, both_cnns, or a preset for its three views.")


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    options = PaperOptions(**flags.parse(argv, __doc__, PaperOptions))
    if options.figure in OTHERS:
        OTHERS[options.figure](options)
        return
    if options.figure not in FIGURES:
        raise ValueError(f"No figure {options.figure}. Choose 1 to 17, both_cnns or a preset.")
    presets, views = FIGURES[options.figure]
    runs = [options.run(name, bvdjax.preset(name)) for name in presets]
    cells = [(run, view) for run in runs for view in views]
    rows = 2 if len(cells) == 4 else 1
    figure, axes = plots.panels(rows, len(cells) // rows, sharey=presets is GRID)
    for (run, view), ax in zip(cells, axes):
        view(run, ax)
    options.save(figure, f"figure_{options.figure}", *runs)


if __name__ == "__main__":
    main()

"""Figure 5 in small: mini-batches against full batches, on 1,800 rows of MNIST in place of 54,000.

The mini-batches take the paper's settings for small data, with as many batches in an epoch. `steps`
shortens both schedules, so that their summed rates stay in about the paper's proportion.

usage: python -m experiments.batches [--trials=N] [--widths=5,50] [--redraw]
"""

from typing import Any

import bvdjax
from bvdjax import plots
from experiments.options import Options, command

WIDTHS = (5, 10, 20, 50, 100, 300, 1000)
SMALL: dict[str, Any] = {"subsample": 0.03, "trials": 5, "widths": WIDTHS, "precision": "bfloat16"}
RECIPES = {
    "mini_batch": bvdjax.preset("mnist_corrupt_low", batch_size=150, steps=6000, **SMALL),
    "full_batch": bvdjax.preset("mnist", steps=1000, **SMALL),
}


@command
def main(options: Options) -> None:
    runs = [options.run(f"{name}_1800_rows", recipe) for name, recipe in RECIPES.items()]
    figure, (mini, full, errors) = plots.panels(1, 3)
    full.sharey(mini)
    for run, ax in zip(runs, (mini, full)):
        plots.residual(run, ax)
    plots.error(runs, errors)
    figure.suptitle("On 1,800 rows of MNIST for each trial, where the paper has 54,000")
    options.save(figure, "figure_5_small", *runs)


if __name__ == "__main__":
    main()

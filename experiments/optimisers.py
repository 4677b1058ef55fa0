"""How do the batch size and the optimiser change the terms? Digits with corrupt labels.

usage: python -m experiments.optimisers [--trials=N] [--widths=64] [--redraw]
"""

import optax

from bvdjax import plots
from experiments.conventions import conventions
from experiments.hypotheses import NOISY, SEEDS
from experiments.options import Options, command

BATCH_SIZES = {"batch_size": [25, 100, 600]}
OPTIMISERS = {"optimizer": {"sgd": None, "adam": optax.adam(0.03), "lion": optax.lion(0.01)}}


@command
def main(options: Options) -> None:
    recipe = NOISY.replace(widths=(64,), steps=2400)  # as many updates at every batch size
    runs = [
        options.run("batch_sizes", recipe, over=BATCH_SIZES | SEEDS, measure=conventions),
        options.run("optimisers", recipe, over=OPTIMISERS | SEEDS, measure=conventions),
    ]
    panels = "risk", ["diversity", "centred_diversity"], ["variance", "matched_variance"]
    figure, axes = plots.panels(2, 3)
    for run, row in zip(runs, axes.reshape(2, 3)):
        for columns, ax in zip(panels, row):
            plots.curve(run, columns, ax, x=run.axes[1], by="seed", log=True)
    options.save(figure, "optimisers", *runs)


if __name__ == "__main__":
    main()

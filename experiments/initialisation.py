"""What changes when trials do not share an initialisation? The digits preset, both ways.

usage: python -m experiments.initialisation [--trials=N] [--widths=8,32] [--redraw]
"""

import bvdjax
from bvdjax import plots
from bvdjax.cli import flags
from experiments.options import Options


def matched(trials: bvdjax.Trials, data: bvdjax.Dataset) -> dict[str, float]:
    """The variance that is left once each trial's units are matched with the others'."""
    readout = bvdjax.allocate(
        trials.readout(data.x_test),
        by="loss",
        loss="cross_entropy",
        prototype="mean",
        method="optimal",
    )
    return {"matched_variance": bvdjax.decompose(readout, data.y_test, "cross_entropy").variance}


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    options = Options(**flags.parse(argv, __doc__, Options))
    recipe = bvdjax.preset("digits", trials=20, widths=(8, 16, 32, 64, 128))
    runs = [
        options.run("shared_init", recipe, measure=matched),
        options.run("separate_init", recipe.replace(share=["noise"]), measure=matched),
    ]
    figure, axes = plots.panels(1, 2, sharey=True)
    for run, ax in zip(runs, axes):
        table = run.to_pandas()
        ax.plot(table.width, table.matched_variance, ":", color="0.3", label="matched variance")
        plots.bias_variance_diversity(run, ax)
    options.save(figure, "initialisation", *runs)


if __name__ == "__main__":
    main()

"""Figure 17: does matching units across trials lower the variance below the initial order's?

usage: python -m experiments.allocation [--trials=N] [--widths=5,50] [--redraw]
"""

from typing import Any

import bvdjax
from bvdjax import plots
from experiments.options import Options, command

MATCHINGS: dict[str, dict[str, Any]] = {
    "correlation, trial 0": {"by": "correlation"},
    "correlation, mean": {"by": "correlation", "prototype": "mean"},
    "loss, trial 0": {"by": "loss"},
    "loss, mean": {"by": "loss", "prototype": "mean"},
    "all weights": {"by": "weights"},
    "first layer": {"by": "first_layer"},
}
METHODS = ("greedy", "optimal")


def variances(trials: bvdjax.Trials, data: bvdjax.Dataset) -> dict[str, float]:
    readout, incoming = trials.readout(data.x_test), trials.variables["params"]["units"]

    def variance(**how: Any) -> float:
        matched = bvdjax.allocate(readout, loss="squared_error", incoming=incoming, **how)
        return bvdjax.decompose(matched, data.y_test, "squared_error").variance

    return {"shuffled": variance(by="shuffle")} | {
        f"{method}: {name}": variance(method=method, **how)
        for method in METHODS
        for name, how in MATCHINGS.items()
    }


def study(options: Options) -> None:
    recipe = bvdjax.preset("california_housing_low", widths=(5, 10, 50, 100, 500))
    run = options.run("allocation", recipe, measure=variances)
    table = run.to_pandas().set_index("width")
    figure, axes = plots.panels(1, 2, sharey=True)
    for method, ax in zip(METHODS, axes):
        columns = {f"{method}: {name}": name for name in MATCHINGS} | {"shuffled": "shuffled"}
        ratios = table[list(columns)].rename(columns=columns).div(table.variance, axis=0)
        ax.axhline(1, color="black", label="initial order")
        plots.curve(ratios, list(ratios), ax)
        ax.title.set_text(f"The units' variance after {method} matching")
    axes[0].set_ylabel("as a multiple of the initial order's")
    options.save(figure, "figure_17", run)


main = command(study)

if __name__ == "__main__":
    main()

"""Can a penalty on diversity lower the risk? A negative strength rewards diversity instead.

usage: python -m experiments.penalty [--trials=N] [--widths=64] [--redraw]
"""

from collections.abc import Callable

import jax

import bvdjax
from bvdjax import plots
from experiments.conventions import conventions
from experiments.hypotheses import NOISY, SEEDS
from experiments.options import Options, command

STRENGTHS = -0.003, 0, 0.003, 0.01, 0.03
DECAYS = {"weight_decay": [0.001, 0.003, 0.01, 0.03]}  # the control: smaller weights alone


def on_diversity(strength: float) -> Callable[[object, bvdjax.Readout], jax.Array]:
    return lambda params, readout: strength * bvdjax.diversity(readout, loss="cross_entropy")


@command
def main(options: Options) -> None:
    recipe = NOISY.replace(widths=(64,), keep="last")
    penalties = {"penalty": {str(s): on_diversity(s) if s else None for s in STRENGTHS}}
    runs = [
        options.run("penalty", recipe, over=penalties | SEEDS, measure=conventions),
        options.run("penalty_control", recipe, over=DECAYS | SEEDS, measure=conventions),
    ]
    figure, axes = plots.panels(2, 3)
    for run, row in zip(runs, axes.reshape(2, 3)):
        for columns, ax in zip(["risk", "test_error", ["diversity", "centred_diversity"]], row):
            plots.curve(run, columns, ax, x=run.axes[1], by="seed", log=ax is row[-1])
    options.save(figure, "penalty", *runs)


if __name__ == "__main__":
    main()

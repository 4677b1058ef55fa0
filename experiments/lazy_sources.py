"""Does a lazy network's variance split by source as the random-features model's does?

usage: python -m experiments.lazy_sources [--widths=4,16] [--redraw]
"""

import functools

import numpy as np
import pandas as pd

import bvdjax
from bvdjax import plots, random_features
from experiments.hypotheses import SEEDS
from experiments.lazy import Net
from experiments.options import Options, command

INPUTS, SAMPLES, NOISE = 32, 256, 0.25
GRID = {"data": 4, "init": 4, "noise": 2}
SCALES = {"scale": [1, 100]}
TERMS = "squared_bias", "var_sampling", "var_init", "var_noise"


def linear_teacher() -> bvdjax.Dataset:
    """Gaussian inputs of norm about 1, and noiseless targets of variance 1."""
    rows = GRID["data"] * SAMPLES
    x = np.random.default_rng(0).normal(size=(rows + 500, INPUTS)) / INPUTS**0.5
    y = x.sum(1)
    return bvdjax.Dataset(x[:rows], y[:rows], x[rows:], y[rows:], "squared_error")


def by_source(trials: bvdjax.Trials, data: bvdjax.Dataset) -> dict[str, float]:
    """The talk's ordered split, summed from the symmetric one, which is unbiased."""
    split = trials.split_by_source(data.x_test, data.y_test, symmetric=True)
    parts = split.variances
    noise = sum(part for sources, part in parts.items() if "noise" in sources)
    return dict(zip(TERMS, [split.bias, parts["data"], parts["init"] + parts["data*init"], noise]))


@command
def main(options: Options) -> None:
    recipe = bvdjax.Recipe(
        widths=(4, 8, 16, 32, 128),
        sampling="disjoint",
        subsample=1 / GRID["data"],
        label_noise=NOISE**0.5,
        epochs=1000,
        batch_size=SAMPLES,
        learning_rate=1.0,
    )
    model, data = functools.partial(Net, outputs=1), linear_teacher()
    run = options.run(
        "lazy_sources",
        recipe,
        over=SCALES | SEEDS,
        model=model,
        data=data,
        grid=GRID,
        measure=by_source,
    )
    table, ratio = run.to_pandas(), "features per sample"
    table[ratio] = table.width / 2 * INPUTS / SAMPLES  # twins start with the same features
    ratios = np.geomspace(0.25, 8, 11)
    limit = random_features.limit("relu", ratios * SAMPLES / INPUTS, SAMPLES / INPUTS, noise=NOISE)
    exact = dict(zip(TERMS, [limit.bias, limit.var_sampling, limit.var_init, limit.var_noise]))

    figure, axes = plots.panels(1, 3, sharey=True)
    for scale, title, ax in zip(SCALES["scale"], ["Feature learning", "Lazy training"], axes):
        plots.curve(table, TERMS, ax, x=ratio, by="seed", scale=scale).title.set_text(title)
    plots.curve(pd.DataFrame({ratio: ratios, **exact}), TERMS, axes[2], x=ratio)
    axes[2].title.set_text("Random features, in the limit")
    options.save(figure, "lazy_sources", run)


if __name__ == "__main__":
    main()

"""Can more data hurt? After Nakkiran et al., with equally many updates at each sample size.

usage: python -m experiments.sample_wise [--trials=N] [--widths=16,64] [--redraw]
"""

import bvdjax
from bvdjax import plots
from experiments.conventions import conventions
from experiments.options import Options, command

RECIPES = {
    "digits": bvdjax.preset("digits", trials=20, steps=2000, widths=(8, 16), sampling="halves"),
    "mnist1d": bvdjax.preset("mnist1d", trials=20, steps=4000, widths=(16, 32)),
}
SHARES = {
    "digits": (0.05, 0.1, 0.15, 0.25, 0.35, 0.5),
    "mnist1d": (0.0625, 0.125, 0.1875, 0.25, 0.375, 0.5),
}
KEY_SHARES = {"digits": (0.05, 0.15, 0.5), "mnist1d": (0.0625, 0.125, 0.5)}


@command
def main(options: Options) -> None:
    figure, axes = plots.panels(2, 3)
    runs, key_width = [], min(options.widths, default=16)
    for (name, recipe), (errors, risks, units) in zip(RECIPES.items(), axes.reshape(2, 3)):
        over = {"subsample": SHARES[name]}
        run = options.run(f"sample_wise_{name}", recipe, over=over, name=name)
        plots.curve(run, "test_error", errors, x="rows")
        plots.curve(run, "risk", risks, x="rows")
        plots.bias_variance_diversity(run, units, x="rows", width=key_width)
        runs.append(run)
    options.save(figure, "sample_wise", *runs)

    for name, recipe in RECIPES.items():
        key_points = recipe.replace(seed=1, widths=(key_width,))
        keys = {"subsample": KEY_SHARES[name]}
        print(options.run(f"sample_wise_{name}_seed_1", key_points, over=keys, measure=conventions))


if __name__ == "__main__":
    main()

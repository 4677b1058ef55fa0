"""Does the test error descend twice as the network widens? After Nakkiran et al., on MNIST-1D.

usage: python -m experiments.model_wise [--trials=N] [--widths=16,64] [--redraw]
"""

import bvdjax
from bvdjax import plots
from experiments.conventions import conventions
from experiments.options import Options, command

NAME = "MNIST-1D, 15% of labels corrupt"
RECIPE = bvdjax.preset("mnist1d", trials=20)
EPOCHS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 128, 256, 500)


def every_width(options: Options) -> bvdjax.Run:
    return options.run("model_wise", RECIPE.replace(record=EPOCHS), name=NAME)


def second_seed(options: Options) -> bvdjax.Run:
    key_points = RECIPE.replace(seed=1, widths=(16, 40, 128, 512), record=(16, 48, 128))
    return options.run("model_wise_seed_1", key_points, measure=conventions)


@command
def main(options: Options) -> None:
    run = every_width(options)
    figure, (errors, network, units) = plots.panels(1, 3)
    plots.curve(run, "test_error", errors)
    plots.bias_variance(run, network)
    plots.bias_variance_diversity(run, units)
    options.save(figure, "model_wise", run)
    print(second_seed(options))


if __name__ == "__main__":
    main()

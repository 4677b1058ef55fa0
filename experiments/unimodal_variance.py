"""Does the bias fall with width, while the variance rises and falls? After Yang et al.

As in their work: clean labels, squared error on one-hot targets, a weight decay of 0.0005, and
variances from disjoint training sets. Their networks end in a softmax; these do not, so that the
output stays a mean over units.

usage: python -m experiments.unimodal_variance [--trials=N] [--widths=16,64] [--redraw]
"""

import bvdjax
from bvdjax import plots
from experiments.conventions import conventions
from experiments.options import Options, command

NAME = "MNIST-1D, clean labels"
RECIPE = bvdjax.preset(
    "mnist1d",
    widths=(8, 16, 32, 64, 128, 256, 512, 1024),
    trials=20,
    corruption=0.0,
    loss="squared_error",
    weight_decay=5e-4,
    learning_rate=0.1,
    max_step=0.01,
    epochs=250,
    decay_every=1,
)


@command
def main(options: Options) -> None:
    run = options.run("unimodal_variance", RECIPE, name=NAME)
    key_points = RECIPE.replace(seed=1, widths=(16, 256, 1024))
    second_seed = options.run("unimodal_variance_seed_1", key_points, measure=conventions)
    figure, (network, units) = plots.panels(1, 2)
    plots.bias_variance(run, network)
    plots.bias_variance_diversity(run, units)
    options.save(figure, "unimodal_variance", run)
    print(second_seed)


if __name__ == "__main__":
    main()

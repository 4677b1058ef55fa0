"""Is there hidden diversity in an earlier layer? The paper's figure 8, left, on clean digits.

usage: python -m experiments.earlier_layers [--trials=N] [--widths=8,32] [--redraw]
"""

import jax
import numpy as np

import bvdjax
from bvdjax import plots
from experiments.conventions import conventions
from experiments.hypotheses import CLEAN, SEEDS
from experiments.options import Options, command


def network(weights: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """The trained MLP, with room to move its first units' `mean` into the next layer's `bias`."""
    hidden = jax.nn.relu(x @ weights["first"]) - weights["mean"]
    return jax.nn.relu(hidden @ weights["second"] + weights["bias"]) @ weights["output"]


def first_layer(trials: bvdjax.Trials, data: bvdjax.Dataset) -> dict[str, float]:
    """The first layer's terms: as it was trained, centred, and matched by its weights."""
    x, params = data.x_test.reshape(len(data.x_test), -1), trials.variables["params"]
    first, second = params["inner_0"] * x.shape[1] ** 0.5, params["units"]  # with Table 1's factors
    output = params["output"] / second.shape[2] ** 0.5
    mean = np.maximum(x @ first, 0).mean(1)
    bias = np.einsum("tj,tji->ti", mean, second)
    reordered = bvdjax.allocate(
        bvdjax.Readout(first, second),
        by="weights",
        incoming=first,
        prototype="mean",
        method="optimal",
    )
    moved = {"first": first, "mean": mean, "second": second, "bias": bias, "output": output}
    trained = moved | {"mean": 0 * mean, "bias": 0 * bias}
    forms = {
        "first": trained,
        "first_centred": moved,
        "first_matched": trained | {"first": reordered.hidden, "second": reordered.kernel},
    }
    columns = {}
    for name, weights in forms.items():
        result = bvdjax.decompose_model(
            network, weights, x, data.y_test, "cross_entropy", depth=2, pairs=True
        )
        for term in "risk", "variance", "diversity":
            columns[f"{name}_{term}"] = getattr(result, term)
            columns[f"{name}_{term}_se"] = getattr(result.standard_error, term)
    return columns | conventions(trials, data)


@command
def main(options: Options) -> None:
    recipe = CLEAN.replace(
        widths=(8, 32, 128, 256),
        after=(32,),
        parameterization="maximal_update",
        learning_rate=0.05,
        precision="float32",
    )
    run = options.run("earlier_layers", recipe, over=SEEDS, measure=first_layer)
    figure, axes = plots.panels(2, 2, sharey=True)
    for (layer, prefix), row in zip([("Last", ""), ("First", "first_")], axes.reshape(2, 2)):
        for (term, other), ax in zip([("diversity", "centred"), ("variance", "matched")], row):
            plots.curve(run, [prefix + term, f"{prefix}{other}_{term}"], ax, log=True)
            ax.set(xlabel="width of the first layer", ylabel="cross-entropy")
            ax.title.set_text(f"{layer} hidden layer: {term}")
    options.save(figure, "earlier_layers", run)


if __name__ == "__main__":
    main()

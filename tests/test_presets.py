import numpy as np
import pytest

import bvdjax

SHAPES = {
    "digits": (8, 8, 1),
    "cifar10": (32, 32, 3),
    "california_housing": (13,),
    "mnist1d": (40, 1),
}
ROWS = {"digits": 1200, "cifar10": 50000, "california_housing": 12384, "mnist1d": 4000}


def products(recipe, width):
    """The operations in one row's matrix products, forward and backward, counted by hand."""
    shape = SHAPES.get(recipe.dataset, (28, 28, 1))
    outputs = 1 if recipe.dataset == "california_housing" else 10
    if recipe.network == "mlp":
        sizes = np.prod(shape) + recipe.input_bias, *recipe.before, width, *recipe.after, outputs
        layers = np.multiply(sizes[:-1], sizes[1:])
    else:
        first, second = (32**2, 16**2) if recipe.network == "cnn_pooled" else (30**2, 28**2)
        layers = [first * 27 * 16, second * 144 * width, width * outputs]
    return 4 * layers[0] + 6 * sum(layers[1:])  # the inputs need no gradient


@pytest.mark.parametrize("name", bvdjax.PRESETS)
def test_the_listed_cost_is_that_of_the_matrix_products(name):
    recipe, _, operations = bvdjax.PRESETS[name]
    rows = ROWS.get(recipe.dataset, 60000) * recipe.subsample * recipe.epochs * recipe.trials
    per_row = sum(float(products(recipe, width)) for width in recipe.widths)
    assert operations == pytest.approx(per_row * rows, rel=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("name", bvdjax.PRESETS)
def test_each_preset_runs_in_a_tiny_form(name, rng):
    recipe = bvdjax.preset(name)
    x = rng.random((200, *SHAPES.get(recipe.dataset, (28, 28, 1))), np.float32)
    regression = recipe.dataset == "california_housing"
    y, loss = (x[:, 0], "squared_error") if regression else (np.arange(200) % 10, "cross_entropy")
    data = bvdjax.Dataset(x, y, x[:10], y[:10], loss, recipe.dataset)
    run = bvdjax.sweep(name, data=data, widths=[4], trials=2, epochs=2, progress=False)
    row = run.to_pandas().iloc[0]
    assert row.variance > 0
    assert row.risk == pytest.approx(row.bias + row.variance - row.diversity)
    assert run.recipe["corruption"] == recipe.corruption

"""Whole training steps, as a sweep runs them, beside PyTorch. The inputs are random.

The "limit" is a step's matrix products alone, at the best rate that JAX or PyTorch reaches here.
"""

import math
from unittest import mock

import jax
import pandas as pd

import bvdjax
from benchmarks import pytorch
from benchmarks.measure import show
from benchmarks.presets import SIZES, recipe_of, step_seconds, trainer_of
from bvdjax import devices
from bvdjax.models import pooling
from bvdjax.training.speed import product_rate

ON_A_GPU = ("cifar10", "mnist", "california_housing")
ON_A_CPU = ("california_housing", "mnist_corrupt_low")


def run(presets: tuple[str, ...] = (), widths: tuple[int, ...] = ()) -> None:
    """Print a table for each preset, with a row for each width."""
    for name in presets or (ON_A_CPU if devices.on_cpu() else ON_A_GPU):
        recipe = recipe_of(name)
        if recipe.before or recipe.after or recipe.network == "cnn_pooled":
            raise ValueError(f"PyTorch's side has no network like {name}'s. Choose another preset.")
        size, bfloat16 = 2048 if devices.on_cpu() else 8192, recipe.precision == "bfloat16"
        rate = max(product_rate(size, recipe.precision), pytorch.product_rate(size, bfloat16))
        widest = 512 if devices.on_cpu() and recipe.network != "mlp" else math.inf
        chosen = widths or [width for width in recipe.widths if width <= widest]
        table = pd.DataFrame([_times(recipe, width, rate) for width in chosen], index=chosen)
        table.loc["sum"] = table.sum()
        for baseline in table.filter(like="PyTorch"):
            table[f"x {baseline}"] = table[baseline] / table["bvdjax"]
        table["share of limit"] = table["limit"] / table["bvdjax"]
        title = f"{name}: ms for a step of 50 trials; a product runs at {rate / 1e9:.0f} GFLOP/s"
        show(title, table.reset_index(names="width"))


def _times(recipe: bvdjax.Recipe, width: int, rate: float) -> dict[str, float]:
    """Milliseconds for each way to take a step."""
    # The fused kernel hides its operations from the tracer, so count those of the float32 network.
    trainer = trainer_of(recipe.replace(precision="float32"), width)
    sizes, size, is_cnn = SIZES[recipe.dataset], trainer.draws.size, recipe.network != "mlp"
    rows = min(size, recipe.batch_size)
    seconds = {"bvdjax": step_seconds(recipe, width)}
    if is_cnn and pooling.has_kernel():
        with mock.patch.object(pooling, "has_kernel", lambda: False):
            jax.clear_caches()
            seconds["portable"] = step_seconds(recipe, width)
        jax.clear_caches()
    step = pytorch.Step(is_cnn, math.prod(sizes.example), width, sizes.outputs, rows, size)
    seconds["PyTorch loop"] = pytorch.loop(step)
    if jax.default_backend() == "gpu":
        seconds["tuned PyTorch"] = pytorch.tuned(step)
    seconds["limit"] = recipe.trials * rows * trainer.cost.flops / rate / jax.local_device_count()
    return {name: 1e3 * value for name, value in seconds.items()}

"""Whole training steps, as a sweep runs them, beside PyTorch. The inputs are random.

The "limit" is a step's matrix products alone, at the best rate that JAX or PyTorch reaches here.
"""

import math
import time
from typing import Any
from unittest import mock

import jax
import numpy as np
import pandas as pd

import bvdjax
from benchmarks import pytorch
from benchmarks.measure import show, timed
from bvdjax import devices
from bvdjax.models import pooling
from bvdjax.sweeps.sweep import network
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.progress import product_rate, work
from bvdjax.training.trainer import Trainer

DATA = {  # the training set's shape, and the outputs
    "digits": ((1200, 8, 8, 1), 10),
    "mnist": ((60000, 28, 28, 1), 10),
    "fashion_mnist": ((60000, 28, 28, 1), 10),
    "cifar10": ((50000, 32, 32, 3), 10),
    "california_housing": ((12384, 13), 1),
}
SECONDS = 4  # to train each width for


def run(presets: tuple[str, ...], widths: tuple[int, ...]) -> None:
    on_cpu = ("digits", "california_housing", "mnist_corrupt_low", "cifar10")
    for name in presets or (
        on_cpu if devices.on_cpu() else ("cifar10", "mnist", "california_housing")
    ):
        recipe = bvdjax.preset(name)
        if recipe.before or recipe.after or recipe.network == "cnn_pooled":
            raise ValueError(f"PyTorch's side has no network like {name}'s. Choose another preset.")
        shape, outputs = DATA[recipe.dataset]
        low = devices.has_bfloat16() and outputs > 1
        recipe = recipe.replace(
            loss="cross_entropy" if outputs > 1 else "squared_error",
            precision="bfloat16" if low else "float32",
            learning_rate=1e-4,
        )
        size = 2048 if devices.on_cpu() else 8192
        rate = max(product_rate(size, recipe.precision), pytorch.product_rate(size, low))
        rng = np.random.default_rng(0)
        x, y = rng.standard_normal(shape, np.float32), rng.integers(max(outputs, 2), size=shape[0])
        slow = devices.on_cpu() and recipe.network != "mlp"
        chosen = widths or [width for width in recipe.widths if not slow or width <= 512]
        table = pd.DataFrame([_width(recipe, width, x, y, outputs, rate) for width in chosen])
        times = [column for column in table.columns if column.endswith(" ms")]
        table = pd.concat([table, table[times].sum().to_frame().T.assign(width="sum")])
        baselines = [column for column in times if "PyTorch" in column]
        for column in baselines:
            table[f"x {column[:-3]}"] = table[column] / table["bvdjax ms"]
        table["x at the limit"] = table[baselines[-1]] / table["limit ms"]
        table["share of rate"] = table["limit ms"] / table["bvdjax ms"]
        show(
            f"{name}: one step of 50 trials; a matrix product runs at {rate / 1e9:.0f} GFLOP/s",
            table,
        )


def _width(
    recipe: bvdjax.Recipe, width: int, x: Any, y: Any, outputs: int, rate: float
) -> dict[str, Any]:
    def trainer(**changes: Any) -> Trainer:
        changed = recipe.replace(**changes)
        return Trainer(network(changed, outputs, width), x, y, changed)

    # A CPU trains a trial per core, so fewer trials and a scale factor give the same answer.
    alone = devices.on_cpu() and not trainer().masked
    trials = min(devices.cores(), 50) if alone else 50
    one_epoch = work(trainer(trials=trials, epochs=1)) / rate
    short = {"trials": trials, "epochs": min(math.ceil(SECONDS / one_epoch), 20000)}
    made = trainer(**short)
    began = time.perf_counter()
    memory = made.compile().memory_analysis()
    compiling = time.perf_counter() - began
    size, cnn = made.draws.size, recipe.network != "mlp"
    rows = min(size, recipe.batch_size)

    def step(made: Trainer) -> float:
        seconds = timed(lambda: made.run(Checkpoints(), lambda share: None), 2).seconds
        # Per full batch, since an epoch's short last step would flatter us.
        return 1e3 * seconds / made.loop.passes * rows / size * 50 / trials

    row = {"width": width, "bvdjax ms": step(made)}
    if cnn and pooling.has_kernel():
        with mock.patch.object(pooling, "has_kernel", lambda: False):
            row["portable ms"] = step(trainer(**short))
    shape = cnn, x[0].size, width, outputs, rows, size
    row["PyTorch loop ms"] = 1e3 * pytorch.loop(*shape)
    if jax.default_backend() == "gpu":
        row["tuned PyTorch ms"] = 1e3 * pytorch.tuned(*shape)
    # The fused kernel hides its operations from the tracer, so count those of the float32 network.
    flops = 50 * rows * trainer(precision="float32").cost.flops
    peak = memory.temp_size_in_bytes + 2 * memory.output_size_in_bytes
    return row | {
        "limit ms": 1e3 * flops / rate / jax.local_device_count(),
        "compile s": compiling,
        "peak MB": peak * made.layout.threads / 1e6,
    }

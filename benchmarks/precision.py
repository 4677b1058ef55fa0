"""Whether bfloat16 operands move each term by less than a change of seed does."""

from typing import Any

import pandas as pd

import bvdjax
from benchmarks.measure import show
from bvdjax.cli.double_descent import folder

TERMS = ["risk", "bias", "variance", "diversity", "residual", "ensemble_bias", "ensemble_variance"]
SEEDS = (1, 2, 3, 4)


def run(presets: tuple[str, ...], widths: tuple[int, ...], data_dir: str | None) -> None:
    for name in presets or ("mnist_corrupt_low",):

        def terms(precision: str, seed: int, name: str = name) -> pd.DataFrame:
            recipe = bvdjax.preset(name, trials=5, widths=widths or (10, 50))
            recipe = recipe.replace(precision=precision, seed=seed)
            found = bvdjax.sweep(recipe, out=folder(name, recipe), data_dir=data_dir)
            return found.to_pandas().set_index("width").loc[list(recipe.widths), TERMS]

        base = terms("float32", 0)
        changes: dict[str, Any] = {
            "bfloat16": (terms("bfloat16", 0) / base - 1).abs(),
            "seed": sum((terms("float32", seed) / base - 1).abs() for seed in SEEDS) / len(SEEDS),
        }
        table = 100 * pd.concat(changes, names=["change"])
        show(f"{name}: % change from float32 at seed 0", table.reset_index())

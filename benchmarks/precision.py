"""Whether bfloat16 operands move each term by less than a change of seed does. Needs the data.

The runs are kept under `runs/`, so that a second call resumes the first.
"""

from pathlib import Path

import pandas as pd

import bvdjax
from benchmarks.measure import show

TERMS = ["risk", "bias", "variance", "diversity", "residual", "ensemble_bias", "ensemble_variance"]
SEEDS = (1, 2, 3, 4)


def run(
    presets: tuple[str, ...] = (),
    widths: tuple[int, ...] = (),
    data_dir: str | None = None,
    trials: int = 5,
    epochs: int | None = None,
) -> None:
    """Print each term's change from float32 at seed 0. `epochs` shortens the presets."""
    for name in presets or ("mnist_corrupt_low",):
        recipe = bvdjax.preset(name, trials=trials, widths=widths or (10, 50))
        if epochs is not None:
            recipe = recipe.replace(epochs=epochs, warmup=epochs // 10)
        recipe = recipe.replace(precision="float32", seed=0)
        base = _terms(name, recipe, data_dir)
        lower = _terms(name, recipe.replace(precision="bfloat16"), data_dir)
        reseeded = [_terms(name, recipe.replace(seed=seed), data_dir) for seed in SEEDS]
        changes = {
            "bfloat16": (lower / base - 1).abs(),
            "seed": sum((terms / base - 1).abs() for terms in reseeded) / len(SEEDS),
        }
        table = 100 * pd.concat(changes, names=["change"])
        show(f"{name}: % change from float32 at seed 0", table.reset_index())


def _terms(name: str, recipe: bvdjax.Recipe, data_dir: str | None) -> pd.DataFrame:
    variant = f"{recipe.trials}x{recipe.epochs}-{recipe.precision}-seed{recipe.seed}"
    results = bvdjax.sweep(recipe, out=Path("runs", f"{name}-{variant}"), data_dir=data_dir)
    return results.to_pandas().set_index("width").loc[list(recipe.widths), TERMS]

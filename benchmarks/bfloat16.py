"""A whole step of wide layers in bfloat16 beside float32, and the same for a bare product."""

from benchmarks.measure import show
from benchmarks.presets import recipe_of, step_seconds
from bvdjax.training.speed import product_rate


def run(presets: tuple[str, ...] = (), widths: tuple[int, ...] = ()) -> None:
    """Print the times of each width, and their ratio."""
    bare = product_rate(2048, "bfloat16") / product_rate(2048, "float32")
    for name in presets or ("mnist_corrupt_low",):
        rows = []
        for width in widths or (100, 1000, 5000):
            full, low = (
                1e3 * step_seconds(recipe_of(name).replace(precision=precision), width)
                for precision in ("float32", "bfloat16")
            )
            rows.append({"width": width, "float32": full, "bfloat16": low, "speed": full / low})
        show(f"{name}: ms for a step of 50 trials; a bare product gains {bare:.2f}x", rows)

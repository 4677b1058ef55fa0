"""CIFAR-10 through the real Hopper kernel, in JAX's GPU interpreter, beside the portable path.

Needs the data, and runs on a CPU.
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

import numpy as np
from jax._src.pallas.mosaic_gpu.interpret import params

import bvdjax
from benchmarks.measure import show
from bvdjax import devices
from bvdjax.models import fused, pooling
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.trainer import Trainer

TRIALS, STEPS, BATCH, WIDTH = 2, 3, 16, 128
TOLERANCE = 0.05  # of the difference between two paths' changes to a layer, relative to the change


@contextlib.contextmanager
def interpreted_kernel(detect_races: bool = False) -> Iterator[None]:
    """Have every thread take this CPU for a Hopper GPU, and interpret the kernel."""
    params.set_gpu_interpret_mode(
        params.InterpretGPUParams(detect_races=detect_races, out_of_bounds_reads="uninitialized")
    )
    try:
        with (
            mock.patch.object(fused, "PLATFORM", "cpu"),
            mock.patch.object(pooling, "has_kernel", lambda: True),
        ):
            yield
    finally:
        params.set_gpu_interpret_mode(None)  # type: ignore[arg-type]


def run(data_dir: str | None = None) -> None:
    """Train a few steps on each path, and print how far the results are from the kernel's."""
    data = bvdjax.load_dataset("cifar10", data_dir=data_dir)
    # A GPU's layout has all trials in one program, and so in one launch of the kernel.
    with mock.patch.object(devices, "on_cpu", lambda: False):
        with interpreted_kernel():
            if not pooling.kernel_works():
                raise SystemExit("The kernel failed its first comparison.")
            paths = {"kernel, bfloat16": _train(data, "bfloat16")}
        paths |= {f"portable, {dtype}": _train(data, dtype) for dtype in ("bfloat16", "float32")}
    rows, (_, by_kernel) = [], paths["kernel, bfloat16"]
    for path, (losses, changes) in paths.items():
        gaps = {
            layer: np.linalg.norm(change - by_kernel[layer]) / np.linalg.norm(change)
            for layer, change in changes.items()
        }
        rows.append({"path": path, "losses": np.array2string(losses, precision=5), **gaps})
    title = f"cifar10, width {WIDTH}, {TRIALS} trials of {STEPS} steps of {BATCH} images"
    show(f"{title}: each layer's change in weights, as its distance from the kernel's", rows)
    if not all(row[layer] < TOLERANCE for row in rows for layer in by_kernel):
        raise SystemExit("The paths disagree.")


def _train(data: bvdjax.Dataset, dtype: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each trial's training loss, and the change in each layer's weights."""
    recipe = bvdjax.preset("cifar10", loss="cross_entropy", trials=TRIALS, epochs=1, warmup=0)
    share = STEPS * BATCH / len(data.x_train)
    recipe = recipe.replace(batch_size=BATCH, subsample=share, keep="last", record=(0,))
    network = bvdjax.CNN(width=WIDTH, outputs=10, dtype=dtype)
    trainer = Trainer(network, data.x_train, data.y_train, recipe)
    outcome = trainer.run(Checkpoints(), lambda report: None)
    first, last = outcome.recorded["params"], outcome.variables["params"]
    return np.asarray(outcome.train_loss), {name: last[name] - first[name][:, 0] for name in last}

"""The share of a whole command that is not training steps. It needs the real datasets.

The command runs for one epoch, and for more. The difference gives the time of an epoch, with its
checkpoints, and so what is left for starting, compiling, estimating and drawing.
"""

import subprocess
import sys
import tempfile
import time

import bvdjax
from benchmarks.measure import show
from bvdjax import devices
from bvdjax.training.speed import product_rate

ON_CPU = ("digits", "california_housing_low", "california_housing", "mnist_corrupt_low")
ON_ACCELERATOR = ("cifar10", "mnist", "california_housing")
SECONDS = 40  # of matrix products in the longer run, unless the whole preset has fewer


def _command_seconds(name: str, epochs: int, data_dir: str | None) -> float:
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--preset={name}", f"--epochs={epochs}", f"--out={out}"]
        flags += [f"--data_dir={data_dir}"] if data_dir else []
        began = time.perf_counter()
        command = [sys.executable, "-m", "experiments.double_descent", *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise ValueError(f"{name} failed: {done.stderr}")
        return time.perf_counter() - began


def run(presets: tuple[str, ...], data_dir: str | None) -> None:
    """Print each preset's whole time, and the part of it that is not training."""
    rate, rows = product_rate(2048, "bfloat16" if devices.has_bfloat16() else "float32"), []
    for name in presets or (ON_CPU if devices.on_cpu() else ON_ACCELERATOR):
        full = bvdjax.preset(name).epochs
        epochs = min(full, 2 + int(full * SECONDS * rate / bvdjax.PRESETS[name].operations))
        short, long = (_command_seconds(name, count, data_dir) for count in (1, epochs))
        epoch = (long - short) / (epochs - 1)
        whole = short + (full - 1) * epoch
        row = {"preset": name, "epochs run": f"{epochs} of {full}", "whole s": whole}
        rows.append(row | {"overhead s": short - epoch, "%": 100 * (short - epoch) / whole})
    show("Everything around the steps", rows)

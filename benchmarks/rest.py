"""Everything else that a user waits for."""

import functools
import subprocess
import sys
from collections.abc import Callable

import flax.linen as nn
import numpy as np
import optax

import bvdjax
from benchmarks.measure import show, timed


def run(data_dir: str | None) -> None:
    """Print the times. With `data_dir`, also those of loading the real datasets."""
    rng = np.random.default_rng(0)
    digits, psi = bvdjax.load_dataset("digits"), np.logspace(-1.5, 2.5, 200)
    votes = rng.integers(10, size=(50, 100, 2000))
    wide = bvdjax.Readout(
        np.maximum(rng.standard_normal((2, 6192, 5000), np.float32), 0),
        rng.standard_normal((2, 5000, 1), np.float32),
    )
    own = nn.Sequential(
        [
            nn.Conv(16, (3, 3)),
            nn.relu,
            nn.Conv(16, (3, 3)),
            nn.relu,
            lambda h: h.mean((1, 2)),
            nn.Dense(10),
        ]
    )

    def python(*arguments: str) -> Callable[[], object]:
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    def train(epochs: int) -> Callable[[], object]:
        return lambda: bvdjax.train(
            own,
            digits.x_train,
            digits.y_train,
            optimizer=optax.adam(1e-2),
            progress=False,
            loss="cross_entropy",
            trials=10,
            epochs=epochs,
        )

    calls = {
        "import bvdjax": python("-c", "import bvdjax"),
        "--help": python("-m", "experiments.double_descent", "--help"),
        "zero_one, 50 x 100 x 2000": lambda: bvdjax.decompose(votes, votes[0, 0], "zero_one"),
        "train a Linen CNN on digits, 10 trials, 2 epochs": train(2),
        "the same, 20 epochs": train(20),
        "random features, 200 x 200 limit": lambda: bvdjax.random_features.limit(
            "tanh", psi1=psi[:, None], psi2=psi
        ),
    }
    for method in "greedy", "optimal":
        calls[f"allocate one trial, width 5000, {method}"] = functools.partial(
            bvdjax.allocate, wide, by="correlation", method=method
        )
    for name in ("mnist", "fashion_mnist", "cifar10", "california_housing") if data_dir else ():
        calls[f"load {name}"] = functools.partial(bvdjax.load_dataset, name, data_dir=data_dir)
    show("The rest", [{"work": name, **timed(call, 1)._asdict()} for name, call in calls.items()])

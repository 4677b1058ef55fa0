"""`decompose`, standard errors included, beside the paper's formulas on a dense NumPy tensor.

usage: python -m benchmarks.estimators [--full]
"""

import functools
import sys

import jax
import numpy as np

import bvdjax
from benchmarks.measure import show, timed

CASES = [  # loss, then trials, members, examples, outputs
    ("cross_entropy", 50, 100, 2000, 10),
    ("cross_entropy", 5, 37, 1500, 7),
    ("cross_entropy", 2, 300, 5000, 10),
    ("cross_entropy", 500, 30, 500, 10),
    ("cross_entropy", 10, 20, 300, 1000),
    ("squared_error", 50, 100, 2000, 10),
    ("squared_error", 50, 500, 2000, 1),
    ("poisson", 50, 500, 2000, 1),
]
LARGE_CASES = [  # the first case with each axis ten times as long, then the paper's widest
    ("cross_entropy", 500, 100, 2000, 10),
    ("cross_entropy", 50, 1000, 2000, 10),
    ("cross_entropy", 50, 100, 20000, 10),
    ("cross_entropy", 50, 100, 2000, 100),
    ("cross_entropy", 50, 5000, 10000, 10),
]
MOST_DENSE = 10**8


def dense(z: np.ndarray, y: np.ndarray, loss: str) -> tuple[float, float, float, float]:
    """Risk, bias, variance and diversity by equations 22 and 24, in float64."""

    def normalised(z: np.ndarray) -> np.ndarray:
        if loss != "cross_entropy":
            return z
        z = z - z.max(-1, keepdims=True)
        return z - np.log(np.exp(z).sum(-1, keepdims=True))

    def divergence(a: np.ndarray, b: np.ndarray) -> float:
        if loss == "squared_error":
            return ((a - b) ** 2).sum(-1).mean()
        kl = np.exp(a) * (a - b)
        return (kl if loss == "cross_entropy" else kl + np.exp(b) - np.exp(a)).sum(-1).mean()

    z = normalised(z.astype(np.float64))
    y = np.eye(z.shape[-1])[y] if loss == "cross_entropy" else y
    y = y if loss == "squared_error" else np.log(y + 1e-300)
    centroid, combiner = (normalised(z.mean(axis, keepdims=True)) for axis in (0, 1))
    return (
        divergence(y, combiner),
        divergence(y, centroid),
        divergence(centroid, z),
        divergence(combiner, z),
    )


def run(full: bool = False) -> None:
    rng, rows = np.random.default_rng(0), []
    for loss, trials, members, examples, outputs in CASES + LARGE_CASES if full else CASES:
        # Trials share their hidden units' memory in the widest case, which would take 10 GB.
        distinct = trials if trials * members * examples < 10**9 else 1
        hidden = np.maximum(rng.standard_normal((distinct, examples, members), np.float32), 0)
        kernel = rng.standard_normal((trials, members, outputs), np.float32) / members
        readout = bvdjax.Readout(np.broadcast_to(hidden, (trials, examples, members)), kernel)
        y: np.ndarray = rng.integers(outputs, size=examples)
        y = y if loss == "cross_entropy" else rng.poisson(1.0, (examples, outputs))
        placed = readout if jax.default_backend() == "cpu" else jax.device_put(readout)
        ours = timed(functools.partial(bvdjax.decompose, placed, y, loss))
        row: dict[str, object] = {"loss": loss, "shape": f"{trials}x{members}x{examples}x{outputs}"}
        row |= {"readout s": ours.seconds, "first call s": ours.first, "MB": ours.megabytes}
        if trials * members * examples * outputs <= MOST_DENSE:
            z = np.ascontiguousarray(readout.subpredictors())
            array = timed(functools.partial(bvdjax.decompose, z, y, loss))
            theirs = timed(functools.partial(dense, z, y, loss), 2)
            result = bvdjax.decompose(z, y, loss)
            terms = result.risk, result.bias, result.variance, result.diversity
            np.testing.assert_allclose(terms, dense(z, y, loss), rtol=1e-8)
            row |= {"array s": array.seconds, "array MB": array.megabytes}
            row |= {"NumPy s": theirs.seconds, "NumPy MB": theirs.megabytes}
            row |= {
                "x readout": theirs.seconds / ours.seconds,
                "x array": theirs.seconds / array.seconds,
            }
        rows.append(row)
    show("decompose: trials x members x examples x outputs", rows)


if __name__ == "__main__":
    run("--full" in sys.argv)

"""Whether the variances and the error bands can be trusted, on small trained networks.

usage: python -m benchmarks.honesty [DATA_DIR]

With a data folder, the bands are also tried on California Housing.
"""

import functools
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import make_friedman1

import bvdjax
from benchmarks.measure import show
from bvdjax.types import PyTree

type Data = tuple[np.ndarray, np.ndarray]

NARROW, WIDE = 4, 48  # the wide network fits its training rows exactly
CLASSES, STEPS, ROWS = 3, 500, 150
FRESH, POOLS, TRIALS = 200, 10, 20
TEST_ROWS, DRAWS = 300, 400
COMPARED = ("ensemble_variance", "variance", "0/1 disagreement", "0/1 ensemble_variance")


def friedman(rows: int) -> Data:
    x, y = make_friedman1(rows, noise=1.0, random_state=0)
    return (x - x.mean()) / x.std(), (y - y.mean()) / y.std()


def friedman_classes(rows: int) -> Data:
    x, y = friedman(rows)
    return x, np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))


def random_labels(rows: int) -> Data:
    return friedman(rows)[0], np.random.default_rng(0).integers(CLASSES, size=rows)


def wrong_labels(rows: int) -> Data:
    """Well-separated classes, with a fifth of the labels wrong except in the test rows."""
    rng = np.random.default_rng(0)
    y = rng.integers(CLASSES, size=rows)
    x = rng.standard_normal((rows, 10)) + 3 * np.eye(CLASSES, 10)[y]
    wrong = (rng.random(rows) < 0.2) & (np.arange(rows) < rows - TEST_ROWS)
    return x, (y + wrong * rng.integers(1, CLASSES, size=rows)) % CLASSES


def log_normal(rows: int) -> Data:
    x, y = friedman(rows)
    return x, np.exp(y) / 2


def loss_for(y: np.ndarray) -> str:
    return "cross_entropy" if y.dtype.kind == "i" else "squared_error"


@functools.partial(jax.jit, static_argnames="width")
def train(x: jax.Array, y: jax.Array, width: int) -> PyTree:
    """One ReLU network for each training set `x[trial]`, all from one initialisation."""
    classifies, optimizer = y.dtype.kind == "i", optax.adam(0.02)
    outputs, keys = CLASSES if classifies else 1, jax.random.split(jax.random.key(0))
    normal = jax.nn.initializers.lecun_normal()
    first = (
        (normal(keys[0], (x.shape[2], width)), jnp.zeros(width)),
        (normal(keys[1], (width, outputs)), jnp.zeros(outputs)),
    )

    def loss(weights: PyTree, x: jax.Array, y: jax.Array) -> jax.Array:
        (units, offsets), (kernel, bias) = weights
        z = jax.nn.relu(x @ units + offsets) @ kernel + bias
        if classifies:
            return optax.softmax_cross_entropy(z, jax.nn.one_hot(y, CLASSES)).mean()
        return ((z[:, 0] - y) ** 2).mean()

    def one_trial(data: tuple[jax.Array, jax.Array]) -> PyTree:
        def step(_: int, state: PyTree) -> PyTree:
            updates, moments = optimizer.update(jax.grad(loss)(state[0], *data), state[1])
            return optax.apply_updates(state[0], updates), moments

        return jax.lax.fori_loop(0, STEPS, step, (first, optimizer.init(first)))[0]

    return jax.lax.map(one_trial, (x, y))


def trained_readout(data: Data, subsets: np.ndarray, width: int, x: np.ndarray) -> bvdjax.Readout:
    """The last layers on `x` of networks trained on the rows `subsets[trial]` of the data."""
    weights = train(data[0][subsets], data[1][subsets], width)
    (units, offsets), (kernel, bias) = jax.device_get(weights)
    return bvdjax.Readout(np.maximum(np.float32(x) @ units + offsets[:, None], 0), kernel, bias)


def halves(rng: np.random.Generator, pool: np.ndarray, trials: int) -> np.ndarray:
    return np.concatenate([rng.permutation(pool).reshape(2, -1) for _ in range(trials // 2)])


def variances(task: Callable[[int], Data], width: int) -> list[dict[str, object]]:
    """Each way's mean variances over pools, as shares of those from fresh training sets."""
    rng, (x, y) = np.random.default_rng(0), task(FRESH * ROWS + TEST_ROWS)
    test_x, test_y, loss = x[-TEST_ROWS:], y[-TEST_ROWS:], loss_for(y)
    pools = np.arange(POOLS * 2 * ROWS).reshape(POOLS, -1)
    ways = {
        "fresh": np.arange(FRESH * ROWS).reshape(FRESH, ROWS),
        "halves": np.concatenate([halves(rng, pool, TRIALS) for pool in pools]),
        "overlap": np.array(
            [rng.permutation(pool[: ROWS * 10 // 9])[:ROWS] for pool in pools.repeat(TRIALS, 0)]
        ),
    }
    readouts = {way: trained_readout((x, y), rows, width, test_x) for way, rows in ways.items()}

    def mean_variances(way: str, trials: int, **options: bool) -> np.ndarray:
        figures = []
        for first in range(0, len(ways[way]), trials):
            readout = bvdjax.Readout(*(a[first : first + trials] for a in readouts[way]))
            result = bvdjax.decompose(readout, test_y, loss, **options)
            of_votes = [np.nan, np.nan]
            if loss == "cross_entropy" and trials >= TRIALS:
                votes = np.asarray(readout.outputs()).argmax(-1)[:, None]
                vote = bvdjax.decompose(votes, test_y, "zero_one", pairs=way == "halves")
                of_votes = [vote.disagreement, vote.ensemble_variance]
            figures.append([result.ensemble_variance, result.variance, *of_votes])
        return np.mean(figures, 0)

    fresh = mean_variances("fresh", FRESH, unbiased=True)
    shares = {
        "90% subsets": mean_variances("overlap", TRIALS) / fresh,
        "1 pair": mean_variances("halves", 2, pairs=True) / fresh,
        "2 pairs": mean_variances("halves", 4, pairs=True) / fresh,
        f"{TRIALS // 2} pairs": mean_variances("halves", TRIALS, pairs=True) / fresh,
    }
    return [
        {"task": task.__name__, "width": width, "term": term}
        | {way: figures[index] for way, figures in shares.items()}
        for index, term in enumerate(COMPARED)
        if np.isfinite(fresh[index])
    ]


def coverage(name: str, data: Data, width: int) -> dict[str, object]:
    """How often the bands of five pairs on a small test set cover those of 50 on a large one."""
    rng, pool = np.random.default_rng(0), np.arange(4 * ROWS)
    test_x, test_y = (a[len(pool) :] for a in data)
    readout = trained_readout(data, halves(rng, pool, 100), width, test_x)
    outputs, loss = np.asarray(readout.outputs())[:, None], loss_for(test_y)
    whole, samples = bvdjax.decompose(outputs, test_y, loss, pairs=True), []
    for _ in range(DRAWS):
        trials = (2 * rng.integers(50, size=(5, 1)) + [0, 1]).ravel()
        rows = rng.integers(len(test_y), size=TEST_ROWS)
        z = outputs[trials[:, None], 0, rows][:, None]
        samples.append(bvdjax.decompose(z, test_y[rows], loss, pairs=True))
    row: dict[str, object] = {"task": name, "width": width}
    for term in "risk", "ensemble_bias", "ensemble_variance":
        misses = np.array([getattr(sample, term) - getattr(whole, term) for sample in samples])
        errors = np.array([getattr(sample.standard_error, term) for sample in samples])
        row[term] = np.mean(np.abs(misses) < 1.96 * errors)
        if term == "risk":
            row["error / true"] = np.median(errors) / misses.std()
    intervals = [sample.interval() for sample in samples]
    row["risk interval"] = np.mean([low.risk < whole.risk < high.risk for low, high in intervals])
    return row


def run(data_dir: str | None = None) -> None:
    cases = [(task, width) for task in (friedman, friedman_classes) for width in (NARROW, WIDE)]
    cases += [(wrong_labels, WIDE), (random_labels, WIDE)]
    rows = [row for case in cases for row in variances(*case)]
    show(f"Variance over that of fresh training sets of {ROWS} rows", rows)

    tasks = {task.__name__: task(20_000) for task in (friedman, log_normal, friedman_classes)}
    if data_dir:
        housing = bvdjax.load_dataset("california_housing", data_dir=data_dir)
        x = np.concatenate([housing.x_train, housing.x_test])
        y = np.concatenate([housing.y_train, housing.y_test]).ravel()
        order = np.random.default_rng(0).permutation(len(y))
        tasks["california_housing"] = x[order], y[order]
    rows = [coverage(name, data, width) for name, data in tasks.items() for width in (NARROW, WIDE)]
    show(f"Coverage of 1.96 standard errors, on {TEST_ROWS} test rows", rows)


if __name__ == "__main__":
    run(*sys.argv[1:])

"""The terms at finite size, from fits over a crossed grid of features, inputs and noise."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bvdjax import checks
from bvdjax.estimators.readout import Readout
from bvdjax.estimators.sources import split_by_source
from bvdjax.random_features.activations import Activation
from bvdjax.random_features.model import Features, Inputs, fit
from bvdjax.random_features.terms import Response, Terms, checked, combine


class Simulation(NamedTuple):
    """The mean of each term over independent repeats of the grid, and its standard error."""

    mean: Terms
    standard_error: Terms


def simulate(
    activation: Activation = "relu",
    psi1: ArrayLike = 2.0,
    psi2: ArrayLike = 1.0,
    ridge: ArrayLike = 1e-3,
    signal: ArrayLike = 1.0,
    noise: ArrayLike = 0.25,
    members: ArrayLike = 1,
    *,
    time: ArrayLike = np.inf,
    inputs: int | ArrayLike = 100,
    surrogate: bool = False,
    grid: Sequence[int] = (3, 3, 8),
    repeats: int = 5,
    examples: int = 500,
    seed: int = 0,
) -> Simulation:
    """Unbiased estimates of `limit`'s terms at finite size. Small ones can come out negative.

    The first seven arguments are those of `limit`, and broadcast with `time`. Only distinct pairs
    of `psi1` and `psi2` cost new factorisations, and no pair's draws depend on the other pairs.

    Args:
        time: How long gradient flow has run from zero weights, on half the objective.
        inputs: The dimension D of Gaussian inputs, or real inputs `[row, ...]`, which are
            standardised. P and N are `psi1 D` and `psi2 D`, rounded.
        surrogate: Replace the nonlinear part of the features by Gaussian noise of its variance.
        grid: How many feature matrices, training sets and noise vectors one repeat crosses.
        repeats: Independent grids, each with its own teacher and test inputs.
        examples: Test inputs in each repeat.
        seed: Fixes every draw.
    """
    source, features = Inputs(inputs), Features(activation, surrogate)
    psi1, psi2, ridge, time, *levels = checked(
        psi1=psi1, psi2=psi2, ridge=ridge, time=time, signal=signal, noise=noise, members=members
    )
    if np.shape(grid) != (3,):
        raise ValueError(f"grid is {grid!r}, but must count (features, inputs, noise vectors).")
    grid = [
        checks.whole(f"grid[{axis}]", grid[axis], least) for axis, least in enumerate((2, 2, 1))
    ]
    repeats, examples = checks.whole("repeats", repeats, 2), checks.whole("examples", examples)
    seed = checks.whole("seed", seed, 0)
    widths, sizes, ridge, time = np.broadcast_arrays(
        source.count("psi1", psi1), source.count("psi2", psi2), ridge, time
    )

    responses = np.empty((repeats, 2, len(Response._fields), *widths.shape))
    for width, samples in set(zip(widths.flat, sizes.flat)):
        here = (widths == width) & (sizes == samples)
        fits, which = np.unique([ridge[here], time[here]], axis=1, return_inverse=True)
        penalty = fits[0] * width / source.dimension
        for repeat in range(repeats):
            rng = np.random.default_rng([seed, width, samples, repeat])
            found = _grid(rng, source, features, width, samples, penalty, fits[1], grid, examples)
            responses[repeat][:, :, here] = found[:, :, which]
    runs = [combine(Response(*f), Response(*e), *levels) for f, e in responses]
    return Simulation(
        mean=_across(runs, lambda values: np.mean(values, axis=0)),
        standard_error=_across(runs, lambda values: np.std(values, axis=0, ddof=1) / repeats**0.5),
    )


def draw_readout(
    activation: Activation = "relu",
    psi1: float = 2.0,
    psi2: float = 1.0,
    ridge: float = 1e-3,
    signal: float = 1.0,
    noise: float = 0.25,
    *,
    inputs: int | ArrayLike = 100,
    trials: int = 10,
    examples: int = 500,
    seed: int = 0,
) -> tuple[Readout, np.ndarray]:
    """Fitted students and their noiseless test targets, as `bvdjax.decompose` takes them.

    Each feature is a member. Members must correspond across trials, so the trials share one draw
    of the features and differ in their inputs and noise. Other arguments are as in `simulate`.
    """
    source, features = Inputs(inputs), Features(activation)
    settings = checked(psi1=psi1, psi2=psi2, ridge=ridge, signal=signal, noise=noise)
    if any(setting.ndim for setting in settings):
        raise ValueError("draw_readout takes one number for each setting. Loop over the others.")
    width, samples = source.count("psi1", psi1), source.count("psi2", psi2)
    trials, examples = checks.whole("trials", trials), checks.whole("examples", examples)
    rng = np.random.default_rng([checks.whole("seed", seed, 0), width, samples])

    beta, theta = signal**0.5 * source.teacher(rng), rng.standard_normal((source.dimension, width))
    sets, test = source.draw(rng, trials, samples, examples)
    labels = rng.normal(sets @ beta, noise**0.5)[..., None]
    penalty, time = np.array([[ridge * width / source.dimension], [np.inf]])
    kernel = [fit(features(rng, theta, x), y, penalty, time)[0] for x, y in zip(sets, labels)]
    hidden = np.broadcast_to(features(rng, theta, test), (trials, examples, width))
    return Readout(hidden, np.stack(kernel)), (test @ beta)[:, None]


def _grid(
    rng: np.random.Generator,
    source: Inputs,
    features: Features,
    width: int,
    samples: int,
    penalty: np.ndarray,
    time: np.ndarray,
    grid: Sequence[int],
    examples: int,
) -> np.ndarray:
    """One repeat's responses to the teacher and to the noise, `[2, field of Response, setting]`."""
    inits, n_sets, vectors = grid
    beta = source.teacher(rng)
    sets, test = source.draw(rng, n_sets, samples, examples)
    # Column 0 is the teacher and the others are pure noise. Fitting them apart keeps the scatter
    # of the noise out of the bias.
    jitter = rng.standard_normal((samples, vectors))
    labels = [np.column_stack([x @ beta, jitter]) for x in sets]

    cells = (len(time), inits, n_sets)
    errors, residuals = (np.empty((*cells, rows, 1 + vectors)) for rows in (examples, samples))
    norms = np.empty((*cells, 1 + vectors))
    for i in range(inits):
        theta = rng.standard_normal((source.dimension, width))
        z_test = features(rng, theta, test)
        for j, (x, y) in enumerate(zip(sets, labels)):
            z = features(rng, theta, x)
            weights = fit(z, y, penalty, time)
            errors[:, i, j], residuals[:, i, j] = z_test @ weights, y - z @ weights
            norms[:, i, j] = np.sum(weights**2, axis=1)
    errors[..., 0] -= test @ beta

    def response(setting: int, columns: slice) -> Response:
        # Noise averages to zero, so its vectors need no axis: they count as further examples.
        error = errors[setting, ..., columns].reshape(inits, n_sets, -1)
        zero, residual = np.zeros(error.shape[-1]), residuals[setting, ..., columns]
        split = split_by_source(
            error, zero, loss="squared_error", sources=("init", "sampling"), symmetric=True
        )
        train, train_init = np.mean(residual**2), residual.var(axis=0, ddof=1).mean()
        norm = norms[setting, ..., columns].mean()
        return Response(
            mean=split.bias,
            init=split.variances["init"],
            sampling=split.variances["sampling"],
            interaction=split.variances["init*sampling"],
            train_shared=train - train_init,
            train_init=train_init,
            objective=train + (penalty[setting] * norm if norm else 0.0),
        )

    parts = slice(0, 1), slice(1, None)
    return np.stack([[response(s, part) for part in parts] for s in range(len(time))], axis=-1)


def _across(runs: list[Terms], statistic: Callable[[Any], Any]) -> Terms:
    """A statistic over the runs, of every term."""
    *terms, splits = zip(*runs)
    variances = {name: statistic([split[name] for split in splits]) for name in splits[0]}
    return Terms._make([*map(statistic, terms), variances])

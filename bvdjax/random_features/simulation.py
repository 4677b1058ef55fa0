"""The terms at finite size, from fits over a crossed grid of features, inputs and noise."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bvdjax import checks
from bvdjax.estimators.readout import Readout
from bvdjax.estimators.sources import split_by_source
from bvdjax.random_features.activations import Activation
from bvdjax.random_features.model import Features, InputSource, fit
from bvdjax.random_features.terms import Errors, Response, as_arrays, combine


class Simulation(NamedTuple):
    """What `simulate` returns.

    Attributes:
        mean: The mean of each term over independent repeats of the grid.
        standard_error: The standard errors of those means.
    """

    mean: Errors
    standard_error: Errors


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

    The numbers from `psi1` to `time` broadcast. Only distinct pairs of `psi1` and `psi2` cost new
    factorisations, and no pair's draws depend on the other pairs.

    Args:
        activation: A name or a function; see `coefficients`.
        psi1: Features per input dimension, P/D.
        psi2: Samples per input dimension, N/D.
        ridge: The strength of the penalty, as in `limit`.
        signal: The variance of the teacher's output.
        noise: The variance of the label noise.
        members: How many students are averaged. May be `inf`.
        time: How long gradient flow has run from zero weights, on half the objective.
        inputs: The dimension D of Gaussian inputs, or real inputs `[row, ...]`, which are
            standardised. P and N are `psi1 D` and `psi2 D`, rounded.
        surrogate: Replace the nonlinear part of the features by Gaussian noise of its variance.
        grid: How many feature matrices, training sets and noise vectors one repeat crosses.
        repeats: Independent grids, each with its own teacher and test inputs.
        examples: Test inputs in each repeat.
        seed: Fixes every draw.

    Returns:
        The terms and their standard errors, each with the broadcast shape of the arguments.

    Example:
        >>> from bvdjax import random_features as rf
        >>> mean, error = rf.simulate("relu", psi1=[0.5, 2], inputs=10, repeats=2)
        >>> mean.test_error.shape, error.var_init.shape
        ((2,), (2,))
    """
    source, features = InputSource(inputs), Features(activation, surrogate)
    psi1, psi2, ridge, time, *levels = as_arrays(
        psi1=psi1, psi2=psi2, ridge=ridge, time=time, signal=signal, noise=noise, members=members
    )
    if np.shape(grid) != (3,):
        raise ValueError(f"grid is {grid!r}, but must count (features, inputs, noise vectors).")
    fewest = 2, 2, 1  # a variance takes two draws, but the noise is known to average to zero
    grid = [checks.whole(f"grid[{axis}]", grid[axis], fewest[axis]) for axis in range(3)]
    repeats, examples = checks.whole("repeats", repeats, 2), checks.whole("examples", examples)
    seed = checks.whole("seed", seed, 0)
    widths, sizes, ridge, time = np.broadcast_arrays(
        source.count("psi1", psi1), source.count("psi2", psi2), ridge, time
    )

    responses = np.empty((repeats, 2, len(Response._fields), *widths.shape))
    for width, samples in set(zip(widths.flat, sizes.flat)):
        here = (widths == width) & (sizes == samples)
        (ridges, times), index = np.unique([ridge[here], time[here]], axis=1, return_inverse=True)
        penalties = ridges * width / source.dimension
        for repeat in range(repeats):
            rng = np.random.default_rng([seed, width, samples, repeat])
            measured = _measure_responses(
                rng, source, features, width, samples, penalties, times, grid, examples
            )
            responses[repeat][:, :, here] = measured[:, :, index]
    runs = [
        combine(Response(*to_teacher), Response(*to_noise), *levels)
        for to_teacher, to_noise in responses
    ]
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
    of the features and differ in their inputs and noise.

    Args:
        activation: A name or a function; see `coefficients`.
        psi1: Features per input dimension, P/D.
        psi2: Samples per input dimension, N/D.
        ridge: The strength of the penalty, as in `limit`.
        signal: The variance of the teacher's output.
        noise: The variance of the label noise.
        inputs: The dimension D of Gaussian inputs, or real inputs `[row, ...]`.
        trials: How many students to fit.
        examples: Test inputs.
        seed: Fixes every draw.

    Returns:
        A `Readout` with `hidden` `[trial, example, P]` and `kernel` `[trial, P, 1]`, and the
        targets `[example, 1]`.

    Example:
        >>> from bvdjax import random_features as rf
        >>> readout, targets = rf.draw_readout("relu", psi1=2, inputs=10, trials=3, examples=50)
        >>> readout.hidden.shape, targets.shape
        ((3, 50, 20), (50, 1))
    """
    source, features = InputSource(inputs), Features(activation)
    settings = as_arrays(psi1=psi1, psi2=psi2, ridge=ridge, signal=signal, noise=noise)
    if any(setting.ndim for setting in settings):
        raise ValueError("draw_readout takes one number for each setting. Loop over the others.")
    width, samples = int(source.count("psi1", psi1)), int(source.count("psi2", psi2))
    trials, examples = checks.whole("trials", trials), checks.whole("examples", examples)
    rng = np.random.default_rng([checks.whole("seed", seed, 0), width, samples])

    beta = signal**0.5 * source.teacher(rng)
    theta = rng.standard_normal((source.dimension, width))
    sets, test = source.draw(rng, trials, samples, examples)
    labels = rng.normal(sets @ beta, noise**0.5)[..., None]
    penalty, time = np.array([ridge * width / source.dimension]), np.array([np.inf])
    kernel = [fit(features(rng, theta, x), y, penalty, time)[0] for x, y in zip(sets, labels)]
    hidden = np.broadcast_to(features(rng, theta, test), (trials, examples, width))
    return Readout(hidden, np.stack(kernel)), (test @ beta)[:, None]


def _measure_responses(
    rng: np.random.Generator,
    source: InputSource,
    features: Features,
    width: int,
    samples: int,
    penalty: np.ndarray,
    time: np.ndarray,
    grid: Sequence[int],
    examples: int,
) -> np.ndarray:
    """One repeat's responses to the teacher and to the noise, `[2, field of Response, setting]`."""
    n_inits, n_sets, n_noises = grid
    beta = source.teacher(rng)
    sets, test = source.draw(rng, n_sets, samples, examples)
    # Column 0 is the teacher and the others are pure noise. Fitting them apart keeps the scatter
    # of the noise out of the bias.
    noise = rng.standard_normal((samples, n_noises))
    labels = [np.column_stack([x @ beta, noise]) for x in sets]

    cells = (len(time), n_inits, n_sets)
    errors = np.empty((*cells, examples, 1 + n_noises))
    residuals = np.empty((*cells, samples, 1 + n_noises))
    norms = np.empty((*cells, 1 + n_noises))
    for i in range(n_inits):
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
        error = errors[setting, ..., columns].reshape(n_inits, n_sets, -1)
        zero, residual = np.zeros(error.shape[-1]), residuals[setting, ..., columns]
        split = split_by_source(
            error, zero, loss="squared_error", sources=("init", "sampling"), symmetric=True
        )
        train, train_init = np.mean(residual**2), residual.var(axis=0, ddof=1).mean()
        norm = norms[setting, ..., columns].mean()
        # An infinite penalty leaves no weights, and then costs nothing.
        penalty_term = penalty[setting] * norm if norm else 0.0
        return Response(
            mean=np.asarray(split.bias),
            init=np.asarray(split.variances["init"]),
            sampling=np.asarray(split.variances["sampling"]),
            interaction=np.asarray(split.variances["init*sampling"]),
            train_shared=np.asarray(train - train_init),
            train_init=np.asarray(train_init),
            objective=np.asarray(train + penalty_term),
        )

    teacher_column, noise_columns = slice(0, 1), slice(1, None)
    pairs = [[response(s, teacher_column), response(s, noise_columns)] for s in range(len(time))]
    return np.moveaxis(np.array(pairs), 0, -1)


def _across(runs: list[Errors], statistic: Callable[[list[np.ndarray]], np.ndarray]) -> Errors:
    """A statistic over the runs, of every term."""
    tables = [run.by_name() for run in runs]
    terms = {name: statistic([table[name] for table in tables]) for name in tables[0]}
    variances = {name: terms.pop(name) for name in runs[0].variances}
    return Errors(**terms, variances=variances)

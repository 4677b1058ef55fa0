"""The two experiments: which points they measure, and storing each as it is done."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from bvdjax import checks, devices
from bvdjax.data.load import load_dataset
from bvdjax.estimators.decompose import decompose
from bvdjax.progress import Bar, say
from bvdjax.random_features.networks import teacher_student
from bvdjax.random_features.recipes import SampleSweep, WidthSweep
from bvdjax.random_features.simulation import draw_readout, simulate
from bvdjax.random_features.spectra import eigenvalues
from bvdjax.sweeps.folder import RunFolder, differences
from bvdjax.sweeps.formats import Manifest
from bvdjax.sweeps.points import Point, point_at
from bvdjax.sweeps.runner import work_through
from bvdjax.sweeps.store import Run, load_run

type Rows = list[dict[str, Any]]

# The activation and weight decay of each curve of student networks.
NETWORKS = {"tanh": ("tanh", 0.0), "tanh regularised": ("tanh", 0.05), "relu": ("relu", 0.0)}


def sweep_widths(recipe: WidthSweep, out: str | Path) -> Run:
    """Run or resume the double-descent experiment. In its tables, `size` is P."""
    folder = _opened(recipe, out, "random_features")
    _fill(folder, "results", "gaussian", recipe.sizes, functools.partial(_curves, recipe, None))
    _fill(folder, "members", "gaussian", recipe.sizes, functools.partial(_members, recipe))
    return load_run(out)


def sweep_samples(recipe: SampleSweep, out: str | Path, data_dir: str | None = None) -> Run:
    """Run or resume the triple-descent experiment. In its tables, `size` is N."""
    folder = _opened(recipe, out, "triple_descent")
    _fill(folder, "results", "gaussian", recipe.sizes, functools.partial(_curves, recipe, None))
    sizes = sorted({round(recipe.dimension * recipe.psi1**power) for power in (0, 0.5, 1)})
    for activation in "abs", "tanh", "linear":
        _fill(
            folder, "spectra", activation, sizes, functools.partial(_histogram, recipe, activation)
        )
    for name, student in NETWORKS.items():
        measure = functools.partial(_networks, recipe, None, *student)
        _fill(folder, "networks", name, recipe.network_sizes, measure)

    features = "results", "mnist", recipe.sizes[::2]
    networks = "networks", "mnist", recipe.network_sizes
    if _unfinished(folder, *features) or _unfinished(folder, *networks):
        try:
            images = load_dataset("mnist", data_dir=data_dir).x_train
        except ValueError as error:
            again = "Then run this again, with --data_dir if need be, to add it."
            checks.warn(f"The MNIST figure is left out. {error} {again}")
        else:
            side = math.isqrt(recipe.dimension)
            small = np.asarray(jax.image.resize(images, (len(images), side, side, 1), "linear"))
            _fill(folder, *features, functools.partial(_curves, recipe, small))
            _fill(folder, *networks, functools.partial(_networks, recipe, small, "relu", 0.0))
    return load_run(out)


def _opened(recipe: WidthSweep | SampleSweep, out: str | Path, kind: str) -> RunFolder:
    """A run whose axes are `series` and `size`. A point has a row for each `curve`."""
    folder = RunFolder(out)
    new = Manifest(kind, kind, dataclasses.asdict(recipe), axes=["series", "size"])
    with folder.opening(new, devices.describe()) as manifest:
        folder.refuse(differences(manifest.recipe, new.recipe, dataclasses.asdict(type(recipe)())))
    return folder


def _unfinished(folder: RunFolder, table: str, series: str, sizes: list[int]) -> list[Point]:
    points = [point_at({"series": series, "size": size}) for size in sizes]
    finished = folder.finished(table, points)
    return [point for point in points if point not in finished]


def _fill(
    folder: RunFolder, table: str, series: str, sizes: list[int], rows_at: Callable[[int], Rows]
) -> None:
    points = _unfinished(folder, table, series, sizes)
    # Each size runs on one core. BLAS threads would spin against each other on a busy machine.
    with Bar(len(points), f"{table}, {series}") as bar, threadpool_limits(1, "blas"):

        def store(point: Point) -> None:
            rows = rows_at(int(point.cells["size"]))
            folder.put(table, point, sorted(rows, key=lambda row: row["curve"]))
            bar.advance(1)

        work_through(folder, table, points, store, say=say, threads=min(devices.cores(), 8))


def _curves(recipe: WidthSweep | SampleSweep, images: np.ndarray | None, size: int) -> Rows:
    """Every curve's terms at one size, from one simulation so that they share its draws."""
    curves = recipe.curves(size / recipe.dimension)
    settings = [{"time": np.inf} | curve for curve in curves.values()]
    arguments: dict[str, Any] = {name: [s[name] for s in settings] for name in settings[0]}
    simulation = simulate(
        recipe.activation,
        **arguments,
        inputs=recipe.dimension if images is None else images,
        grid=(3, 3, 8) if isinstance(recipe, WidthSweep) else (2, 2, 16),
        repeats=recipe.repeats,
        seed=recipe.seed,
    )
    means, errors = simulation.mean.by_name(), simulation.standard_error.by_name()
    return [
        {"curve": curve, **_columns({name: (means[name][i], errors[name][i]) for name in means})}
        for i, curve in enumerate(curves)
    ]


def _members(recipe: WidthSweep, size: int) -> Rows:
    """Theorem 1's terms with each feature as a member, averaged over draws of the features."""
    setting = recipe.activation, size / recipe.dimension, recipe.psi2, recipe.ridge, 1, recipe.noise
    seeds = np.random.SeedSequence(recipe.seed).generate_state(max(2, recipe.repeats // 2)).tolist()
    draws = (draw_readout(*setting, inputs=recipe.dimension, trials=8, seed=s) for s in seeds)
    results = [decompose(*draw, loss="squared_error", unbiased=True) for draw in draws]
    names = "risk", "bias", "variance", "diversity", "ensemble_bias", "ensemble_variance"
    terms = {name: _mean([getattr(result, name) for result in results]) for name in names}
    return [{"curve": "K = 1", **_columns(terms)}]


def _histogram(recipe: SampleSweep, activation: str, size: int) -> Rows:
    """The number of eigenvalues in each eighth of a decade. `curve` numbers the bins."""
    psi2, dimension = size / recipe.dimension, recipe.dimension
    parts = eigenvalues(activation, recipe.psi1, psi2, inputs=dimension, seed=recipe.seed)
    linear, nonlinear = (np.floor(8 * np.log10(part)).astype(int).tolist() for part in parts)
    return [
        {"curve": k, "low": 10 ** (k / 8), "high": 10 ** ((k + 1) / 8)}
        | {"linear": linear.count(k), "nonlinear": nonlinear.count(k)}
        for k in {*linear, *nonlinear}
    ]


def _networks(
    recipe: SampleSweep, images: np.ndarray | None, activation: str, decay: float, size: int
) -> Rows:
    """The students' errors. `curve` is the step."""
    steps = recipe.steps[-1:] if decay else recipe.steps  # with decay, only the end is drawn
    snapshots = teacher_student(
        activation,
        samples=size,
        width=recipe.width,
        depth=recipe.depth,
        noise=recipe.network_noise,
        weight_decay=decay,
        steps=steps,
        inputs=recipe.dimension if images is None else images,
        repeats=min(max(20 * recipe.dimension // size, 1), 8),  # small sets scatter, and are cheap
        seed=recipe.seed,
    )
    return [
        {"curve": step, "parameters": snapshots.parameters}
        | _columns({"test_error": _mean(single), "ensemble_error": _mean(ensemble)})
        for step, single, ensemble in zip(steps, snapshots.test_error.T, snapshots.ensemble_error.T)
    ]


def _mean(values: list[float] | np.ndarray) -> tuple[float, float]:
    """The mean and its standard error."""
    count = len(values)
    error = np.std(values, ddof=1) / count**0.5 if count > 1 else np.nan
    return float(np.mean(values)), float(error)


def _columns(terms: dict[str, tuple[float, float]]) -> dict[str, float]:
    """Each term and its standard error, to more digits than the simulation resolves."""
    return {
        name + suffix: float(f"{value:.5g}")
        for name, pair in terms.items()
        for suffix, value in zip(("", "_se"), pair)
    }

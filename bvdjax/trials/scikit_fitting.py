"""Fitting estimators on all cores. Workers import this, so it imports no JAX."""

import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import joblib
import numpy as np
from sklearn.base import clone
from sklearn.utils.parallel import Parallel, delayed

from bvdjax.reading.scikit_outputs import (
    Classes,
    Estimator,
    Table,
    copy_rows,
    expected_targets,
)

WORTH_STARTING_WORKERS = 3.0  # seconds of fitting; each worker takes over one to import sklearn
WORTH_HANDING_OVER = 0.1  # seconds of fitting, once the workers are there
MANY_ROWS = 10_000  # from which one fit may take long, so that none is timed first

_seconds_of_fitting = 0.0  # in all the calls so far, since workers stay for later ones


class Task(NamedTuple):
    """One trial.

    Attributes:
        trial: Its number.
        rows: The rows that it trains on.
        y: Their targets, as the estimator takes them.
        keywords: The other arguments of `fit`.
        parameters: What to set on its clone, such as each `random_state`.
        seed: For NumPy's global generator.
    """

    trial: int
    rows: np.ndarray
    y: np.ndarray
    keywords: Mapping[str, np.ndarray]
    parameters: Mapping[str, int]
    seed: int


class Fit(NamedTuple):
    """A fitted trial, its `expected_targets` on its own rows, and a warning of each kind."""

    trial: int
    model: Estimator
    predicted: np.ndarray
    warned: dict[type[Warning], str]


def fit(estimator: Estimator, x: Table, task: Task, classes: Classes | None, voting: bool) -> Fit:
    """Fit a clone for one trial."""
    model = clone(estimator).set_params(**task.parameters)
    with warnings.catch_warnings(record=True) as caught, _global_seed(task.seed):
        warnings.simplefilter("always")
        try:
            model.fit(copy_rows(x, task.rows), task.y, **task.keywords)
            predicted = expected_targets(model, copy_rows(x, task.rows), classes, voting)
        except Exception as error:
            error.add_note(f"That was in trial {task.trial}, which has {len(task.rows)} rows.")
            raise
    return Fit(task.trial, model, predicted, {w.category: str(w.message) for w in caught})


@contextlib.contextmanager
def _global_seed(seed: int) -> Iterator[None]:
    """Seed what has no `random_state` among the parameters, such as a `KFold` that shuffles."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)


def fit_all(
    estimator: Estimator, x: Table, tasks: Sequence[Task], classes: Classes | None, voting: bool
) -> Iterator[Fit]:
    """Each task's fit, in any order. They are done here until it pays to hand them to workers."""
    global _seconds_of_fitting
    began, done = time.monotonic(), 0
    while done < len(tasks) and len(tasks[done].rows) < MANY_ROWS:
        yield fit(estimator, x, tasks[done], classes, voting)
        done += 1
        spent = time.monotonic() - began
        in_all = spent * len(tasks) / done
        is_long = _seconds_of_fitting + in_all > WORTH_STARTING_WORKERS
        if is_long and min(spent, in_all - spent) > WORTH_HANDING_OVER:
            break
    _seconds_of_fitting += (time.monotonic() - began) * len(tasks) / max(done, 1)
    if done < len(tasks):
        workers = Parallel(min(joblib.cpu_count(), len(tasks)), return_as="generator_unordered")
        yield from workers(delayed(fit)(estimator, x, t, classes, voting) for t in tasks[done:])

"""Reading fitted scikit-learn estimators."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import sklearn
from scipy import special
from sklearn.exceptions import NotFittedError
from threadpoolctl import ThreadpoolController

from bvdjax import checks, devices
from bvdjax.estimators.losses import Loss
from bvdjax.estimators.readout import Readout
from bvdjax.reading import scikit_members, scikit_targets
from bvdjax.reading.batches import TestSet, count_rows
from bvdjax.reading.reader import Members
from bvdjax.reading.scikit_outputs import (
    Classes,
    Estimator,
    Table,
    as_table,
    copy_rows,
    expected_targets,
    features,
    on_all_classes,
    predictor,
    probabilities,
)
from bvdjax.types import ArrayLike

MOST_VALUES = 2**24  # of all trials' members at once
TOLERANCE = 1e-4  # of the largest output; some estimators compute in float32


class ScikitReader:
    """A `Reader` of fitted estimators, which gives outputs on the scale of one loss.

    Those are values or probabilities under squared error, logits under cross-entropy, log-rates
    under Poisson's loss, and a classifier's one-hot votes under the 0/1 loss.

    Args:
        models: A fitted estimator for each trial.
        classes: A classifier's labels, in the order of the outputs. None for a regressor.
        loss: The loss.
    """

    def __init__(self, models: Sequence[Estimator], classes: Classes | None, loss: Loss) -> None:
        self._models, self._classes = models, classes
        self._outputs = len(classes) if classes else getattr(predictor(models[0]), "n_outputs_", 1)
        self._loss = scikit_targets.estimator_loss(loss)
        self._gives_logits = scikit_targets.takes_logits(loss)
        self.trials = len(models)
        for trial, model in enumerate(models):
            if classes or not loss.votes:  # a regressor of one-hot rows can vote
                scikit_targets.check_loss(model, classes is not None, loss)
            if classes and self._gives_logits:
                scikit_targets.require_all_classes(trial, self._own_classes(model), classes)

    def outputs(self, x: ArrayLike) -> Iterator[np.ndarray]:
        """The estimators' own outputs, `[trial, row, output]`."""
        x = as_table(x, self._models[0])
        for rows in self._batches(x, self._outputs):
            yield np.stack(self._for_each_trial(self._outputs_of, x, rows))

    def members(self, x: ArrayLike, depth: int = 1) -> Iterator[Members]:
        """The estimators' members if they give the output in every trial, or else that output."""
        if depth != 1:
            raise ValueError("An estimator has only one layer of members. Leave out depth=.")
        x = as_table(x, self._models[0])
        batches = self._candidates(x)
        first = next(batches, None)
        if first is not None and self._gives_outputs(x, *first):
            yield from (members for _, members in itertools.chain([first], batches))
        else:
            yield from (outputs[:, None] for outputs in self.outputs(x))

    def _candidates(self, x: Table) -> Iterator[tuple[np.ndarray, Members]]:
        """Batches of rows with their members. There are none unless the trials' members match."""
        models = [predictor(model) for model in self._models]
        counts = [scikit_members.count_members(model) for model in models]
        are_stages = isinstance(models[0], scikit_members.BOOSTED)
        if len({*map(type, models)}) > 1 or 0 in counts or (len({*counts}) > 1 and not are_stages):
            return
        if isinstance(models[0], scikit_members.NETWORKS):
            for rows in self._batches(x, counts[0]):
                layers = self._for_each_trial(self._last_layer_of, x, rows)
                yield rows, Readout(*map(np.stack, zip(*layers)))
        else:
            members_of = functools.partial(self._members_of, count=max(counts))
            for rows in self._batches(x, max(counts) * self._outputs):
                yield rows, np.stack(self._for_each_trial(members_of, x, rows))

    def _members_of(self, model: Estimator, x: Table, count: int) -> np.ndarray:
        members = scikit_members.members_of(predictor(model), features(model, x), count)
        return self._widened(model, members)

    def _last_layer_of(self, model: Estimator, x: Table) -> Readout:
        hidden, kernel, bias = scikit_members.perceptron_readout(
            predictor(model), features(model, x)
        )
        return Readout(hidden, self._widened(model, kernel), self._widened(model, bias))

    def _widened(self, model: Estimator, values: np.ndarray) -> np.ndarray:
        if self._classes is None:
            return values
        return on_all_classes(values, self._own_classes(model), self._classes)

    def _own_classes(self, model: Estimator) -> Classes:
        return getattr(model, "classes_", self._classes or ())

    @np.errstate(over="ignore")
    def _gives_outputs(self, x: Table, rows: np.ndarray, members: Members) -> bool:
        """Whether the members, combined as the loss has it, give what the estimators predict."""
        if isinstance(members, Readout):
            combined = members.hidden @ members.kernel + members.bias[:, None]
        else:
            combined = members.mean(1)
        if self._gives_logits:
            combined = special.softmax(combined, axis=-1)
        elif self._loss.takes_counts:
            combined = np.exp(combined)
        predict = functools.partial(expected_targets, classes=self._classes)
        return _agree(combined, np.stack(self._for_each_trial(predict, x, rows)))

    def _outputs_of(self, model: Estimator, x: Table) -> np.ndarray:
        if self._classes and self._gives_logits:
            return _logits(predictor(model), features(model, x), self._classes)
        predicted = expected_targets(model, x, self._classes, self._loss.votes)
        checks.finite("The estimator's prediction", predicted)
        if not self._loss.takes_counts:
            return predicted
        if predicted.min() <= 0:
            raise ValueError(
                f"The estimator predicts {predicted.min():.3g}, but {self._loss.name} needs rates "
                "above 0. Pass loss='squared_error', or an estimator such as PoissonRegressor."
            )
        return np.log(predicted)

    def _batches(self, x: Table, values_per_row: int) -> list[np.ndarray]:
        rows, step = count_rows(x), max(1, MOST_VALUES // (self.trials * values_per_row))
        return np.split(np.arange(rows), range(step, rows, step))

    def _for_each_trial[Result](
        self, function: Callable[[Estimator, Table], Result], x: Table, rows: np.ndarray
    ) -> list[Result]:
        """The function's result for each estimator on these rows, with one trial on each core."""
        threads, config = min(devices.cores(), self.trials), sklearn.get_config()
        inner_threads = devices.cores() // threads

        def start_thread() -> None:  # both settings are a thread's own
            sklearn.set_config(**config)
            _thread_pools().limit(limits=inner_threads, user_api="openmp")

        with (
            _thread_pools().limit(limits=inner_threads, user_api="blas"),
            ThreadPoolExecutor(threads, initializer=start_thread) as pool,
        ):
            return list(pool.map(lambda model: function(model, copy_rows(x, rows)), self._models))


_thread_pools = functools.cache(ThreadpoolController)


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and bool(np.abs(a - b).max() <= TOLERANCE * np.abs(b).max())


@np.errstate(divide="ignore")
def _logits(model: Estimator, x: Table, classes: Classes) -> np.ndarray:
    """A classifier's own scores if they are logits, since its probabilities may round to 0."""
    predicted, own = probabilities(model, x, classes), getattr(model, "classes_", classes)
    for scores in _scores(model, x):
        logits = scikit_members.as_logits(model, np.reshape(scores, (len(predicted), -1)))
        if logits.shape[1] == len(own) and np.isfinite(logits).all():
            logits = on_all_classes(logits.astype(float), own, classes)
            if np.allclose(special.softmax(logits, axis=1), predicted, TOLERANCE, 1e-6):
                return logits
    if predicted.min() <= 0:
        raise ValueError(
            f"{type(model).__name__} gives some classes a probability of 0, which leaves the terms "
            f"of cross_entropy undefined. {scikit_targets.FOR_ANY_CLASSIFIER}"
        )
    return np.log(predicted)


def _scores(model: Estimator, x: Table) -> Iterator[np.ndarray]:
    """What may be a classifier's logits."""
    if isinstance(model, scikit_members.NETWORKS):
        hidden, kernel, bias = scikit_members.perceptron_readout(model, x)
        yield hidden @ kernel + bias
    for method in "decision_function", "predict_joint_log_proba":
        if hasattr(model, method):
            yield getattr(model, method)(x)


def reader_for(
    models: Sequence[Estimator], classes: Classes | None, loss: Loss, test_set: TestSet
) -> tuple[ScikitReader, TestSet]:
    """A reader with an output for each class of the test set, and that set with numbered labels."""
    if classes is not None:
        test_set, classes = scikit_targets.numbered_test_set(test_set, classes)
    return ScikitReader(models, classes, loss), test_set


def users_estimators(
    model: Estimator, fitted: Sequence[Estimator] | None, loss: Loss, test_set: TestSet
) -> tuple[ScikitReader, TestSet]:
    """`reader_for` the estimators that `decompose_model` was given."""
    models = [model] if fitted is None else fitted
    if not (isinstance(models, list | tuple) and models and all(hasattr(m, "fit") for m in models)):
        raise ValueError("parameters must be a list with a fitted estimator for each trial.")
    classes = None
    if scikit_targets.classifies(models[0], loss):
        if not all(hasattr(one, "classes_") for one in models):
            raise NotFittedError("An estimator has no classes_. Fit each, or call bvdjax.train.")
        classes = scikit_targets.classes_in(np.concatenate([m.classes_ for m in models]), None)
    return reader_for(models, classes, loss, test_set)

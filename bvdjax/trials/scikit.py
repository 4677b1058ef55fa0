"""The job that fits clones of a scikit-learn estimator."""

import collections
import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np
import sklearn
from sklearn.pipeline import Pipeline

from bvdjax import checks, devices
from bvdjax.estimators.losses import Loss
from bvdjax.reading import scikit_targets
from bvdjax.reading.batches import count_rows
from bvdjax.reading.scikit_outputs import Estimator, as_table, copy_rows
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.draws import Draws
from bvdjax.training.ledger import Report
from bvdjax.training.settings import Training
from bvdjax.trials import behaviour, scikit_parameters
from bvdjax.trials.behaviour import Signature
from bvdjax.trials.jobs import Targets
from bvdjax.trials.scikit_fitting import Fit, Task, fit, fit_all
from bvdjax.trials.scikit_weights import FittedEstimators, count_parameters, fine_outputs
from bvdjax.trials.trials import Trials
from bvdjax.types import ArrayLike

STORED_ROWS = 16  # on which a stored estimator is checked
RECOGNISED_ROWS = 1024  # on which the user's code is recognised
SMALLEST_PROBABILITY = np.finfo(float).eps  # in the training loss, as in scikit-learn's log_loss


class ScikitJob:
    """A `Job` for an estimator. The arguments are those of `train`."""

    weight_bytes = 0  # not known before fitting

    def __init__(
        self,
        estimator: Estimator,
        x: ArrayLike,
        y: ArrayLike,
        training: Training,
        weights: ArrayLike = None,
        grid: Mapping[str, int] | None = None,
    ) -> None:
        self._estimator, self._loss = estimator, scikit_targets.estimator_loss(training.loss)
        is_classifier = scikit_targets.classifies(estimator, self._loss)
        scikit_targets.check_loss(estimator, is_classifier, self._loss)
        _refuse_what_cannot_work(estimator, is_classifier, training, grid or {})
        self._columns, self._x = checks.column_names(x), as_table(x, estimator)
        self._classes = scikit_targets.classes_in(y, weights) if is_classifier else None
        if self._classes is not None and len(self._classes) < 2:
            raise ValueError("y has only one class. A classifier needs at least two.")
        y, weights = scikit_targets.estimator_targets(
            y, weights, self._loss, count_rows(self._x), self._classes
        )
        outputs = len(self._classes) if self._classes else y.shape[2]
        self.draws = Draws(training, y, weights, outputs, grid)
        self.work = float(self.draws.trials)
        self._weights_name = None if np.isin(weights, (0, 1)).all() else _weights_name(estimator)
        self._unseeded = scikit_parameters.unset(estimator, "random_state")
        self._threads = scikit_parameters.single_threaded(estimator)
        self._fits: dict[int, Fit] = {}
        if self._classes and scikit_targets.takes_logits(self._loss):
            for trial in range(self.draws.trials):
                scikit_targets.require_all_classes(
                    trial, np.unique(self._task(trial).y), self._classes
                )

    def targets(self, y: ArrayLike, weights: ArrayLike) -> Targets:
        classes = self._classes and scikit_targets.classes_in(y, weights, self._classes)
        if self._classes and classes and scikit_targets.takes_logits(self._loss):
            scikit_targets.require_all_classes(0, self._classes, classes)
        return scikit_targets.estimator_targets(y, weights, self._loss, len(y), classes)

    def behaviour(self, code: str) -> dict[str, Signature | str]:
        """The parameters, and if there is code among them, what the first trial predicts."""
        aspects: dict[str, Signature | str] = {**scikit_parameters.description(self._estimator)}
        if not scikit_parameters.is_told_by_parameters(self._estimator):
            first = fit(self._estimator, self._x, self._task(0), self._classes, self._loss.votes)
            self._fits[0] = first
            outputs = fine_outputs(first.model, self._spread(RECOGNISED_ROWS), self._classes)
            # A large mean would hide changes, since the tolerance is relative.
            centre = 0 if self._classes else self.draws.y.mean()
            aspects["predictions"] = behaviour.signature(lambda z: z, outputs - centre)
        return aspects

    def prepare(self) -> None:
        """There is nothing to compile."""

    def run(self, checkpoints: Checkpoints, report: Callable[[Report], None]) -> Trials:
        trials = self.draws.trials
        models, losses = [None] * trials, np.full(trials, np.nan)
        for trial, model, loss in self._resumed(checkpoints):
            models[trial], losses[trial] = model, loss
        left = [trial for trial, model in enumerate(models) if model is None]
        report(Report(1 - len(left) / trials, 0, np.nan))

        warned = collections.defaultdict(list)
        for done, one in enumerate(self._fit(left), start=trials - len(left) + 1):
            loss = self._train_loss(one)
            models[one.trial], losses[one.trial] = one.model, loss
            for category, message in one.warned.items():
                warned[category].append(message)
            checkpoints.offer({f"trial-{one.trial}": functools.partial(_saved, one.model, loss)})
            report(Report(done / trials, 0, loss))
        for category, messages in warned.items():
            checks.warn(f"In {len(messages)} of {trials} trials: {messages[0]}", category)

        fitted = FittedEstimators(models, self._classes, self._loss, self._spread(STORED_ROWS))
        mean = np.mean([count_parameters(model) for model in models])
        parameters = round(mean) if np.isfinite(mean) else np.nan
        per_trial = losses, np.zeros(trials, int), ~np.isfinite(losses)
        return Trials(fitted, self.draws, self._columns, *per_trial, parameters)

    def _fit(self, trials: list[int]) -> Iterator[Fit]:
        tasks = [self._task(trial) for trial in trials if trial not in self._fits]
        yield from (self._fits.pop(trial) for trial in trials if trial in self._fits)
        yield from fit_all(self._estimator, self._x, tasks, self._classes, self._loss.votes)

    def _rows(self, trial: int) -> np.ndarray:
        rows = self.draws.rows(trial)
        return rows[self.draws.weights[rows, 0] > 0]

    def _task(self, trial: int) -> Task:
        rows = self._rows(trial)
        y = self.draws.labels(trial)[rows, 0]
        if self._classes:
            y = np.array(self._classes)[y.argmax(1) if y.shape[1] > 1 else y[:, 0]]
        elif y.shape[1] == 1:
            y = y[:, 0]
        keywords = {self._weights_name: self.draws.weights[rows, 0]} if self._weights_name else {}
        entropy = np.random.SeedSequence(self.draws.key("init", trial).tolist())
        seed, *states = (entropy.generate_state(1 + len(self._unseeded)) % 2**31).tolist()
        parameters = dict(zip(self._unseeded, states)) | self._threads
        return Task(trial, rows, y, keywords, parameters, seed)

    def _spread(self, count: int) -> ArrayLike:
        """Up to `count` rows from all over the pool."""
        rows = np.flatnonzero(self.draws.weights)
        return copy_rows(self._x, rows[:: math.ceil(len(rows) / count)])

    def _train_loss(self, one: Fit) -> float:
        rows, predicted = self._rows(one.trial), one.predicted
        if self._loss.votes:
            predicted = predicted.argmax(1, keepdims=True).astype(float)
        elif not self._loss.quadratic:
            predicted = np.log(np.maximum(predicted, SMALLEST_PROBABILITY))
        # Padded to one size for all trials, so that the loss is compiled once.
        padding = (0, self.draws.size - len(rows)), (0, 0)
        y = np.pad(self.draws.labels(one.trial)[rows, 0], padding)
        with devices.float64_on_host():
            losses = np.asarray(_losses(self._loss, np.pad(predicted, padding).T, y.T))
        return float(np.average(losses[: len(rows)], weights=self.draws.weights[rows, 0]))

    def _resumed(self, checkpoints: Checkpoints) -> Iterator[tuple[int, Estimator, float]]:
        """Each trial that was saved before an interruption, with its training loss."""
        template = {"estimator": np.zeros(0, np.uint8), "loss": np.zeros(())}
        for trial in range(self.draws.trials):
            saved = checkpoints.load(f"trial-{trial}", template)
            if saved is not None and saved["estimator"].size:
                from bvdjax.trials import scikit_storage  # skops takes a while to import

                with contextlib.suppress(ValueError):  # it holds foreign types, so fit it again
                    model = scikit_storage.loads(saved["estimator"], self._estimator)
                    yield trial, model, float(saved["loss"])


@functools.partial(jax.jit, static_argnums=0)
def _losses(loss: Loss, z: jax.Array, y: jax.Array) -> jax.Array:
    return loss.error_from(y)([z])


def _saved(model: Estimator, loss: float) -> dict[str, np.ndarray]:
    """A trial's checkpoint. It is empty if the estimator cannot be stored, which `save` reports."""
    from bvdjax.trials import scikit_storage

    stored = np.zeros(0, np.uint8)
    with contextlib.suppress(Exception):
        stored = scikit_storage.dumps(model)
    return {"estimator": stored, "loss": np.array(loss)}


def _refuse_what_cannot_work(
    estimator: Estimator, is_classifier: bool, training: Training, grid: Mapping[str, int]
) -> None:
    for part in scikit_parameters.contents(estimator):
        if hasattr(part, "_parameter_constraints") and not isinstance(part, type):
            part._validate_params()  # type: ignore[attr-defined]
        if isinstance(part, str) and part == "precomputed":
            raise ValueError(
                "A precomputed kernel or distance has a column for every training row, but a trial "
                "has only some of them. Pass the features, and name the kernel or metric."
            )
    if is_classifier and training.label_noise:
        raise ValueError("label_noise= is for regressors. For a classifier, pass corruption=.")
    if "order" in grid:
        raise ValueError(
            "An estimator's random_state also decides the order of its batches. In grid=, put "
            "'init' in place of 'order'."
        )
    if "init" in grid and not scikit_parameters.unset(estimator, "random_state"):
        raise ValueError(
            "The grid's 'init' would have no effect, as the estimator has no random_state that is "
            "None. Leave its random_state unset, or leave 'init' out of grid=."
        )


def _weights_name(estimator: Estimator) -> str:
    """The keyword under which the estimator's `fit` takes the rows' weights."""
    if isinstance(estimator, Pipeline) and not sklearn.get_config()["enable_metadata_routing"]:
        name, last = estimator.steps[-1]
        return f"{name}__{_weights_name(last)}"
    parameters = inspect.signature(estimator.fit).parameters.values()
    if not any(p.name == "sample_weight" or p.kind == p.VAR_KEYWORD for p in parameters):
        raise ValueError(
            f"{type(estimator).__name__} takes no sample_weight. Leave out weights=, or pass only "
            "0 and 1, to choose rows."
        )
    return "sample_weight"

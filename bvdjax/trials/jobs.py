"""A job turns a model, data and settings into `Trials`. Making one checks them, and trains none."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from bvdjax import checks, devices
from bvdjax.models import examples
from bvdjax.models.model import by_path
from bvdjax.progress import Bar
from bvdjax.reading.evaluate import is_estimator
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.draws import Draws
from bvdjax.training.ledger import Report
from bvdjax.training.settings import Training
from bvdjax.training.supervisor import STALLED
from bvdjax.training.trainer import Trainer
from bvdjax.trials import behaviour
from bvdjax.trials.behaviour import Signature
from bvdjax.trials.trials import Trials
from bvdjax.trials.weights import JaxWeights, described
from bvdjax.types import ArrayLike, Inputs, UserModel

SGD_SETTINGS = ("learning_rate", "momentum", "warmup", "decay_every", "max_step")
STEP_SETTINGS = (
    *SGD_SETTINGS,
    "weight_decay",
    "epochs",
    "steps",
    "batch_size",
    "keep",
    "record",
    "patience",
)
PROBE_ROWS = 16

type Callback = Callable[[dict[str, Any]], object]
type Targets = tuple[np.ndarray, np.ndarray]  # `[row, token, output or label]`, and their weights


class Job(Protocol):
    """What `train` and `sweep` need of a way to train.

    Attributes:
        work: Roughly what it costs, in the floating-point operations of a matrix product.
        weight_bytes: Roughly what its `Trials` take on a disk.
    """

    work: float
    weight_bytes: int

    @property
    def draws(self) -> Draws:
        """The trials' rows and labels, and the settings with those left to us filled in."""

    def targets(self, y: ArrayLike, weights: ArrayLike) -> Targets:
        """A test set's checked targets, so that a bad one is refused before any training."""

    def behaviour(self, code: str) -> dict[str, Signature | str]:
        """What recognises the user's `"model"`, `"optimizer"` or other code, by aspect."""

    def prepare(self) -> None:
        """Do ahead of time, in another thread, what `run` would start with."""

    def run(self, checkpoints: Checkpoints, report: Callable[[Report], None]) -> Trials: ...


def make_job(
    model: UserModel,
    x: Inputs,
    y: ArrayLike,
    training: Training,
    columns: checks.ColumnNames = None,
    **more: Any,
) -> Job:
    """The job for this kind of model.

    Args:
        columns: The names of the columns of `x`, if it was made from a table.
        more: The other arguments of `train`.
    """
    if isinstance(model, type) and hasattr(model, "get_params"):
        raise ValueError(f"model is a class. Pass an instance: {model.__name__}().")
    if any(kind.__module__.startswith("torch.") for kind in type(model).__mro__):
        raise ValueError(
            "bvdjax does not train PyTorch modules. Train a copy on each of bvdjax.subsets(...) in "
            "your own loop, and pass them to bvdjax.decompose_model."
        )
    if is_estimator(model):
        return _estimator_job(model, x, y, training, **more)
    return JaxJob(model, x, y, training, columns or checks.column_names(x), **more)


def _estimator_job(
    estimator: UserModel,
    x: Inputs,
    y: ArrayLike,
    training: Training,
    weights: ArrayLike = None,
    grid: Mapping[str, int] | None = None,
    **for_networks: object,
) -> Job:
    from bvdjax.trials.scikit import ScikitJob  # scikit-learn takes a second to import

    unused = [name for name, value in for_networks.items() if value is not None]
    unused += [n for n in STEP_SETTINGS if getattr(training, n) != getattr(Training, n)]
    if unused:
        raise ValueError(
            f"{unused[0]}= has no effect on an estimator, which trains in its own way. Leave it "
            "out, and set the estimator's own parameters."
        )
    return ScikitJob(estimator, x, y, training, weights, grid)


class JaxJob:
    """A `Job` for a JAX model. The arguments are those of `make_job`."""

    def __init__(
        self,
        model: UserModel,
        x: Inputs,
        y: ArrayLike,
        training: Training,
        columns: checks.ColumnNames,
        **more: Any,
    ) -> None:
        self._columns, x = columns, examples.inputs(x)
        if more.get("validation") is not None:
            inputs, *rest = more["validation"]
            more["validation"] = checks.in_column_order(inputs, self._columns), *rest
        self._network, self._arguments = described(model), more
        self._trainer = trainer = Trainer(model, x, y, training, **more)
        self.work, self.weight_bytes = trainer.work, trainer.outcome_bytes
        spread = np.linspace(0, examples.count(x) - 1, PROBE_ROWS).astype(int)
        self._probe = examples.take(x, spread)

    @property
    def draws(self) -> Draws:
        return self._trainer.draws

    def targets(self, y: ArrayLike, weights: ArrayLike) -> Targets:
        trainer, loss = self._trainer, examples.network_loss(self.draws.training.loss)
        return examples.targets(y, weights, loss, len(y), trainer.tokens, trainer.outputs)

    def behaviour(self, code: str) -> dict[str, Signature | str]:
        trainer, x = self._trainer, self._probe
        match code:
            case "model" if self._network:
                return {"fields": str(self._network)}
            case "model":
                return {**behaviour.of_model(trainer.model, x)}
            case "optimizer":
                shapes = trainer.trainable(behaviour.parameter_shapes(trainer.model, x))
                return {**behaviour.of_optimizer(trainer.optimizer, shapes, trainer.updates)}
            case "augment":
                return {**behaviour.of_augment(self._arguments["augment"], x)}
            case "penalty":
                return {**behaviour.of_penalty(self._arguments["penalty"], trainer.model, x)}
            case "frozen":
                trained = trainer.trainable(behaviour.parameter_shapes(trainer.model, x))
                return {"parameters": ", ".join(by_path(trained))}
            case "potential":
                return {**behaviour.of_loss(trainer.loss, trainer.outputs)}
        raise KeyError(code)

    def prepare(self) -> None:
        self._trainer.prepare()

    def run(self, checkpoints: Checkpoints, report: Callable[[Report], None]) -> Trials:
        devices.warn_if_gpu_unused()
        trainer = self._trainer
        outcome = trainer.run(checkpoints, report)
        weights = JaxWeights(
            trainer.model, outcome.variables, outcome.recorded, self._probe, self._network
        )
        per_trial = (
            np.asarray(outcome.train_loss),
            np.asarray(outcome.epoch),
            np.asarray(outcome.diverged),
        )
        return Trials(weights, trainer.draws, self._columns, *per_trial, trainer.parameters)


def reporter(
    job: Job, bar: Bar, callback: Callback | None, point: Mapping[str, object]
) -> Callable[[Report], None]:
    """A function that passes a job's reports on to the bar and to the user's callback."""
    furthest: float | None = None

    def report(news: Report) -> None:
        nonlocal furthest
        if furthest is None:  # done before a resume, so it says nothing about the speed
            bar.skip(news.share * job.work)
        else:
            bar.advance(max(news.share - furthest, 0) * job.work)
            if callback:
                callback({"event": "progress", **point, **news._asdict()})
        furthest = max(news.share, furthest or 0)

    return report


def warn_of_poor_training(trials: Trials, constant_loss: float, where: str = "") -> None:
    """Warn if trials diverged, came out all the same, or mostly learnt nothing."""
    losses = trials.train_loss
    stuck = (losses > STALLED * constant_loss).sum() if constant_loss else 0
    if isinstance(trials.variables, list):  # estimators may be meant to fit little, or all alike
        if not trials.diverged.any():
            return
        problem = f"{trials.diverged.sum()} of {len(trials)} trials predict NaN or infinities."
    elif trials.diverged.any():
        problem = (
            f"{trials.diverged.sum()} of {len(trials)} trials diverged. They count with the "
            "weights that they had kept until then. Lower the learning rate."
        )
    elif len(trials) > 1 and (losses == losses[0]).all() and losses[0] != 0:
        problem = "All trials came out the same, so the variances are 0. Lower subsample."
    elif 2 * stuck > len(trials):
        problem = (
            f"{stuck} of {len(trials)} trials fit no better than a constant. The network may be "
            "too narrow, the epochs too few, or the learning rate wrong."
        )
    else:
        return
    checks.warn(where + problem)

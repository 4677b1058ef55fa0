"""`Trials`: trained copies of one model, and the questions that they answer."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bvdjax import checks, sharding
from bvdjax.estimators.decomposition import Decomposition
from bvdjax.estimators.losses import LOSSES, Loss, get_loss
from bvdjax.estimators.readout import Readout
from bvdjax.estimators.sources import Split, split_by_source
from bvdjax.estimators.terms import TERMS
from bvdjax.models import examples
from bvdjax.reading.batches import as_test_set
from bvdjax.reading.ensembles import decompose_ensembles
from bvdjax.reading.evaluate import decompose_reader, predictions_of, readout_of
from bvdjax.reading.reader import Reader
from bvdjax.training.draws import Draws
from bvdjax.training.settings import Training
from bvdjax.trials import archive
from bvdjax.trials.scores import has_classes, training_scores
from bvdjax.trials.weights import JaxWeights
from bvdjax.types import ArrayLike, Inputs, PyTree, UserModel

if TYPE_CHECKING:
    import pandas as pd

    from bvdjax.trials.scikit_weights import FittedEstimators

PER_TRIAL = ("train_loss", "kept_epoch", "diverged")


class Unstorable(ValueError):
    """Raised by `Trials.save` for an estimator that only a pickle could hold."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trials:
    """Trained copies of one model, as `train`, `load_trials` and `Run.trials` return them.

    Each method takes `epoch=`, one of the recorded epochs, in place of the kept weights.

    Attributes:
        train_loss: `[trial]`, the kept epoch's training loss.
        kept_epoch: `[trial]`, how many epochs the kept weights had trained.
        diverged: `[trial]`, whether the loss was ever not finite, or ended over ten times both its
            first value and the best constant's loss.
        parameters: How many parameters one trial has. For an estimator it is the mean count of
            weights or of leaves, or else NaN.
        point: In a sweep, the value on each axis, as in `{"width": 8}`.

    Example:
        >>> import bvdjax, numpy as np
        >>> x = np.linspace(-1, 1, 40)[:, None]
        >>> net = bvdjax.MLP(width=4, outputs=1)
        >>> trials = bvdjax.train(net, x, np.abs(x), loss="squared_error", trials=2, epochs=2)
        >>> len(trials), trials.predict(x).shape
        (2, (2, 40, 1))
    """

    _weights: "JaxWeights | FittedEstimators"
    _draws: Draws
    _columns: checks.ColumnNames  # of the training inputs, if they were a DataFrame
    train_loss: np.ndarray
    kept_epoch: np.ndarray
    diverged: np.ndarray
    parameters: float
    point: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.train_loss)

    def __repr__(self) -> str:
        loss, diverged = self.train_loss.mean(), self.diverged.sum()
        return f"Trials({len(self)}, train_loss={loss:.4g}, diverged={diverged})"

    @property
    def variables(self) -> PyTree:
        """The kept weights, trials first, with any state beside `"params"`.

        For a scikit-learn estimator it is the list of fitted clones.
        """
        return self._weights.variables

    @property
    def classes(self) -> list[str | float] | None:
        """A scikit-learn classifier's labels, in the order of its outputs. Otherwise None."""
        labels = None if isinstance(self._weights, JaxWeights) else self._weights.classes
        return None if labels is None else list(labels)

    @property
    def loss(self) -> Loss:
        """The loss that they were trained with, and that `decompose` uses by default."""
        if self.settings.loss is None:
            raise ValueError("Your own loss was not stored with the trials. Pass it as loss=.")
        return get_loss(self.settings.loss)

    @property
    def settings(self) -> Training:
        """The settings that trained them, with those that were left to us filled in."""
        return self._draws.training

    @property
    def classifies(self) -> bool:
        """Whether the targets were classes, so that there is a test error."""
        return bool(self.settings.loss) and has_classes(self._draws, self.loss)

    def at(self, epoch: int | None) -> "Trials":
        """The same trials as they were at a recorded epoch; with `None`, as they are."""
        if epoch is None:
            return self
        record = self.settings.record
        if epoch not in record:
            raise ValueError(f"Epoch {epoch} is not in record={record}. Add it, and train again.")
        weights, point = self._weights.at(record.index(epoch)), {**self.point, "epoch": epoch}
        return dataclasses.replace(self, _weights=weights, point=point)

    def with_loss(self, loss: str | Loss) -> "Trials":
        """The same trials with `loss` as their own. A file cannot hold a `Bregman`."""
        old = self._draws
        draws = Draws(self.settings.replace(loss=loss), old.y, old.weights, old.classes, old.grid)
        weights = self._weights
        if not isinstance(weights, JaxWeights):
            weights = dataclasses.replace(weights, loss=get_loss(loss))
        return dataclasses.replace(self, _weights=weights, _draws=draws)

    def rows(self, trial: int) -> np.ndarray:
        """The indices of the rows that a trial trained on."""
        return self._draws.rows(trial)

    @sharding.entry_point
    def predict(self, x: Inputs, epoch: int | None = None) -> np.ndarray:
        """The outputs on `x`, `[trial, example, output]`, on the scale that the loss takes."""
        return predictions_of(self._reader(epoch), self._ordered(x))

    @sharding.entry_point
    def readout(self, x: Inputs, epoch: int | None = None) -> Readout:
        """The last layer on all of `x` at once. `decompose` streams it instead."""
        return readout_of(self._reader(epoch), self._ordered(x))

    @sharding.entry_point
    def decompose(
        self,
        x: Inputs,
        y: ArrayLike = None,
        epoch: int | None = None,
        *,
        loss: str | Loss | None = None,
        ensemble: str | None = None,
        **options: Any,
    ) -> Decomposition:
        """Split the risk on a test set into bias + variance - diversity.

        Args:
            x, y: The test set, or an iterable of batches and no `y`.
            epoch: A recorded epoch. By default the kept weights.
            loss: By default the training loss. Under `"zero_one"` the risk is the test error.
            ensemble: A source of the `grid`, such as `"init"`. The networks that differ only in
                that source become the members of a deep ensemble.
            options: Those of `decompose_model`, such as `depth`, `groups` or `per_example`.

        Returns:
            The terms with their standard errors.
        """
        loss = self.loss if loss is None else get_loss(loss)
        weights, truth = options.pop("weights", None), options.pop("truth", None)
        test_set = as_test_set(self._ordered(x), self._as_trained(y), weights, truth)
        kept, order = self.at(epoch)._weights, self._by_ensemble(ensemble) if ensemble else None
        if isinstance(kept, JaxWeights):
            reader = kept.reader(order)
        else:
            reader, test_set = kept.reading(test_set, loss, order)
        if ensemble:
            size = self._grid()[ensemble]
            return decompose_ensembles(reader, test_set, None, loss, size, **options)
        options = {"pairs": self._draws.pairs} | options
        return decompose_reader(reader, test_set, None, loss, **options)

    def _by_ensemble(self, source: str) -> list[int]:
        """The trials in an order in which those that differ only in this source are neighbours."""
        grid = self._grid()
        checks.one_of("source of the grid", source, grid)
        numbers = np.arange(len(self)).reshape(*grid.values())
        return np.moveaxis(numbers, list(grid).index(source), -1).ravel().tolist()

    @sharding.entry_point
    def training_scores(self, x: Inputs) -> dict[str, float]:
        """The mean over trials of their scores on their own rows and labels, noise included.

        Args:
            x: The inputs that were passed to `train`.

        Returns:
            `train_loss` in evaluation mode, and for classes `train_error`.
        """
        x = self._ordered(x)
        if isinstance(self._weights, JaxWeights):
            outputs = self._weights.reader().outputs(examples.inputs(x))
            return training_scores(outputs, self._draws, self.loss)
        scores = {}
        if self.classifies:  # an estimator's prediction need not be its most probable class
            votes = self.with_loss("zero_one") if self.classes else self
            scores = training_scores(votes._reader(None).outputs(x), self._draws, self.loss)
        return scores | {"train_loss": float(self.train_loss.mean())}

    def history(self, x: Inputs, y: ArrayLike, weights: ArrayLike = None) -> "pd.DataFrame":
        """The terms on a test set, with a row for each recorded epoch."""
        import pandas as pd

        rows = []
        for epoch in self.settings.record:
            result = self.decompose(x, y, epoch, weights=weights)
            rows.append([epoch, *(getattr(result, name) for name in TERMS)])
        return pd.DataFrame(rows, columns=["epoch", *TERMS])

    def split_by_source(
        self, x: Inputs, y: ArrayLike, *, weights: ArrayLike = None, symmetric: bool = False
    ) -> Split:
        """The classical variance by source, for trials that were trained on a `grid`.

        Args:
            x, y: The test set.
            weights: Per row or per token; 0 masks padding.
            symmetric: As in `bvdjax.split_by_source`.
        """
        grid, loss, z = self._grid(), self.loss, self.predict(x)
        if isinstance(self._weights, JaxWeights):
            y, weights = examples.targets(y, weights, loss, z.shape[1], z.shape[2:-1], z.shape[-1])
        else:
            y, weights = self._weights.targets(y, weights, z.shape[1])
        return split_by_source(
            z.reshape(*grid.values(), weights.size, -1),
            y.reshape(weights.size, -1),
            loss=loss,
            sources=list(grid),
            symmetric=symmetric,
            example_weights=weights.ravel(),
        )

    @sharding.entry_point
    def save(self, path: str | Path) -> None:
        """Write the trials to one NPZ file, which `load_trials` reads. Nothing is pickled.

        Beside the weights it holds the training targets, and a few rows of the inputs.
        """
        description, arrays = self._weights.archived()
        settings = {f.name: getattr(self.settings, f.name) for f in dataclasses.fields(Training)}
        is_named = self.settings.loss is not None and self.loss.name in LOSSES
        description |= {
            "settings": settings | {"loss": self.loss.name if is_named else None},
            "grid": self._draws.grid and dict(self._draws.grid),
            "classes": self._draws.classes,
            "columns": self._columns,
            "parameters": self.parameters,
        }
        arrays |= {name: getattr(self, name) for name in PER_TRIAL}
        arrays |= {"y": self._draws.y, "weights": self._draws.weights}
        archive.write(Path(path).expanduser(), archive.Archive(description, arrays))

    def _grid(self) -> Mapping[str, int]:
        if not self._draws.grid:
            raise ValueError('These trials have no grid. Train with grid={"data": 4, "init": 4}.')
        return self._draws.grid

    def _reader(self, epoch: int | None) -> Reader:
        return self.at(epoch)._weights.reader()

    def _as_trained(self, y: ArrayLike) -> ArrayLike:
        """Labels as one-hot rows, for networks that regressed on such rows."""
        if self.classes is None and self.classifies and not self.loss.takes_labels:
            classes = np.arange(self._draws.classes)
            if y is not None and np.ndim(y) == 1 and np.isin(y, classes).all():
                return np.equal.outer(np.asarray(y), classes).astype(np.float32)
        return y

    def _ordered(self, x: Inputs) -> Inputs:
        return checks.in_column_order(x, self._columns)


@sharding.entry_point
def load_trials(path: str | Path, model: UserModel = None) -> Trials:
    """Read trials that `Trials.save` wrote, or one of the files in a run's `weights/`.

    Args:
        path: The file.
        model: The model that was trained, unless it was a built-in network or is made of
            scikit-learn's own parts. It is checked against the stored shapes and outputs.

    Returns:
        The trials, as `train` returned them.

    Example:
        >>> import bvdjax, numpy as np
        >>> x = np.linspace(-1, 1, 40)[:, None]
        >>> net = bvdjax.MLP(width=4, outputs=1)
        >>> bvdjax.train(net, x, np.abs(x), loss="squared_error", trials=2, epochs=2).save("t.npz")
        >>> len(bvdjax.load_trials("t.npz"))
        2
    """
    stored = archive.read(Path(path).expanduser())
    description, arrays = stored
    training = Training(**description["settings"])
    loss = None if training.loss is None else get_loss(training.loss)
    weights: JaxWeights | FittedEstimators
    if description["library"] == "jax":
        weights = JaxWeights.from_archive(stored, model, loss)
    else:
        from bvdjax.trials import scikit_weights  # scikit-learn takes a second to import

        weights = scikit_weights.FittedEstimators.from_archive(stored, model, loss)
    draws = Draws(
        training, arrays["y"], arrays["weights"], description["classes"], description["grid"]
    )
    train_loss, kept_epoch, diverged = (arrays[name] for name in PER_TRIAL)
    columns, parameters = description["columns"], description["parameters"]
    return Trials(weights, draws, columns, train_loss, kept_epoch, diverged, parameters)

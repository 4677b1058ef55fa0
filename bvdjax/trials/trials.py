"""`Trials`: trained copies of one model, and the questions that they answer."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bvdjax import checks
from bvdjax.estimators.decomposition import Decomposition
from bvdjax.estimators.losses import LOSSES, Loss, get_loss
from bvdjax.estimators.readout import Readout
from bvdjax.estimators.sources import Split, split_by_source
from bvdjax.estimators.terms import TERMS
from bvdjax.models import examples
from bvdjax.reading.ensembles import decompose_ensembles
from bvdjax.reading.evaluate import decompose_reader, predictions_of, readout_of
from bvdjax.reading.reader import Reader
from bvdjax.training.draws import Draws
from bvdjax.training.settings import Training
from bvdjax.trials import archive
from bvdjax.trials.scores import has_classes, training_scores
from bvdjax.trials.weights import JaxWeights, Weights
from bvdjax.types import ArrayLike, Inputs, PyTree, UserModel

if TYPE_CHECKING:
    import pandas as pd

PER_TRIAL = ("train_loss", "kept_epoch", "diverged")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trials:
    """Trained copies of one model, as `train`, `load_trials` and `Run.trials` return them.

    Each method takes `epoch=`, one of the recorded epochs, in place of the kept weights.

    Attributes:
        train_loss: `[trial]`, the kept epoch's training loss.
        kept_epoch: `[trial]`, how many epochs the kept weights had trained.
        diverged: `[trial]`, whether the loss was ever not finite, or ended over ten times both its
            first value and the best constant's loss.
        parameters: How many parameters one trial has.
        point: In a sweep, the value on each axis, as in `{"width": 8}`.

    Example:
        >>> import bvdjax, numpy as np
        >>> x = np.linspace(-1, 1, 40)[:, None]
        >>> net = bvdjax.MLP(width=4, outputs=1)
        >>> trials = bvdjax.train(net, x, np.abs(x), loss="squared_error", trials=2, epochs=2)
        >>> len(trials), trials.predict(x).shape
        (2, (2, 40, 1))
    """

    _weights: Weights
    _draws: Draws
    _columns: checks.ColumnNames  # of the training inputs, if they were a DataFrame
    train_loss: np.ndarray
    kept_epoch: np.ndarray
    diverged: np.ndarray
    parameters: int
    point: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.train_loss)

    def __repr__(self) -> str:
        loss, diverged = self.train_loss.mean(), self.diverged.sum()
        return f"Trials({len(self)}, train_loss={loss:.4g}, diverged={diverged})"

    @property
    def variables(self) -> PyTree:
        """The kept weights, trials first, with any state beside `"params"`."""
        return self._weights.variables

    @property
    def settings(self) -> Training:
        """The settings that trained them, with those that were left to us filled in."""
        return self._draws.training

    @property
    def classifies(self) -> bool:
        """Whether the targets were classes, so that there is a test error."""
        return bool(self.settings.loss) and has_classes(self._draws, self._loss(None))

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
        return dataclasses.replace(self, _draws=draws)

    def rows(self, trial: int) -> np.ndarray:
        """The indices of the rows that a trial trained on."""
        return self._draws.rows(trial)

    def predict(self, x: Inputs, epoch: int | None = None) -> np.ndarray:
        """The outputs on `x`, `[trial, example, output]`."""
        return predictions_of(self._reader(epoch), self._ordered(x))

    def readout(self, x: Inputs, epoch: int | None = None) -> Readout:
        """The last layer on all of `x` at once. `decompose` streams it instead."""
        return readout_of(self._reader(epoch), self._ordered(x))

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
        loss, x = self._loss(loss), self._ordered(x)
        if ensemble is None:
            options = {"pairs": self._draws.pairs} | options
            return decompose_reader(self._reader(epoch), x, y, loss, **options)
        grid = self._grid()
        checks.one_of("source of the grid", ensemble, grid)
        numbers = np.arange(len(self)).reshape(*grid.values())
        order = np.moveaxis(numbers, list(grid).index(ensemble), -1).ravel().tolist()
        reader = self.at(epoch)._weights.reader(order)
        return decompose_ensembles(reader, x, y, loss, grid[ensemble], **options)

    def training_scores(self, x: Inputs) -> dict[str, float]:
        """The mean over trials of their scores on their own rows and labels, noise included.

        Args:
            x: The inputs that were passed to `train`.

        Returns:
            `train_loss` in evaluation mode, and for classes `train_error`.
        """
        outputs = self._weights.reader().outputs(examples.inputs(self._ordered(x)))
        return training_scores(outputs, self._draws, self._loss(None))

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
        grid, loss, z = self._grid(), self._loss(None), self.predict(x)
        y, weights = examples.targets(y, weights, loss, z.shape[1], z.shape[2:-1], z.shape[-1])
        return split_by_source(
            z.reshape(*grid.values(), weights.size, -1),
            y.reshape(weights.size, -1),
            loss=loss,
            sources=list(grid),
            symmetric=symmetric,
            example_weights=weights.ravel(),
        )

    def save(self, path: str | Path) -> None:
        """Write the trials to one NPZ file, which `load_trials` reads. Nothing is pickled.

        Beside the weights it holds the training targets, and a few rows of the inputs.
        """
        description, arrays = self._weights.archived()
        settings = {f.name: getattr(self.settings, f.name) for f in dataclasses.fields(Training)}
        loss = settings["loss"] and get_loss(settings["loss"])
        description |= {
            "settings": settings | {"loss": loss.name if loss in LOSSES.values() else None},
            "grid": self._draws.grid and dict(self._draws.grid),
            "classes": self._draws.classes,
            "columns": self._columns,
            "parameters": self.parameters,
        }
        arrays |= {name: getattr(self, name) for name in PER_TRIAL}
        arrays |= {"y": self._draws.y, "weights": self._draws.weights}
        archive.write(Path(path).expanduser(), archive.Archive(description, arrays))

    def _loss(self, loss: str | Loss | None) -> Loss:
        if not (loss or self.settings.loss):
            raise ValueError("Your own loss was not stored with the trials. Pass it as loss=.")
        return get_loss(loss or self.settings.loss)

    def _grid(self) -> Mapping[str, int]:
        if not self._draws.grid:
            raise ValueError('These trials have no grid. Train with grid={"data": 4, "init": 4}.')
        return self._draws.grid

    def _reader(self, epoch: int | None) -> Reader:
        return self.at(epoch)._weights.reader()

    def _ordered(self, x: Inputs) -> Inputs:
        return checks.in_column_order(x, self._columns)


def load_trials(path: str | Path, model: UserModel = None) -> Trials:
    """Read trials that `Trials.save` wrote, or one of the files in a run's `weights/`.

    Args:
        path: The file.
        model: The model that was trained, unless it was a built-in network. It is checked against
            the stored shapes and outputs.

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
    weights = JaxWeights.from_archive(stored, model, training.loss and get_loss(training.loss))
    draws = Draws(
        training, arrays["y"], arrays["weights"], description["classes"], description["grid"]
    )
    per_trial = (arrays[name] for name in PER_TRIAL)
    return Trials(weights, draws, description["columns"], *per_trial, description["parameters"])

"""`train`, and the trained trials that it returns."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax

from bvdjax.estimators.decomposition import Decomposition
from bvdjax.estimators.readout import Readout
from bvdjax.estimators.sources import Split, split_by_source
from bvdjax.estimators.terms import TERMS
from bvdjax.models import examples
from bvdjax.models.model import Model, Variables
from bvdjax.reading.evaluate import Reader, decompose_model
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.draws import Draws
from bvdjax.training.loop import Outcome
from bvdjax.training.progress import Progress
from bvdjax.training.settings import Training
from bvdjax.training.trainer import Trainer

if TYPE_CHECKING:
    import pandas as pd

SGD_SETTINGS = ("learning_rate", "momentum", "warmup", "decay_every")


class Trials:
    """Trained copies of one model. Arrays have trials on their first axis.

    Each method takes `epoch=`, one of the recorded epochs, in place of the kept weights.

    Attributes:
        variables: The kept weights, with any state beside `"params"`.
        train_loss: The kept epoch's training loss.
        kept_epoch: How many epochs the kept weights had trained.
        diverged: Whether the loss was ever not finite, or ended over ten times both its first value
            and the best constant's loss.
    """

    def __init__(self, model: Model, draws: Draws, outcome: Outcome, label: str = "") -> None:
        self._model, self._draws, self._recorded = model, draws, outcome.recorded
        self.variables, self.train_loss, self.kept_epoch, self.diverged = outcome[:4]
        losses, problem = self.train_loss, ""
        stuck = (losses > 0.995 * draws.constant_loss).sum() if draws.constant_loss else 0
        if self.diverged.any():
            problem = (
                f"{self.diverged.sum()} of {len(self)} trials diverged. They count with the "
                "weights that they had kept until then. Lower the learning rate."
            )
        elif len(self) > 1 and (losses == losses[0]).all():
            problem = "All trials came out the same, so the variances are 0. Lower subsample."
        elif 2 * stuck > len(self):
            problem = (
                f"{stuck} of {len(self)} trials fit no better than a constant. The network may be "
                "too narrow, the epochs too few, or the learning rate wrong."
            )
        if problem:
            warnings.warn(label + problem, stacklevel=3)

    def __len__(self) -> int:
        return len(self.train_loss)

    def __repr__(self) -> str:
        loss, diverged = self.train_loss.mean(), self.diverged.sum()
        return f"Trials({len(self)}, train_loss={loss:.4g}, diverged={diverged})"

    def rows(self, trial: int) -> np.ndarray:
        """The indices of the rows that a trial trained on."""
        return self._draws.rows(trial)

    def _at(self, epoch: int | None) -> Variables:
        record = self._draws.training.record
        if epoch is None:
            return self.variables
        if epoch not in record:
            raise ValueError(f"Epoch {epoch} is not in record={record}. Add it, and train again.")
        return jax.tree.map(lambda a: a[:, record.index(epoch)], self._recorded)

    def reader(self, x: Any, epoch: int | None = None) -> Reader:
        return Reader(self._model, self._at(epoch), examples.inputs(x))

    def predict(self, x: Any, epoch: int | None = None) -> np.ndarray:
        """The outputs, `[trial, example, output]`."""
        return self.reader(x, epoch).predictions()

    def readout(self, x: Any, epoch: int | None = None) -> Readout:
        """The last layer on all of `x` at once. `decompose` streams it instead."""
        return self.reader(x, epoch).whole()

    def decompose(self, x: Any, y: Any, epoch: int | None = None, **options: Any) -> Decomposition:
        """The terms on a test set, under the training loss. Options are `decompose_model`'s."""
        model = dataclasses.replace(self._model, adopt=dict)
        return decompose_model(model, self._at(epoch), x, y, self._draws.training.loss, **options)

    def history(self, x: Any, y: Any, weights: Any = None) -> "pd.DataFrame":
        """The terms at each recorded epoch."""
        import pandas as pd

        found = {e: self.decompose(x, y, e, weights=weights) for e in self._draws.training.record}
        rows = [[epoch, *(getattr(r, name) for name in TERMS)] for epoch, r in found.items()]
        return pd.DataFrame(rows, columns=["epoch", *TERMS])

    def split_by_source(
        self, x: Any, y: Any, *, weights: Any = None, symmetric: bool = False
    ) -> Split:
        """The variance by source, for trials that were trained on a `grid`."""
        grid, reader = self._draws.grid, self.reader(x)
        if not grid:
            raise ValueError('These trials have no grid. Train with grid={"data": 4, "init": 4}.')
        loss = examples.network_loss(self._draws.training.loss)
        y, weights = examples.targets(y, weights, loss, len(x), reader.tokens, reader.outputs)
        return split_by_source(
            reader.predictions().reshape(*grid.values(), weights.size, -1),
            y.reshape(weights.size, -1),
            loss=loss,
            sources=list(grid),
            symmetric=symmetric,
            example_weights=weights.ravel(),
        )


def train(
    model: Any,
    x: Any,
    y: Any,
    *,
    optimizer: optax.GradientTransformation | None = None,
    weights: Any = None,
    grid: Mapping[str, int] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Trials:
    """Train many copies of a model at once, each on its own subset of the rows.

    Args:
        model: A Flax module, or what `from_linen`, `from_nnx` or `from_function` returns.
        x, y: The training set.
        optimizer: Any optax optimiser. By default the paper's SGD, from the settings.
        weights: Per row or per token; 0 masks padding.
        grid: Seeds per source, as in `{"data": 4, "init": 4}`, in place of `trials` and `share`.
            Every combination is trained. Sources that it leaves out are held fixed.
        settings: Fields of `Training`: `loss` is required; `trials`, `epochs`, `subsample`, ...
    """
    refuse_unused(settings, SGD_SETTINGS if optimizer is not None else (), "optimizer")
    refuse_unused(settings, ("trials", "share") if grid else (), "grid")
    training, x = Training().replace(**settings), examples.inputs(x)
    trainer = Trainer(model, x, y, training, optimizer=optimizer, weights=weights, grid=grid)
    with Progress({"training": trainer}, progress) as bar:
        outcome = trainer.run(Checkpoints(), bar.reporter("training"))
    return Trials(trainer.loop.model, trainer.draws, outcome)


def refuse_unused(settings: Mapping[str, Any], names: tuple[str, ...], instead: str) -> None:
    for name in set(names) & set(settings):
        raise ValueError(f"{name} has no effect beside your own {instead}. Leave one of them out.")

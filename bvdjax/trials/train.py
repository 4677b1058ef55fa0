"""`train`: many copies of one model, each on its own subset of the rows."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import optax

from bvdjax import sharding
from bvdjax.progress import Bar
from bvdjax.training import hosts
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.freezing import Frozen
from bvdjax.training.objective import Augment, Penalty
from bvdjax.training.settings import Training
from bvdjax.trials.jobs import SGD_SETTINGS, Callback, make_job, reporter, warn_of_poor_training
from bvdjax.trials.trials import Trials
from bvdjax.types import ArrayLike, Inputs, UserModel


@sharding.entry_point
def train(
    model: UserModel,
    x: Inputs,
    y: ArrayLike,
    *,
    optimizer: optax.GradientTransformation | None = None,
    weights: ArrayLike = None,
    grid: Mapping[str, int] | None = None,
    augment: Augment | None = None,
    penalty: Penalty | None = None,
    validation: tuple[ArrayLike, ...] | None = None,
    frozen: Frozen = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Trials:
    """Train many copies of a model at once, each on its own subset of the rows.

    Args:
        model: A model from Flax, Equinox, Keras or scikit-learn, or what an adapter such as
            `from_function` returns.
        x: `[row, ...]`, or a tuple (positional arguments) or dict (keywords) of such arrays.
        y: `[row]`, `[row, output]` or `[row, token]`.
        optimizer: Any Optax optimiser. By default the paper's SGD, from the settings.
        weights: `[row]` or `[row, token]`; 0 masks padding.
        grid: Seeds per source, as in `{"data": 4, "init": 4}`, in place of `trials` and `share`.
            Every combination is trained. Sources that it leaves out are held fixed.
        augment: From a random key and a batch of inputs to the inputs to train on.
        penalty: From the parameters and the batch's `Readout` to a number added to the loss.
        validation: `(x, y)` or `(x, y, weights)`. Each trial keeps its weights that do best on it.
        frozen: The parameters not to train: the starts of their paths, or a test of a path.
        callback: Hears a dict with `share`, `epoch` and `train_loss` as training goes on.
        progress: Whether to show progress.
        settings: `loss`, which is required, and others such as `trials`, `epochs`, `steps`,
            `batch_size`, `learning_rate`, `weight_decay`, `sampling` or `record`.

    Returns:
        The trained trials. By default each pair of them has two complementary halves of the rows.

    Example:
        >>> import bvdjax, numpy as np
        >>> x = np.linspace(-1, 1, 40)[:, None]
        >>> net = bvdjax.MLP(width=4, outputs=1)
        >>> trials = bvdjax.train(net, x, np.abs(x), loss="squared_error", trials=2, epochs=2)
        >>> len(trials.rows(0)), set(trials.rows(0)) & set(trials.rows(1))
        (20, set())
    """
    if optimizer is not None:
        refuse_unused(settings, SGD_SETTINGS, "optimizer")
    if grid:
        refuse_unused(settings, ("trials", "share"), "grid")
    job = make_job(
        model,
        x,
        y,
        Training().replace(**settings),
        optimizer=optimizer,
        weights=weights,
        grid=grid,
        augment=augment,
        penalty=penalty,
        validation=validation,
        frozen=frozen,
    )
    with Bar(job.work, "training", progress and hosts.is_leader()) as bar:
        trials = job.run(Checkpoints(), reporter(job, bar, callback, {}))
    warn_of_poor_training(trials, job.draws.constant_loss)
    return trials


def refuse_unused(given: Collection[str], unused: Iterable[str], beside: str) -> None:
    for name in unused:
        if name in given:
            raise ValueError(f"{name}= has no effect beside your own {beside}. Leave one out.")

"""How well each trial fits the rows that it trained on."""

import functools
from collections.abc import Iterable

import jax
import numpy as np

from bvdjax import checks
from bvdjax.estimators.losses import Loss
from bvdjax.training.draws import Draws


def training_scores(outputs: Iterable[np.ndarray], draws: Draws, loss: Loss) -> dict[str, float]:
    """The mean loss, and for classes the mean error, of each trial on its own rows and labels.

    Args:
        outputs: Consecutive batches `[trial, row, ..., output]` of the whole pool.
    """
    trials, pool = range(draws.trials), len(draws.y)
    counts = np.stack([np.bincount(draws.rows(trial), minlength=pool) for trial in trials])
    labels = [draws.labels(trial) for trial in trials]
    classes = has_classes(draws, loss)
    losses, errors, first = np.zeros(draws.trials), np.zeros(draws.trials), 0
    for z in outputs:
        rows, first = slice(first, first + z.shape[1]), first + z.shape[1]
        weights = (counts[:, rows, None] * draws.weights[rows]).reshape(draws.trials, -1)
        y = np.stack([one[rows] for one in labels]).reshape(*weights.shape, -1)
        z = z.reshape(*weights.shape, -1).astype(np.float32)
        losses += (np.where(weights > 0, _losses(loss, z, y), 0) * weights).sum(1)
        if classes:
            right = y[..., 0] if y.shape[2] == 1 else y.argmax(2)
            errors += ((z.argmax(2) != right) * weights).sum(1)
    if first != pool:
        raise ValueError(f"x has {first} rows, but the trials drew from {pool}. Pass those rows.")
    totals = counts @ draws.weights.sum(1, dtype=np.float64)
    scores = {"train_loss": losses} | ({"train_error": errors} if classes else {})
    return {name: float((sums / totals).mean()) for name, sums in scores.items()}


def has_classes(draws: Draws, loss: Loss) -> bool:
    """Whether the targets are classes: labels, probabilities or one-hot rows."""
    return loss.takes_labels or checks.is_one_hot(draws.y[draws.weights > 0])


@functools.partial(jax.jit, static_argnums=0)
def _losses(loss: Loss, z: jax.Array, y: jax.Array) -> jax.Array:
    """`[trial, example]`, from predictions and targets with outputs on their last axis."""
    return loss.error_from(y.transpose(2, 0, 1))([z.transpose(2, 0, 1)])

"""Choosing a loss for a file's targets, and putting them in the form that it needs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bvdjax import checks
from bvdjax.data import prepare
from bvdjax.data.dataset import Dataset

if TYPE_CHECKING:
    from bvdjax.estimators.losses import Loss

FEW = 20  # Up to this many neighbouring whole numbers are classes without asking.


class Encoding(NamedTuple):
    """How raw targets are put in the form that a loss takes.

    Attributes:
        apply: From raw targets to prepared ones.
        loss: What `Dataset.loss` is to hold.
        notes: A line on the loss, and a line on the targets.
        scale: What a single standardised column is divided by.
    """

    apply: Callable[[np.ndarray], np.ndarray]
    loss: "str | Loss"
    notes: tuple[str, str]
    scale: float | None = None


def choose_encoding(
    what: str, train: np.ndarray, test: np.ndarray, loss: "Loss | None"
) -> Encoding:
    """The encoding for a training and a test set's targets. `what` names them in messages."""
    y = np.concatenate([train, test])
    one_hot = checks.is_one_hot(y)
    y = y.argmax(1) if one_hot else y
    are_labels = one_hot or y.dtype.kind == "U"
    values, counts = np.unique(y, return_counts=True)
    if (y[: len(train)] == y.flat[0]).all():
        raise ValueError(f"{what} is always {y.flat[0]} in training. Choose a target that varies.")

    if loss:
        name, why, takes_labels = loss.name, "as asked", loss.takes_labels
    elif are_labels or (y.ndim == 1 and _are_classes(what, values, counts)):
        held = "labels" if are_labels else f"only {len(values)} whole numbers"
        name, why, takes_labels = "cross_entropy", f"since {what} holds {held}", True
    else:
        why = f"since {what} holds {len(values)} different numbers"
        name, takes_labels = "squared_error", False

    apply: Callable[[np.ndarray], np.ndarray]
    scale = None
    if loss and loss.takes_counts:
        if are_labels or y.min() < 0:
            raise ValueError(f"{name} needs counts of 0 or more, unlike {what}. Use another loss.")
        apply, how = partial(np.asarray, dtype=np.float32), "counts, unscaled"
    elif takes_labels or are_labels:
        if y.ndim > 1 or len(values) > max(FEW, len(y) // 2):
            raise ValueError(
                f"{what} has {len(values)} different values in shape {y.shape}, so it is not one "
                "class per example. Choose another target or, for numbers, pass "
                "loss='squared_error'."
            )
        apply = partial(_classes, what=what, names=values, as_labels=takes_labels)
        how = f"classes 0 to {len(values) - 1} are {listed(values)}"
    else:
        apply, how = partial(_standardised, train), "standardised, so its variance is 1"
        scale = float(train.std(dtype=np.float64)) if train.ndim == 1 else None
    notes = f"loss: {name}, {why}", f"{what}: {how}"
    return Encoding(apply, loss.setting if loss else name, notes, scale)


def for_loss(data: Dataset, loss: "Loss | None") -> Dataset:
    """A dataset of class labels, with its targets in the form that `loss` needs."""
    if loss is None or loss.setting == data.loss:
        return data
    if loss.takes_counts:
        raise ValueError(
            f"{data.name} holds classes. Pass loss='cross_entropy' or 'squared_error'."
        )
    encode = partial(_classes, what="y", names=np.arange(data.outputs), as_labels=loss.takes_labels)
    form = "labels" if loss.takes_labels else "one-hot targets"
    notes = (f"loss: {loss.name} on {form}, as asked", *data.notes[1:])
    y_train, y_test = encode(data.y_train), encode(data.y_test)
    return replace(data, y_train=y_train, y_test=y_test, loss=loss.setting, notes=notes)


def listed(values: np.ndarray) -> str:
    """The first few of `values`, for a note."""
    words = [v if isinstance(v, str) else f"{v:.15g}" for v in values[:FEW].tolist()]
    return ", ".join(words) + (", ..." if len(values) > FEW else "")


def _standardised(train: np.ndarray, y: np.ndarray) -> np.ndarray:
    return prepare.standardise(train, y)[1]


def _classes(y: np.ndarray, what: str, names: np.ndarray, as_labels: bool) -> np.ndarray:
    """Each target's place among the sorted `names`, as a label or else one-hot."""
    y = y.argmax(1) if y.ndim == 2 else y
    if len(unknown := np.setdiff1d(y, names)):
        raise ValueError(
            f"In the test data, {what} holds {listed(unknown)}, but its classes are "
            f"{listed(names)}. Rename or remove those rows."
        )
    labels = np.searchsorted(names, y)
    if as_labels:
        return labels.astype(np.int32)
    return (labels[:, None] == np.arange(len(names))).astype(np.float32)


def _are_classes(what: str, values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether numbers are class labels. Refuses to guess where either reading is plausible."""
    values = values.astype(np.float64)
    span = values[-1] - values[0] + 1
    if (values % 1).any():
        return False
    if len(values) == 2 or (span <= FEW and counts.min() > 1):
        return True
    numbered = values[0] in (0, 1) and len(values) >= 0.9 * span
    if counts.mean() >= 2 and (numbered or len(values) <= FEW):
        raise ValueError(
            f"{what} holds {len(values)} whole numbers from {values[0]:.0f} to {values[-1]:.0f}, "
            "so may be classes or amounts. Pass loss='cross_entropy', 'squared_error' or 'poisson'."
        )
    return False

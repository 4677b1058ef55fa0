"""Choosing a loss for a file's targets, and putting them in the form that it needs."""

from dataclasses import replace

import numpy as np

from bvdjax.data import prepare
from bvdjax.data.dataset import Dataset

FEW = 20  # Up to this many neighbouring whole numbers are classes without asking.


def encode(
    what: str, train: np.ndarray, test: np.ndarray, loss: str | None
) -> tuple[prepare.Pair, str, list[str]]:
    """The targets of both sets, their loss, and notes on both. `what` names them in messages."""
    y = np.concatenate([train, test])
    one_hot = y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all()
    y = y.argmax(1) if one_hot else y
    text = y.dtype.kind == "U"
    values, labels, counts = np.unique(y, return_inverse=True, return_counts=True)
    if (y[: len(train)] == y.flat[0]).all():
        raise ValueError(f"{what} is always {y.flat[0]} in training. Choose a target that varies.")

    if loss:
        why = "as asked"
    elif text or one_hot:
        loss, why = "cross_entropy", f"since {what} holds labels"
    elif y.ndim == 1 and _are_classes(what, values, counts):
        loss, why = "cross_entropy", f"since {what} holds only {len(values)} whole numbers"
    else:
        loss, why = "squared_error", f"since {what} holds {len(values)} different numbers"

    if loss == "poisson":
        if text or one_hot or y.min() < 0:
            raise ValueError(f"poisson needs counts of 0 or more, unlike {what}. Use another loss.")
        y, how = y.astype(np.float32), "counts, unscaled"
    elif loss == "cross_entropy" or text or one_hot:
        if y.ndim > 1 or len(values) > max(FEW, len(y) // 2):
            raise ValueError(
                f"{what} has {len(values)} different values in shape {y.shape}, so it is not one "
                "class per example. Choose another target or, for numbers, --loss=squared_error."
            )
        y = _classes(labels, len(values), loss)
        how = f"classes 0 to {len(values) - 1} are {listed(values)}"
    else:
        y, how = (
            np.concatenate(prepare.standardise(train, test)),
            "standardised, so its variance is 1",
        )
    return (y[: len(train)], y[len(train) :]), loss, [f"loss: {loss}, {why}", f"{what}: {how}"]


def under(data: Dataset, loss: str | None) -> Dataset:
    """A dataset known to hold class labels, with its targets in the form that `loss` needs."""
    if loss in (None, "cross_entropy"):
        return data
    if loss != "squared_error":
        raise ValueError(f"{data.name} holds classes. Use cross_entropy or squared_error.")
    train, test = (_classes(y, data.outputs, loss) for y in (data.y_train, data.y_test))
    notes = ("loss: squared_error on one-hot targets, as asked", *data.notes[1:])
    return replace(data, y_train=train, y_test=test, loss=loss, notes=notes)


def _classes(labels: np.ndarray, count: int, loss: str) -> np.ndarray:
    """Labels as they are for cross-entropy, and one-hot for squared error."""
    if loss == "cross_entropy":
        return labels.astype(np.int32)
    return (labels[:, None] == np.arange(count)).astype(np.float32)


def listed(values: np.ndarray) -> str:
    """The first few of `values`, for a note."""
    words = [v if isinstance(v, str) else f"{v:.15g}" for v in values[:FEW].tolist()]
    return ", ".join(words + ["..."] * (len(values) > FEW))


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
            "so may be classes or amounts. Pass --loss=cross_entropy, squared_error or poisson."
        )
    return False

"""Which losses suit a scikit-learn estimator, and its targets in the form that they take."""

import itertools
from collections.abc import Iterable

import numpy as np
from sklearn.neural_network import MLPClassifier
from sklearn.utils import get_tags

from bvdjax import checks
from bvdjax.estimators.losses import LOSSES, CrossEntropy, Loss, get_loss
from bvdjax.models import examples
from bvdjax.reading.batches import IGNORED_LABEL, TestBatch, TestSet
from bvdjax.reading.scikit_outputs import Classes, Estimator, class_numbers, predictor
from bvdjax.types import ArrayLike

FOR_ANY_CLASSIFIER = "Pass loss='squared_error', which is the Brier score, or loss='zero_one'."


def classifies(estimator: Estimator, loss: Loss | None = None) -> bool:
    """Whether it is a classifier. If it does not say, its methods and the loss decide."""
    kind = get_tags(estimator).estimator_type if hasattr(estimator, "__sklearn_tags__") else None
    if kind not in ("classifier", "regressor") and (kind or not hasattr(estimator, "predict")):
        raise ValueError(
            f"{type(estimator).__name__} predicts no target. Pass a classifier, a regressor, or a "
            "pipeline that ends in one."
        )
    if kind is None:
        return hasattr(estimator, "predict_proba") or bool(loss and loss.takes_labels)
    return kind == "classifier"


def estimator_loss(loss: str | Loss | None) -> Loss:
    """The loss that `loss` names, if an estimator's predictions can be brought to its scale."""
    if loss is None or get_loss(loss).name not in LOSSES:
        raise ValueError(f"An estimator needs one of these as loss=: {', '.join(LOSSES)}.")
    return get_loss(loss)


def takes_logits(loss: Loss) -> bool:
    """Whether a classifier's outputs are logits under this loss."""
    return loss.takes_labels and not loss.votes


def check_loss(estimator: Estimator, is_classifier: bool, loss: Loss) -> None:
    """Refuse a loss that the estimator's kind of prediction cannot be scored by."""
    name = type(estimator).__name__
    if not is_classifier:
        if loss.takes_labels:
            raise ValueError(
                f"{name} is a regressor, but {loss.name} is for classes. Pass "
                "loss='squared_error', or a classifier."
            )
    # A stack has neither method before it is fitted.
    elif hasattr(estimator, "predict") and not (loss.votes or hasattr(estimator, "predict_proba")):
        raise ValueError(
            f"{name} has no predict_proba, which {loss.name} needs. Pass loss='zero_one', or wrap "
            "it in CalibratedClassifierCV."
        )
    elif loss.takes_counts:
        raise ValueError(f"{name} predicts classes, not counts. {FOR_ANY_CLASSIFIER}")


def check_default_loss(estimator: Estimator, loss: Loss) -> None:
    """Refuse a dataset's own loss, which nobody asked for, if it may fail after fitting."""
    last = predictor(estimator)
    has_logits = hasattr(last, "decision_function") or isinstance(last, MLPClassifier)
    if takes_logits(loss) and classifies(estimator, loss) and not has_logits:
        raise ValueError(
            f"{type(last).__name__} may give a class a probability of 0, so {loss.name} is not "
            f"chosen for it. {FOR_ANY_CLASSIFIER}"
        )


def require_all_classes(trial: int, own: Iterable[object], classes: Classes) -> None:
    """Refuse a trial that lacks a class, for which it would have no logit."""
    if lacking := [label for label in classes if label not in set(own)]:
        raise ValueError(
            f"Trial {trial} has no training row of the class {lacking[0]!r}, so its cross_entropy "
            f"is infinite. {FOR_ANY_CLASSIFIER}"
        )


def classes_in(y: ArrayLike, weights: ArrayLike, known: Classes = ()) -> Classes:
    """The `known` classes, and after them any others among the labels that have weight."""
    y = checks.as_numpy("y", y)
    if y.ndim == 2 and y.shape[1] > 1 and (known or checks.is_one_hot(y)):
        return known or list(range(y.shape[1]))
    if y.ndim == 0 or y.size != len(y):
        raise ValueError(
            f"y has shape {y.shape}, but a classifier needs one label for each row. For several "
            "labels, train on one at a time, or fit a regressor."
        )
    labels = set(y.ravel()[_has_weight(weights, len(y))].tolist()) - {IGNORED_LABEL}
    are_whole = all(isinstance(label, int | float) and label % 1 == 0 for label in labels)
    if not (are_whole or all(isinstance(label, str) for label in labels)):
        raise ValueError(
            "A classifier needs labels that are all texts or all whole numbers, but y holds gaps "
            "or other values. Drop those rows, or pass a regressor."
        )
    if known and labels and labels.isdisjoint(known):
        raise ValueError(
            f"y has labels such as {min(labels)!r}, but the estimator was trained on labels such "
            f"as {known[0]!r}. Label both alike."
        )
    return [*known, *sorted(labels - set(known))]


def _has_weight(weights: ArrayLike, rows: int) -> np.ndarray:
    """Which rows have weight. Weights of a wrong shape are refused later, with the other checks."""
    weights = checks.as_numpy("weights", weights)
    return weights != 0 if weights.shape == (rows,) else np.ones(rows, bool)


def numbered(y: ArrayLike, weights: ArrayLike, classes: Classes) -> np.ndarray:
    """Labels as their places among the classes. Rows of probabilities stay as they are."""
    y = checks.as_numpy("y", y)
    if y.ndim == 2 and y.shape[1] > 1:
        return y
    if unknown := classes_in(y, weights, classes)[len(classes) :]:
        raise ValueError(
            f"y has the label {unknown[0]!r}, which no trial was trained on. Leave out its rows, "
            "or pass the whole test set to decompose in one batch."
        )
    numbers = class_numbers(y, classes)
    return np.where(numbers < 0, IGNORED_LABEL, numbers)


def numbered_test_set(test_set: TestSet, classes: Classes) -> tuple[TestSet, Classes]:
    """The test set with its labels numbered, and the classes with any that its first batch adds."""
    first = list(itertools.islice(test_set.batches, 1))
    if first and first[0].y is not None:
        classes = classes_in(first[0].y, first[0].weights, classes)

    def renumber(batch: TestBatch) -> TestBatch:
        if batch.y is None:
            return batch
        return batch._replace(y=numbered(batch.y, batch.weights, classes))

    batches = map(renumber, itertools.chain(first, test_set.batches))
    return TestSet(batches, test_set.length), classes


def estimator_targets(
    y: ArrayLike, weights: ArrayLike, loss: Loss, rows: int, classes: Classes | None
) -> tuple[np.ndarray, np.ndarray]:
    """Checked targets `[row, 1, output or label]`, and their weights `[row, 1]`."""
    y = checks.as_numpy("y", y)
    if y.shape[:1] != (rows,):
        raise ValueError(f"x has {rows} rows, but y has shape {y.shape}. Pass a target for each.")
    if classes is None:
        return examples.targets(y, weights, loss, rows, (), y.size // rows)
    y = numbered(y, weights, classes)
    y = y.argmax(1) if checks.is_one_hot(y) else y
    y, weights = examples.targets(y, weights, CrossEntropy(), rows, (), len(classes))
    if loss.quadratic and y.shape[2] == 1:
        y = (y == np.arange(len(classes))).astype(float)
    return y, weights

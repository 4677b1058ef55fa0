"""What a scikit-learn estimator takes and predicts. Workers import this, so it imports no JAX."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import _safe_indexing  # public, despite its name

from bvdjax import checks
from bvdjax.types import ArrayLike

type Estimator = Any  # anything with scikit-learn's interface
type Table = Any  # an array, a DataFrame, a sparse matrix, or a list of texts or records
type Classes = Sequence[str | float]  # the labels, in the order of the outputs

TABULAR_LIBRARIES = ("sklearn", "xgboost", "lightgbm")


def library_of(value: object) -> str:
    """The package that defines a class or function, or else the value's class."""
    module = getattr(value, "__module__", None) or type(value).__module__
    return module.partition(".")[0]


def as_table(x: ArrayLike, estimator: Estimator) -> Table:
    """`x` in a form whose rows can be taken. Images are flattened if the estimator needs that."""
    if isinstance(x, Mapping | tuple):
        raise ValueError(
            f"x is a {type(x).__name__}, but an estimator takes one input. Pass an array or a "
            "DataFrame."
        )
    if sparse.issparse(x):
        x = x.tocsr()
    elif not (hasattr(x, "iloc") or hasattr(x, "columns") or isinstance(x, list)):
        x = checks.as_numpy("x", x)
        if x.ndim > 2 and _needs_flat_rows(estimator):
            x = x.reshape(len(x), -1)
    if np.shape(x[:1] if isinstance(x, list) else x)[:1] in ((), (0,)):
        raise ValueError("x has no rows. Pass at least one example along its first axis.")
    return x


def _needs_flat_rows(estimator: Estimator) -> bool:
    if isinstance(estimator, Pipeline):
        return _needs_flat_rows(estimator.steps[0][1])
    is_tabular = library_of(estimator) in TABULAR_LIBRARIES
    return is_tabular and not isinstance(estimator, FunctionTransformer)


def copy_rows(x: Table, rows: np.ndarray) -> Table:
    """A copy of these rows, which an estimator may overwrite."""
    return x[rows] if isinstance(x, np.ndarray) else _safe_indexing(x, rows)


def _layers(model: Estimator) -> Iterator[Estimator]:
    """The transformers that an input passes through, and last the estimator that predicts."""
    if type(model) is Pipeline:
        yield from (step for _, step in model.steps[:-1] if step not in (None, "passthrough"))
        yield from _layers(model.steps[-1][1])
    elif library_of(model) == "sklearn" and hasattr(model, "best_estimator_"):
        yield from _layers(model.best_estimator_)
    else:
        yield model


def predictor(model: Estimator) -> Estimator:
    """The last step of a pipeline, the winner of a search, or else the model itself."""
    return list(_layers(model))[-1]


def features(model: Estimator, x: Table) -> Table:
    """`x` as the model's `predictor` receives it."""
    for step in list(_layers(model))[:-1]:
        x = step.transform(x)
    return x


def on_all_classes(values: np.ndarray, own: Classes, classes: Classes) -> np.ndarray:
    """`values` for the classes `own` on the last axis, with 0 for the other `classes`."""
    if list(own) == list(classes):
        return values
    widened = np.zeros((*values.shape[:-1], len(classes)))
    widened[..., class_numbers(own, classes)] = values
    return widened


def class_numbers(labels: ArrayLike, classes: Classes) -> np.ndarray:
    """Each label's place among the classes, or -1."""
    numbers = {label: number for number, label in enumerate(classes)}
    return np.array([numbers.get(label, -1) for label in np.ravel(labels).tolist()], np.int32)


def probabilities(model: Estimator, x: Table, classes: Classes) -> np.ndarray:
    """`[row, class]`, with 0 for a class that the model has not seen."""
    predicted = np.asarray(model.predict_proba(x), float)
    own = getattr(model, "classes_", classes[: predicted.shape[1]])
    if len(own) == 1:  # some estimators then give a second column, for no class
        predicted = np.ones((len(predicted), 1))
    return on_all_classes(predicted, own, classes)


def votes(model: Estimator, x: Table, classes: Classes) -> np.ndarray:
    """The predicted labels as one-hot rows, `[row, class]`."""
    predicted = np.asarray(model.predict(x))
    numbers = class_numbers(predicted, classes)
    if numbers.min() < 0:
        raise ValueError(
            f"The estimator predicts {predicted.flat[numbers.argmin()]}, which is not among the "
            "labels. Pass a classifier, or loss='squared_error' for a regressor."
        )
    return (numbers[:, None] == np.arange(len(classes))).astype(float)


def expected_targets(
    model: Estimator, x: Table, classes: Classes | None, voting: bool = False
) -> np.ndarray:
    """A regressor's values, or a classifier's probabilities or votes, `[row, output]`."""
    if classes is not None:
        return (votes if voting else probabilities)(model, x, classes)
    predicted = np.asarray(model.predict(x), float)
    return predicted.reshape(len(predicted), -1)

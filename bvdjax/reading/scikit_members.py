"""The members of one fitted scikit-learn estimator.

They are in the coordinates in which the estimator combines them. Whether those suit a loss is for
the reader to find out, by comparing their mean with the estimator's own output.
"""

from collections.abc import Iterable

import numpy as np
from scipy import sparse, special
from sklearn import ensemble, neural_network
from sklearn.base import is_classifier
from sklearn.utils.validation import validate_data

from bvdjax.estimators.readout import Readout
from bvdjax.reading.scikit_outputs import Estimator, Table, expected_targets, library_of

FORESTS = (
    ensemble.RandomForestRegressor,
    ensemble.RandomForestClassifier,
    ensemble.ExtraTreesRegressor,
    ensemble.ExtraTreesClassifier,
)
BAGS = ensemble.BaggingRegressor, ensemble.BaggingClassifier
COMMITTEES = ensemble.VotingRegressor, ensemble.VotingClassifier
GRADIENT_BOOSTED = ensemble.GradientBoostingRegressor, ensemble.GradientBoostingClassifier
HISTOGRAM_BOOSTED = ensemble.HistGradientBoostingRegressor, ensemble.HistGradientBoostingClassifier
BOOSTED = *GRADIENT_BOOSTED, *HISTOGRAM_BOOSTED, ensemble.AdaBoostClassifier
NETWORKS = neural_network.MLPRegressor, neural_network.MLPClassifier

ACTIVATIONS = {
    "identity": lambda z: z,
    "logistic": special.expit,
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
}


def count_members(model: Estimator) -> int:
    """How many members the model has. It is 0 if the model is not known to have any."""
    for name in "predict", "predict_proba":
        if hasattr(model, name) and library_of(getattr(model, name)) != "sklearn":
            return 0  # a subclass may do anything with its members' outputs
    if isinstance(model, NETWORKS):
        return len(model.coefs_[-1]) if len(model.coefs_) > 1 else 0
    if isinstance(model, HISTOGRAM_BOOSTED):
        return model.n_iter_
    if isinstance(model, COMMITTEES) and model.weights is not None:
        return 0
    has_members = isinstance(model, (*FORESTS, *BAGS, *COMMITTEES, *BOOSTED))
    return len(model.estimators_) if has_members else 0


def members_of(model: Estimator, x: Table, count: int) -> np.ndarray:
    """The members of any model but a network, `[member, row, output]`.

    Args:
        model: A fitted ensemble. A classifier has an output for each of its own classes.
        x: Its inputs.
        count: How many members to give. A boosted model with fewer stages gets empty ones.
    """
    if isinstance(model, BOOSTED):
        return as_logits(model, _stages(model, x, count))
    if isinstance(model, FORESTS):
        return _trees(model, x)
    classes = range(len(model.classes_)) if is_classifier(model) else None  # as its members have it
    if isinstance(model, COMMITTEES):
        return np.stack([expected_targets(one, x, classes) for one in model.estimators_])
    x = _validated(model, x, dtype=None)
    return np.stack(
        [
            expected_targets(one, x[:, columns], classes, voting=not hasattr(one, "predict_proba"))
            for one, columns in zip(model.estimators_, model.estimators_features_)
        ]
    )


def perceptron_readout(network: Estimator, x: Table) -> Readout:
    """A multi-layer perceptron's last layer, with no axis of trials."""
    hidden = _validated(network, x, dtype=float)
    for kernel, bias in zip(network.coefs_[:-1], network.intercepts_[:-1]):
        hidden = ACTIVATIONS[network.activation](hidden @ kernel + bias)
    kernel, bias = (as_logits(network, a[-1]) for a in (network.coefs_, network.intercepts_))
    return Readout(hidden, kernel, bias)


def as_logits(model: Estimator, scores: np.ndarray) -> np.ndarray:
    """A binary classifier's one score `z` as the logits `(0, z)`. Other scores stay as they are."""
    if scores.shape[-1] == 1 and len(getattr(model, "classes_", ())) == 2:
        return np.concatenate([np.zeros_like(scores), scores], axis=-1)
    return scores


def _trees(forest: Estimator, x: Table) -> np.ndarray:
    x = _validated(forest, x, dtype=np.float32)  # once, as it costs more than a tree's prediction
    method = "predict_proba" if is_classifier(forest) else "predict"
    outputs = np.stack([getattr(tree, method)(x, check_input=False) for tree in forest.estimators_])
    return outputs.reshape(*outputs.shape[:2], -1)


def _stages(model: Estimator, x: Table, count: int) -> np.ndarray:
    """Member `m` is the initial score plus `count` times what stage `m` adds to it."""
    start, totals = _running_scores(model, x)
    scores = np.stack([total.reshape(len(total), -1) for total in totals], dtype=float)
    start = np.broadcast_to(start, (1, *scores.shape[1:]))
    steps = np.diff(scores, axis=0, prepend=start)
    return start + count * np.pad(steps, [(0, count - len(steps)), (0, 0), (0, 0)])


def _running_scores(model: Estimator, x: Table) -> tuple[np.ndarray, Iterable[np.ndarray]]:
    """A boosted model's raw score before its first stage, and after each stage."""
    # scikit-learn has no public way to ask for the initial score, nor for a regressor's raw ones.
    if isinstance(model, HISTOGRAM_BOOSTED):
        return model._baseline_prediction, model._staged_raw_predict(x)
    if isinstance(model, GRADIENT_BOOSTED):
        x = _validated(model, x, dtype=np.float32)
        return model._raw_predict_init(x), model._staged_raw_predict(x, check_input=False)
    # AdaBoost divides by the weight of the stages so far, and its logits by the classes less one.
    shares = np.cumsum(model.estimator_weights_) / model.estimator_weights_.sum()
    scales = shares / max(model.n_classes_ - 1, 1)
    return np.zeros(1), map(np.multiply, scales, model.staged_decision_function(x))


def _validated(model: Estimator, x: Table, dtype: type | None) -> np.ndarray | sparse.csr_matrix:
    # Trees take NaN, but no estimator takes an infinity.
    return validate_data(
        model,
        x,
        reset=False,
        dtype=dtype,
        order="C",
        accept_sparse="csr",
        ensure_all_finite="allow-nan",
    )

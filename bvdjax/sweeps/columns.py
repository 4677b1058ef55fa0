"""From a point's trials to its rows in the run's tables."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bvdjax.data.dataset import Dataset
from bvdjax.estimators.decomposition import Decomposition
from bvdjax.estimators.losses import LOSSES, get_loss
from bvdjax.estimators.terms import TERMS
from bvdjax.reading.ensembles import EnsembleDecomposition
from bvdjax.sweeps.tables import Row
from bvdjax.trials.jobs import Targets
from bvdjax.trials.trials import Trials
from bvdjax.types import ArrayLike, Inputs

# The user's own columns, from `(trials, data)` or `(trials, data, point)`.
type Measure = Callable[..., Mapping[str, float]]

_WITH_ERRORS = (*TERMS, "test_error", "rmse", "diversity_within")
RESERVED = {
    *("width", "epoch", "example", "member", "trials", "diverged", "parameters", "rows"),
    *("learning_rate", "max_step", "train_loss", "train_error", "constant_risk", "constant_error"),
    *("seconds", "device", *_WITH_ERRORS, *(f"{name}_se" for name in _WITH_ERRORS)),
}


def terms_row(trials: Trials, x: Inputs, y: ArrayLike, **options: Any) -> dict[str, float]:
    """The terms on a test set, and for classes the test error, with their standard errors."""
    result = trials.decompose(x, y, **options)
    names = [name for name in TERMS if name not in ("noise", "disagreement")]
    votes = result.loss in LOSSES and LOSSES[result.loss].votes
    names += ["disagreement"] if votes else []
    names += ["noise"] if options.get("truth") is not None else []
    row = {name: getattr(result, name) for name in names}
    row |= {f"{name}_se": getattr(result.standard_error, name) for name in names}
    if isinstance(result, EnsembleDecomposition):
        row["diversity_within"] = result.within
    if votes:
        row |= {"test_error": result.risk, "test_error_se": result.standard_error.risk}
    elif trials.classifies:
        shared = {
            name: options[name]
            for name in ("epoch", "weights", "ensemble", "progress")
            if name in options
        }
        errors = trials.decompose(x, y, loss="zero_one", **shared)
        row |= {"test_error": errors.risk, "test_error_se": errors.standard_error.risk}
    return row


def spread_out(result: Decomposition, index: str) -> list[dict[str, Any]]:
    """Terms per example or per member, as rows numbered in the column `index`."""
    return result.to_pandas().rename_axis(index).reset_index().to_dict("records")


def tables_of(
    trials: Trials, data: Dataset, test_targets: Targets, options: Mapping[str, Any]
) -> dict[str, list[Row]]:
    """The point's rows in each table, less `measure`'s columns. The results come last."""
    options = {"weights": data.weights_test, **options}
    test, settings = (data.x_test, data.y_test), trials.settings
    tables: dict[str, list[Row]] = {}
    wanted = [index for index in ("example", "member") if options.pop(f"per_{index}", False)]
    for index in wanted:
        spread: dict[str, Any] = {**options, f"per_{index}": True}
        result = trials.decompose(*test, **spread)
        tables[f"{index}s"] = [*spread_out(result, index)]

    sizes = {"parameters": trials.parameters, "rows": len(trials.rows(0))}
    for epoch in settings.record:
        scores = trials.at(epoch).training_scores(data.x_train)
        terms = terms_row(trials.at(epoch), *test, **options)
        tables.setdefault("history", []).append({"epoch": epoch, **sizes, **scores, **terms})

    row: dict[str, Any] = {"trials": len(trials), "diverged": int(trials.diverged.sum()), **sizes}
    row |= trials.training_scores(data.x_train) if trials.classifies else {}
    row["train_loss"] = float(trials.train_loss.mean())
    row |= terms_row(trials, *test, **options)
    tables["results"] = [row | _for_comparison(trials, data, test_targets, row)]
    return tables


def _for_comparison(
    trials: Trials, data: Dataset, test_targets: Targets, terms: Mapping[str, float]
) -> dict[str, float]:
    """What the best constant scores on the test set, and the risk in the target's own units."""
    loss = trials.loss
    y, weights = test_targets
    y, weights = y.reshape(weights.size, -1), weights.ravel()
    row = {"constant_risk": loss.constant_loss(y, weights)}
    if trials.classifies:
        labels = y[:, 0] if y.shape[1] == 1 else y.argmax(1)
        row["constant_error"] = get_loss("zero_one").constant_loss(labels, weights)
    elif loss.quadratic and y.shape[1] == 1:
        root, scale = max(terms["risk"], 0) ** 0.5, data.target_scale or 1
        row |= {"rmse": scale * root, "rmse_se": scale * terms["risk_se"] / (2 * root or np.nan)}
    return row


def measured(measure: Measure, trials: Trials, data: Dataset) -> dict[str, float]:
    """The user's own columns."""
    parameters = inspect.signature(measure).parameters
    required = [
        p for p in parameters.values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL
    ]
    if len(required) > 2:
        row = measure(trials, data, dict(trials.point))
    elif "point" in parameters:
        row = measure(trials, data, point=dict(trials.point))
    else:
        row = measure(trials, data)
    if not isinstance(row, Mapping) or not all(map(_is_number, row.values())):
        raise ValueError(f"measure returned {row!r}. Return a dict with a number for each column.")
    if taken := set(row) & {*RESERVED, *trials.point}:
        raise ValueError(
            f"measure returned the column {min(taken)!r}, which the results have already. Give it "
            "another name, and run this again; nothing need be trained twice."
        )
    return {str(column): float(value) for column, value in row.items()}


def _is_number(value: object) -> bool:
    array = np.asarray(value)
    return array.ndim == 0 and array.dtype.kind in "biuf"

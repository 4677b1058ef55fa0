"""What an estimator's parameters hold, at any depth."""

import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping

import joblib
import numpy as np
from sklearn.base import clone

from bvdjax.reading.scikit_outputs import Estimator, library_of

PLAIN = str, int, float, np.generic, np.ndarray, np.random.RandomState, slice, range, type(None)
NO_EFFECT = "n_jobs", "verbose", "verbosity"  # parameters that leave the fit as it is
CONTAINERS = list, tuple, set, frozenset, Mapping


def has_parameters(value: object) -> bool:
    """Whether it is an estimator, or something like one, such as a kernel."""
    return hasattr(value, "get_params") and not isinstance(value, type)


def contents(value: object) -> Iterator[object]:
    """The value, and all that it holds in its parameters and containers, in a fixed order."""
    yield value
    parts = value.get_params(deep=False) if has_parameters(value) else value  # type: ignore[attr-defined]
    if isinstance(parts, Mapping | list | tuple):
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from contents(part)


def unset(estimator: Estimator, parameter: str) -> list[str]:
    """The full names under which the estimator, or one inside it, has this parameter at None."""
    values = estimator.get_params().items()
    return sorted(n for n, value in values if n.split("__")[-1] == parameter and value is None)


def single_threaded(estimator: Estimator) -> dict[str, int]:
    """The parameters that keep LightGBM to its trial's core, since to it None means all cores."""
    parts = {"": estimator} | estimator.get_params()
    owners = {name: parts[name.rpartition("__")[0]] for name in unset(estimator, "n_jobs")}
    return {name: 1 for name, owner in owners.items() if library_of(type(owner)) == "lightgbm"}


def is_told_by_parameters(estimator: Estimator) -> bool:
    """Whether it is made of scikit-learn's own unfitted classes and plain values, and no code."""

    def is_told(value: object) -> bool:
        if not has_parameters(value):
            return isinstance(value, (*PLAIN, *CONTAINERS))
        is_fitted = any(name.endswith("_") for name in vars(value))  # as if frozen
        return library_of(type(value)) == "sklearn" and not is_fitted

    return all(map(is_told, contents(clone(estimator))))


def description(estimator: Estimator) -> dict[str, str]:
    """The estimator's class and parameters as short texts, by aspect, the innermost first."""
    values = sorted(
        _effective(estimator.get_params()).items(), key=lambda item: -item[0].count("__")
    )
    aspects = {"classes": type(estimator).__name__}
    aspects |= {f"values of {name}": _text(value) for name, value in values}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in aspects.items()}


def _effective(parameters: Mapping[str, object]) -> dict[str, object]:
    return {n: value for n, value in parameters.items() if n.split("__")[-1] not in NO_EFFECT}


def _text(value: object) -> str:
    if has_parameters(value):
        return type(value).__name__ + _text(_effective(value.get_params(deep=False)))  # type: ignore[attr-defined]
    if isinstance(value, Mapping):
        return str(sorted(f"{_text(key)}: {_text(part)}" for key, part in value.items()))
    if isinstance(value, set | frozenset):
        return str(sorted(map(_text, value)))
    if isinstance(value, np.random.RandomState):
        return _text(value.get_state())
    if hasattr(value, "tolist") and not isinstance(value, type):
        return _text(value.tolist())
    if isinstance(value, list | tuple):
        return str(list(map(_text, value)))
    if inspect.isfunction(value):  # it is recognised by what it does, under any name
        return "a function"
    if hasattr(value, "shape") and not isinstance(value, type):  # its repr leaves out values
        return joblib.hash(value)
    return re.sub(r" at 0x\w+", "", repr(value))

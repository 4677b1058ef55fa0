"""Fitted estimators as bytes, through skops, which builds only objects of the types we allow."""

import copy
import importlib
import inspect
import json
import zipfile
from collections.abc import Callable

import numpy as np
import skops.io

from bvdjax.reading.scikit_outputs import Estimator, Table, library_of
from bvdjax.trials.scikit_parameters import contents, has_parameters

# Beside skops's own list: the classes in these parts of scikit-learn, which hold fitted values.
TRUSTED_PACKAGES = (
    *("_loss", "calibration", "compose", "ensemble", "gaussian_process", "linear_model"),
    *("metrics", "model_selection", "neighbors", "neural_network", "tree"),
)
TRUSTED_FUNCTION_PACKAGES = "feature_selection", "metrics"  # scores, which only compute
TRUSTED_NAMES = (
    *("builtins.bytearray", "builtins.object", "collections.OrderedDict"),
    *("collections.defaultdict", "numpy.dtype", "sklearn.utils._bunch.Bunch"),
)
# What another library's estimators hold once fitted. It is trusted if `model=` has one of them.
FITTED_PARTS = {"xgboost": "xgboost.core.Booster", "lightgbm": "lightgbm.basic.Booster"}


def dumps(model: Estimator) -> np.ndarray:
    """A fitted estimator as bytes. In place of the user's functions it holds their numbers."""
    names = {id(function): name for name, function in _functions(model).items()}
    if names:
        model = _replaced(model, lambda value: names.get(id(value), value))
    return _bytes(model)


def loads(stored: np.ndarray, given: Estimator | None) -> Estimator:
    """The estimator that `dumps` stored, with the classes and functions of the one `given`."""
    model, functions = _load(stored, given), _functions(given)

    def restore(value: object) -> object:
        if not _is_placeholder(value):
            return value
        if value not in functions:
            raise ValueError(
                "These trials hold functions of your own, which a file cannot. Pass the estimator "
                "that was trained as model=."
            )
        return functions[str(value)]

    return _replaced(model, restore) if any(map(_is_placeholder, contents(model))) else model


def dump_rows(x: Table) -> np.ndarray:
    """A few rows of inputs as bytes. A DataFrame or Series goes by way of plain values."""
    if not hasattr(x, "iloc"):
        return _bytes(x)
    frame = x.to_frame() if x.ndim == 1 else x
    values = json.loads(frame.to_json(orient="split", date_format="iso", double_precision=15))
    return _bytes({**values, "dtypes": list(map(str, frame.dtypes)), "is_series": x.ndim == 1})


def load_rows(stored: np.ndarray) -> Table:
    """The rows that `dump_rows` stored."""
    x = _load(stored, None)
    if not isinstance(x, dict):
        return x
    import pandas as pd

    frame = pd.DataFrame(x["data"], columns=x["columns"])
    frame = frame.astype(dict(zip(x["columns"], x["dtypes"])))
    return frame.iloc[:, 0] if x["is_series"] else frame


def _bytes(value: object) -> np.ndarray:
    stored = skops.io.dumps(value, compression=zipfile.ZIP_DEFLATED, compresslevel=1)
    return np.frombuffer(stored, np.uint8)


def _load(stored: np.ndarray, given: Estimator | None) -> Estimator:
    data = stored.tobytes()
    classes = [value if isinstance(value, type) else type(value) for value in contents(given)]
    allowed = {f"{kind.__module__}.{kind.__name__}" for kind in classes}
    allowed -= {"builtins.function", "builtins.type"}
    libraries = set(map(library_of, classes))
    allowed |= {*TRUSTED_NAMES, *(FITTED_PARTS[name] for name in libraries & set(FITTED_PARTS))}
    needed = skops.io.get_untrusted_types(data=data)
    if foreign := [name for name in needed if name not in allowed and not _is_scikits_own(name)]:
        raise ValueError(
            f"These trials hold a {foreign[0]}, which is neither scikit-learn's nor a part of "
            "model=, and so is not loaded. Pass the estimator that was trained as model=."
        )
    return skops.io.loads(data, trusted=needed)


def _is_scikits_own(name: str) -> bool:
    """Whether the name is that of a trusted class or function, in the module that defines it."""
    module, _, attribute = name.rpartition(".")
    library, _, package = ".".join(module.split(".")[:2]).partition(".")
    packages = {*TRUSTED_PACKAGES, *TRUSTED_FUNCTION_PACKAGES}
    if library != "sklearn" or package not in packages or "test" in module:
        return False
    try:
        value = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError):
        return False
    is_allowed = isinstance(value, type) or package in TRUSTED_FUNCTION_PACKAGES
    return is_allowed and getattr(value, "__module__", None) == module


def _functions(estimator: Estimator | None) -> dict[str, object]:
    """The functions among its parameters that a file may not name, each under a placeholder."""
    functions = [
        value
        for value in contents(estimator)
        if callable(value)
        and not (isinstance(value, type | np.ufunc) or has_parameters(value))
        and (inspect.isroutine(value) or library_of(value) == "numpy")
        and not _is_scikits_own(f"{value.__module__}.{getattr(value, '__name__', '')}")
    ]
    return {f"<function {number} of model=>": value for number, value in enumerate(functions)}


def _is_placeholder(value: object) -> bool:
    return isinstance(value, str) and value.startswith("<function ")


def _replaced(value: object, replace: Callable[[object], object]) -> object:
    """A copy with `replace` applied to all that the estimators and containers in it hold."""
    if type(value) in (list, tuple):
        return type(value)(_replaced(part, replace) for part in value)  # type: ignore[call-arg,attr-defined]
    if not (isinstance(value, dict) or has_parameters(value)):
        return replace(value)
    duplicate = copy.copy(value)
    parts = duplicate if isinstance(duplicate, dict) else vars(duplicate)
    parts.update({name: _replaced(part, replace) for name, part in parts.items()})
    return duplicate
